"""Divergence, full disks, rival jobs, kills and long runs."""

import gc
import math
import os
import random
import resource
import time
from functools import partial

import psutil
import pytest
import torch

from ismt.config_files import load_config
from ismt.data.loader import TrainingBatches, prefetch
from ismt.data.splits import _pack, load_splits
from ismt.engine.trainer import Trainer
from ismt.pseudo_labels.fusion import MAX_BOXES
from ismt.storage.run_folder import RunFolder
from scripts.soak import soak
from tests.training import Job, before_step, command, labels, outcome, train, weights


def poison(steps, patch=setattr):
    learn = Trainer.learn

    def poisoned(trainer, labeled, unlabeled):
        if trainer.iter in steps:
            labeled = [lesson._replace(image=lesson.image * math.nan) for lesson in labeled]
        return learn(trainer, labeled, unlabeled)

    patch(Trainer, "learn", poisoned)


def test_repeated_bad_steps_stop_the_run_and_keep_the_good_checkpoints(tiny_config, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        poison(range(6, 99), patch.setattr)
        train(tiny_config, tmp_path, "SOLVER.MAX_ITER", 20).refused("step 15", "not finite", "SOLVER.BASE_LR")
    assert RunFolder(tmp_path).steps() == [6, 4]
    train(tiny_config, tmp_path, "--resume", "SOLVER.MAX_ITER", 20).succeeded()


def test_a_real_divergence_saves_nothing_that_is_not_finite(tiny_config, tmp_path):
    train(tiny_config, tmp_path, "SOLVER.BASE_LR", 1e30, "SOLVER.CHECKPOINT_PERIOD", 1).refused("finite")
    assert not (tmp_path / "model_burn_in.pth").exists()
    saved = [value for path in tmp_path.glob("*.pth") for value in torch.load(path)["model"].values()]
    assert saved and all(value.isfinite().all() for value in saved)


def fill_disk(step, size, rank):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the console is a file here, and is not meant to fill up

    def limit(trainer):
        if trainer.iter == step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    before_step(limit)


# The first write to fail is a checkpoint, the memory, or a line of the journals.
@pytest.mark.parametrize(("step", "size"), [(5, 100_000), (5, 4000), (0, 250)])
def test_a_full_disk_gives_one_message_and_leaves_the_run_resumable(tiny_config, tiny_run, tmp_path, step, size):
    ended = Job(command(tiny_config, tmp_path), prepare=partial(fill_disk, step, size)).wait()
    ended.refused("The disk is full", "--resume")
    assert not list(tmp_path.glob(".*.partial"))
    assert RunFolder(tmp_path).steps() == ([4, 2] if step else [])
    train(tiny_config, tmp_path, "--resume").succeeded()
    assert outcome(tmp_path) == outcome(tiny_run)


def stall(marker, rank):
    before_step(lambda trainer: trainer.iter == 5 and (marker.touch(), time.sleep(600)))


def test_a_second_job_is_refused_but_a_dead_one_does_not_block(tiny_config, tiny_run, tmp_path):
    marker, run = tmp_path / "stalled", tmp_path / "run"
    job = Job(command(tiny_config, run, "DATALOADER.NUM_WORKERS", 1), prepare=partial(stall, marker))
    try:
        while not marker.exists() and job.ranks[0].is_alive():
            time.sleep(0.05)
        train(tiny_config, run, "--resume").refused("Another job is running")
    finally:
        job.kill()
    job.wait()
    train(tiny_config, run, "--resume").succeeded()
    assert weights(run) == weights(tiny_run)


@pytest.mark.parametrize(("recipe", "processes"), [("paper", 1), ("plus", 2)])
def test_killed_runs_end_as_undisturbed_ones(tiny_config, tmp_path, recipe, processes):
    data = tiny_config.parent
    sets = {"TRAIN": "labeled/labels.json", "UNLABELED": "unlabeled", "TEST": "test/labels.json"}
    settings = [word for key, name in sets.items() for word in (f"DATASETS.{key}", str(data / name))]
    landed, differences = soak(tmp_path, recipe, processes, 3, random.Random(0), settings)
    assert landed.total() == 3 and differences == []


def test_loader_workers_share_100000_records(tiny_config, tmp_path):
    cfg = load_config(tiny_config, ["ISMT.BURN_IN_ITERS", "0"])
    splits = load_splits(cfg)
    records = _pack([splits.unlabeled[0] | {"name": f"{i:0500d}"} for i in range(100_000)])

    class Reader(TrainingBatches):
        def __getitem__(self, step):
            super().__getitem__(step)
            before = psutil.Process().memory_full_info().uss
            assert sum(len(record["name"]) for record in records) == 50_000_000
            return psutil.Process().memory_full_info().uss - before

    assert max(prefetch(Reader(cfg, splits.labeled, records), range(2), workers=2)) < 5 * 2**20


def test_ram_and_the_memory_level_off(tiny_config, tmp_path, monkeypatch):
    marks = {}

    def measure(trainer):
        if trainer.iter in (60, 119):
            gc.collect()
            snapshot = RunFolder(tmp_path).memory(RunFolder(tmp_path).steps()[0])
            marks[trainer.iter] = psutil.Process().memory_info().rss, len(gc.get_objects()), snapshot.stat().st_size

    before_step(measure, monkeypatch.setattr)
    periods = ["TEST.EVAL_PERIOD", 10, "SOLVER.CHECKPOINT_PERIOD", 20, "DATALOADER.NUM_WORKERS", 2]
    train(tiny_config, tmp_path, "SOLVER.MAX_ITER", 120, "ISMT.SCORE_THRESHOLD", 0.01, *periods).succeeded()
    ram, objects, store = (late - early for early, late in zip(marks[60], marks[119], strict=True))
    assert ram < 20 * 2**20 and objects < 300 and store <= 2 * 4096
    assert max(len(rows) for per_teacher in labels(tmp_path).values() for rows in per_teacher) <= MAX_BOXES
