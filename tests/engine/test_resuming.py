"""Stopping and going on, with and without damage or changes in between."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
import torch

from ismt.data import views
from ismt.engine import milestones, scoring
from ismt.engine.labelling import PseudoLabeler
from ismt.storage.run_folder import RunFolder
from tests.training import (
    before_step,
    draw,
    edit_boxes,
    flip_bit,
    ismt,
    labels,
    lines,
    outcome,
    results,
    train,
    weights,
    write_project,
)


@pytest.fixture
def decoded(monkeypatch):
    """The images that have been decoded."""
    paths, read = [], views.read_image
    monkeypatch.setattr(views, "read_image", lambda path, *size: paths.append(path) or read(path, *size))
    return paths


def signal_in(patch, owner, name, number=signal.SIGTERM):
    work = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: (signal.raise_signal(number), work(*arguments))[1])


@pytest.mark.parametrize(
    ("step", "number"), [(1, signal.SIGINT), (4, signal.SIGUSR1), (5, signal.SIGTERM), (7, signal.SIGINT), (10, 15)]
)
def test_a_signalled_run_saves_and_resumes_exactly(tiny_config, tiny_run, tmp_path, monkeypatch, step, number):
    with monkeypatch.context() as patch:
        before_step(lambda trainer: trainer.iter + 1 == step and signal.raise_signal(number), patch.setattr)
        ended = train(tiny_config, tmp_path, "--resume")
    assert ended.status == 75 and f"Saved step {step}. To go on, add: --resume --output {tmp_path}" in ended.err
    train(tiny_config, tmp_path, "--resume").succeeded()
    assert outcome(tmp_path) == outcome(tiny_run)
    assert any(line["iteration"] == 9 and "total_loss" in line for line in lines(tmp_path))


def test_a_half_filled_memory_is_continued(tiny_config, tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        signal_in(patch, PseudoLabeler, "_remember")
        assert train(tiny_config, tmp_path).status == 75
    assert len(labels(tmp_path)) == 2
    assert "| 2/5 " in train(tiny_config, tmp_path, "--resume").succeeded().err
    assert outcome(tmp_path) == outcome(tiny_run)


def test_an_export_says_that_added_images_are_still_being_labelled(tiny_config, tiny_run_copy, tmp_path, monkeypatch):
    for seed in range(4):
        draw(tmp_path / f"more/{seed}.png", 300 + seed)
    more = ["DATASETS.UNLABELED", [str(tiny_config.parent / "unlabeled"), str(tmp_path / "more")]]
    signal_in(monkeypatch, PseudoLabeler, "_remember")
    assert train(tiny_config, tiny_run_copy, "--resume", *more, "SOLVER.MAX_ITER", 12).status == 75
    ismt("labels", tiny_run_copy, "--output", tmp_path / "labels.json").succeeded()
    assert "had not been labelled yet" in (tmp_path / "labels.json").read_text()


def test_a_fill_saves_as_it_goes(tiny_config, tmp_path, monkeypatch):
    sizes, remember = [], PseudoLabeler._remember

    def watched(labeler, *arguments):
        sizes.append(len(labels(tmp_path)))
        remember(labeler, *arguments)

    monkeypatch.setattr(milestones, "SECONDS_BETWEEN_FILL_SAVES", 0)
    monkeypatch.setattr(PseudoLabeler, "_remember", watched)
    train(tiny_config, tmp_path, "SOLVER.MAX_ITER", 5).succeeded()
    assert sizes == [0, 0, 2, 2, 4, 5, 5]


def test_a_signal_ends_an_evaluation(tiny_config, tiny_run, tmp_path, monkeypatch):
    signal_in(monkeypatch, scoring, "plan_batches")
    assert train(tiny_config, tmp_path, "--eval-only", "--weights", tiny_run).status == 75
    assert not (tmp_path / "results.json").exists()


def test_resuming_a_finished_run_changes_no_result(tiny_config, tiny_run, tiny_run_copy, decoded):
    (tiny_run_copy / "model_final.pth").unlink()  # as after a kill just before it was written
    with (tiny_run_copy / "metrics.json").open("a") as file:
        file.write('{"iteration": 1')
    train(tiny_config, tiny_run_copy, "--resume").succeeded()
    assert outcome(tiny_run_copy) == outcome(tiny_run) and lines(tiny_run_copy) == lines(tiny_run)
    assert not decoded


def test_resuming_at_step_100000_decodes_no_earlier_image(tiny_config, tiny_run_copy, decoded):
    folder = RunFolder(tiny_run_copy)
    torch.save(torch.load(folder.checkpoint(10)) | {"step": 100_000}, folder.checkpoint(100_000))
    shutil.copy(folder.memory(10), folder.memory(100_000))
    train(tiny_config, tiny_run_copy, "--resume", "SOLVER.MAX_ITER", 100_001).succeeded()
    assert len(decoded) == 2 + 2 + 4  # one step and one evaluation
    assert results(tiny_run_copy)["final"]["iteration"] == 100_001


def truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model_0000010.pth", truncate),
        ("model_0000010.pth", lambda path: flip_bit(path, path.stat().st_size // 2)),
        ("memory_0000010.sqlite", lambda path: path.write_bytes(path.read_bytes().replace(b"3.png", b"7.png"))),
        ("memory_0000010.sqlite", lambda path: path.unlink()),
    ],
)
def test_damage_is_named_and_the_previous_checkpoint_used(tiny_config, tiny_run, tiny_run_copy, name, damage):
    damage(tiny_run_copy / name)
    train(tiny_config, tiny_run_copy, "--resume").succeeded()
    log = (tiny_run_copy / "log.txt").read_text()
    assert f"{name} is " in log and f"Resuming from {tiny_run_copy / 'model_0000008.pth'}" in log
    assert outcome(tiny_run_copy) == outcome(tiny_run)
    assert (tiny_run_copy / "model_0000010.pth.damaged").exists()


def test_with_no_sound_checkpoint_the_run_is_left_alone(tiny_config, tiny_run, tiny_run_copy):
    for path in tiny_run_copy.glob("model_0*.pth"):
        truncate(path)
    train(tiny_config, tiny_run_copy, "--resume").refused("no sound checkpoint")
    assert outcome(tiny_run_copy) == outcome(tiny_run)


def test_a_snapshot_without_any_checkpoint_resumes_from_step_0(tiny_config, tiny_run, tmp_path):
    shutil.copy(tiny_run / "memory_0000010.sqlite", tmp_path / "memory_0000004.sqlite")
    (tmp_path / ".model_0000003.pth.partial").write_text("torn")
    train(tiny_config, tmp_path, "--resume").succeeded()
    assert outcome(tmp_path) == outcome(tiny_run) and not list(tmp_path.glob(".*.partial"))


def test_newer_formats_and_foreign_checkpoints_are_refused(tiny_config, tiny_run_copy):
    folder = RunFolder(tiny_run_copy)
    with closing(sqlite3.connect(folder.memory(10))) as db:
        db.execute("PRAGMA user_version = 2")
    train(tiny_config, folder.path, "--resume").refused(folder.memory(10), "format version 2", "Upgrade")
    torch.save({"format_version": 2}, folder.checkpoint(10))
    train(tiny_config, folder.path, "--resume").refused(folder.checkpoint(10), "format version 2", "Upgrade")
    torch.save({"model": {}, "iteration": 9}, folder.checkpoint(10))
    train(tiny_config, folder.path, "--resume").refused(folder.checkpoint(10), "not a checkpoint that ISMT")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ISMT.HEADS", "FCROIHeads"),
        ("ISMT.FUSION", "average"),
        ("ISMT.BURN_IN_ITERS", 6),
        ("MODEL.FPN.OUT_CHANNELS", 64),
        ("SOLVER.OPTIMIZER", "SGD"),
        ("SOLVER.MAX_ITER", 9),
    ],
)
def test_a_conflicting_setting_is_named(tiny_config, tiny_run, tiny_run_copy, key, value):
    train(tiny_config, tiny_run_copy, "--resume", key, value).refused("Cannot resume", key)
    assert (tiny_run_copy / "config.yaml").read_text() == (tiny_run / "config.yaml").read_text()


def test_other_settings_may_change_and_each_parameter_keeps_its_moments(tiny_config, tiny_run, tiny_run_copy):
    changed = ["SOLVER.MAX_ITER", 11, "SOLVER.WEIGHT_DECAY_BIAS", 0.01, "SOLVER.BIAS_LR_FACTOR", 2, "ISMT.BOX_RATE", 1]
    ended = train(tiny_config, tiny_run_copy, "--resume", *changed).succeeded()
    assert "SOLVER.MAX_ITER 11; it was 10" in ended.out
    assert results(tiny_run_copy)["final"]["iteration"] == 11 and weights(tiny_run_copy) != weights(tiny_run)
    before, after = (torch.load(RunFolder(tiny_run_copy).checkpoint(step))["solver"]["moments"] for step in (10, 11))
    for name, moments in before.items():
        assert (after[name]["exp_avg_sq"] >= 0.998 * moments["exp_avg_sq"]).all()


def test_a_lengthened_run_has_no_final_model_until_its_new_end(tiny_config, tiny_run_copy, monkeypatch):
    before_step(lambda trainer: signal.raise_signal(signal.SIGTERM), monkeypatch.setattr)
    assert train(tiny_config, tiny_run_copy, "--resume", "SOLVER.MAX_ITER", 20).status == 75
    assert "final" not in results(tiny_run_copy) and not (tiny_run_copy / "model_final.pth").exists()


def test_data_may_move_and_unlabeled_images_may_change_but_labels_may_not(tiny_run, tiny_run_copy, tmp_path):
    config, longer = write_project(tmp_path), ["--resume", "SOLVER.MAX_ITER", 11]
    (tmp_path / "unlabeled/0.png").unlink()
    draw(tmp_path / "unlabeled/new.png", 7)
    draw(tmp_path / "unlabeled/1.png", 8, (80, 48))
    assert "unlabeled images have changed" in train(config, tiny_run_copy, *longer).succeeded().out
    kept = labels(tiny_run_copy / "memory_0000010.sqlite")
    before = {name: rows for name, rows in labels(tiny_run).items() if name != "0.png"}
    assert kept.pop("new.png") and kept.pop("1.png") != before.pop("1.png") and kept == before

    for kind in ("test", "labeled"):
        edit_boxes(tmp_path / kind / "labels.json", bbox=[1, 1, 20, 20])
        train(config, tiny_run_copy, *longer).refused(f"the {kind} images or their labels have changed")


def test_labels_outlast_reordered_sets_and_an_images_absence(tiny_run, tiny_run_copy, tmp_path):
    config, away = write_project(tmp_path), tmp_path / "away.png"
    draw(tmp_path / "more/new.png", 7)
    sets = ["--resume", "--unlabeled", tmp_path / "more", "--unlabeled", tmp_path / "unlabeled"]
    (tmp_path / "unlabeled/0.png").rename(away)
    train(config, tiny_run_copy, *sets, "SOLVER.MAX_ITER", 11).succeeded()
    before = labels(tiny_run)
    gone, refilled = before.pop("0.png"), labels(tiny_run_copy / "memory_0000010.sqlite")
    assert refilled.pop("new.png") and refilled == before
    away.rename(tmp_path / "unlabeled/0.png")
    train(config, tiny_run_copy, *sets, "SOLVER.MAX_ITER", 12).succeeded()
    assert labels(tiny_run_copy / "memory_0000011.sqlite")["0.png"] == gone


def test_a_run_stopped_in_its_last_evaluation_has_no_final_model_yet(tiny_config, tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        before_step(lambda trainer: trainer.iter == 9 and signal.raise_signal(signal.SIGUSR1), patch.setattr)
        assert train(tiny_config, tmp_path).status == 75
    assert not (tmp_path / "model_final.pth").exists()
    train(tiny_config, tmp_path, "--resume").succeeded()
    assert outcome(tmp_path) == outcome(tiny_run)
