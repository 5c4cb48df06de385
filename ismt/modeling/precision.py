"""The number format of convolutions and matrix products."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def fastest_precision(device: torch.device) -> str:
    """bf16 where the hardware has it, fp16 on older GPUs with tensor cores, else fp32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # With the cache on, a weight first cast under no_grad would get no gradient later in the same block.
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled, cache_enabled=False)
