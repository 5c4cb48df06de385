import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ismt import Predictor
from ismt.errors import UserError


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run, threshold=0.05)


def test_the_command_line_starts_without_torch():
    code = "import sys, ismt.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


def test_detections_are_those_that_the_run_was_scored_on(predictor, run, data):
    scored = json.loads((run / "inference/coco_instances_results.json").read_text())
    scored = [entry for entry in scored if entry["image_id"] == 3]
    found = predictor(data.test / "0003.png")
    assert found and [box.category_id for box in found] == [entry["category_id"] for entry in scored]
    assert [box.name for box in found] == [data.classes[data.ids.index(box.category_id)] for box in found]
    corners = [[x, y, x + width, y + height] for x, y, width, height in (entry["bbox"] for entry in scored)]
    np.testing.assert_allclose([box.box for box in found], corners, atol=0.01)


def test_paths_pil_images_and_arrays_give_the_same(predictor, data, tmp_path):
    image = Image.open(data.test / "0001.png").resize((150, 100))
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    expected = predictor(np.asarray(image))
    backwards = np.asarray(image)[..., ::-1].copy()[..., ::-1]
    forms = [image, image.convert("RGBA"), backwards, str(tmp_path / "turned.png"), Image.open(tmp_path / "turned.png")]
    assert expected and all(predictor(form) == expected for form in forms)


def test_batches_keep_the_order_of_the_images(predictor, data):
    images = [Image.open(file).resize((96, 40 + 9 * i)) for i, file in enumerate(data.spare[:11])]
    for together, image in zip(predictor.each(iter(images)), images, strict=True):
        np.testing.assert_allclose([box.box for box in together], [box.box for box in predictor(image)], atol=0.01)


def test_a_score_equal_to_the_threshold_passes_whatever_the_models_own_setting(predictor, run, data, tmp_path):
    file = data.test / "0001.png"
    found = predictor(file)
    checkpoint = torch.load(run / "model_final.pth")
    strict = checkpoint["config"].replace("SCORE_THRESH_TEST: 0.05", "SCORE_THRESH_TEST: 0.999")
    torch.save(checkpoint | {"config": strict}, tmp_path / "strict.pth")
    assert Predictor(tmp_path / "strict.pth", found[1].score)(file) == found[:2]


def test_the_default_threshold_is_the_tested_one_or_else_a_half(run, tmp_path):
    assert Predictor(run).threshold == json.loads((run / "results.json").read_text())["final"]["score_threshold"] != 0.5
    torch.save(torch.load(run / "model_final.pth") | {"results": {}}, tmp_path / "untested.pth")
    assert Predictor(tmp_path / "untested.pth").threshold == 0.5


@pytest.mark.parametrize("image", [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), "u1"), np.zeros((0, 9, 3), "u1"), None])
def test_what_is_not_an_image_is_refused(predictor, image):
    with pytest.raises(UserError, match="image"):
        predictor(image)


def test_a_model_of_mixed_precision_predicts_near_fp32_and_in_it_on_request(run, data, ismt, tmp_path, monkeypatch):
    monkeypatch.setattr("ismt.modeling.meta_arch.fastest_precision", lambda device: "bf16")
    checkpoint = torch.load(run / "model_final.pth")
    assert "PRECISION: fp32" in checkpoint["config"]
    checkpoint["config"] = checkpoint["config"].replace("PRECISION: fp32", "PRECISION: auto")
    torch.save(checkpoint, tmp_path / "mixed.pth")

    def best(name, model, *flags):
        ismt("predict", model, data.test / "0003.png", "--threshold", 0.05, "--output", name, *flags)
        boxes = json.loads((tmp_path / name / "predictions.json").read_text())["annotations"]
        return [box["score"] for box in boxes[:3]]

    exact, mixed = best("exact", run), best("mixed", "mixed.pth")
    assert mixed != exact and mixed == pytest.approx(exact, abs=0.03)
    assert best("asked", "mixed.pth", "--fp32") == exact
