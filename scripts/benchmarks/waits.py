"""Counting the operators of a step that make the host wait for a GPU.

Without a GPU, they are counted on the CPU with the code paths that CUDA takes. Both counts then also include
operators on tensors that would be on the host anyway.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import boxes

from ismt.modeling.pooler import PyramidPooler
from scripts.benchmarks import ours, stock

READING = {"_local_scalar_dense", "nonzero", "masked_select", "nms", "repeat_interleave", "_unique2", "equal"}
# For a quick count. It depends on the number of images, not on their size.
SMALLER = (
    "INPUT.MIN_SIZE_TRAIN", "128", "INPUT.MIN_SIZE_TEST", "128", "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "32",
    "MODEL.RPN.POST_NMS_TOPK_TEST", "50",
)  # fmt: skip


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        # Reading through a mask needs its size. Writing one number through it does not.
        indexes = name == "index" or (name.startswith("index_put") and args[2].numel() > 1)
        masked = indexes and any(index is not None and index.dtype == torch.bool for index in args[1])
        on_device = not torch.cuda.is_available() or (isinstance(args and args[0], torch.Tensor) and args[0].is_cuda)
        self.count += on_device and (name in READING or masked)
        return operator(*args, **(kwargs or {}))


class Transfers(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.cpu, torch.Tensor.tolist):
            self.count += args[0].is_cuda or not torch.cuda.is_available()
        return function(*args, **(kwargs or {}))


def count(step: Callable[[], None]) -> int:
    step()
    with (
        patch.object(boxes, "_batched_nms_vanilla", boxes._batched_nms_coordinate_trick),
        patch.object(PyramidPooler, "pool_by_table", PyramidPooler.pool_by_kernel),
        Operators() as operators,
        Transfers() as transfers,
    ):
        step()
    return operators.count + transfers.count


def of_stock_step(config: str, data: Path, images: int) -> int:
    with stock.stepper(config, data, images, *SMALLER) as step:
        return count(step)


def of_our_step(config: str, data: Path, images: int) -> int:
    torch.set_num_threads(1)  # CUDA takes no lanes, and their operators would go uncounted
    with ours.stepper(config, data, images, *SMALLER) as step:
        return count(step)
