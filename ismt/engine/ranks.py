"""Messages between a job's processes. They go over gloo, so that they never wait for a GPU."""

import sqlite3
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist
from detectron2.utils.comm import get_world_size, is_main_process

from ismt.errors import UserError, explain

T = TypeVar("T")


@cache
def _group() -> Any:
    return dist.new_group(backend="gloo") if dist.get_backend() == "nccl" else None


def all_gather(value: T) -> list[T]:
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, _group())
    return values


def on_main(work: Callable[[], T]) -> T:
    """Do the work on rank 0 alone. Every rank gets its result, or its error."""
    outcome: list[Any] = [None]
    if is_main_process():
        try:
            outcome = [work()]
        except (UserError, OSError, sqlite3.OperationalError) as error:
            outcome = [UserError(explain(error))]
    if get_world_size() > 1:
        dist.broadcast_object_list(outcome, 0, _group())
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]
