"""The files of one run. See docs/formats.md."""

import errno
import fcntl
import itertools
import logging
from pathlib import Path
from typing import IO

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
        self._lock: IO[str] | None = None

    def checkpoint(self, step: int) -> Path:
        return self.path / f"model_{step:07d}.pth"

    def memory(self, step: int) -> Path:
        return self.path / f"memory_{step:07d}.sqlite"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, latest first."""
        names = (path.stem.removeprefix("model_") for path in self.path.glob("model_*.pth"))
        return sorted((int(name) for name in names if name.isdigit()), reverse=True)

    def holds_run(self) -> bool:
        return any(self.path.glob("model_*.pth")) or any(self.path.glob("memory_*.sqlite"))

    def lock(self) -> None:
        """Claim the folder until `unlock`, or until this process ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("a")
        try:
            # Unlike flock, this lock is not inherited by loader workers, which can outlive a killed job.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"Another job is running in {self.path}. Wait for it, or use another folder.") from None
            logger.warning("%s cannot be locked (%s). Never start two jobs in it.", self.path, error.strerror)

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def prune(self, latest: int, kept: int) -> None:
        """Delete all but `kept` checkpoints up to `latest`, and their snapshots."""
        steps = [step for step in self.steps() if step <= latest][:kept]
        for step in self.steps():
            if step < steps[-1]:
                self.checkpoint(step).unlink()
        for snapshot in self.path.glob("memory_*.sqlite"):
            if snapshot.name < self.memory(steps[-1]).name:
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


def find_memory(run: Path) -> Path:
    """The memory snapshot of a run's latest checkpoint."""
    folder = RunFolder(run)
    for step in folder.steps():
        if folder.memory(step).exists():
            return folder.memory(step)
    raise UserError(f"{run} holds no pseudo labels. A run saves them once its burn-in is over.")
