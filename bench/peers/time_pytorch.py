"""Times eager PyTorch: its fused ops, called without modules or autograd, and the formulas."""

from __future__ import annotations

from itertools import chain
from typing import Iterator

import torch
from formulas import DECAY, Array
from rows import INTEGER_FORWARDS, named
from timing import Way, formula_ways, race
from torch_support import TORCH, tensors

aten = torch.ops.aten


def forward(row: str) -> Way:
    g = tensors(row)
    scale, zero = g.scale.flatten(), g.zero.flatten().int()
    if g.axis is None:
        op, arguments = torch.fake_quantize_per_tensor_affine, [scale.item(), zero.item()]
    else:
        op, arguments = torch.fake_quantize_per_channel_affine, [scale, zero, g.axis]
    return Way(row, op.__name__, lambda: [op(g.x, *arguments, g.qmin, g.qmax)])


def real_codes() -> Way:
    row = "forward/half_even"
    g = tensors(row)
    arguments = g.x, g.scale.item(), int(g.zero), torch.quint8
    return Way(
        row, "quantize_per_tensor", lambda: [torch.quantize_per_tensor(*arguments).dequantize()]
    )


def moving_average() -> Way:
    g = tensors("moving_average")
    on = torch.ones(1, dtype=torch.long)
    state = [value.flatten().clone() for value in (g.lower, g.upper, g.scale, g.zero.int())]
    op = torch.fused_moving_avg_obs_fake_quant
    arguments = g.x, on, on, *state, 1 - DECAY, g.qmin, g.qmax, 0
    return Way("moving_average", op.__name__, lambda: [op(*arguments)])


def ste() -> Way:
    g = tensors("ste")
    arguments = g.x, g.scale.item(), int(g.zero), g.qmin, g.qmax

    def step() -> list[Array]:
        y, mask = aten.fake_quantize_per_tensor_affine_cachemask(*arguments)
        return [y, aten.fake_quantize_per_tensor_affine_cachemask_backward(g.dy, mask)]

    return Way("ste", "fake_quantize_per_tensor_affine_cachemask", step)


def lsq(row: str) -> Way:
    g = tensors(row)
    kind, axis = ("tensor", []) if g.axis is None else ("channel", [g.axis])
    name = f"_fake_quantize_learnable_per_{kind}_affine"
    op, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
    arguments = g.x, g.scale.flatten(), g.zero.flatten(), *axis, g.qmin, g.qmax, 1.0
    return Way(row, name, lambda: [op(*arguments), *backward(g.dy, *arguments)[:2]])


def min_max(row: str) -> Way:
    g = tensors(row)
    axis = None if g.axis is None else g.reduced[0]
    return Way(row, "aminmax", lambda: list(torch.aminmax(g.x, dim=axis)))


def fused_ways() -> Iterator[Way]:
    yield from map(forward, INTEGER_FORWARDS)
    yield from (real_codes(), moving_average(), ste())
    yield from map(lsq, named("lsq/"))
    yield from map(min_max, named("min_max/"))


race("PyTorch", torch.__version__, chain(fused_ways(), formula_ways(TORCH, torch.from_numpy)))
