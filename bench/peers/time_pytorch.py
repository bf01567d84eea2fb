"""Times eager PyTorch: its fused ops, called without modules or autograd, and the formulas."""

from __future__ import annotations

from typing import Iterator

import torch
from formulas import DECAY, Array, Grid
from race import Task, Way, formula_way, race
from rows import INTEGER_FORWARDS, named
from torch_support import TORCH, torch_peer

aten = torch.ops.aten


def forward(g: Grid) -> Way:
    scale, zero = g.scale.flatten(), g.zero.flatten().int()
    if g.axis is None:
        op, arguments = torch.fake_quantize_per_tensor_affine, [scale.item(), zero.item()]
    else:
        op, arguments = torch.fake_quantize_per_channel_affine, [scale, zero, g.axis]
    return Way(op.__name__, lambda: [op(g.x, *arguments, g.qmin, g.qmax)])


def real_codes(g: Grid) -> Way:
    arguments = g.x, g.scale.item(), int(g.zero), torch.quint8
    return Way("quantize_per_tensor", lambda: [torch.quantize_per_tensor(*arguments).dequantize()])


def moving_average(g: Grid) -> Way:
    on = torch.ones(1, dtype=torch.long)
    state = [value.flatten().clone() for value in (g.lower, g.upper, g.scale, g.zero.int())]
    op = torch.fused_moving_avg_obs_fake_quant
    arguments = g.x, on, on, *state, 1 - DECAY, g.qmin, g.qmax, 0
    return Way(op.__name__, lambda: [op(*arguments)])


def ste(g: Grid) -> Way:
    arguments = g.x, g.scale.item(), int(g.zero), g.qmin, g.qmax

    def step() -> list[Array]:
        y, mask = aten.fake_quantize_per_tensor_affine_cachemask(*arguments)
        return [y, aten.fake_quantize_per_tensor_affine_cachemask_backward(g.dy, mask)]

    return Way("fake_quantize_per_tensor_affine_cachemask", step)


def lsq(g: Grid) -> Way:
    kind, axis = ("tensor", []) if g.axis is None else ("channel", [g.axis])
    name = f"_fake_quantize_learnable_per_{kind}_affine"
    op, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
    arguments = g.x, g.scale.flatten(), g.zero.flatten(), *axis, g.qmin, g.qmax, g.lsq_factor
    return Way(name, lambda: [op(*arguments), *backward(g.dy, *arguments)[:2]])


def min_max(g: Grid) -> Way:
    axis = None if g.axis is None else g.reduced[0]
    return Way("aminmax", lambda: list(torch.aminmax(g.x, dim=axis)))


FUSED = [
    (forward, INTEGER_FORWARDS),
    (real_codes, ["forward/half_even"]),
    (moving_average, ["moving_average"]),
    (ste, ["ste"]),
    (lsq, named("lsq/")),
    (min_max, named("min_max/")),
]


def ways(task: Task) -> Iterator[Way]:
    yield from (way(task.tensors) for way, rows in FUSED if task.name in rows)
    yield formula_way(TORCH, task)


race(torch_peer("PyTorch", torch.__version__, ways))
