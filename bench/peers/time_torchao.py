"""Times torchao's quantization primitives, both eager and compiled."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator

import torch
import torchao
from formulas import Array, Grid
from race import Task, Way, race
from rows import GROUP, INTEGER_FORWARDS
from torch_support import compiled, torch_peer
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


def ste(op: Any, g: Grid) -> list[Array]:
    (y,) = op(g)
    return [y.detach(), *torch.autograd.grad(y, g.x, g.dy)]


OPS = {
    **dict.fromkeys(INTEGER_FORWARDS, forward),
    "forward/fp8": fp8,
    "dynamic/int4_group32": dynamic,
    "dynamic/mxfp4": mxfp4,
}


def ways(task: Task) -> Iterator[Way]:
    g = task.tensors
    for how, prepare in (("eager", lambda op: op), ("compiled", compiled)):
        if task.name in OPS:
            yield Way(how, partial(prepare(OPS[task.name]), g))
        if task.name == "ste":
            leaf = g.x.detach().requires_grad_()
            yield Way(how, partial(ste, prepare(forward), g._replace(x=leaf)))


race(torch_peer("torchao", torchao.__version__, ways))
