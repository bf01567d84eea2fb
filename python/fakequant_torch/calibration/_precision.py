"""The precision of calibration's matrix products. Their noise is far below that of rounding."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Iterator

import torch
from torch import Tensor


def has_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, its products are many times slower than those of float32."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_capability(device) >= (8, 0))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def narrowed(x: Tensor) -> Tensor:
    return x.to(torch.bfloat16 if has_bfloat16(x.device) else torch.float32)


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if has_bfloat16(device) else nullcontext()


@contextmanager
def fast_products() -> Iterator[None]:
    """Products of float32 may lose bits. On AMD's processors this also doubles their speed."""
    with ExitStack() as undo:
        for backend, kind in (torch.backends.mkldnn, "bf16"), (torch.backends.cuda, "tf32"):
            undo.callback(setattr, backend.matmul, "fp32_precision", backend.matmul.fp32_precision)
            backend.matmul.fp32_precision = kind
        yield
