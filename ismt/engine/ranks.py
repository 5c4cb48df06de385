"""Messages between a job's processes. Objects go over gloo, so that they never wait for a GPU."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from detectron2.utils.comm import get_world_size, is_main_process

from ismt.errors import EXPLAINABLE, UserError, explain

T = TypeVar("T")


@cache
def _group() -> Any:
    return dist.new_group(backend="gloo") if dist.get_backend() == "nccl" else None


def all_gather(value: T) -> list[T]:
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, _group())
    return values


def copy_from_main(tensors: list[torch.Tensor]) -> None:
    """Give every rank the values of rank 0's vectors, in one message."""
    if tensors and get_world_size() > 1:
        joined = torch.cat(tensors)
        dist.broadcast(joined, 0)
        torch._foreach_copy_(tensors, joined.split([len(tensor) for tensor in tensors]))


def on_main(work: Callable[[], T]) -> T:
    """Do the work on rank 0 alone. Every rank gets its result, or its error."""
    outcome: list[Any] = [None]
    if is_main_process():
        try:
            outcome = [work()]
        except EXPLAINABLE as error:
            outcome = [UserError(explain(error))]
    if get_world_size() > 1:
        dist.broadcast_object_list(outcome, 0, _group())
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]
