"""The files of one run. See docs/formats.md."""

import fcntl
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ismt.errors import UserError

logger = logging.getLogger(__name__)


class RunFolder:
    """A checkpoint and its memory snapshot are named by the number of steps done."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.burn_in = self.path / "model_burn_in.pth"
        self.best = self.path / "model_best.pth"
        self.final = self.path / "model_final.pth"
        self.working_memory = self.path / ".memory.sqlite"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"model_{step:07d}.pth"

    def memory(self, step: int) -> Path:
        return self.path / f"memory_{step:07d}.sqlite"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, latest first."""
        found = (re.fullmatch(r"model_([0-9]{7,})", path.stem) for path in self.models())
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def models(self) -> list[Path]:
        return list(self.path.glob("model_*.pth"))

    def snapshots(self) -> list[Path]:
        """Latest first."""
        return sorted(self.path.glob("memory_*.sqlite"), reverse=True)

    def holds_run(self) -> bool:
        return bool(self.models() or self.snapshots())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Claim the folder. The claim also ends with this process, however that ends."""
        if self.path.is_file():
            raise UserError(f"The output folder {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as lock:
            try:
                # Unlike flock, this lock is not inherited by loader workers, which can outlive a killed job.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(f"Another job is running in {self.path}. Wait for it, or use another folder.") from None
            except OSError as error:
                logger.warning("%s cannot be locked (%s). Never start two jobs in it.", self.path, error.strerror)
            yield

    def rewind(self, start: int) -> None:
        """Before going on from `start`: delete half-written files, and set aside the later steps, which are damaged."""
        for path in self.path.glob(".*.partial"):
            path.unlink()
        later = [file for step in self.steps() if step > start for file in (self.checkpoint(step), self.memory(step))]
        for path in filter(Path.exists, later):
            path.rename(f"{path}.damaged")

    def prune(self, kept: int) -> None:
        """Delete all but the latest checkpoints and their snapshots."""
        steps = self.steps()
        for step in steps[kept:]:
            self.checkpoint(step).unlink()
        for snapshot in set(self.path.glob("memory_" + "[0-9]" * 7 + ".sqlite")) - set(map(self.memory, steps[:kept])):
            snapshot.unlink()


def new_folder(stem: Path, first: int) -> Path:
    """Make and return the first of `stem-N` that does not exist, counting from `first`."""
    for number in itertools.count(first):
        path = stem.with_name(f"{stem.name}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        return path
    raise AssertionError


def find_model(run: Path) -> Path:
    """`run` if it is a file; else the folder's final model or, while it trains, its latest checkpoint."""
    folder = RunFolder(run)
    if run.is_file():
        return run
    if folder.final.exists():
        return folder.final
    if steps := folder.steps():
        return folder.checkpoint(steps[0])
    raise UserError(f"{run} is neither a model file nor the folder of a run that has saved one.")
