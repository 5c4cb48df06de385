#!/usr/bin/env python
"""Kill runs with SIGKILL at random moments and resume them. Each must end bit for bit as an undisturbed run does.

scripts/run.sh python scripts/soak.py [--kills 50] [--seed 0] [KEY VALUE ...]
"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from ismt.cli.main import main as ismt
from ismt.config_files import SHIPPED
from ismt.engine import labelling, milestones, trainer
from ismt.pseudo_labels.memory import Memory
from ismt.storage.run_folder import RunFolder

BURN_IN = 6
# The quickstart, cut short. The threshold is low, so that so young a model has pseudo labels.
SETTINGS = f"""
MODEL: {{DEVICE: cpu}}
DATASETS: {{TEST: [], HOLD_OUT: 0.2}}
INPUT: {{MIN_SIZE_TRAIN: [48, 64], MIN_SIZE_TEST: 64}}
SOLVER: {{MAX_ITER: 16, CHECKPOINT_PERIOD: 3, IMS_PER_BATCH: 2, UNLABELED_IMS_PER_BATCH: 4}}
TEST: {{EVAL_PERIOD: 5}}
ISMT: {{BURN_IN_ITERS: {BURN_IN}, SCORE_THRESHOLD: 0.1}}
"""
RECIPES = {"paper": ["quickstart.yaml"], "plus": ["quickstart.yaml", "base/soap.yaml", "base/plus.yaml"]}
PHASES = ("start", "burn-in", "switch", "fill", "self-training", "evaluation", "save")
# Forked from a process that has done the imports, a job starts at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ismt.engine.job", "torch._dynamo"])


class Moment(NamedTuple):
    """A job has entered a phase, with this many steps done."""

    phase: str
    step: int
    time: float


def announce_phases(pipe: Connection) -> None:
    """Make this process tell what it is doing. The switch is the evaluation and the saves that end the burn-in."""
    now = Moment("start", 0, time.monotonic())
    pipe.send(now)

    def announce(owner: Any, name: str, phase: str) -> None:
        work: Callable[..., Any] = getattr(owner, name)

        def announced(*arguments: Any) -> Any:
            nonlocal now
            outer = now
            if name == "run_step":
                step = arguments[0].iter
                now = Moment(phase if step >= BURN_IN else "burn-in", step + 1, time.monotonic())
            else:
                switching = now.step == BURN_IN and phase != "fill" and now.phase != "fill"
                now = Moment("switch" if switching else phase, now.step, time.monotonic())
            pipe.send(now)
            result = work(*arguments)
            if outer.phase == "fill" and name == "_save_memory":
                pipe.send(now := outer._replace(time=time.monotonic()))
            return result

        setattr(owner, name, announced)

    announce(trainer.Trainer, "run_step", "self-training")
    announce(labelling.PseudoLabeler, "_missing_batches", "fill")
    announce(milestones, "score", "evaluation")
    announce(milestones.Checkpoints, "_save", "save")
    announce(milestones.Checkpoints, "_save_memory", "save")


def process(arguments: list[str], variables: dict[str, str], log: Path, pipe: Connection | None) -> None:
    os.environ.update(variables)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    milestones.SECONDS_BETWEEN_FILL_SAVES = 0.3  # a real fill takes many minutes
    if pipe:
        announce_phases(pipe)
    sys.exit(ismt(["train", "--resume", *arguments]))


@contextmanager
def job(arguments: list[str], processes: int, log: Path) -> Iterator[tuple[list[Any], Iterator[Moment]]]:
    """The processes, started as torchrun starts them, and the moments of the first until it ends."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
    shared |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    receiver, sender = CONTEXT.Pipe(duplex=False)
    ranks = []
    for rank in range(processes):
        variables = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        ranks.append(CONTEXT.Process(target=process, args=(arguments, variables, log, None if rank else sender)))
        ranks[-1].start()
    sender.close()

    def moments() -> Iterator[Moment]:
        with suppress(EOFError):
            while True:
                yield receiver.recv()

    try:
        yield ranks, moments()
    finally:
        for each in ranks:
            each.kill()
            each.join()


def finish(arguments: list[str], processes: int, log: Path) -> list[Moment]:
    with job(arguments, processes, log) as (ranks, moments):
        timeline = list(moments)
        for each in ranks:
            each.join()
        if any(each.exitcode for each in ranks):
            sys.exit(f"A run failed:\n{log.read_text()[-3000:]}")
    return timeline


def kill(arguments: list[str], processes: int, log: Path, target: Moment) -> Moment | None:
    """Kill a job `target.time` seconds into the target's phase. Returns where it landed, unless the job ended first."""
    with job(arguments, processes, log) as (ranks, moments):
        last = next((now for now in moments if now[:2] == target[:2] or now.step > target.step), None)
        time.sleep(target.time)
        for each in ranks:
            each.kill()
        ranks[0].join()
        if ranks[0].exitcode > 0:
            sys.exit(f"A resumed run failed:\n{log.read_text()[-3000:]}")
        return [last, *moments][-1] if ranks[0].exitcode else None


def plan(timeline: list[Moment], phases: Sequence[str], rng: random.Random) -> list[Moment]:
    """A random moment of each phase, in the order of the run, with its time counted from the phase's start."""
    visits = [[i for i, moment in enumerate(timeline[:-1]) if moment.phase == phase] for phase in phases]
    chosen = sorted(map(rng.choice, visits))
    return [timeline[i]._replace(time=rng.uniform(0, timeline[i + 1].time - timeline[i].time)) for i in chosen]


def outcome(path: Path) -> dict[str, Any]:
    """All that a run ends with, as values that are equal only if their bits are."""
    folder, parts = RunFolder(path), {}
    for file in (folder.burn_in, folder.best, folder.final):
        parts[file.name] = {name: value.numpy().tobytes() for name, value in torch.load(file)["model"].items()}
    with closing(Memory.open(folder.snapshots()[0])) as memory:
        labels = {entry.key: [rows.tobytes() for rows in entry.labels] for entry in memory}
        thresholds = memory.fact("thresholds")
    if not any(map(any, labels.values())):
        sys.exit("The run made no pseudo labels, so it shows nothing.")
    lines = map(json.loads, (path / "metrics.json").read_text().splitlines())
    evaluations = [(line["iteration"], line["bbox/AP"]) for line in lines if "bbox/AP" in line]
    texts = {name: (path / name).read_text() for name in ("results.json", "pseudo_label_history.jsonl")}
    return {**parts, **texts, "pseudo labels": labels, "thresholds": thresholds, "evaluations": evaluations}


def soak(
    folder: Path, recipe: str, processes: int, kills: int, rng: random.Random, settings: Sequence[str] = ()
) -> tuple[Counter[str], list[str]]:
    """Where the kills landed, and what differed in the end from an undisturbed run."""
    folder.mkdir(parents=True, exist_ok=True)
    config, log = folder / "soak.yaml", folder / "log.txt"
    config.write_text(f"_BASE_: {json.dumps([str(SHIPPED / name) for name in RECIPES[recipe]])}{SETTINGS}")

    def arguments(output: Path) -> list[str]:
        return ["--config-file", str(config), "--output", str(output), *settings]

    timeline = finish(arguments(folder / "undisturbed"), processes, log)
    expected, landed, differences = outcome(folder / "undisturbed"), Counter[str](), []
    while wanted := min(kills - landed.total(), len(PHASES)):
        output = Path(tempfile.mkdtemp(dir=folder))
        for target in plan(timeline, rng.sample(PHASES, wanted), rng):
            if moment := kill(arguments(output), processes, log, target):
                landed[moment.phase] += 1
        finish(arguments(output), processes, log)
        differences += [name for name, value in outcome(output).items() if value != expected[name]]
    return landed, differences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="in all, over both recipes on 1 and 2 processes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs=argparse.REMAINDER, metavar="KEY VALUE")
    args = parser.parse_args()
    rng, failed = random.Random(args.seed), False
    cases = [(recipe, processes) for recipe in RECIPES for processes in (1, 2)]
    print(f"Kills by where they landed, with {torch.get_num_threads()} threads on the machine:")
    print("recipe  processes", *PHASES, "outcome", sep="  ")
    for index, (recipe, processes) in enumerate(cases):
        kills = len(range(args.kills)[index :: len(cases)])
        with tempfile.TemporaryDirectory() as folder:
            landed, differences = soak(Path(folder), recipe, processes, kills, rng, args.settings)
        verdict = f"DIFFERENT: {', '.join(sorted(set(differences)))}" if differences else "identical"
        counts = (f"{landed[phase]:{len(phase)}}" for phase in PHASES)
        print(f"{recipe:6}  {processes:9}", *counts, verdict, sep="  ", flush=True)
        failed |= bool(differences)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
