import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image

from ismt import Predictor
from ismt.config_files import NEWER_KEYS, flatten, set_key, stored_config
from ismt.modeling.meta_arch import InteractiveRCNN

SIZES = [(96, 96), (200, 130), (70, 190), (400, 30), (480, 15)]  # the last has fewer proposals than the limit
STOCK_USER = """
import json, sys
import cv2, torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor

cfg = get_cfg()
cfg.merge_from_file(sys.argv[1])
predictor = DefaultPredictor(cfg)
assert predictor.model.state_dict().keys() == torch.load(cfg.MODEL.WEIGHTS)["model"].keys()
found = [predictor(cv2.imread(file))["instances"] for file in sys.argv[2:]]
assert "ismt" not in sys.modules
print(json.dumps([torch.column_stack([f.pred_boxes.tensor, f.scores, f.pred_classes]).tolist() for f in found]))
"""


@pytest.fixture
def images(data):
    return [Image.open(file).resize(size) for file, size in zip(data.spare, SIZES, strict=False)]


def assert_same(rows, predictor, image):
    ours = [[*box.box, box.score, predictor.classes.index(box.name)] for box in predictor(image)]
    assert len(rows) == len(ours)
    if not ours:
        assert min(image.size) < 50, "only a sliver of an image may give no detection"
        return
    # In any order, since rounding can swap scores that are nearly equal.
    same = (abs(np.array(rows)[:, None] - np.array(ours)) < [0.02] * 4 + [1e-4] * 2).all(2)
    assert same.any(0).all() and same.any(1).all()


def variant(run, path, settings):
    """The run's final model with other settings. Its teachers are the trained ones, and all else is random."""
    checkpoint = torch.load(run / "model_final.pth")
    cfg = stored_config(checkpoint["config"])
    for key, value in settings.items():
        set_key(cfg, key, value)
    trained, weights = checkpoint["model"], InteractiveRCNN(cfg).state_dict()
    for name in weights:
        if f"teacher.{name}" not in weights:
            weights[name] = trained.get(name, trained.get(name.removeprefix("teacher."), weights[name]))
    torch.save(checkpoint | {"config": cfg.dump(), "model": weights}, path)
    return path


def test_stock_detectron2_gives_our_boxes_without_this_package(ismt, run, data, images):
    ismt("export", run, "--output", "plain")
    for number, image in enumerate(images):
        image.save(f"{number}.png")
    words = [sys.executable, "-c", STOCK_USER, "plain/config.yaml", *(f"{n}.png" for n in range(len(images)))]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    predictor = Predictor(run, 0.05)
    for rows, image in zip(json.loads(done.stdout), images, strict=True):
        assert_same(rows, predictor, image)
    assert not NEWER_KEYS & dict(flatten(yaml.safe_load(Path("plain/config.yaml").read_text()))).keys()
    facts = json.loads(Path("plain/classes.json").read_text())
    assert (facts["classes"], facts["category_ids"]) == (data.classes, data.ids)


@pytest.mark.parametrize("kind", ["whole-model EMA", "burn-in"])
def test_the_tested_teacher_is_exported(ismt, run, images, kind):
    burn_in = kind == "burn-in"
    file = run / "model_burn_in.pth" if burn_in else variant(run, "ema.pth", {"ISMT.EMA_WHOLE_MODEL": True})
    ismt("export", file, "--output", "plain")
    cfg = get_cfg()
    cfg.merge_from_file("plain/config.yaml")
    found = DefaultPredictor(cfg)(np.asarray(images[0])[..., ::-1])["instances"]
    rows = torch.column_stack([found.pred_boxes.tensor, found.scores, found.pred_classes]).numpy()
    assert_same(rows, Predictor(file if burn_in else run, 0.05), images[0])
    if burn_in:  # the teacher has followed its student, and is not as it was initialised
        assert torch.load("plain/model.pth")["model"]["roi_heads.box_predictor.cls_score.bias"].abs().min() > 0


def run_onnx(session, image):
    """As docs/deploy.md does."""
    facts = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    scale = min(facts["min_size"] / min(image.size), facts["max_size"] / max(image.size))
    small = image.resize([int(side * scale + 0.5) for side in image.size], Image.Resampling.BILINEAR)
    boxes, scores, classes = session.run(None, {"image": np.asarray(small)})
    return np.column_stack([boxes * np.tile(np.divide(image.size, small.size), 2), scores, classes]), facts


@pytest.mark.parametrize(
    "settings",
    [{}, {"INPUT.FORMAT": "BGR", "INPUT.MAX_SIZE_TEST": 300, "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0}
     | {"MODEL.ROI_HEADS.IN_FEATURES": ["p3", "p4", "p5"], "MODEL.RPN.IN_FEATURES": ["p3", "p4", "p6"]}],
)  # fmt: skip
def test_onnxruntime_gives_our_boxes(ismt, run, data, images, settings):
    ismt("export", variant(run, "model.pth", settings), "--output", "shapes.onnx")
    session, predictor = onnxruntime.InferenceSession("shapes.onnx"), Predictor("model.pth", 0.05)
    for image in images:
        rows, facts = run_onnx(session, image)
        assert_same(rows, predictor, image)
    assert (facts["classes"], facts["category_ids"]) == (data.classes, data.ids)


def test_one_onnx_graph_gives_no_detection_or_some(ismt, run, data):
    """Whichever of the two it was traced on."""
    plain, busy = Image.new("RGB", (96, 64), (60, 60, 60)), Image.open(data.spare[0])
    low, high = (Predictor(run, 0)(image)[0].score for image in (plain, busy))
    file = variant(run, "model.pth", {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": (low + high) / 2})
    ismt("export", file, "--format", "onnx")
    session = onnxruntime.InferenceSession("export/model.onnx")
    assert [output.shape for output in session.run(None, {"image": np.asarray(plain)})] == [(0, 4), (0,), (0,)]
    assert_same(run_onnx(session, busy)[0], Predictor(file, (low + high) / 2), busy)


def test_an_export_replaces_nothing(ismt, run):
    file = variant(run, "mine.pth", {})
    assert "to export:" in ismt("export", file) and "export-2" in ismt("export", file)
    assert "config.yaml exists already" in ismt("export", run, "--output", run, status=2)


def test_a_head_that_detectron2_lacks_is_refused(ismt, run):
    checkpoint = torch.load(run / "model_final.pth")
    torch.save(checkpoint | {"config": checkpoint["config"].replace("FCROIHeads", "ConvROIHeads")}, "conv.pth")
    assert "FCROIHeads first" in ismt("export", "conv.pth", status=2) and not Path("export").exists()


def test_missing_onnx_is_explained(ismt, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in ismt("export", run, "--output", "model.onnx", status=2)
