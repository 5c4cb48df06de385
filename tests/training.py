"""Tiny datasets, and real jobs on them: in this process, or in others that can be signalled and killed."""

import io
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import yaml
from PIL import Image

from ismt.cli.main import main
from ismt.config_files import SHIPPED
from ismt.pseudo_labels.memory import Memory
from ismt.storage.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
# Forked from a process that has done the imports, a job starts at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ismt.engine.job", "torch._dynamo"])
# The least detector. Its threshold is so low that it has pseudo labels from the start.
TINY = {
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.OUT_FEATURES": ["res3", "res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res3", "res4", "res5"],
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[16, 24]],
    "MODEL.RPN.IN_FEATURES": ["p3"],
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 16,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 32,
    "MODEL.ROI_HEADS.IN_FEATURES": ["p3"],
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "INPUT.MIN_SIZE_TRAIN": [48],
    "INPUT.MAX_SIZE_TRAIN": 64,
    "INPUT.MIN_SIZE_TEST": 48,
    "INPUT.MAX_SIZE_TEST": 64,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.UNLABELED_IMS_PER_BATCH": 2,
    "TEST.IMS_PER_BATCH": 2,
    "ISMT.SCORE_THRESHOLD": 0.1,
}


def pairs(settings):
    return [str(word) for pair in settings.items() for word in pair]


def draw(path, seed, size=(64, 48)):
    """A picture of one box, which is red for class 0 and green for class 1. Returns its corners and class."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 60, (size[1], size[0], 3), np.uint8)
    x, y, side = rng.integers([2, 2, 16], [20, 20, 26]).tolist()
    pixels[y : y + side, x : x + side, seed % 2] = 250
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return [x, y, x + side, y + side], seed % 2


def write_coco(path, seeds, images=None, classes=("red", "green")):
    content = {"images": [], "annotations": [], "categories": [{"id": i + 1, "name": n} for i, n in enumerate(classes)]}
    for seed in seeds:
        (x, y, right, bottom), kind = draw((images or path.parent) / f"{seed}.jpg", seed)
        content["images"].append({"id": seed, "file_name": f"{seed}.jpg", "width": 64, "height": 48})
        box = {"bbox": [x, y, right - x, bottom - y], "category_id": kind + 1, "iscrowd": 0}
        content["annotations"].append({"id": seed + 1, "image_id": seed, **box})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def edit_boxes(path, **changes):
    content = json.loads(path.read_text())
    content["annotations"] = [box | changes for box in content["annotations"]]
    path.write_text(json.dumps(content))


def write_project(folder):
    """3 labeled wide images, 5 unlabeled ones of both shapes, 4 to test on, and a config of 4 + 6 steps."""
    for seed in range(5):
        draw(folder / "unlabeled" / f"{seed}.png", 100 + seed, (48, 64) if seed % 2 else (64, 48))
    settings = TINY | {
        "DATASETS.TRAIN": [str(write_coco(folder / "labeled" / "labels.json", range(3)))],
        "DATASETS.UNLABELED": [str(folder / "unlabeled")],
        "DATASETS.TEST": [str(write_coco(folder / "test" / "labels.json", range(200, 204)))],
        "ISMT.BURN_IN_ITERS": 4,
        "SOLVER.MAX_ITER": 10,
        "SOLVER.CHECKPOINT_PERIOD": 2,
        "TEST.EVAL_PERIOD": 7,
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump({"_BASE_": str(SHIPPED / "small/ismt.yaml"), **settings}))
    return folder / "tiny.yaml"


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def refused(self, *phrases):
        assert self.status == 2, self.err
        assert self.err.count("error:") == 1 and "Traceback" not in self.err, self.err
        assert all(str(phrase) in self.err for phrase in phrases), self.err
        return self


def ismt(*arguments):
    """The command, in this process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            return Ended(main(list(map(str, arguments))), out.getvalue(), err.getvalue())
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def command(config, output, *more):
    return list(map(str, ["train", "--config-file", config, "--output", output, *more]))


def train(config, output, *more):
    return ismt(*command(config, output, *more))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _process(arguments, variables, logs, rank, prepare):
    os.setsid()
    os.environ.update({name: str(value) for name, value in variables.items()})
    for descriptor in (1, 2):
        os.dup2(os.open(logs / str(descriptor), os.O_WRONLY | os.O_APPEND), descriptor)
    if prepare:
        prepare(rank)
    sys.exit(main(arguments))


class Job:
    """Processes started as torchrun starts them, or one for each list in a tuple. Each first calls `prepare(rank)`."""

    def __init__(self, arguments, processes=1, prepare=None):
        self._logs = tempfile.TemporaryDirectory()
        logs = Path(self._logs.name)
        for descriptor in "12":
            (logs / descriptor).touch()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": processes}
        each = [(arguments, shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in range(processes)]
        if isinstance(arguments, tuple):
            each = [(own, {}) for own in arguments]
        self.ranks = [CONTEXT.Process(target=_process, args=(*own, logs, i, prepare)) for i, own in enumerate(each)]
        for rank in self.ranks:
            rank.start()

    def wait(self):
        """The first process's status, and what all have written. A minute without an end is a hang."""
        for rank in self.ranks:
            rank.join(60)
        self.statuses = [rank.exitcode for rank in self.ranks]
        self.kill()
        with self._logs as logs:
            ended = Ended(self.statuses[0], Path(logs, "1").read_text(), Path(logs, "2").read_text())
        assert None not in self.statuses, f"The job hangs: {ended}"
        return ended

    def kill(self):
        for rank in self.ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)


@contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, start_new_session=True, **pipes) as job:
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def ended(job):
    """Its pipes close only when every process and worker of the job has gone."""
    out, err = job.communicate(timeout=120)
    return Ended(job.returncode, out, err)


def before_step(action, patch=setattr):
    """Call `action(trainer)` before each step from now on."""
    from ismt.engine.trainer import Trainer

    step = Trainer.run_step
    patch(Trainer, "run_step", lambda trainer: (action(trainer), step(trainer)))


def bits(state):
    return {name: value.numpy().tobytes() for name, value in state.items()}


def weights(path):
    return bits(torch.load(path / "model_final.pth" if path.is_dir() else path)["model"])


def labels(run):
    with closing(Memory.open(RunFolder(run).snapshots()[0] if run.is_dir() else run)) as memory:
        return {entry.name: [rows.tolist() for rows in entry.labels] for entry in memory}


def results(run):
    return json.loads((run / "results.json").read_text())


def lines(run):
    return [json.loads(line) for line in (run / "metrics.json").read_text().splitlines()]


def outcome(run):
    """What an undisturbed run and a resumed one share."""
    evaluations = [(line["iteration"], line["bbox/AP"]) for line in lines(run) if "bbox/AP" in line]
    return weights(run), weights(run / "model_best.pth"), labels(run), results(run), evaluations


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
