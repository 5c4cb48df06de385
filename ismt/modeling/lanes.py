"""Lanes: threads that each take images of their own. Sharing every operator leaves cores idle much of the time."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

A = TypeVar("A")
B = TypeVar("B")
_lane = threading.local()
# After an operator, the workers of LLVM's OpenMP spin for 200 ms, on cores that lanes need. GNU's soon sleep.
set_spin_milliseconds = getattr(ctypes.CDLL(torch._C.__file__), "kmp_set_blocktime", lambda _: None)


def in_lanes(work: Callable[[A], B], items: Sequence[A], lanes: int) -> Generator[B, None, None]:
    """`map`, with one core for each lane."""
    threads = torch.get_num_threads()
    set_spin_milliseconds(1)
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


def can_halve(device: torch.device, images: int) -> bool:
    """Only on two cores: lanes of several threads would take turns in OpenBLAS, and more lanes get too few images.

    A lane of one image would wait too long for the other.
    """
    return device.type == "cpu" and torch.get_num_threads() == 2 and images >= 4


def halves(images: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the wider and of the taller half of the images."""
    order = sorted(range(len(images)), key=lambda i: images[i].shape[1] / images[i].shape[2])
    return [order[: len(order) // 2], order[len(order) // 2 :]]


def in_halves(work: Callable[[list[int]], B], images: Sequence[Tensor], weights: Iterable[Tensor]) -> list[B]:
    """Work on both `halves` at once, which share the `weights`. Each draws its own `lots`."""
    positions, seeds = halves(images), torch.randint(2**62, (2,)).tolist()
    # PyTorch makes a weight's gradient accumulator on demand, and then waits for the GIL under the weight's lock.
    # The other lane may hold the GIL and wait for that lock. So all are made here, and live until both lanes end.
    _accumulators = [get_gradient_edge(weight) for weight in weights if weight.requires_grad]

    def seeded(index: int) -> B:
        _lane.generator = torch.Generator().manual_seed(seeds[index])
        return work(positions[index])

    return list(in_lanes(seeded, range(2), 2))


def lots(*shape: int, device: torch.device) -> Tensor:
    """`torch.rand`. From the global generator, what a lane drew would depend on the other lane's timing."""
    return torch.rand(shape, device=device, generator=getattr(_lane, "generator", None))
