"""Training a plan's experiments, each in a process of its own."""

import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from scripts.protocol.plan import Experiment

TRAIN_NET = Path(__file__).parents[2] / "train_net.py"


def train_all(chosen: list[Experiment], plan: list[Experiment], jobs: int) -> int:
    """Returns the status of the first run that fails or is interrupted, after which none starts; else 0."""
    waiting = [experiment for experiment in chosen if not experiment.finished]
    threads = torch.get_num_threads() // min(jobs, len(waiting) or 1)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads or 1)}
    # Of the runs that lack the same burn-in, the first does it.
    leaders = {each: each if burn_in(each, plan) else next(filter(each.shares_burn_in, waiting)) for each in waiting}
    started: dict[Experiment, Future[None]] = {}
    failures: list[int] = []

    def train(experiment: Experiment) -> None:
        leader = leaders[experiment]
        while leader != experiment and not (burn_in(experiment, plan) or started[leader].done()):
            wait([started[leader]], timeout=1)
        if not failures and (status := subprocess.call(command(experiment, plan), env=environment)):
            failures.append(status)

    with ThreadPoolExecutor(jobs) as pool:
        for experiment in sorted(waiting, key=lambda each: leaders[each] != each):
            started[experiment] = pool.submit(train, experiment)
        try:
            for future in started.values():
                future.result()
        except KeyboardInterrupt:  # the runs get it too, and save
            failures.append(130)
        finally:
            pool.shutdown(cancel_futures=True)
    return failures[0] if failures else 0


def burn_in(experiment: Experiment, plan: list[Experiment]) -> Path | None:
    """The end of the experiment's burn-in, if any run has reached it."""
    paths = (other.folder.burn_in for other in plan if experiment.shares_burn_in(other))
    return next((path for path in paths if path.exists()), None)


def command(experiment: Experiment, plan: list[Experiment]) -> list[str]:
    shared, folder = burn_in(experiment, plan), experiment.folder
    flags = ["--resume", "--config-file", experiment.config, "--output", str(folder.path)]
    weights = ["--weights", str(shared)] if shared not in (None, folder.burn_in) else []
    return [sys.executable, str(TRAIN_NET), *flags, *weights, *experiment.settings]
