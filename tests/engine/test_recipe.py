"""Training with no config file."""

import logging
import signal

import pytest
import torch

from ismt.config_files import load_config
from ismt.data.splits import Splits
from ismt.engine.recipe import fit_recipe, micro_batches
from tests.training import TINY, before_step, ismt, outcome, pairs, results, write_coco


def test_flags_alone_train_resume_and_evaluate(tiny_config, tmp_path, monkeypatch):
    write_coco(tmp_path / "data/labels.json", range(10, 22))
    monkeypatch.chdir(tmp_path)
    flags = ["train", "--labeled", "data/labels.json", "--unlabeled", tiny_config.parent / "unlabeled", "--resume"]
    quick = pairs(TINY | {"SOLVER.MAX_ITER": 9})
    out = ismt(*flags, "--output", "whole", *quick).succeeded().out
    assert "3 steps of 2 labeled images, then 6" in out and "held out" in out and "ismt predict whole" in out
    assert "Chose ismt_plus" in (tmp_path / "whole/log.txt").read_text()

    for step, arguments in ((2, [*flags, "--output", "cut", *quick]), (5, [*flags, "--output", "cut", *quick])):
        with monkeypatch.context() as patch:
            before_step(lambda trainer, step=step: trainer.iter == step and signal.raise_signal(15), patch.setattr)
            assert f"Saved step {step + 1}" in ismt(*arguments).err
    monkeypatch.chdir(tmp_path / "data")
    ismt("train", "--resume", "--output", "../cut").succeeded()
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")

    ismt("train", "--eval-only", "--weights", "../cut/model_final.pth", "--output", "scores").succeeded()
    assert results(tmp_path / "data/scores")["final"]["AP"] == results(tmp_path / "whole")["final"]["AP"]


def test_a_run_is_starting_weights_and_a_twin_can_be_added_later(tiny_config, tiny_run, tmp_path):
    data = ["--labeled", write_coco(tmp_path / "data/labels.json", range(10, 22))]
    data += ["--unlabeled", tiny_config.parent / "unlabeled", "--output", tmp_path / "run"]
    quick = pairs(TINY | {"SOLVER.MAX_ITER": 3, "MODEL.WEIGHTS": tiny_run})
    out = ismt("train", *data, *quick).succeeded().out
    assert f"from {tiny_run / 'model_final.pth'}" in out and "--resume --twin" in out
    assert "supervised twin's" in ismt("train", *data, "--resume", "--twin", *quick).succeeded().out


def fitted(images, side, overrides=()):
    record = {"height": 1000, "width": 1000, "annotations": [{"bbox": [0, 0, side, side]}]}
    cfg = load_config("small/ismt_plus.yaml", overrides)
    fit_recipe(cfg, Splits(["a"], [1], [record], [{}] * images, None, [], []), torch.device("cpu"), overrides)
    return cfg


@pytest.mark.parametrize(("images", "steps"), [(10, 1200), (1600, 2400), (100_000, 3600)])
def test_the_schedule_grows_with_the_data(images, steps):
    cfg = fitted(images, 200)
    assert (steps, steps // 3) == (cfg.SOLVER.MAX_ITER, cfg.ISMT.BURN_IN_ITERS)


def test_small_objects_get_larger_images_unless_the_user_says_otherwise():
    assert [fitted(10, side).INPUT.MIN_SIZE_TEST for side in (200, 36, 2)] == [224, 448, 672]
    assert [fitted(10, 2, ["INPUT.MIN_SIZE_TEST", size]).INPUT.MIN_SIZE_TEST for size in ("100", "0")] == [100, 0]


def test_a_supervised_run_is_not_said_to_use_unlabeled_images(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ismt"), "propagate", True)
    caplog.set_level(logging.INFO, "ismt")
    fitted(10, 200, ["ISMT.SUPERVISED_TWIN", "True"])
    assert "8 labeled and 0 unlabeled" in caplog.text


def test_micro_batches_are_the_fewest_that_fit():
    assert [micro_batches(4, 4, gib) for gib in (40, 8, 5, 1)] == [1, 2, 4, 4]
