import json
import shutil
import sqlite3
import tempfile
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from ismt.config_files import load_config
from ismt.data.catalog import load_dataset
from ismt.data.splits import load_splits
from ismt.deploy.labels import export_labels
from ismt.pseudo_labels.memory import Entry, Memory
from ismt.storage.run_folder import RunFolder
from tests.data.files import picture, rotation

BOX = [10, 5, 30, 25, 0.9, 1]
OUTPUTS = {"coco": "labels.json", "yolo": "labels"}


def entry(name, path=None, number=1, labels=([BOX], []), dataset="unlabeled"):
    per_teacher = [np.array(rows, np.float32).reshape(-1, 6) for rows in labels]
    return Entry(f"{dataset}:{name}", name, str(path or f"/photos/{name}"), number, 40, 60, per_teacher)


def save_run(folder, entries, step=10, filled=True):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    (folder / f"model_{step:07d}.pth").touch()
    with closing(Memory.create(folder / "working")) as memory:
        memory.write(entries)
        memory.set_facts(classes=["no", "猫"], category_ids=[0, 90], thresholds=[[0.5, 0.5]] * 2, iou=0.5)
        memory.set_facts(**{"filled_for": "these images"} if filled else {})
        memory.save(folder / f"memory_{step:07d}.sqlite")
    return folder


def test_coco_holds_the_union_above_the_threshold_with_the_users_ids(ismt):
    labels = ([BOX, [0, 0, 9, 9, 0.4, 0]], [[10, 5, 31, 25, 0.8, 1], [40, 20, 50, 40, 0.75, 0]])
    save_run("run", [entry("b/ü.jpg", number=5, labels=labels), entry("a.jpg", number=0, labels=([], []))])
    assert "2 model-labelled boxes on 2 images" in ismt("labels", "run", "--output", "new/labels.json")
    coco = COCO("new/labels.json").dataset
    assert coco["info"]["model_labelled"] and "Model-labelled" in coco["info"]["description"]
    assert coco["images"] == [
        {"id": 0, "file_name": "a.jpg", "width": 60, "height": 40},
        {"id": 5, "file_name": "b/ü.jpg", "width": 60, "height": 40},
    ]
    keys = ("id", "image_id", "category_id", "bbox", "area", "iscrowd")
    assert [[box[key] for key in keys] for box in coco["annotations"]] == [
        [1, 5, 90, [10, 5, 20, 20], 400, 0],
        [2, 5, 0, [40, 20, 10, 20], 200, 0],
    ]


@pytest.mark.parametrize("kind", OUTPUTS)
@pytest.mark.parametrize(
    "names",
    [
        {"a.jpg": "day/a.jpg", "a.png": "day/a.png", "classes.jpg": "day/classes.jpg"},
        {"a.jpg": "day/a.jpg", "../night/b.jpg": "night/b.jpg"},
        {"2:a.jpg": "day/a.jpg", "a.jpg": "night/a.jpg"},
    ],
)
def test_every_image_reads_back_with_its_own_boxes(ismt, tmp_path, kind, names):
    entries = []
    for number, (name, file) in enumerate(names.items()):
        Path(file).parent.mkdir(exist_ok=True)
        Image.new("RGB", (60, 40)).save(file)
        dataset, _, name = name.rpartition(":")
        entries.append(entry(name, tmp_path / file, labels=([[number, *BOX[1:]]], []), dataset=dataset))
    output = tmp_path / "out" / OUTPUTS[kind]
    said = ismt("labels", save_run("run", entries), "--output", output, "--format", kind)
    root = tmp_path if f"--image-root {tmp_path}" in said else tmp_path / "day"
    read = load_dataset(str(output), "train", (root,))
    assert read.classes == ["no", "猫"] and not any(problem.fatal for problem in read.problems)
    boxes = {record["file_name"]: np.round(record["annotations"][0]["bbox"], 2).tolist() for record in read.records}
    assert boxes == {stored.path: stored.labels[0][0, :4].tolist() for stored in entries}
    assert not Path("out/labels/night").exists()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["a.jpg", "é.jpg"]), st.sampled_from([0, 1, "1", "a"])), min_size=1))
def test_ids_and_names_stay_unique_over_several_sets(images):
    entries = [entry(name, f"/set{i}/{name}", number, dataset=i) for i, (name, number) in enumerate(images)]
    with tempfile.TemporaryDirectory() as folder:
        export_labels(save_run(folder, entries), Path(folder, "labels.json"))
        coco = COCO(f"{folder}/labels.json")
    assert len(coco.imgs) == len({image["file_name"] for image in coco.imgs.values()}) == len(images)
    assert all(isinstance(number, int) and len(coco.imgToAnns[number]) == 1 for number in coco.imgs)


@pytest.mark.parametrize(("kind", "file"), [("coco", "labels.json"), ("yolo", "labels/labels/a.txt")])
def test_corrections_are_replaced_only_on_request(ismt, kind, file):
    words = ("labels", save_run("run", [entry("a.jpg")]), "--output", OUTPUTS[kind], "--format", kind)
    ismt(*words)
    first = Path(file).read_text()
    Path(file).write_text("corrected")
    assert "--overwrite" in ismt(*words, status=2) and Path(file).read_text() == "corrected"
    ismt(*words, "--overwrite")
    assert Path(file).read_text() == first


def test_a_users_own_yolo_set_is_never_replaced(ismt):
    Path("mine/labels").mkdir(parents=True)
    words = ("labels", save_run("run", [entry("a.jpg")]), "--output", "mine", "--format", "yolo", "--overwrite")
    assert "did not write" in ismt(*words, status=2)


def test_a_run_in_progress_gives_its_latest_sound_labels(ismt):
    words = ("labels", "run", "--output", "labels.json", "--overwrite")
    assert "not the folder of a run" in ismt(*words, status=2)
    save_run("run", [], step=10, filled=False)
    assert "no pseudo labels" in ismt(*words, status=2)
    save_run("run", [entry("a.jpg")], step=10, filled=False)
    assert "still filling" in ismt(*words)
    save_run("run", [entry("a.jpg"), entry("b.jpg")], step=20)
    assert "still filling" not in (said := ismt(*words)) and "on 2 images, from step 20" in said
    with closing(sqlite3.connect("run/memory_0000020.sqlite")) as database, database:
        database.execute("UPDATE images SET checksum = 0")
    assert "memory_0000020.sqlite is damaged" in (said := ismt(*words)) and "on 1 images, from step 10" in said


def test_ram_does_not_grow_with_the_images(tmp_path):
    peaks = []
    for count in (700, 2100):
        run = save_run(tmp_path / str(count), (entry(f"{i}.jpg", number=i) for i in range(count)))
        tracemalloc.start()
        export_labels(run, run / "labels.json")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


def rewrite_coco(path):
    """As a labelling tool does: its own ids, class order and folders, and no scores. One box is the user's."""
    coco = json.loads(path.read_text())
    images = {image["id"]: number for number, image in enumerate(coco["images"])}
    classes = {category["id"]: 3 - number for number, category in enumerate(coco["categories"])}
    kept = [(images[box["image_id"]], classes[box["category_id"]], box["bbox"]) for box in coco["annotations"]]
    kept = [(0, 1, [12, 24, 48, 24]), *(box for box in kept if box[0])]
    rewritten = {
        "images": [i | {"id": images[i["id"]], "file_name": f"upload/7/{i['file_name']}"} for i in coco["images"]],
        "categories": [category | {"id": classes[category["id"]]} for category in coco["categories"]],
        "annotations": [{"id": 0, "image_id": image, "category_id": c, "bbox": box} for image, c, box in kept],
    }
    path.write_text(json.dumps(rewritten, ensure_ascii=False), encoding="utf-8-sig")
    return coco["images"][0]["file_name"]


def rewrite_yolo(folder):
    for file in folder.rglob("*.txt"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "labels/v1.0.txt").write_text("2 0.375 0.375 0.5 0.25")
    return "v1.0.png"


@pytest.mark.parametrize(("kind", "rewrite"), [("coco", rewrite_coco), ("yolo", rewrite_yolo)])
def test_corrected_labels_are_a_second_labeled_set(ismt, train, run, data, tmp_path, kind, rewrite):
    unlabeled = shutil.copytree(data.unlabeled, tmp_path / "photos")
    for file in data.spare[:3]:
        shutil.copy(file, unlabeled)
    output = tmp_path / "some/where" / OUTPUTS[kind]
    said = ismt("labels", run, "--output", output, "--format", kind)

    sets = ["DATASETS.TRAIN", repr([str(data.flags[1]), str(output)]), "DATASETS.UNLABELED", str(unlabeled)]
    added = load_splits(load_config("quickstart.yaml", [*sets, "DATASETS.TEST", "()"])).labeled
    boxes = sum(len(record["annotations"]) for record in list(added)[40:])
    assert boxes and f"{boxes} model-labelled boxes on 12 images" in said

    corrected = str(unlabeled / rewrite(output))
    flags = [*data.flags, "--labeled", output, "--unlabeled", unlabeled, "--weights", run / "model_final.pth"]
    second = train(tmp_path / "second", flags, 1, 2)
    facts = json.loads((second / "run.json").read_text())
    assert (facts["labeled_images"], facts["unlabeled_images"]) == (40 + 12, 3 + 1)  # one is broken
    (record,) = [r for r in load_splits(load_config(second / "config.yaml")).labeled if r["file_name"] == corrected]
    assert [(box["bbox"], box["category_id"]) for box in record["annotations"]] == [([12, 24, 60, 48], 2)]
    before, after = (json.loads((folder / "results.json").read_text()) for folder in (run, second))
    assert after["burn_in"]["AP50"] > before["final"]["AP50"] / 2 > 0


def test_labels_with_no_box_are_not_offered_for_training(ismt):
    said = ismt("labels", save_run("run", [entry("a.jpg", labels=([], []))]), "--output", "labels.json")
    assert "No box passed" in said and "--labeled" not in said


def test_a_phone_photo_is_upright_in_the_memory_the_labels_and_the_predictions(ismt, train, data, tmp_path):
    photos = picture(tmp_path / "photos/a.jpg", (60, 40), exif=rotation(6)).parent
    run = train(tmp_path / "run", [*data.flags, "--unlabeled", photos], 1, 2)
    with closing(Memory.open(RunFolder(run).snapshots()[0])) as memory:
        assert [(entry.width, entry.height) for entry in memory] == [(40, 60)]
    ismt("labels", run, "--output", "labels.json")
    ismt("predict", run, photos)
    for file in ("labels.json", "predictions/predictions.json"):
        assert [(image["width"], image["height"]) for image in COCO(file).imgs.values()] == [(40, 60)]
    assert Image.open("predictions/pictures/a.jpg").size == (40, 60)
