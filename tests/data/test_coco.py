import json

import pytest

from ismt.data.catalog import load_dataset
from ismt.errors import UserError
from tests.data.files import boxes, coco, coco_content, names, picture, splits, text

CLEAN = [("cat", [2, 3, 12, 15]), ("dog", [2, 3, 12, 15])]


def read(path, *roots):
    return load_dataset(str(path), "train", roots)


def change(section, **values):
    """An edit of every entry. A callable gets the old value, and ... removes the key."""

    def edit(content):
        for entry in content[section]:
            for key, value in values.items():
                entry[key] = value(entry[key]) if callable(value) else value
                if value is ...:
                    del entry[key]

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        None,
        change("images", width=..., height=...),
        change("images", width=0, height=None),
        change("images", width="40", height=20.0, id=str),
        change("images", file_name=lambda name: name.replace("/", "\\")),
        change("images", file_name=lambda name: f"C:\\Users\\me\\{name}"),
        change("images", file_name=lambda name: f"/home/me/data/{name}"),
        change("images", file_name=lambda name: name.replace("png", "PNG")),
        change("annotations", id=0),
        change("annotations", id="a-uuid", image_id=float, category_id=str),
        change("annotations", id=..., area=None, iscrowd=False),
        change("annotations", iscrowd=0.0, difficult="0"),
        change("annotations", bbox=["2", "3.0", "10", "12"]),
        change("annotations", bbox=..., segmentation=[[2, 3, 12, 3, 5, 15]]),
        change("annotations", bbox=[], segmentation={"size": [20, 40], "counts": [43, *[12, 8] * 9, 12, 565]}),
        change("categories", name=lambda name: f" {name} "),
        lambda content: content["categories"].reverse(),
        lambda content: content["categories"].append({"id": 1, "name": "cat"}),
    ],
)
def test_files_as_tools_write_them(tmp_path, edit):
    dataset = read(coco(tmp_path / "a.json", edit=edit))
    assert (boxes(dataset), dataset.category_ids, dataset.problems) == (CLEAN, [1, 2], [])
    record = dataset.records[1]
    assert (record["file_name"], record["width"], record["height"]) == (str(tmp_path / "a/1.png"), 40, 20)
    assert (record["annotations"][0]["area"], record["annotations"][0]["iscrowd"]) == (120, 0)


def test_a_byte_order_mark_and_windows_line_ends(tmp_path):
    path = coco(tmp_path / "a.json")
    text(path, "\ufeff" + json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n"))
    assert boxes(read(path)) == CLEAN


def test_the_users_order_ids_crowds_and_areas_are_kept(tmp_path):
    def edit(content):
        content["images"][0]["id"] = content["annotations"][0]["image_id"] = 20180000001
        content["annotations"][0].update(iscrowd=1, area=7.5)

    dataset = read(coco(tmp_path / "a.json", 3, ((90, "c"), (0, "a"), (7, "b")), edit))
    assert [record["image_id"] for record in dataset.records] == [20180000001, 1, 2]
    assert (dataset.classes, dataset.category_ids) == (["a", "b", "c"], [0, 7, 90])
    assert {"iscrowd": 1, "area": 7.5, "category_id": 2}.items() <= dataset.records[0]["annotations"][0].items()


def test_roboflows_heading_is_no_class_but_an_unused_class_is(tmp_path):
    def edit(content):
        change("categories", supercategory="cat")(content)
        content["categories"] += [{"id": 0, "name": "cat", "supercategory": "none"}, {"id": 3, "name": "rare"}]

    assert read(coco(tmp_path / "a.json", edit=edit)).classes == ["cat", "dog", "rare"]


def test_bad_boxes_are_reported_by_id(tmp_path):
    def edit(content):
        bad = {71: [5, 5, 0, 5], 72: [9, 9, -4, 4], 73: [50, 0, 5, 5], 74: [30, -5, 20, 10], 75: [0, 0, 40.2, 20]}
        content["annotations"] = [{"id": i, "image_id": 0, "category_id": 1, "bbox": box} for i, box in bad.items()]

    result = splits([coco(tmp_path / "a.json", edit=edit)])
    assert [box["bbox"] for box in result.labeled[0]["annotations"]] == [[30, 0, 40, 5], [0, 0, 40, 20]]
    assert result.labeled[1]["annotations"] == []
    assert result.notes == [
        "Boxes dropped for having no area inside the image (3): "
        "box 71 of a/0.png; box 72 of a/0.png; box 73 of a/0.png",
        "Boxes clipped to the image (1): box 74 of a/0.png",
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (change("images", id=0), "without an id of their own"),
        (change("images", file_name=...), "not COCO JSON.*file_name"),
        (change("annotations", category_id=0), "unlisted category"),
        (change("annotations", bbox=[1, 2, 3]), "four numbers"),
        (change("annotations", bbox=[0.1, 0.1, 0.5, 0.5]), "fractions"),
        (change("categories", name="cat"), "several classes are called 'cat'"),
        (change("categories", id=1), "both 'cat' and 'dog'"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, edit, message):
    with pytest.raises(UserError, match=message) as error:
        splits([coco(tmp_path / "a.json", edit=edit)])
    assert "a.json" in str(error.value)


@pytest.mark.parametrize("content", ["", "[]", '{"images": [', '{"shapes": []}'])
def test_other_json_is_refused(tmp_path, content):
    with pytest.raises(UserError, match=r"a\.json is not"):
        read(text(tmp_path / "a.json", content))


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("train/_annotations.coco.json", "train"),
        ("annotations/instances_default.json", "images"),
        ("annotations/instances_Train.json", "images/Train"),
        ("annotations/instances_train2017.json", "train2017"),
        ("result.json", "images"),
        ("labels.json", "data"),
    ],
)
def test_images_are_found_where_tools_put_them(tmp_path, file, folder):
    image = picture(tmp_path / folder / "x.jpg")
    text(tmp_path / file, json.dumps(coco_content(["x.jpg"])))
    decoy = picture(tmp_path / "root/x.jpg").parent
    for path in (tmp_path / file, tmp_path):
        assert [record["file_name"] for record in read(path, decoy).records] == [str(image)]


@pytest.mark.parametrize("rest", [{}, {"annotations": [], "categories": []}, {"annotations": [{"bbox": "rubbish"}]}])
def test_as_an_unlabeled_set_only_the_images_are_read(tmp_path, rest):
    picture(tmp_path / "x.jpg")
    path = text(tmp_path / "u.json", json.dumps({"images": [{"file_name": "x.jpg"}], **rest}))
    records = load_dataset(str(path), "unlabeled").records
    assert names(records) == ["x.jpg"] and "annotations" not in records[0]
