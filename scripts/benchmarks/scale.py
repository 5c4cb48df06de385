"""What must not grow with the data: the memory's cost, and the wait and RAM before the first step. Linux only."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from ismt.config_files import load_config
from ismt.pseudo_labels.curator import Curator
from ismt.pseudo_labels.fusion import union
from ismt.pseudo_labels.memory import Entry, Memory
from scripts.benchmarks.timing import seconds


def megabytes(process: int | str) -> float:
    """The RAM of a process and its children, with shared pages counted once."""
    folder = Path("/proc", str(process))
    own = next(int(line.split()[1]) for line in (folder / "smaps_rollup").open() if line.startswith("Pss:")) / 1024
    return own + sum(megabytes(child) for task in folder.glob("task/*/children") for child in task.read_text().split())


def memory_step(config: str, images: int, scratch: Path) -> tuple[float, float]:
    """The time to read, fuse, select and write four images' labels, and the RAM that the store has added.

    The teachers find eight sure boxes and sixteen doubtful ones in each image.
    """
    cfg, rng, before = load_config(config), np.random.default_rng(0), megabytes("self")
    corners, scores = rng.uniform(0, 200, (24, 2)), np.r_[rng.uniform(0.9, 1, 8), rng.uniform(0.1, 0.3, 16)]
    boxes = np.column_stack([corners, corners + 40, scores, rng.integers(12, size=24)]).astype(np.float32)
    stored = boxes[scores > cfg.ISMT.SCORE_THRESHOLD / 4]

    def entry(i: int, labels: np.ndarray) -> Entry:
        return Entry(f"photos:{i:012d}.jpg", f"{i:012d}.jpg", f"/photos/{i:012d}.jpg", i, 480, 640, [labels, labels])

    def step() -> None:
        sightings = [entry(i, boxes) for i in rng.integers(images, size=4 + round(4 * cfg.INPUT.MIXUP)).tolist()]
        for sighting in sightings[:4]:  # the others are blended into these
            curator.fuse(sighting)
        for sighting in sightings:
            union(curator.labels(sighting.key), 0.5)
        curator.commit()

    with closing(Memory.create(scratch / "memory.sqlite")) as memory:
        memory.write(entry(i, stored) for i in range(images))
        curator = Curator(cfg, memory, np.ones(12))
        return seconds(step, 1000), megabytes("self") - before


def start_up(annotations: Path, workers: int, output: Path) -> tuple[float, float]:
    """The time from the command to the end of its first step, and its RAM after twenty."""
    command = [sys.executable, str(Path(__file__).parents[2] / "train_net.py"), "--config-file", "small/ismt.yaml"]
    command += ["--labeled", str(annotations), "--output", str(output)]
    command += ["DATASETS.LABELED_PERCENT", "10", "DATALOADER.NUM_WORKERS", str(workers)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        assert job.stdout is not None
        try:
            next(line for line in job.stdout if "burn-in 1/" in line)
            waited = time.perf_counter() - started
            next(line for line in job.stdout if "burn-in 20/" in line)
            return waited, megabytes(job.pid)
        finally:
            job.terminate()
            job.stdout.read()
