"""Lanes: threads that each take images of their own. Sharing every operator leaves cores idle much of the time."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

A = TypeVar("A")
B = TypeVar("B")
_lane = threading.local()


def in_lanes(work: Callable[[A], B], items: Sequence[A], lanes: int) -> Generator[B, None, None]:
    """`map`, with one core for each lane."""
    threads = torch.get_num_threads()
    waiting: deque[Future[B]] = deque()
    try:
        with ThreadPoolExecutor(lanes, initializer=use_one_thread) as pool:
            for item in items:
                waiting.append(pool.submit(work, item))
                if len(waiting) > lanes:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)
    finally:
        torch.set_num_threads(threads)  # a thread's setting is also the default for later ones


def use_one_thread() -> None:
    torch.get_num_threads()  # PyTorch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(1)


def can_halve(device: torch.device) -> bool:
    """Only on two cores: lanes of several threads would take turns in OpenBLAS, and more lanes get too few images."""
    return device.type == "cpu" and torch.get_num_threads() == 2


def in_halves(work: Callable[[list[int]], B], images: Sequence[Tensor]) -> list[B]:
    """Work on the positions of the wider and of the taller half of the images, at once. Each draws its own `lots`."""
    order = sorted(range(len(images)), key=lambda i: images[i].shape[1] / images[i].shape[2])
    halves, seeds = (order[: len(order) // 2], order[len(order) // 2 :]), torch.randint(2**62, (2,)).tolist()

    def seeded(index: int) -> B:
        _lane.generator = torch.Generator().manual_seed(seeds[index])
        return work(halves[index])

    return list(in_lanes(seeded, range(2), 2))


def lots(*shape: int, device: torch.device) -> Tensor:
    """`torch.rand`. From the global generator, what a lane drew would depend on the other lane's timing."""
    return torch.rand(shape, device=device, generator=getattr(_lane, "generator", None))
