"""The precision of calibration's matrix products. Their noise is far below that of rounding."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PIECE = 2**20  # so many weights stay in the cache as they are widened, and need no fresh pages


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


def _wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide, pieces = x.float(), weight.split(max(_PIECE // weight.shape[1], 1))
    y = torch.cat([wide @ piece.float().T for piece in pieces], -1)
    return (y if bias is None else y + bias).to(x.dtype)


class WideProducts(TorchFunctionMode):
    """The linear layers of a 16-bit model multiply in float32, for a CPU that has nothing else."""

    def __torch_function__(self, run: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if run is torch.nn.functional.linear and not kwargs:
            return _wide_linear(*args)
        if run is torch.addmm and not kwargs:  # as in transformers' Conv1D
            return _wide_linear(args[1], args[2].T, args[0])
        return run(*args, **(kwargs or {}))
