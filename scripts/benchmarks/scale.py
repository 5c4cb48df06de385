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


def memory_step(images: int, scratch: Path) -> tuple[float, float]:
    """The time to read, fuse, select and write four images' labels, and the RAM that the store has added."""
    rng, before = np.random.default_rng(0), megabytes("self")
    corners = rng.uniform(0, 200, (8, 2))
    boxes = np.column_stack([corners, corners + 40, rng.uniform(0.9, 1, 8), rng.integers(12, size=8)]).astype(
        np.float32
    )

    def entry(i: int) -> Entry:
        return Entry(f"photos:{i:012d}.jpg", f"{i:012d}.jpg", f"/photos/{i:012d}.jpg", i, 480, 640, [boxes, boxes])

    def step() -> None:
        for sighting in map(entry, rng.integers(images, size=4).tolist()):
            curator.fuse(sighting)
            union(curator.labels(sighting.key), 0.5)
        curator.commit()

    with closing(Memory.create(scratch / "memory.sqlite")) as memory:
        memory.write(map(entry, range(images)))
        curator = Curator(load_config("small/ismt.yaml"), memory, np.ones(12))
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
