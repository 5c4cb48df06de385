"""Jobs of two processes, on gloo over loopback."""

import math
import os
import resource
import shutil
import signal
import time
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import torch

from ismt.engine.labelling import PseudoLabeler
from ismt.engine.trainer import Trainer
from ismt.storage.run_folder import RunFolder
from tests.training import (
    Job,
    before_step,
    bits,
    command,
    ended,
    free_port,
    labels,
    lines,
    outcome,
    results,
    started,
    train,
    weights,
    write_coco,
    write_project,
)

ENDLESS = ["SOLVER.MAX_ITER", 100_000, "SOLVER.CHECKPOINT_PERIOD", 0, "TEST.EVAL_PERIOD", 0]


@pytest.fixture(scope="module")
def pair_run(tiny_config, tmp_path_factory):
    """The undisturbed run on two processes, started by torchrun itself."""
    folder = tmp_path_factory.mktemp("pair") / "run"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with started(
        *torchrun, f"--master-port={free_port()}", "-m", "ismt.cli.main", *command(tiny_config, folder)
    ) as job:
        assert "with 2 processes" in ended(job).succeeded().out
    return folder


@contextmanager
def self_training(config, folder):
    """A job of `train_net.py --num-gpus 2` with loader workers, once it is past the burn-in."""
    arguments = command(config, folder, "--num-gpus", 2, "DATALOADER.NUM_WORKERS", 1, *ENDLESS)
    with started("train_net.py", *arguments[1:]) as job:
        assert any("self-training" in line for line in job.stdout), job.stderr.read()
        yield job


def test_two_machines_give_what_torchrun_gives(tiny_config, tiny_run, pair_run, tmp_path):
    flags = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}"]
    job = Job(tuple(command(tiny_config, tmp_path, *flags, "--machine-rank", rank) for rank in (0, 1)))
    job.wait().succeeded()
    assert job.statuses == [0, 0] and outcome(tmp_path) == outcome(pair_run)
    assert labels(tmp_path).keys() == labels(tiny_run).keys()


def test_eval_only_on_two_processes_equals_one(tiny_config, tiny_run, tmp_path):
    Job(command(tiny_config, tmp_path, "--eval-only", "--weights", tiny_run), 2).wait().succeeded()
    assert results(tmp_path)["final"]["AP"] == results(tiny_run)["final"]["AP"]


def test_two_processes_draw_the_fold_that_one_does(tiny_config, tmp_path):
    data = write_coco(tmp_path / "data/labels.json", range(10, 20))
    fold = ["--labeled", data, "SEED", -1, "DATASETS.LABELED_PERCENT", 50, "SOLVER.MAX_ITER", 4]
    Job(command(tiny_config, tmp_path / "two", *fold), 2, partial(note_labeled, tmp_path)).wait().succeeded()
    train(tiny_config, tmp_path / "one", *fold, "ISMT.SUPERVISED_TWIN", True).succeeded()
    listed = (tmp_path / "one/labeled_images.txt").read_text().split()
    assert [(tmp_path / f"rank-{rank}").read_text().split() for rank in (0, 1)] == [listed, listed]


def note_labeled(folder, rank):
    from ismt.engine import run

    describe = run.describe

    def noting(splits):
        (folder / f"rank-{rank}").write_text(" ".join(record["name"] for record in splits.labeled))
        return describe(splits)

    run.describe = noting


def signal_group(rank):
    before_step(lambda trainer: trainer.iter == 5 and os.killpg(0, signal.SIGTERM))


def test_sigterm_to_every_process_and_worker_saves(tiny_config, tmp_path):
    job = Job(command(tiny_config, tmp_path, "DATALOADER.NUM_WORKERS", 2), 2, signal_group)
    assert "Traceback" not in job.wait().err
    assert job.statuses == [75, 75] and RunFolder(tmp_path).steps() == [6, 4]


def test_ctrl_c_saves(tiny_config, tmp_path):
    with self_training(tiny_config, tmp_path) as job:
        os.killpg(job.pid, signal.SIGINT)
        status, _, err = ended(job)
    step = RunFolder(tmp_path).steps()[0]
    assert status == 75 and err.count(f"Saved step {step}. ") == 1 and "Traceback" not in err, err
    assert step >= 20 and len(labels(tmp_path)) == 5 and lines(tmp_path)[-1]["iteration"] == step - 1


def test_a_killed_rank_ends_the_job(tiny_config, tmp_path):
    with self_training(tiny_config, tmp_path) as job:
        ranks = [child for child in psutil.Process(job.pid).children() if child.children()]
        ranks[-1].kill()
        _, err = job.communicate(timeout=60)
    assert job.returncode == 2 and "SIGKILL" in err and "Traceback" not in err, err


def die(rank):
    before_step(lambda trainer: rank and trainer.iter == 6 and (time.sleep(1), signal.raise_signal(signal.SIGKILL)))


def test_a_killed_rank_is_noticed_with_no_launcher_to_tell(tiny_config, tmp_path):
    """Its loader workers, which hold its sockets, have more batches ready than a pipe takes."""
    job = Job(command(tiny_config, tmp_path, "DATALOADER.NUM_WORKERS", 1, "SOLVER.IMS_PER_BATCH", 16, *ENDLESS), 2, die)
    job.wait().refused("lost touch")


def signal_second(step, rank):
    before_step(lambda trainer: rank and trainer.iter + 1 == step and signal.raise_signal(signal.SIGUSR1))


def test_a_signal_to_one_rank_saves_all_and_any_number_resumes(tiny_config, pair_run, tmp_path):
    job = Job(command(tiny_config, tmp_path / "two"), 2, partial(signal_second, 6))
    job.wait()
    assert job.statuses == [75, 75] and RunFolder(tmp_path / "two").steps() == [6, 4]
    saved = labels(tmp_path / "two")
    shutil.copytree(tmp_path / "two", tmp_path / "one")

    Job(command(tiny_config, tmp_path / "two", "--resume"), 2).wait().succeeded()
    assert outcome(tmp_path / "two") == outcome(pair_run)

    assert "Filling" not in train(tiny_config, tmp_path / "one", "--resume", "SOLVER.MAX_ITER", 7).succeeded().err
    now = labels(tmp_path / "one")
    assert len(now) == 5 and sum(now[name] == rows for name, rows in saved.items()) >= 3  # one step sees two


def check_threads_on_leaving(rank):
    signal_second(2, rank)
    before, leave = psutil.Process().num_threads(), torch.distributed.destroy_process_group

    def checked():
        leave()
        print("threads left:", psutil.Process().num_threads() - before, flush=True)

    torch.distributed.destroy_process_group = checked


def test_nothing_holds_the_process_group_when_a_job_leaves_it(tiny_config, tmp_path):
    assert Job(command(tiny_config, tmp_path), 2, check_threads_on_leaving).wait().out.count("threads left: 0") == 2


def save_each_rank(folder, rank):
    Trainer.after_train = lambda trainer: torch.save(trainer.model.state_dict(), folder / f"rank-{rank}")


def assert_ranks_agree(folder):
    first, second = (torch.load(folder / f"rank-{rank}") for rank in (0, 1))
    assert bits({k: v for k, v in first.items() if v.is_floating_point()}).items() <= bits(second).items()


def no_boxes_on_first(folder, rank):
    save_each_rank(folder, rank)
    if rank == 0:
        PseudoLabeler._lesson = lambda *_: None


def test_ranks_stay_in_step_without_pseudo_boxes_or_readable_images(tmp_path):
    config = write_project(tmp_path)
    for name in ("unlabeled/0.png", "labeled/1.jpg", "test/200.jpg"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-300])
    passes = ["SOLVER.MICRO_BATCHES", 2, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.UNLABELED_IMS_PER_BATCH", 4]
    job = Job(command(config, tmp_path / "run", *passes), 2, partial(no_boxes_on_first, tmp_path))
    out = job.wait().succeeded().out
    assert "Skipping an image (2 so far)" in out and "Counting every object of a test image as missed" in out
    assert lines(tmp_path / "run")[-1]["loss_unlabeled/cls"] > 0 and len(labels(tmp_path / "run")) == 4
    assert_ranks_agree(tmp_path)


def numbered_detections(rank):
    """Each sighting is one box in a place of its own, so that the memory shows which it has kept."""
    from ismt.engine import labelling

    detect, places = labelling.detect_views, iter(range(rank * 10, 99, 2))

    def numbered(*arguments, **options):
        boxes = (torch.tensor([[x, 0, x + 1, 1, 1, 0.0]]).numpy() for x in places)
        return [seen._replace(per_teacher=[next(boxes)] * 2) for seen in detect(*arguments, **options)]

    labelling.detect_views = numbered


def test_an_image_keeps_every_sighting_of_every_rank_in_one_batch(tiny_config, tmp_path):
    one_image = ["DATASETS.UNLABELED", tmp_path / "list.txt", "SOLVER.UNLABELED_IMS_PER_BATCH", 4]
    (tmp_path / "list.txt").write_text(str(tiny_config.parent / "unlabeled/0.png"))
    arguments = command(tiny_config, tmp_path / "run", *one_image, "SOLVER.MAX_ITER", 6)
    Job(arguments, 2, numbered_detections).wait().succeeded()
    (per_teacher,) = labels(tmp_path / "run").values()
    for rows in per_teacher:
        assert sorted(row[0] for row in rows if row[4] == 1) == [0, 2, 4, 6, 10, 12, 14, 16]


def empty_images_on_second(rank):
    from ismt.engine import labelling

    detect, learn = labelling.detect_views, Trainer.learn
    found = [torch.tensor([[5, 5, 30, 30, 0.2 if rank else 0.9, 0]]).numpy()] * 2
    labelling.detect_views = lambda *args, **keys: [seen._replace(per_teacher=found) for seen in detect(*args, **keys)]

    def reported(trainer, labeled, unlabeled):
        for lesson in unlabeled:
            print(f"rank {rank} learns {lesson and len(lesson.targets)} boxes", flush=True)
        return learn(trainer, labeled, unlabeled)

    Trainer.learn = reported


def test_a_view_with_boxes_on_one_rank_lets_another_rank_teach_background(tiny_config, tmp_path):
    settings = ["ISMT.FUSION", "latest", "ISMT.EMPTY_BELOW", 0.6, "ISMT.BURN_IN_ITERS", 0, "SOLVER.MAX_ITER", 2]
    out = Job(command(tiny_config, tmp_path, *settings), 2, empty_images_on_second).wait().succeeded().out
    assert out.count("rank 0 learns 1 boxes") == out.count("rank 1 learns 0 boxes") == 2


def nan_on_second(folder, rank):
    save_each_rank(folder, rank)
    learn = Trainer.learn

    def poisoned(trainer, labeled, unlabeled):
        if rank and trainer.iter == 6:
            labeled = [lesson._replace(image=lesson.image * math.nan) for lesson in labeled]
        return learn(trainer, labeled, unlabeled)

    Trainer.learn = poisoned


def test_nan_on_one_rank_is_skipped_on_all_and_touches_nothing(tiny_config, tmp_path):
    folder = RunFolder(tmp_path / "run")
    arguments = command(tiny_config, folder.path, "SOLVER.MAX_ITER", 7, "SOLVER.CHECKPOINT_PERIOD", 6)
    assert "Skipped step 6" in Job(arguments, 2, partial(nan_on_second, tmp_path)).wait().succeeded().out
    before, after = weights(folder.checkpoint(6)), weights(folder.checkpoint(7))
    assert [name for name in before if before[name] != after[name] and "num_batches_tracked" not in name] == []
    assert labels(folder.memory(6)) == labels(folder.memory(7))
    assert_ranks_agree(tmp_path)


def fill_first_disk(rank):
    before_step(lambda trainer: trainer.iter == 5 and resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))


def test_a_full_disk_ends_both_processes_with_one_message(tiny_config, tmp_path):
    job = Job(command(tiny_config, tmp_path), 2, fill_first_disk)
    job.wait().refused("The disk is full", "model_0000006.pth")
    assert job.statuses == [2, 2]


def test_bad_input_gives_one_message_from_two_processes(tiny_config, tiny_run, tmp_path):
    cases = {
        "There is no setting": command(tiny_config, tmp_path / "run", "SOLVER.MAXITER", 3),
        "absent.pth": command(tiny_config, tmp_path / "other", "--weights", "absent.pth"),
        "holds an earlier run": command(tiny_config, tiny_run),
        "no unlabeled images": command(tiny_config, tmp_path / "run", "DATASETS.UNLABELED", ""),
    }
    for phrase, job in [(phrase, Job(arguments, 2)) for phrase, arguments in cases.items()]:
        job.wait().refused(phrase)
        assert job.statuses == [2, 2]
    with started(
        "train_net.py", *command(tiny_config, tmp_path, "--num-gpus", 2, "SOLVER.IMS_PER_BATCH", 3)[1:]
    ) as job:
        ended(job).refused("SOLVER.IMS_PER_BATCH (3) does not divide among 2 processes")
