"""Requests to stop: Slurm's signals and Ctrl-C. The trainer saves and exits at the end of the step."""

import signal
from multiprocessing import RawValue
from types import FrameType


class StopRequest:
    """Shared with the processes that this one starts, so that a signal to any reaches all."""

    def __init__(self) -> None:
        self._flag = RawValue("b", 0)

    def listen(self) -> None:
        signal.signal(signal.SIGUSR1, self._receive)
        signal.signal(signal.SIGTERM, self._receive)

    def listen_to_keyboard(self) -> None:
        """Called when there is something to save. Before that, and the second time, Ctrl-C stops at once."""
        signal.signal(signal.SIGINT, self._receive)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._flag.value = 1
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def __bool__(self) -> bool:
        return bool(self._flag.value)
