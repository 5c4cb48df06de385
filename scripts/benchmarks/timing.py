"""The one way that steps and loops are timed, for both sides."""

import time
from collections.abc import Callable

import torch


def seconds(work: Callable[[], object], repeats: int = 1, warm_up: int = 0) -> float:
    """The mean time of a call. A mean, because steps differ in image size and a run takes all of them."""
    for _ in range(warm_up):
        work()
    started = now()
    for _ in range(repeats):
        work()
    return (now() - started) / repeats


def step_time(step: Callable[[], object], count: int) -> float:
    return seconds(step, count, warm_up=max(1, count // 10))


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
