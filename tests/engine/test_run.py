"""Whole runs on one process, through the command."""

import json
import math
import shutil

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ismt.engine import milestones, progress
from ismt.modeling.meta_arch import InteractiveRCNN
from tests.training import (
    before_step,
    contents,
    draw,
    ismt,
    labels,
    lines,
    outcome,
    results,
    train,
    weights,
    write_coco,
    write_project,
)


def test_a_run_leaves_its_files(tiny_run):
    names = {path.name for path in tiny_run.iterdir() if not path.name.startswith("events.")}
    assert names == {
        *(".lock", "config.yaml", "run.json", "labeled_images.txt", "log.txt", "metrics.json", "results.json"),
        *("pseudo_label_history.jsonl", "inference", "report.html"),
        *("model_burn_in.pth", "model_best.pth", "model_final.pth"),
        *("model_0000008.pth", "memory_0000008.sqlite", "model_0000010.pth", "memory_0000010.sqlite"),
    }
    assert {name: results(tiny_run)[name]["iteration"] for name in ("burn_in", "final")} == {"burn_in": 4, "final": 10}
    assert [line["iteration"] for line in lines(tiny_run) if "bbox/AP" in line] == [3, 6, 9]
    last = lines(tiny_run)[-1]
    assert last["pseudo_boxes_per_image"] > 0 and last["loss_unlabeled/cls"] > 0 and last["time"] > 0
    assert "3 labeled, 5 unlabeled and 4 test images" in (tiny_run / "log.txt").read_text()


def test_checkpoints_have_the_documented_keys(tiny_run):
    model = {"format_version", "model", "config", "step", "iteration", "data_digest", "results"}
    assert set(torch.load(tiny_run / "model_final.pth")) == model
    assert set(torch.load(tiny_run / "model_burn_in.pth")) == {*model, "solver"}
    assert set(torch.load(tiny_run / "model_0000010.pth")) == {*model, "solver", "has_memory"}


def test_tensorboard_reads_what_metrics_json_holds(tiny_run):
    events = EventAccumulator(str(tiny_run)).Reload().Scalars("total_loss")
    expected = [(line["iteration"], pytest.approx(line["total_loss"])) for line in lines(tiny_run)]
    assert [(event.step, event.value) for event in events] == expected


def test_each_later_step_has_both_kinds_and_every_image_is_visited(tiny_config, tmp_path, monkeypatch):
    batches = []

    def record(trainer):
        if trainer.iter == 0:
            trainer.batches = (batches.append(batch) or batch for batch in trainer.batches)

    before_step(record, monkeypatch.setattr)
    train(tiny_config, tmp_path, "SOLVER.IMS_PER_BATCH", 1, "SOLVER.UNLABELED_IMS_PER_BATCH", 1).succeeded()
    assert [(len(batch.labeled), len(batch.unlabeled)) for batch in batches] == [(1, 0)] * 4 + [(1, 1)] * 6
    assert sorted(batch.unlabeled[0].position for batch in batches[4:9]) == [0, 1, 2, 3, 4]


def test_a_teacher_keeps_nothing_of_its_random_start(tiny_config, tmp_path):
    train(tiny_config, tmp_path, "SOLVER.MAX_ITER", 1, "ISMT.BURN_IN_ITERS", 1).succeeded()
    saved = weights(tmp_path / "model_burn_in.pth")
    teachers = [name for name in saved if name.startswith("teacher.")]
    assert teachers and all(saved[name] == saved[name.removeprefix("teacher.")] for name in teachers)


def test_the_switch_of_stage_does_not_move_ap(tiny_config, tiny_run, tmp_path):
    still = ["SOLVER.BASE_LR", 0, "SOLVER.MAX_ITER", 5, "ISMT.EMA_WHOLE_MODEL", True, "ISMT.EMA_DECAY", 1]
    train(tiny_config, tmp_path, "--weights", tiny_run / "model_burn_in.pth", *still).succeeded()
    assert results(tmp_path)["final"]["AP"] == results(tiny_run)["burn_in"]["AP"]


def test_the_best_model_outlives_its_checkpoint_and_a_fall_is_told(tiny_config, tiny_run, tmp_path, monkeypatch):
    falling = iter([30.0, 20.0, 10.0])
    monkeypatch.setattr(milestones, "score", lambda *_: dict.fromkeys(["AP", "AP50"], next(falling)))
    ended = train(tiny_config, tmp_path).succeeded()
    assert not (tmp_path / "model_0000004.pth").exists()
    assert weights(tmp_path / "model_best.pth") == weights(tiny_run / "model_burn_in.pth")
    assert "AP has fallen from 30.0 after burn-in to 10.0" in ended.out
    assert "model_best.pth, from step 4, did better" in ended.out


def test_no_pseudo_boxes_gives_finite_losses_and_a_warning_with_the_top_score(tiny_config, tmp_path, monkeypatch):
    checks, findings = [], progress.findings
    monkeypatch.setattr(progress, "findings", lambda folder: checks.append(lines(folder)[-1]) or findings(folder))
    monkeypatch.setattr(progress, "WARNINGS_AFTER", 24)
    train(tiny_config, tmp_path, "ISMT.SCORE_THRESHOLD", 1, "SOLVER.MAX_ITER", 42).succeeded()
    assert all(math.isfinite(line["total_loss"]) for line in lines(tmp_path))
    assert [line["iteration"] for line in checks] == [27]
    log = (tmp_path / "log.txt").read_text()
    assert log.count("Warning: The pseudo labels have dried up") == 1 and "top score is 0." in log


def test_unreadable_unlabeled_images_are_skipped_and_counted(tmp_path):
    config = write_project(tmp_path)
    (tmp_path / "unlabeled/0.png").write_bytes((tmp_path / "unlabeled/0.png").read_bytes()[:200])
    (tmp_path / "unlabeled/1.png").write_bytes(b"")
    ended = train(config, tmp_path / "run").succeeded()
    assert "Skipped 1 unreadable" in ended.out and "0.png" in ended.out and "1.png" in ended.out
    assert sorted(labels(tmp_path / "run")) == ["2.png", "3.png", "4.png"]


def test_a_new_run_never_touches_an_earlier_one(tiny_config, tiny_run_copy):
    before = contents(tiny_run_copy)
    train(tiny_config, tiny_run_copy).refused("holds an earlier run", "--resume")
    assert contents(tiny_run_copy) == before


def test_the_quickstart_runs_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    quick = ["train", "--config-file", "configs/quickstart.yaml", "SOLVER.MAX_ITER", 1, "ISMT.BURN_IN_ITERS", 1]
    ismt(*quick, "DATASETS.TEST", "").succeeded()
    before = contents(tmp_path / "output/quickstart")
    ismt(*quick, "DATASETS.TEST", "").succeeded()
    assert contents(tmp_path / "output/quickstart") == before
    assert weights(tmp_path / "output/quickstart-2") == weights(tmp_path / "output/quickstart")


def test_a_run_that_dies_before_saving_does_not_block_its_command(tiny_config, tiny_run, tmp_path, monkeypatch):
    train(tiny_config, tmp_path, "--weights", tmp_path / "absent.pth").refused("absent.pth")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_step(lambda trainer: 1 / (1 - trainer.iter), patch.setattr)
        train(tiny_config, tmp_path)
    train(tiny_config, tmp_path).succeeded()
    assert outcome(tmp_path) == outcome(tiny_run)
    assert [line["iteration"] for line in lines(tmp_path)] == [0, 3, 6, 9]


def test_a_step_too_large_for_memory_shows_before_the_burn_in(tiny_config, tmp_path, monkeypatch):
    forward = InteractiveRCNN.forward

    def two_images_fit(model, lessons):
        if len(lessons) > 2:
            raise torch.OutOfMemoryError
        return forward(model, lessons)

    monkeypatch.setattr(InteractiveRCNN, "forward", two_images_fit)
    assert "burn-in 1/" not in train(tiny_config, tmp_path).refused("SOLVER.MICRO_BATCHES").out
    train(tiny_config, tmp_path, "SOLVER.MICRO_BATCHES", 2).succeeded()


@pytest.mark.parametrize("way", ["config", "folder", "weights"])
def test_eval_only_repeats_the_figure_and_changes_no_file(tiny_config, tiny_run_copy, way):
    run, before = tiny_run_copy, contents(tiny_run_copy)
    arguments = {
        "config": ["--config-file", tiny_config, "MODEL.WEIGHTS", run / "model_final.pth"],
        "folder": [],
        "weights": ["--weights", run],
    }
    ended = ismt("train", "--eval-only", "--output", run, *arguments[way]).succeeded()
    assert "teacher 1 (FCROIHeads)" in ended.out
    assert results(run / "eval-1")["final"] == results(run)["final"] | {"weights": str(run / "model_final.pth")}
    detections = "inference/coco_instances_results.json"
    assert json.loads((run / "eval-1" / detections).read_text()) == json.loads((run / detections).read_text()) != []
    assert {path: value for path, value in contents(run).items() if run / "eval-1" not in path.parents} == before


def test_hidden_labels_change_no_weight_and_the_fold_is_listed(tiny_config, tmp_path):
    data = write_coco(tmp_path / "data/labels.json", range(10, 60))
    fold = ["--labeled", data, "DATASETS.UNLABELED", "", "DATASETS.LABELED_PERCENT", 26]
    train(tiny_config, tmp_path / "first", *fold).succeeded()
    listed = (tmp_path / "first/labeled_images.txt").read_text().split()
    assert (len(listed), len(labels(tmp_path / "first"))) == (12, 38)

    content = json.loads(data.read_text())
    for box in content["annotations"]:
        if f"{box['image_id']}.jpg" not in listed:
            box |= {"bbox": [30, 1, 30, 40], "category_id": 1}
    data.write_text(json.dumps(content))
    train(tiny_config, tmp_path / "second", *fold).succeeded()
    assert outcome(tmp_path / "second") == outcome(tmp_path / "first")
    assert "pseudo/recall-green" in lines(tmp_path / "first")[-1].keys() - lines(tmp_path / "second")[-1].keys()

    train(tiny_config, tmp_path / "baseline", *fold, "ISMT.SUPERVISED_TWIN", True).succeeded()
    assert (tmp_path / "baseline/labeled_images.txt").read_text().split() == listed


@pytest.mark.parametrize("change", [[], ["ISMT.EMA_DECAY", 0.999, "ISMT.FUSION", "average"]])
def test_sharing_a_burn_in_equals_doing_it(tiny_config, tiny_run, tmp_path, change):
    shared = shutil.copy(tiny_run / "model_burn_in.pth", tmp_path)
    ended = train(tiny_config, tmp_path / "shared", "--weights", shared, *change).succeeded()
    train(tiny_config, tmp_path / "own", *change).succeeded()
    assert "burn-in 1/" not in ended.out
    assert outcome(tmp_path / "shared") == outcome(tmp_path / "own")


def test_a_burn_in_of_other_labels_is_only_starting_weights(tiny_config, tiny_run, tmp_path):
    other = ["--labeled", write_coco(tmp_path / "data/labels.json", range(10, 13))]
    ended = train(tiny_config, tmp_path / "run", "--weights", tiny_run / "model_burn_in.pth", *other).succeeded()
    assert "Starting at step 0" in ended.out and "burn-in 1/" in ended.out


def test_twin_equals_a_supervised_run_and_is_compared(tiny_config, tiny_run, tmp_path):
    ended = train(tiny_config, tmp_path / "both", "--twin").succeeded()
    train(tiny_config, tmp_path / "alone", "ISMT.SUPERVISED_TWIN", True).succeeded()
    assert weights(tmp_path / "both") == weights(tiny_run) != weights(tmp_path / "alone")
    assert weights(tmp_path / "both/twin") == weights(tmp_path / "alone")
    assert "twin" in ended.out.partition("Training is done.")[2]
    assert not list(tmp_path.glob("both/twin/memory_*"))


@pytest.mark.parametrize(("burn_in", "tests"), [(0, []), (3, []), (1, ["DATASETS.TEST", ""])])
def test_a_stage_or_the_test_set_may_be_left_out(tiny_config, tmp_path, burn_in, tests):
    short = ["ISMT.BURN_IN_ITERS", burn_in, "SOLVER.MAX_ITER", 3, *tests]
    train(tiny_config, tmp_path, *short).succeeded()
    assert torch.load(tmp_path / "model_burn_in.pth")["step"] == burn_in
    assert torch.load(tmp_path / "model_final.pth")["step"] == 3
    assert (results(tmp_path) == {}) == bool(tests)


def test_a_random_seed_is_recorded_and_kept_on_resume(tiny_config, tmp_path):
    def seed(folder, *flags):
        train(tiny_config, tmp_path / folder, *flags, "SEED", -1, "SOLVER.MAX_ITER", 4).succeeded()
        return yaml.safe_load((tmp_path / folder / "config.yaml").read_text())["SEED"]

    assert seed("first") == seed("first", "--resume") != seed("second")


def test_a_file_name_that_is_not_utf8_reaches_the_memory(tmp_path):
    config = write_project(tmp_path)
    draw(tmp_path / "unlabeled/caf\udce9.png", 7)
    train(config, tmp_path / "run").succeeded()
    assert r"caf\udce9.png" in labels(tmp_path / "run")
