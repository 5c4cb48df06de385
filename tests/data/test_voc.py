import pytest

from ismt.data.catalog import load_dataset
from ismt.errors import UserError
from tests.data.files import boxes, names, picture, splits, text, voc, voc_object, voc_xml

PART = "<part><name>hand</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>6</xmax><ymax>6</ymax></bndbox></part>"


@pytest.mark.parametrize(
    "head",
    [
        "",
        "<filename>a.JPG</filename><size><height>20.0</height><width> 40 </width></size>",
        "<filename>old name.jpg</filename><size><width>0</width><height>0</height></size>",
        r"<filename>C:\photos\a</filename><size><width/><height/></size>",
    ],
)
@pytest.mark.parametrize(
    ("xml", "images"), [("", ""), ("Annotations", "JPEGImages"), ("annotations", "images"), ("labels", "images")]
)
def test_files_as_tools_write_them(tmp_path, head, xml, images):
    image = picture(tmp_path / images / "a.JPG")
    objects = voc_object(" dog\n", (3.5, 4, 12, 15), "<difficult/>" + PART), voc_object("cat", (0, 0, 40, 20))
    voc_xml(tmp_path / xml / "a.xml", *objects, head=head)
    dataset = load_dataset(str(tmp_path), "train")
    assert boxes(dataset) == [("dog", [2.5, 3, 12, 15]), ("cat", [0, 0, 40, 20])]
    assert (dataset.classes, dataset.problems) == (["cat", "dog"], [])
    expected = {"file_name": str(image), "name": "a.JPG", "image_id": "a", "width": 40, "height": 20}
    assert expected.items() <= dataset.records[0].items()


def test_filename_finds_an_image_named_unlike_its_xml(tmp_path):
    image = picture(tmp_path / "photo.png")
    voc_xml(tmp_path / "1.xml", voc_object(), head="<filename>photo.png</filename>")
    assert splits([tmp_path]).labeled[0]["file_name"] == str(image)


def test_stray_clicks_are_dropped_and_no_object_is_background(tmp_path):
    root = voc(tmp_path, train=["a", "b"])
    voc_xml(root / "Annotations/b.xml", voc_object(box=(7, 7, 7, 7)))
    result = splits([root])
    assert [len(record["annotations"]) for record in result.labeled] == [2, 0]
    assert "box 1 of b.jpg" in result.notes[0]


@pytest.mark.parametrize(
    ("lists", "train", "test"),
    [
        ({"train": "a", "val": "b", "trainval": "ab", "test": "c"}, ["a.jpg", "b.jpg"], ["c.jpg"]),
        ({"train": "a", "val": "b", "trainval": "ab"}, ["a.jpg"], ["b.jpg"]),
    ],
)
def test_a_root_gives_each_role_its_split(tmp_path, lists, train, test):
    text(tmp_path / "ImageSets/Main/cat_train.txt", "a 1\nb -1")
    result = splits([voc(tmp_path, **lists)], [], [tmp_path])
    assert (names(result.labeled), names(result.tests[0].records), result.tests[0].voc) == (train, test, True)
    assert [box["difficult"] for box in result.tests[0].records[0]["annotations"]] == [1, 0]


def test_a_folder_above_the_root_is_refused(tmp_path):
    voc(tmp_path / "VOC2007", trainval="a", test="b")
    with pytest.raises(UserError, match="Give its root"):
        splits([tmp_path])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<annotations><image/></annotations>", "CVAT for images"),
        ("<annotation><object>", "no element found"),
        (f"<annotation>{voc_object(box=('3,5', 4, 9, 9))}</annotation>", "'3,5' for <bndbox><xmin>"),
        (f"<annotation>{voc_object('')}</annotation>", "no <name>"),
        (f"<annotation>{voc_object(extra='<difficult>maybe</difficult>')}</annotation>", "'maybe'"),
    ],
)
def test_unreadable_files_are_named(tmp_path, content, message):
    text(tmp_path / "bad.xml", content)
    with pytest.raises(UserError, match=rf"bad\.xml.*{message}"):
        splits([tmp_path])
