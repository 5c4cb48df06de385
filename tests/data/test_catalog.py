import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

from ismt.data.catalog import load_dataset
from ismt.data.shapes import IMAGES, shapes_file
from ismt.errors import UserError
from tests.data.files import boxes, coco, coco_content, names, picture, splits, text, voc


def test_a_path_is_registered(tmp_path):
    path = coco(tmp_path / "a.json")
    assert load_dataset(str(path), "train").records == DatasetCatalog.get(f"train:{path}")
    assert MetadataCatalog.get(f"train:{path}").thing_classes == ["cat", "dog"]


def test_a_name_that_the_user_registered(tmp_path, request):
    path = coco(tmp_path / "a.json", categories=((3, "cat"), (9, "dog")))
    register_coco_instances("my_pets", {}, str(path), str(tmp_path))
    request.addfinalizer(lambda: (DatasetCatalog.remove("my_pets"), MetadataCatalog.remove("my_pets")))
    assert boxes(load_dataset("my_pets", "train")) == boxes(load_dataset(str(path), "train"))
    result = splits(["my_pets"])
    assert (result.category_ids, names(result.labeled)) == ([3, 9], ["0.png", "1.png"])


def test_the_benchmarks_in_detectron2s_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    for stem in ("instances_train2017", "instances_val2017", "image_info_unlabeled2017"):
        content = coco_content(["a.jpg", "b.jpg", "c.jpg"], ((4, "motorcycle"), (25, "giraffe")))
        content["annotations"][2]["image_id"] = 1
        text(tmp_path / f"coco/annotations/{stem}.json", json.dumps(content))
        for image in content["images"]:
            picture(tmp_path / "coco" / stem.split("_")[-1] / image["file_name"])
    result = splits(["ismt_coco_2017_train"], ["ismt_coco_2017_unlabeled"], ["ismt_coco_2017_val"])
    folders = [Path(part[0]["file_name"]).parent.name for part in (result.labeled, result.unlabeled)]
    assert (folders, len(result.tests[0].records)) == (["train2017", "unlabeled2017"], 3)

    voc(tmp_path / "VOC2007", trainval=["000005"], test=["000001"])
    voc(tmp_path / "VOC2012", trainval=["2008_000002"])
    unlabeled = ["ismt_voc_2012_trainval", "ismt_coco_2017_voc20"]
    result = splits(["ismt_voc_2007_trainval"], unlabeled, ["ismt_voc_2007_test"])
    assert (names(result.unlabeled), result.hidden) == (["2008_000002.jpg", "a.jpg"], None)
    assert result.labeled[0]["annotations"][0]["bbox"] == [2, 3, 12, 15]
    assert (result.tests[0].records[0]["image_id"], result.tests[0].voc) == ("000001", True)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("ismt_coco_2017_val", "Set DETECTRON2_DATASETS"),
        ("ismt_coco_2017_vall", "Did you mean ismt_coco_2017_val"),
        ("gone.json", "'gone.json' does not exist"),
        ("photos.zip", "Unpack"),
    ],
)
def test_what_is_no_dataset_is_named(tmp_path, monkeypatch, entry, message):
    monkeypatch.chdir(text(tmp_path / "photos.zip", "").parent)
    monkeypatch.delenv("DETECTRON2_DATASETS", raising=False)
    with pytest.raises(UserError, match=message):
        load_dataset(entry, "train")


def test_the_shapes_are_written_once_by_racing_callers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(shapes_file, ["test", "test"])
    assert first == second and list((tmp_path / "ismt").iterdir()) == [first.parent]
    result = splits(["ismt_shapes_labeled"], ["ismt_shapes_unlabeled"], ["ismt_shapes_test"])
    assert [len(result.labeled), len(result.unlabeled), len(result.tests[0].records)] == list(IMAGES.values())
    assert result.notes == []
