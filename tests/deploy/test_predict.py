import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from ismt import Predictor
from ismt.deploy import pictures


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_a_folder_gives_coco_json_and_pictures_and_a_broken_image_is_counted(ismt, run, data):
    shutil.copy(run / "model_final.pth", "alone.pth")
    said = ismt("predict", "alone.pth", data.unlabeled)
    assert "in 12 images, and skipped 1 unreadable" in said and "broken.png" in said and "did best" in said
    coco, predictor = COCO("predictions/predictions.json"), Predictor(run)
    assert {entry["id"]: entry["name"] for entry in coco.cats.values()} == dict(
        zip(data.ids, data.classes, strict=True)
    )
    assert len(coco.imgs) == 12 and coco.anns
    for number, image in coco.imgs.items():
        expected = predictor(data.unlabeled / image["file_name"])
        assert [box["category_id"] for box in coco.imgToAnns[number]] == [box.category_id for box in expected]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (box["bbox"] for box in coco.imgToAnns[number])]
        np.testing.assert_allclose(corners, [box.box for box in expected], atol=0.01)
        assert Image.open(f"predictions/pictures/{image['file_name']}.jpg").size == (96, 96)


def test_files_of_one_name_get_a_picture_each(ismt, run, data):
    names = ["day/a.jpg", "day/a.png", "day/a.png.jpg", "night/a.jpg"]
    for name, source in zip(names, data.spare, strict=False):
        Path(name).parent.mkdir(exist_ok=True)
        Image.open(source).save(name)
    Path("day/phone.HEIC").touch()
    assert "phone.HEIC" in ismt("predict", run, "day", "night/a.jpg", "day/a.jpg", "--output", "out")
    assert [image["file_name"] for image in COCO("out/predictions.json").imgs.values()] == names
    assert len(list(Path("out/pictures").rglob("*.jpg"))) == 4


def test_nothing_is_overwritten_and_pictures_are_not_read_back(ismt, run, data):
    Image.open(data.spare[0]).save("a.jpg")
    ismt("predict", run, ".")
    before = files(".")
    assert "in 1 images" in ismt("predict", run, ".", "--threshold", 1)
    assert not json.loads(Path("predictions-2/predictions.json").read_text())["annotations"]
    assert "exists already" in ismt("predict", run, ".", "--output", "predictions", status=2)
    assert "in 1 images" in ismt("predict", run, ".", "--output", ".", "--no-pictures")
    assert before.items() <= files(".").items() and not Path("pictures").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("RUN missing.jpg", "no image or folder"),
        ("RUN empty", "no images in empty"),
        ("RUN broken.jpg", "None of the images"),
        ("RUN broken.jpg --threshold 50", "from 0 to 1"),
        ("RUN broken.jpg --threshold nan", "from 0 to 1"),
        ("RUN broken.jpg --device tpu", "device"),
        ("empty RUN", "neither a model file"),
        ("RUN broken.jpg --output plain.pth", "plain.pth is a file"),
        ("empty broken.jpg", "neither a model file"),
        ("plain.pth broken.jpg", "not a model that `ismt train` saved"),
    ],
)
def test_bad_input_gives_a_message(ismt, run, words, message):
    Path("empty").mkdir()
    Path("broken.jpg").touch()
    torch.save({"model": {}}, "plain.pth")
    assert message in ismt("predict", *(run if word == "RUN" else word for word in words.split()), status=2)


def test_a_box_is_drawn_in_its_place_on_a_shrunk_photo(tmp_path):
    Image.new("RGB", (3000, 1500)).save(tmp_path / "large.png")
    picture = pictures.draw(tmp_path / "large.png", np.array([[600, 400, 2000, 1000, 0.9, 0]]), ["cat"], [1])
    left, _, right, bottom = picture.getbbox()
    assert (picture.size, left, right, bottom) == ((1500, 750), 300, 1001, 501)


def test_names_are_spelt_or_else_shown_by_id(data):
    def drawn(name, number=1):
        return pictures.draw(data.spare[0], np.array([[5, 30, 60, 80, 0.9, 0]]), [name], [number]).tobytes()

    assert drawn("кот") != drawn("кит")
    assert drawn("\U0010fffd", 7) == drawn("#7")
