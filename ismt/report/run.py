"""A run folder, read as far as it has been written."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import yaml

from ismt.errors import UserError
from ismt.storage.run_folder import RunFolder

Series = list[tuple[float, float]]  # (step, value), by step
RECENT_RECORDS = 5


class Run:
    """Each file is read on first use. A step is a count of steps done: the log's iteration plus one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = _read_config(folder)
        self.burn_in_steps: int = self.config["ISMT.BURN_IN_ITERS"]
        self.total_steps: int = self.config["SOLVER.MAX_ITER"]
        self.is_twin: bool = self.config["ISMT.SUPERVISED_TWIN"]

    @cached_property
    def data(self) -> dict[str, Any]:
        """The classes, counts and digests of the run's images."""
        return _read_json(self.folder / "run.json")

    @cached_property
    def results(self) -> dict[str, dict[str, Any]]:
        """The "burn_in", "best" and "final" evaluations, without the final one of a run that was since lengthened."""
        results = {stage: each for stage, each in _read_json(self.folder / "results.json").items() if "AP" in each}
        if "final" in results and results["final"]["iteration"] < self.total_steps:
            del results["final"]
        return results

    @cached_property
    def log(self) -> dict[int, dict[str, Any]]:
        """The logged values by step. Where a resumed run repeats a step, its last values count."""
        log: dict[int, dict[str, Any]] = {}
        for record in _read_lines(self.folder / "metrics.json"):
            step = record["iteration"] + 1
            log[step] = log[step] | record if step in log else record
        return dict(sorted(log.items()))

    @cached_property
    def evaluations(self) -> dict[int, dict[str, Any]]:
        """Every evaluation's figures by step."""
        logged = {
            step: {key.removeprefix("bbox/"): value for key, value in record.items() if key.startswith("bbox/")}
            for step, record in self.log.items()
            if record.get("bbox/AP") is not None
        }
        return dict(sorted((logged | {each["iteration"]: each for each in self.results.values()}).items()))

    @cached_property
    def label_history(self) -> list[dict[str, Any]]:
        """The watched unlabeled images' pseudo labels over time."""
        return list(_read_lines(self.folder / "pseudo_label_history.jsonl"))

    @property
    def step(self) -> int:
        return max([*self.log, *self.evaluations], default=0)

    @property
    def finished(self) -> bool:
        return "final" in self.results or (self.step >= self.total_steps and RunFolder(self.folder).final.exists())

    @property
    def latest(self) -> dict[str, Any]:
        """The last evaluation's figures, or none."""
        return next(reversed(self.evaluations.values()), {})

    def series(self, key: str) -> Series:
        return [(step, record[key]) for step, record in self.log.items() if record.get(key) is not None]

    def recent(self, key: str) -> float | None:
        """The mean of a value over the last few records of self-training, if they hold it."""
        values = [record[key] for record in self._recent_records if record.get(key) is not None]
        return fmean(values) if values else None

    @cached_property
    def _recent_records(self) -> list[dict[str, Any]]:
        return [record for step, record in self.log.items() if step > self.burn_in_steps][-RECENT_RECORDS:]


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """Each folder once, in order, and after it the twin that it holds, if any."""
    unique: dict[Path, Path] = {}
    for folder in folders:
        unique.setdefault(folder.resolve(), folder)
        if (folder / "twin" / "config.yaml").is_file():
            unique.setdefault((folder / "twin").resolve(), folder / "twin")
    return [Run(folder) for folder in unique.values()]


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{folder} is not a run's output folder: it has no readable config.yaml.") from error
    config = dict(_flatten(tree))
    if not {"ISMT.BURN_IN_ITERS", "ISMT.SUPERVISED_TWIN", "SOLVER.MAX_ITER"} <= config.keys():
        raise UserError(f"{folder} is not a run's output folder: its config.yaml is not one that ISMT wrote.")
    return config


def _flatten(node: Any, *path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _flatten(child, *path, str(key))
    else:
        yield ".".join(path), node


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict) if path.exists() else {}
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The records of a JSON lines file, without any that a kill has torn."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                # Python writes non-finite numbers as words that are not JSON.
                yield msgspec.json.decode(
                    line.replace(b": NaN", b": null").replace(b": Infinity", b": null"), type=dict
                )
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
