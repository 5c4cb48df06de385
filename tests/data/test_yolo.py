import pytest

from ismt.data.catalog import load_dataset
from ismt.data.splits import load_tests
from ismt.errors import UserError
from tests.data.files import boxes, coco, config, names, picture, rotation, splits, text, yolo

DOG = ("dog", [10, 5, 30, 15])


def read(path):
    return load_dataset(str(path), "train")


def flat(root, rows="1 0.5 0.5 0.5 0.5"):
    yolo(root, root, "a", rows=rows)
    text(root / "classes.txt", "\ufeffcat\r\ndog\r\n\r\n")
    return root


def ultralytics(root, head="path: elsewhere\ntrain: images/train\nval: images/val\ntest:"):
    for split in ("train", "val"):
        yolo(root / "images" / split, root / "labels" / split, split)
    return text(root / "data.yaml", f"# 🚀\n{head}\nnames:\n  1: dog\n  0: cat\n")


def moved(root):
    return ultralytics(
        root, r"train: D:\data\images\train" + "\nval: [/content/data/images/val/]\ntest: ./images/test/"
    )


def without_yaml(root):
    ultralytics(root).unlink()
    return text(root / "classes.txt", "cat\ndog").parent


def roboflow(root):
    for folder, stem in (("train", "train"), ("valid", "val"), ("test", "test"), ("../train", "other")):
        yolo(root / folder / "images", root / folder / "labels", stem)
    lines = "train: ../train/images", "val: ../valid/images", "test: ../test/images", "nc: 2", "names: ['cat', 'dog']"
    return text(root / "data.yaml", "\r\n".join(lines))


def darknet(root):
    for split, stem in (("train", "train"), ("valid", "val")):
        yolo(root / f"obj_{split}_data", root / f"obj_{split}_data", stem)
        text(root / f"{split}.txt", f"data/obj_{split}_data/{stem}.jpg\n")
    text(root / "obj.names", "cat\ndog\n")
    return text(
        root / "obj.data", "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names"
    )


@pytest.mark.parametrize("layout", [ultralytics, moved, without_yaml, roboflow, darknet])
def test_each_layout_gives_each_role_its_split(tmp_path, layout):
    (tmp_path / "set").mkdir()
    for path in (layout(tmp_path / "set"), tmp_path / "set"):
        result = splits([path], [], [path])
        assert boxes(read(path)) == [DOG] and result.category_ids == [0, 1]
        stems = [[name.split("/")[-1] for name in names(part)] for part in (result.labeled, result.tests[0].records)]
        assert stems == [["train.jpg"], ["val.jpg"]]
        assert [name.split("/")[-1] for name in names(load_dataset(str(path), "unlabeled").records)] == ["train.jpg"]


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        (ultralytics, "images/val"),
        (ultralytics, "labels/val"),
        (roboflow, "test"),
        (roboflow, "test/images"),
        (darknet, "valid.txt"),
        (darknet, "obj_valid_data"),
    ],
)
def test_one_split_by_its_own_path_finds_the_class_names(tmp_path, layout, part):
    (tmp_path / "set").mkdir()
    layout(tmp_path / "set")
    assert boxes(read(tmp_path / "set" / part)) == [DOG]


def test_a_missing_train_split_is_not_replaced_by_the_test_images(tmp_path):
    path = ultralytics(tmp_path, "train: images/gone/\nval: images/val")
    with pytest.raises(UserError, match="holds val"):
        read(path)


@pytest.mark.parametrize(
    "rows",
    [
        "\ufeff\r\n1\t0.5  .5 5e-1 0.5 \r\n\r\n",
        "1.0 0.5 0.5 0.5 0.5 0.93",
        "1 0.25 0.25 0.75 0.25 0.5 0.75",
        "# by a script\n1 0.5 0.5 0.5 0.5",
    ],
)
def test_rows_as_tools_write_them(tmp_path, rows):
    assert boxes(read(flat(tmp_path, rows))) == [DOG]


def test_keypoints_are_not_a_polygon_and_names_stay_text(tmp_path):
    yolo(tmp_path / "images", tmp_path / "labels", "a", rows="1 0.5 0.5 0.5 0.5 0.1 0.1")
    assert boxes(read(text(tmp_path / "d.yaml", "names: [010, no]\nkpt_shape: [1, 2]"))) == [("no", DOG[1])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 0.5 0.5 0.5 0.5", "class 2"),
        ("1 20 10 20 10", "20 is not a fraction"),
        ("1 0,5 0,5 0,5 0,5", "0,5"),
        ("1 0.5 0.5 0.5", "4 values"),
    ],
)
def test_unreadable_rows_are_named(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.txt, line 2: .*{message}"):
        splits([flat(tmp_path, f"0 0.5 0.5 0.5 0.5\n{row}")])


def test_fractions_are_of_the_upright_photo(tmp_path):
    picture(flat(tmp_path) / "a.jpg", (60, 40), exif=rotation(6))
    assert boxes(read(tmp_path)) == [("dog", [10, 15, 30, 45])]


def test_labelimgs_class_list_may_rename_but_not_reorder(tmp_path):
    path = ultralytics(tmp_path)
    text(tmp_path / "labels/train/classes.txt", "cat\nhound")
    assert boxes(read(path)) == [DOG] and "'hound'" in splits([path]).notes[0]
    text(tmp_path / "labels/train/classes.txt", "dog\ncat")
    with pytest.raises(UserError, match="'dog' is class 0"):
        read(path)


def test_no_label_file_is_background_unless_the_image_is_given_as_unlabeled(tmp_path):
    yolo(flat(tmp_path), tmp_path, "empty", rows="")
    picture(tmp_path / "bare.jpg")
    assert names(splits([tmp_path]).labeled) == ["a.jpg", "bare.jpg", "empty.jpg"]
    result = splits([tmp_path], [tmp_path])
    assert (names(result.labeled), names(result.unlabeled)) == (["a.jpg", "empty.jpg"], ["bare.jpg"])


@pytest.mark.parametrize("label", ["A.txt", "a.jpg.txt"])
def test_a_label_file_named_a_little_differently_is_matched(tmp_path, label):
    (flat(tmp_path) / "a.txt").rename(tmp_path / label)
    dataset = read(tmp_path)
    assert (names(dataset.records), boxes(dataset)) == (["a.jpg"], [DOG])


def test_labels_without_their_image_are_an_error(tmp_path):
    text(flat(tmp_path) / "lost.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(UserError, match=r"Missing images.*lost"):
        splits([tmp_path])


def test_corrected_labels_find_their_images_among_the_unlabeled(tmp_path):
    yolo(tmp_path / "photos", tmp_path / "fixed/labels", "day/a")
    picture(tmp_path / "photos/b.jpg")
    text(tmp_path / "fixed/data.yaml", "train: images\nnames: [cat, dog]")
    result = splits([coco(tmp_path / "first.json"), tmp_path / "fixed"], [tmp_path / "photos"])
    assert (names(result.labeled)[2:], names(result.unlabeled)) == (["day/a.jpg"], ["b.jpg"])
    assert result.labeled[2]["annotations"][0]["bbox"] == DOG[1]


def test_a_folder_above_the_root_names_the_root(tmp_path):
    yolo(tmp_path / "labeled/images", tmp_path / "labeled/labels", "a")
    picture(tmp_path / "photos/b.jpg")
    with pytest.raises(UserError, match=r"Give its root, .*/labeled\.$"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("others", "own_split"),
    [("val: images/val", True), ("val: images/train", False), ("val: images/bare", False), ("test: images/val", False)],
)
def test_with_no_test_set_a_real_validation_split_replaces_the_hold_out(tmp_path, others, own_split):
    ultralytics(tmp_path, f"train: images/train\n{others}")
    yolo(tmp_path / "images/train", tmp_path / "labels/train", "a", "b", "c")
    picture(tmp_path / "images/bare/x.jpg")
    result = splits([tmp_path], HOLD_OUT=0.25)
    tested = names(result.tests[0].records)
    assert (tested == ["val.jpg"], "validation split" in result.notes[0]) == (own_split, own_split)
    assert len(result.labeled) == (4 if own_split else 3) and not set(tested) & set(names(result.labeled))
    assert names(load_tests(config([tmp_path], HOLD_OUT=0.25), ["cat", "dog"], [0, 1])[0].records) == tested
