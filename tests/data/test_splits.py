import json
import shutil

import pytest

from ismt.data.images import DRAWN_MARK
from ismt.data.splits import load_splits, load_tests
from ismt.errors import UserError
from tests.data.files import coco, coco_content, config, names, picture, rotation, splits, text


@pytest.fixture
def train(tmp_path):
    return coco(tmp_path / "train.json", 12)


def test_a_bare_nested_folder_is_the_unlabeled_set(tmp_path, train):
    for name in ("b.jpg", "day 2/é.PNG"):
        picture(tmp_path / "photos" / name)
    text(tmp_path / "photos/notes.txt", "hello")
    text(tmp_path / "photos/empty.jpg", "")
    result = splits([train], [tmp_path / "photos"])
    assert (len(result.labeled), names(result.unlabeled), result.hidden) == (12, ["b.jpg", "day 2/é.PNG"], None)
    assert "notes.txt" in result.notes[0] and "empty.jpg" in result.notes[1]


def test_keys_and_ids_are_unique_and_survive_moving_and_adding(tmp_path, train):
    folders = [picture(tmp_path / side / "images/x.jpg").parent for side in "ab"]
    before = list(splits([train], folders).unlabeled)
    folders[0] = folders[0].rename(tmp_path / "renamed")
    picture(folders[0] / "new.jpg")
    after = list(splits([train], folders).unlabeled)[1:]
    assert [(r["key"], r["image_id"]) for r in before] == [(r["key"], r["image_id"]) for r in after]
    assert before[0]["key"] != before[1]["key"]


def test_a_text_list_of_paths(tmp_path, train):
    files = [picture(tmp_path / "p" / name) for name in ("a b.jpg", "c.jpg")]
    listing = text(tmp_path / "list.txt", f'\ufeff# photos\r\n"{files[0]}"\r\n\r\np\\c.jpg\r\np/gone.jpg\r\n{files[1]}')
    result = splits([train], [listing])
    assert [record["file_name"] for record in result.unlabeled] == list(map(str, files))
    assert "gone.jpg" in result.notes[-1]


def test_a_fold_follows_the_files_order_and_hides_the_rest(tmp_path):
    train = coco(tmp_path / "train.json", 12, edit=lambda content: content["images"].reverse())
    result = splits([train], [picture(tmp_path / "u/x.jpg").parent], LABELED_PERCENT=25.0, FOLD=1)
    # RandomState(1) draws positions 5, 11 and 8 of 12.
    assert [record["image_id"] for record in result.labeled] == [6, 3, 0]
    assert not any("annotations" in record for record in result.unlabeled)
    assert [record["image_id"] for record in result.unlabeled][:9] == [11, 10, 9, 8, 7, 5, 4, 2, 1]
    assert [entry["annotations"][0]["category_id"] for entry in list(result.hidden)[:9]] == [1, 0, 1, 0, 1, 1, 0, 0, 1]
    assert result.hidden[9] == {}


def test_hidden_labels_change_nothing_that_training_sees(train):
    cfg = config([train], LABELED_PERCENT=25.0)
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = True
    before = load_splits(cfg)
    content = json.loads(train.read_text())
    content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] in (5, 11)]
    text(train, json.dumps(content))
    after = load_splits(cfg)
    assert list(after.unlabeled) == list(before.unlabeled) and len(after.unlabeled) == 9
    assert list(after.labeled) == [before.labeled[0], before.labeled[2]]


def test_the_hold_out_is_stable_and_said_to_be_small(tmp_path, train):
    cfg = config([train], [tmp_path / "train"], HOLD_OUT=0.25)
    result = load_splits(cfg)
    held = names(result.tests[0].records)
    assert (len(held), len(result.labeled), len(result.unlabeled)) == (3, 9, 0)
    assert not set(held) & set(names(result.labeled)) and "too few" in result.notes[0]
    assert names(load_tests(cfg, result.classes, result.category_ids)[0].records) == held
    assert names(splits([train, coco(tmp_path / "more.json", 9)], HOLD_OUT=0.25).tests[0].records) == held


def test_a_copy_of_a_held_out_image_is_not_trained_on(tmp_path, train):
    first = splits([train], HOLD_OUT=0.25)
    shutil.copy(first.tests[0].records[0]["file_name"], first.labeled[0]["file_name"])
    assert names(splits([train], HOLD_OUT=0.25).labeled) == names(first.labeled)[1:]


def test_sets_are_matched_by_class_name(tmp_path, train):
    other = coco(tmp_path / "other.json", 2, ((5, "dog"), (8, "cat"), (9, "unused")))
    dogs = coco(tmp_path / "dogs.json", 1, ((1, "dog"),))
    result = splits([train, other], [], [dogs])
    assert (result.classes, result.category_ids) == (["cat", "dog"], [1, 2])
    assert [result.labeled[i]["annotations"][0]["category_id"] for i in (12, 13)] == [1, 0]
    assert (result.tests[0].records[0]["annotations"][0]["category_id"], result.tests[0].category_ids) == (1, [3, 1])
    assert load_tests(config(["not read"], [], [other]), ["cat", "dog"], [1, 2])[0].category_ids == [8, 5]


def test_a_box_of_an_unknown_class_is_a_conflict(tmp_path, train):
    other = coco(tmp_path / "other.json", 2, ((1, "cat"), (2, "Dog")))
    for sets in (([train, other],), ([train], [], [other])):
        with pytest.raises(UserError, match=r"other\.json has boxes of 'Dog'"):
            splits(*sets)


@pytest.mark.parametrize("percent", [100.0, 25.0])
def test_overlap_with_the_test_set_is_an_error_even_where_the_fold_hides_it(tmp_path, train, percent):
    with pytest.raises(UserError, match="overlap"):
        splits([train], [], [train], LABELED_PERCENT=percent)
    test = coco(tmp_path / "test.json")
    shutil.copy(tmp_path / "train/0.png", tmp_path / "test/1.png")
    with pytest.raises(UserError, match=r"overlap.*train/0\.png = .*test/1\.png"):
        splits([train], [], [test], LABELED_PERCENT=percent)


def test_labeled_and_test_images_are_left_out_of_the_unlabeled(tmp_path, train):
    test = coco(tmp_path / "test.json")
    photos = picture(tmp_path / "photos/new.jpg").parent
    shutil.copy(tmp_path / "test/0.png", photos / "copy.png")
    (photos / "link.png").symlink_to(tmp_path / "train/3.png")
    result = splits([train], [photos, tmp_path / "train", test], [test])
    assert names(result.unlabeled) == ["new.jpg"]
    assert "test set (3)" in result.notes[0] and "labeled set (13)" in result.notes[1]


def test_the_image_root_serves_the_set_that_needs_it(tmp_path, train):
    image = picture(tmp_path / "far/away/train/0.png")
    other = picture(image.with_name("x.png"))
    second = text(tmp_path / "second.json", json.dumps(coco_content(["train/0.png", "train/x.png"])))
    files = [record["file_name"] for record in splits([train, second], IMAGE_ROOT=str(image.parents[1])).labeled]
    assert (files[0], files[12:]) == (str(tmp_path / "train/0.png"), [str(image), str(other)])


@pytest.mark.parametrize("name", ["train/1.png", "test/1.png"])
def test_missing_broken_and_rotated_images_are_named_before_training(tmp_path, train, name):
    test = coco(tmp_path / "test.json")
    for damage, message in (
        (lambda path: picture(path, exif=rotation(6)), f"{name} is 20x40, but its labels are for 40x20.*EXIF"),
        (lambda path: text(path, "<html>"), f"Unreadable images.*{name}"),
        (lambda path: path.unlink(), f"Missing images.*{name}"),
    ):
        damage(tmp_path / name)
        with pytest.raises(UserError, match=message):
            splits([train], [], [test])


def test_an_empty_labeled_set_is_an_error(tmp_path, train):
    no_boxes = coco(tmp_path / "none.json", edit=lambda content: content["annotations"].clear())
    for cfg in (config([no_boxes]), config([tmp_path / "train"]), config([train], LABELED_PERCENT=1.0)):
        with pytest.raises(UserError, match=r"labeled set.* is empty"):
            load_splits(cfg)
    assert len(splits([train, no_boxes]).labeled) == 14


@pytest.mark.parametrize("setting", [{"LABELED_PERCENT": 0.0}, {"FOLD": -1}, {"HOLD_OUT": 20.0}])
def test_impossible_settings_are_named(train, setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))} (must|is a share)"):
        splits([train], **setting)


def test_a_root_of_several_coco_files_keeps_its_test_images_out(tmp_path, train):
    coco(tmp_path / "val.json")
    picture(tmp_path / "photos/x.jpg")
    result = splits([tmp_path], [tmp_path])
    assert (len(result.labeled), names(result.unlabeled)) == (12, ["photos/x.jpg"])
    coco(tmp_path / "train_old.json")
    with pytest.raises(UserError, match=r"train\.json, train_old\.json"):
        splits([tmp_path])


def test_a_second_set_that_fits_two_folders_of_images_is_refused_until_one_is_named(tmp_path, train):
    second = coco(tmp_path / "more" / "labels.json", 1)
    picture(tmp_path / "photos/labels/0.png")
    with pytest.raises(UserError, match="same names"):
        splits(TRAIN=[train, second], UNLABELED=[tmp_path / "photos"])
    found = splits(TRAIN=[train, second], UNLABELED=[tmp_path / "photos"], IMAGE_ROOT=str(tmp_path / "more"))
    assert found.labeled[len(found.labeled) - 1]["file_name"] == str(tmp_path / "more/labels/0.png")


def test_pictures_with_drawn_boxes_are_not_unlabeled_images(tmp_path, train):
    for name in ("x.jpg", "predictions/pictures/y.jpg"):
        picture(tmp_path / "photos" / name)
    (tmp_path / "photos/predictions/pictures" / DRAWN_MARK).touch()
    assert names(splits(TRAIN=[train], UNLABELED=[tmp_path / "photos"]).unlabeled) == ["x.jpg"]
