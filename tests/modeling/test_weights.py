import logging
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from detectron2.config import get_cfg
from detectron2.modeling import GeneralizedRCNN
from safetensors.torch import save_file

from ismt.config_files import flatten, load_config, set_key
from ismt.deploy.export import export_detectron2
from ismt.deploy.stock import STOCK_PARTS
from ismt.errors import UserError
from ismt.modeling.conventions import CAFFE, KEYS, adopt_conventions
from ismt.modeling.meta_arch import InteractiveRCNN
from ismt.modeling.weights import load_weights
from ismt.storage.checkpoint import save_checkpoint
from ismt.storage.weight_files import locate_weights, read_weights

ZOO = dict(zip(KEYS, CAFFE, strict=True))
TINY_FROZEN = {"MODEL.RESNETS.NORM": "FrozenBN"}
R50 = {"MODEL.RESNETS.DEPTH": 50, "MODEL.RESNETS.RES2_OUT_CHANNELS": 256}


@pytest.fixture(autouse=True)
def seed_and_log(caplog, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(logging.getLogger("ismt"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "ismt")


def config(settings=(), classes="abc", file="quickstart.yaml"):
    cfg = load_config(file, ["MODEL.PRECISION", "fp32"])
    cfg.MODEL.CLASS_NAMES, cfg.MODEL.CATEGORY_IDS = list(classes), list(range(len(classes)))
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(classes)
    for key, value in dict(settings).items():
        set_key(cfg, key, value)
    return cfg


def start(cfg, path, to_train=True):
    """A model that starts from a file, as a run's does."""
    cfg.MODEL.WEIGHTS = str(path)
    path = locate_weights(str(path))
    file = read_weights(path)
    adopt_conventions(cfg, path, file)
    model = InteractiveRCNN(cfg)
    load_weights(model, cfg, file, to_train=to_train)
    return model.eval()


def with_statistics(model):
    """Norm layers start as the identity, which would hide a mix-up among them."""
    for name, value in model.state_dict().items():
        if value.dim() == 1 and re.search(r"bn|norm|downsample", name):
            value.uniform_(*((-0.1, 0.1) if name.endswith(("bias", "mean")) else (0.5, 1)))
    return model.eval()


def stock(settings=(), classes="abc"):
    ours, cfg = dict(flatten(config(settings, classes))) | STOCK_PARTS, get_cfg()
    for key, _ in list(flatten(cfg)):
        set_key(cfg, key, ours[key])
    model = with_statistics(GeneralizedRCNN(cfg))
    if cfg.MODEL.PIXEL_STD[0] == 1:
        model.backbone.bottom_up.stem.conv1.weight.data /= 58
    return model, cfg


def save_ismt(path, cfg):
    model = InteractiveRCNN(cfg)
    for parameter in model.roi_heads.parameters():  # so that the students are not their teachers
        parameter.data += 1
    save_checkpoint(path, {"model": model.state_dict(), "config": cfg.dump(), "step": 5, "results": {}})
    return model.eval()


def assert_same_boxes(ours, theirs):
    inputs = [{"image": torch.randint(256, (3, 96, 80)).float()}]
    with torch.no_grad():
        found, expected = (model(inputs)[0]["instances"] for model in (ours, theirs))
    assert len(expected) and torch.equal(found.pred_classes, expected.pred_classes)
    torch.testing.assert_close(found.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0)
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)


def assert_equal(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def assert_same_res5(model, resnet):
    images = torch.randn(1, 3, 64, 64)
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(images)
    found = model.backbone.bottom_up(images)["res5"]
    torch.testing.assert_close(found, expected, atol=1e-4 * expected.max().item(), rtol=0)


@pytest.mark.parametrize(("name", "settings"), [("resnet18", {}), ("resnet50", R50)])
def test_timm_weights_give_torchvisions_features_whatever_the_config_said(tmp_path, name, settings):
    resnet = with_statistics(torchvision.models.get_model(name))
    save_file(resnet.state_dict(), tmp_path / "model.safetensors")
    cfg = config(settings | ZOO, file="small/ismt.yaml")
    assert_same_res5(start(cfg, tmp_path / "model.safetensors"), resnet)
    assert (cfg.INPUT.FORMAT, cfg.MODEL.PIXEL_STD[0]) == ("RGB", 58.395)


def test_weights_load_by_their_hub_name():
    name = "hf://timm/resnet18.a1_in1k"
    try:
        path = locate_weights(name)
    except UserError as error:
        pytest.skip(str(error))
    resnet = torchvision.models.resnet18().eval()
    resnet.load_state_dict(read_weights(path)["model"])
    assert_same_res5(start(config(file="small/ismt.yaml"), path), resnet)


def test_a_caffe2_backbone_loads_with_its_conventions(tmp_path):
    backbone, blobs = stock(TINY_FROZEN | ZOO)[0].backbone.bottom_up, {"fc1000_w": np.ones((9, 9), "f4")}
    branches = {"shortcut": "branch1", "conv1": "branch2a", "conv2": "branch2b", "conv3": "branch2c"}
    for name, conv in backbone.named_modules():
        if isinstance(conv, torch.nn.Conv2d):
            *block, layer = name.split(".")
            blob = "conv1" if block == ["stem"] else "_".join([*block, branches[layer]])
            norm = "res_conv1_bn" if block == ["stem"] else f"{blob}_bn"
            scale = conv.norm.weight / (conv.norm.running_var + conv.norm.eps).sqrt()
            blobs[f"{blob}_w"] = blobs[f"{blob}_w_momentum"] = conv.weight.detach().numpy()
            blobs[f"{norm}_s"] = scale.numpy()
            blobs[f"{norm}_b"] = (conv.norm.bias - conv.norm.running_mean * scale).numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps({"blobs": blobs}, protocol=2))
    cfg, images = config(TINY_FROZEN), torch.randn(1, 3, 64, 64) * 58
    found = start(cfg, tmp_path / "R-50.pkl").backbone.bottom_up(images)
    torch.testing.assert_close(found, backbone(images), atol=1e-3, rtol=1e-3)
    assert cfg.INPUT.FORMAT == "BGR"


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_model_zoo_file_gives_the_stock_models_boxes(tmp_path, protocol):
    theirs, cfg = stock(TINY_FROZEN | ZOO)[0], config(TINY_FROZEN)
    arrays = {name: value.numpy() for name, value in theirs.state_dict().items()}
    arrays["proposal_generator.anchor_generator.cell_anchors.0"] = np.ones((3, 4), "f4")
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Model Zoo"}, protocol))
    assert_same_boxes(start(cfg, tmp_path / "zoo.pkl"), theirs)
    assert cfg.INPUT.FORMAT == "BGR"


def test_a_pth_trained_on_raw_pixels_needs_its_conventions_stated(tmp_path):
    theirs, their_cfg = stock(ZOO)
    torch.save({"model": theirs.state_dict(), "iteration": 9}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="unscaled pixels") as refusal:
        start(config(), tmp_path / "model.pth")
    advice = str(refusal.value).partition("or pass: ")[2].split()
    assert_same_boxes(start(config(zip(advice[::2], advice[1::2], strict=True)), tmp_path / "model.pth"), theirs)
    (tmp_path / "config.yaml").write_text(their_cfg.dump())
    assert_same_boxes(start(config(), tmp_path / "model.pth"), theirs)


def test_a_plain_faster_rcnn_fills_student_and_teacher_and_random_heads_are_named(tmp_path, caplog):
    theirs = stock()[0]
    torch.save({"model": theirs.state_dict()}, tmp_path / "model.pth")
    (tmp_path / "config.yaml").write_text("_BASE_: elsewhere.yaml")  # says nothing of the conventions
    model = start(config(), tmp_path / "model.pth")
    assert_same_boxes(model, theirs)
    assert_equal(model.roi_heads, model.teacher["roi_heads"])
    assert "Left random: ConvROIHeads.box_head, ConvROIHeads.box_predictor." in caplog.text


def test_a_plain_faster_rcnn_of_other_classes_keeps_all_but_its_output_layers(tmp_path, caplog):
    theirs = stock(classes="vwxyz")[0]
    torch.save({"model": theirs.state_dict()}, tmp_path / "model.pth")
    model = start(config({"ISMT.HEADS": ["ConvROIHeads", "FCROIHeads"]}), tmp_path / "model.pth")
    assert_equal(model.backbone, theirs.backbone)
    assert_equal(model.roi_heads[1].box_head, theirs.roi_heads.box_head)
    assert "FCROIHeads.box_predictor" in caplog.text and "FCROIHeads.box_head" not in caplog.text
    with pytest.raises(UserError, match=r"cls_score.weight is \[6, 128\] there and \[4, 128\] here"):
        start(config({"ISMT.HEADS": ["FCROIHeads"]}), tmp_path / "model.pth", to_train=False)


@pytest.mark.parametrize("settings", [{}, ZOO])
def test_our_export_works_as_starting_weights(tmp_path, settings):
    first, cfg = save_ismt(tmp_path / "first.pth", config(settings)), config()
    export_detectron2(tmp_path / "first.pth")
    assert_same_boxes(start(cfg, tmp_path / "export/model.pth"), first)
    assert settings.get("INPUT.FORMAT", "RGB") == cfg.INPUT.FORMAT


def test_an_ismt_checkpoint_is_matched_by_head_and_class_name(tmp_path, caplog):
    teachers = save_ismt(tmp_path / "first.pth", config()).teacher["roi_heads"]
    heads = {"ISMT.HEADS": ["ResidualROIHeads", "FCROIHeads"], "ISMT.EMA_WHOLE_MODEL": True}
    model = start(config(heads, classes="cxya"), tmp_path / "first.pth")
    assert_equal(model.roi_heads[1].box_head, teachers[0].box_head)
    assert_equal(model.teacher["backbone"], model.backbone)
    new, old = model.roi_heads[1].box_predictor, teachers[0].box_predictor
    assert torch.equal(new.cls_score.weight[[0, 3, 4]], old.cls_score.weight[[2, 0, 3]])
    assert torch.equal(new.bbox_pred.weight.view(4, 4, -1)[[0, 3]], old.bbox_pred.weight.view(3, 4, -1)[[2, 0]])
    assert "Left random: ResidualROIHeads.box_head, ResidualROIHeads.box_predictor." in caplog.text


@pytest.mark.parametrize(
    ("settings", "left_out", "message"),
    [
        ({"MODEL.FPN.OUT_CHANNELS": 16}, "^$", r"fpn_lateral3.weight is \[16, 64, 1, 1\] there"),
        ({"MODEL.RESNETS.DEPTH": 101}, "^$", "the model has no backbone.bottom_up.res4.6"),
        ({}, "res5.2", "the file lacks backbone.bottom_up.res5.2"),
        ({}, "^proposal_generator", "the file lacks proposal_generator"),
        ({}, ".", "the file lacks backbone"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(tmp_path, settings, left_out, message):
    weights = {name: value for name, value in stock(settings)[0].state_dict().items() if not re.search(left_out, name)}
    torch.save(weights, tmp_path / "model.pth")
    with pytest.raises(UserError, match=f"model.pth do not fit.*{message}"):
        start(config(), tmp_path / "model.pth")


def test_a_backbone_alone_cannot_be_evaluated(tmp_path):
    torch.save(stock()[0].backbone.bottom_up.state_dict(), tmp_path / "backbone.pth")
    with pytest.raises(UserError, match="only a backbone"):
        start(config(), tmp_path / "backbone.pth", to_train=False)


@pytest.mark.parametrize("suffix", [".pkl", ".pth", ".safetensors"])
@pytest.mark.parametrize("contents", [b"", b"<html>Not found</html>", b"\x80\x02h\x07."])
def test_a_damaged_file_is_named(tmp_path, suffix, contents):
    (tmp_path / f"model{suffix}").write_bytes(contents)
    with pytest.raises(UserError, match=f"model{suffix} is"):
        read_weights(tmp_path / f"model{suffix}")


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_file_runs_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad.pkl").write_bytes(pickle.dumps({"model": {"w": MakesFolder()}}))
    Path("inside_array.pkl").write_bytes(pickle.dumps({"model": {"w": np.array([MakesFolder()])}}))
    torch.save({"model": {"w": MakesFolder()}}, "bad.pth")
    torch.save({"model": {"w": MakesFolder()}}, "old_format.pth", _use_new_zipfile_serialization=False)
    bad_config = config().dump() + "X: !!python/object/apply:os.mkdir [ran]\n"
    save_checkpoint(Path("bad_config.pth"), {"model": {}, "config": bad_config})
    torch.save({"model": {}}, "beside_bad_config.pth")
    Path("config.yaml").write_text(bad_config)
    for file in tmp_path.glob("*.p*"):
        with pytest.raises(UserError, match=r"could run code|not plain YAML"):
            start(config(), file)
    with pytest.raises(UserError, match="plain YAML"):
        load_config("config.yaml")
    assert not Path("ran").exists()
