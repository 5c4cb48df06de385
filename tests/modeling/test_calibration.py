import pytest
import torch

from ismt.config_files import load_config
from ismt.data.loader import PlainBatches
from ismt.data.splits import load_splits
from ismt.modeling.meta_arch import InteractiveRCNN
from tests.training import pairs, train

UNTRAINED = {"SOLVER.BASE_LR": 0, "SOLVER.MAX_ITER": 1, "ISMT.BURN_IN_ITERS": 1, "ISMT.EMA_WHOLE_MODEL": True}
FROZEN = {"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.FPN.CALIBRATE": True}


def trained_from(config, folder, weights):
    """The tested model after a run that starts from these weights and learns nothing."""
    torch.save({"model": weights}, folder / "start.pth")
    train(config, folder / "run", "--weights", folder / "start.pth", *pairs(UNTRAINED | FROZEN)).succeeded()
    model = InteractiveRCNN(load_config(folder / "run/config.yaml"))
    model.load_state_dict(torch.load(folder / "run/model_final.pth")["model"])
    return model.teacher["backbone"]


@pytest.fixture
def weights(tiny_config):
    """A plain Faster R-CNN, but for its heads, whose last stage is far larger than the others."""
    torch.manual_seed(0)
    model = InteractiveRCNN(load_config(tiny_config, pairs(FROZEN)))
    model.backbone.bottom_up.res5[-1].conv3.norm.weight *= 50
    return {name: value for name, value in model.state_dict().items() if "roi_heads" not in name}


def test_a_new_pyramid_gets_every_stage_at_one_scale(tiny_config, tmp_path, weights):
    fpn = trained_from(tiny_config, tmp_path, {name: value for name, value in weights.items() if "bottom_up" in name})
    cfg = load_config(tmp_path / "run/config.yaml")
    images = [view.tensor for view in PlainBatches(cfg, load_splits(cfg).labeled)[range(3)]]
    for stage, features in fpn.bottom_up(InteractiveRCNN(cfg).batch(images)).items():
        outputs = getattr(fpn, f"fpn_lateral{stage[-1]}")(features)
        assert outputs.mean((0, 2, 3)).abs().max() < 1e-2
        assert outputs.std().item() == pytest.approx(0.5, rel=0.2)


def test_a_trained_pyramid_is_left_alone(tiny_config, tmp_path, weights):
    fpn = trained_from(tiny_config, tmp_path, weights)
    assert torch.equal(fpn.fpn_lateral5.weight, weights["backbone.fpn_lateral5.weight"])
