"""Times torchao's quantization primitives, both eager and compiled."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator

import torch
import torchao
from formulas import Array, Grid
from rows import GROUP, INTEGER_FORWARDS
from timing import Way, race
from torch_support import compiled, tensors
from torchao.prototype.mx_formats import mx_tensor
from torchao.quantization import quant_primitives as primitives

# Dynamo cannot read torchao's table of dtypes. The compiler behind it still traces and fuses this.
torch.compiler.allow_in_graph(primitives._fake_quantize_affine)


def block(g: Grid) -> list[int]:
    return [extent if axis in g.reduced else 1 for axis, extent in enumerate(g.x.shape)]


def forward(g: Grid) -> list[Array]:
    dtype = torch.int8 if g.qmin else torch.uint8
    return [primitives._fake_quantize_affine(g.x, block(g), g.scale, g.zero, dtype, g.qmin, g.qmax)]


def fp8(g: Grid) -> list[Array]:
    codes = primitives._quantize_affine_float8(g.x, g.scale)
    return [primitives._dequantize_affine_float8(codes, g.scale)]


def dynamic(g: Grid) -> list[Array]:
    mapping = primitives.MappingType.SYMMETRIC
    scale, zero = primitives.choose_qparams_affine(
        g.x, mapping, block(g), torch.int8, -g.qmax, g.qmax
    )
    return forward(g._replace(scale=scale, zero=zero))


def mxfp4(g: Grid) -> list[Array]:
    scale, codes = mx_tensor.to_mx(g.x, torch.float4_e2m1fn_x2, GROUP)
    return [mx_tensor.to_dtype(codes, scale, torch.float4_e2m1fn_x2, GROUP, torch.float32)]


def ste(how: str, op: Any) -> Way:
    g = tensors("ste")
    g.x.requires_grad_()

    def step() -> list[Array]:
        (y,) = op(g)
        return [y.detach(), *torch.autograd.grad(y, g.x, g.dy)]

    return Way("ste", how, step)


def ways() -> Iterator[Way]:
    ops = dict.fromkeys(INTEGER_FORWARDS, forward)
    ops.update({"forward/fp8": fp8, "dynamic/int4_group32": dynamic, "dynamic/mxfp4": mxfp4})
    for how, prepare in (("eager", lambda op: op), ("compiled", compiled)):
        for row, op in ops.items():
            yield Way(row, how, partial(prepare(op), tensors(row)))
        yield ste(how, prepare(forward))


race("torchao", torchao.__version__, ways())
