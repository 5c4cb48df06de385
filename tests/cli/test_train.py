"""Bad input gives one message, a non-zero status and no training."""

import importlib.util
import subprocess
import sys

import pytest
import torch

from tests.training import ROOT, edit_boxes, ismt, train, write_coco


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["SOLVER.MAXITER", 3], ["no setting SOLVER.MAXITER", "Did you mean SOLVER.MAX_ITER?"]),
        (["SOLVER.MAX_ITER"], ["KEY VALUE pairs"]),
        (["SOLVER.MAX_ITER=3"], ["'SOLVER.MAX_ITER=3' is neither", "SOLVER.MAX_ITER 300"]),
        (["--unlabeled", "my", "photos", "--twin"], ["'photos' is neither", "quotes"]),
        (["SEED", 1, "--resume"], ["--resume must come before"]),
        (["SOLVER.MAX_ITER", "many"], ["SOLVER.MAX_ITER", "'many'"]),
        (["SOLVER.MAX_ITER", 2], ["ISMT.BURN_IN_ITERS (4) is more than"]),
        (["SOLVER.MICRO_BATCHES", 3], ["does not divide", "3 micro-batches"]),
        (["SOLVER.STEPS", "late"], ["SOLVER.STEPS"]),
        (["ISMT.SCORE_THRESHOLD", 90], ["from 0 to 1"]),
        (["ISMT.FUSION", "vote"], ["one of"]),
        (["ISMT.HEADS", "Mine"], ["Mine", "not a registered"]),
        (["MODEL.MASK_ON", True], ["supports only MODEL.MASK_ON False"]),
        (["MODEL.RESNETS.DEPTH", 18], ["MODEL settings", "RES2_OUT_CHANNELS"]),
        (["MODEL.BACKBONE.NAME", "mine"], ["MODEL settings", "mine"]),
        (["MODEL.DEVICE", "tpu"], ["tpu"]),
        (["--labeled", "absent.json"], ["absent.json"]),
        (["--unlabeled", "absent"], ["absent"]),
        (["--weights", "/mnt/disk/absent.pth"], ["absent.pth"]),
        (["DATASETS.TRAIN", ""], ["no labeled set"]),
        (["DATASETS.TRAIN", 2017], ["DATASETS.TRAIN", "quotes"]),
        (["DATASETS.LABELED_PERCENT", 1], ["labeled set is empty"]),
        (["DATASETS.UNLABELED", ""], ["no unlabeled images"]),
        (["--twin", "SOLVER.MAX_ITER", 4], ["--twin"]),
        (["--eval-only"], ["--eval-only needs a trained model"]),
        (["--num-gpus", 0], ["--num-gpus"]),
    ],
)
def test_bad_arguments(tiny_config, tmp_path, arguments, phrases):
    train(tiny_config, tmp_path, *arguments).refused(*phrases)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock", "log.txt"}


def test_bad_data_leaves_no_folder(tiny_config, tmp_path):
    run = tmp_path / "run"
    (tmp_path / "empty").mkdir()
    train(tiny_config, run, "--unlabeled", tmp_path / "empty").refused()
    train(tiny_config, run, "--labeled", write_coco(tmp_path / "none/labels.json", [])).refused("none/labels.json")
    other = write_coco(tmp_path / "other/labels.json", [50, 51], classes=("cat", "dog"))
    train(tiny_config, run, "--test", other).refused("other/labels.json", "cat")
    crowds = write_coco(tmp_path / "crowds/labels.json", [50, 51])
    edit_boxes(crowds, iscrowd=1)
    train(tiny_config, run, "--test", crowds).refused("no box")
    assert not run.exists()


def test_no_data_no_config_and_a_file_as_output(tiny_config, tmp_path):
    ismt("train", "--output", tmp_path).refused("--labeled PATH")
    ismt("train", "--resume", "--output", tmp_path).refused(f"{tmp_path} holds no run to resume")
    train("absent.yaml", tmp_path).refused("no config file absent.yaml")
    train(tiny_config, tiny_config).refused("is a file")


def test_eval_only_needs_a_detector_and_a_test_set(tiny_config, tiny_run, tmp_path):
    run = tmp_path / "run"
    train("small/ismt.yaml", run, "--eval-only").refused("needs a trained model")
    ismt("train", "--eval-only", "--output", run).refused("needs a trained model")
    torch.save({"conv1.weight": torch.zeros(8, 3, 7, 7)}, tmp_path / "imagenet.pth")
    train(tiny_config, run, "--eval-only", "--weights", tmp_path / "imagenet.pth").refused("holds no ROI head")
    train(tiny_config, run, "--eval-only", "--weights", tiny_run, "DATASETS.TEST", "").refused("needs a test set")
    assert not run.exists()


def test_without_detectron2_the_command_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    ismt("train").refused("conda install -c conda-forge detectron2")


def test_help_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "train_net.py", "--help"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--labeled" in done.stdout and not any(name in done.stderr for name in ("torch", "numpy"))
