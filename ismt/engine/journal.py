"""The files that grow as a run goes on: JSON lines, and TensorBoard's events."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from ismt.storage.files import write_text


class JsonLines:
    """Opening the file drops a line that a kill cut short, and the steps that a resumed run will take again."""

    def __init__(self, path: Path, start: int) -> None:
        self._path = path
        if path.exists():
            kept = []
            for line in path.read_text(errors="replace").splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    if json.loads(line)["iteration"] < start:
                        kept.append(f"{line}\n")
            write_text(path, "".join(kept))

    def add(self, iteration: int, values: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"iteration": iteration, **values}), file=file)


class Events:
    """Written by the training thread. The stock writer has its own, which meets a full disk with a traceback."""

    def __init__(self, folder: Path, start: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._write(file_version="brain.Event:2")
        # TensorBoard hides what earlier files hold from this step on.
        self._write(step=start, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def add(self, iteration: int, values: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step=iteration, summary=summary_pb2.Summary(value=scalars))

    def _write(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
