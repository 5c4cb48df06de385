import re
import shutil

from ismt.data.check import check
from tests.data.files import coco, picture, text


def truncate(path):
    path.write_bytes(path.read_bytes()[:500])


def test_counts_classes_and_harmless_problems(tmp_path):
    train = coco(tmp_path / "train.json", 3, edit=lambda content: content["annotations"][2].update(bbox=[1, 1, 0, 0]))
    photos = picture(tmp_path / "photos/good.jpg").parent
    truncate(picture(photos / "cut.png"))
    text(photos / "notes.txt", "hello")
    shutil.copy(tmp_path / "train/0.png", photos / "copy.png")
    report, fit = check([str(train), str(photos)])
    assert fit and report.endswith("Errors: 0. Warnings: 4.")
    assert "3 images, 3 boxes (1 of them dropped), 2 classes" in report and re.search(r"1 +cat +2\n", report)
    assert all(name in report for name in ("box 2 of train/2.png", "cut.png", "notes.txt", "copy.png"))


def test_every_error_is_listed_for_every_split(tmp_path):
    coco(tmp_path / "train.json", 9)
    coco(tmp_path / "test.json", categories=((1, "bird"),))
    for i in range(7):
        truncate(tmp_path / f"train/{i}.png")
    shutil.copy(tmp_path / "train/8.png", tmp_path / "test/0.png")
    report, fit = check([str(tmp_path), "gone.json"])
    assert not fit and report.endswith("Errors: 10. Warnings: 0.")
    assert all(f"train/{i}.png" in report for i in (*range(7), 8))
    assert "'bird'" in report and "'gone.json' does not exist" in report


def test_the_image_root_is_searched(tmp_path):
    path = coco(tmp_path / "x/y/a.json").rename(tmp_path / "a.json")
    assert not check([str(path)])[1] and check([str(path)], str(tmp_path / "x/y"))[1]


def test_a_folder_without_images_is_not_fit(tmp_path):
    assert not check([str(tmp_path)])[1]


def test_labels_in_a_format_that_is_not_read_are_not_called_fit_to_train_on(tmp_path):
    picture(tmp_path / "a.jpg")
    text(tmp_path / "a.json", '{"shapes": [], "imagePath": "a.jpg"}')
    assert check([str(tmp_path)])[0].splitlines()[-1].startswith("No labels were found")
