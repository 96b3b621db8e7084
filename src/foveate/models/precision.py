"""Detecting the reduced-precision types that are faster than float32 on a device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal

import torch
from torch import Tensor

Precision = Literal["float", "bfloat16", "int8"]

_bfloat16_disabled = ContextVar("bfloat16_disabled", default=False)


def has_fast_int8(device: torch.device) -> bool:
    """Return True for an x86 CPU with AVX2, or an Arm CPU with dot product instructions."""
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx2", "dot")))


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return False where bfloat16 is emulated, which is slower than float32, or disabled."""
    if _bfloat16_disabled.get():
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def autocast_bfloat16(device: torch.device, enabled: bool = True) -> AbstractContextManager[object]:
    """Return a bfloat16 autocast context if `enabled` and fast on `device`, or a null context.

    bfloat16 has the range of float32, so no loss scaling is needed.
    """
    if enabled and has_fast_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


def round_to_float16(features: Tensor) -> Tensor:
    """Return `features` in the cache's float16, so that predictions do not depend on caching."""
    limit = torch.finfo(torch.float16).max
    return features.clamp(-limit, limit).half()


@contextmanager
def disable_bfloat16() -> Iterator[None]:
    token = _bfloat16_disabled.set(True)
    try:
        yield
    finally:
        _bfloat16_disabled.reset(token)
