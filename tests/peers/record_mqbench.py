"""Records MQBench's DSQ and PACT: their formulas, run and differentiated by PyTorch.

MQBench's observers take their scale and zero point from PyTorch's, as these do.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from common import Recorder, gradients, hard_inputs, with_neighbours
from torch.ao.quantization import PerChannelMinMaxObserver
from torch_support import (
    CHANNEL_LAYOUTS,
    GRIDS,
    array,
    channel_inputs,
    drifting_batches,
    leaf,
    name_of,
    recorder,
    scales,
    stacked,
)

OBSERVING = np.array([1, 1, 0, 1, 1, 0], np.uint8)
FAKE_QUANT_ON = np.array([1, 0, 1, 1, 1, 0], np.uint8)


def dsq(
    x: torch.Tensor, step: torch.Tensor, zero: torch.Tensor, limits: tuple[int, int], alpha: float
) -> torch.Tensor:
    stretch = 1 / (1 - alpha)
    steepness = math.log((2 - alpha) / alpha)
    position = x / step + zero
    # Spelled out, since the slope of torch.clamp at its bounds depends on the version. It is 1
    # in the versions that MQBench runs on.
    bounded = position.detach().clamp(*limits)
    position = torch.where(position == bounded, position, bounded)
    cell = position.floor()
    soft = cell + stretch * torch.tanh(steepness * (position - cell - 0.5)) / 2 + 0.5
    level = soft + (soft.round() - soft).detach()
    return (level - zero) * step


def along(values: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    return values.reshape([-1 if i == axis else 1 for i in range(rank)])


def dsq_functions(r: Recorder) -> None:
    def add(
        op: str, values: np.ndarray, scale: np.ndarray, zero: np.ndarray, **about: float
    ) -> None:
        x, dy = leaf(values), gradients(r.rng, values)
        parameters = [
            along(torch.tensor(p), about.get("ch_axis", 0), x.ndim) for p in (scale, zero)
        ]
        y = dsq(x, *parameters, (about["quant_min"], about["quant_max"]), about["alpha"])
        (dx,) = torch.autograd.grad(y, x, torch.tensor(dy))
        r.add(op, x=values, scale=scale, zero_point=zero, y=array(y), dy=dy, dx=array(dx), **about)

    for alpha in 0.4, 0.2, 0.9:
        for (low, high, zero), scale in zip(GRIDS, scales(r.rng, len(GRIDS))):
            x = hard_inputs(r.rng, scale, low - zero, high - zero)
            parameters = np.array([scale]), np.array([zero], np.int32)
            add("dsq_per_tensor", x, *parameters, quant_min=low, quant_max=high, alpha=alpha)
        for (low, high, zero), layout in zip(GRIDS[::2], CHANNEL_LAYOUTS):
            scale = scales(r.rng, 3)
            zeros = np.array([zero, *r.rng.integers(low, high + 1, 2)], np.int32)
            x = channel_inputs(r.rng, layout, scale, low - zeros, high - zeros)
            about = {"quant_min": low, "quant_max": high, "alpha": alpha, "ch_axis": layout[1]}
            add("dsq_per_channel", x, scale, zeros, **about)


def qparams(low: torch.Tensor, high: torch.Tensor, settings: dict) -> tuple:
    symmetric = "symmetric" in settings["qscheme"]
    rule = PerChannelMinMaxObserver(
        dtype=getattr(torch, settings["dtype"]),
        qscheme=torch.per_channel_symmetric if symmetric else torch.per_channel_affine,
        quant_min=settings["quant_min"],
        quant_max=settings["quant_max"],
    )
    scale, zero = rule._calculate_qparams(low.reshape(-1), high.reshape(-1))
    return (2 ** scale.log2().round() if settings["pot_scale"] else scale), zero.int()


def settings_of(qscheme: object, low: int, high: int, **others: object) -> dict:
    dtype = "qint8" if low < 0 else "quint8"
    limits = {"quant_min": low, "quant_max": high}
    return {"qscheme": name_of(qscheme), "dtype": dtype, **limits, "pot_scale": False, **others}


def dsq_module(r: Recorder, op: str, settings: dict) -> None:
    x = drifting_batches(r.rng, len(OBSERVING), (3, 4, 2))
    dy, steps, axis = gradients(r.rng, x), [], settings.get("ch_axis", -1)
    others = [i for i in range(3) if i != axis]
    for step, (training, fake_quant_on) in enumerate(zip(OBSERVING, FAKE_QUANT_ON)):
        y = batch = leaf(x[step])
        lowest, highest = batch.detach().amin(others), batch.detach().amax(others)
        if step == 0:
            low, high = lowest, highest
        elif training and op == "dsq_min_max":
            low, high = low.minimum(lowest), high.maximum(highest)
        elif training:
            low, high = low * 0.9 + lowest * (1 - 0.9), high * 0.9 + highest * (1 - 0.9)
        scale, zero = qparams(low, high, settings)
        if fake_quant_on:
            limits = settings["quant_min"], settings["quant_max"]
            y = dsq(batch, along(scale, axis, 3), along(zero, axis, 3), limits, 0.4)
        (dx,) = torch.autograd.grad(y, batch, torch.tensor(dy[step]))
        steps.append({"y": y, "dx": dx, "scale": scale, "zero_point": zero})
    switches = {"training": OBSERVING, "fake_quant_on": FAKE_QUANT_ON}
    r.add(op, x=x, dy=dy, **switches, **stacked(steps), **settings)


def pact_module(r: Recorder, settings: dict) -> None:
    steps, symmetric = [], "symmetric" in settings["qscheme"]
    for step, (observer_on, fake_quant_on) in enumerate(zip(OBSERVING, FAKE_QUANT_ON)):
        bounds = np.float32([6, -6] if step == 0 else r.rng.uniform(1, 6, 2) * [1, -1])
        on_bounds = with_neighbours([*bounds, -bounds[0]])
        values = np.concatenate([on_bounds, r.rng.uniform(-9, 9, 30).astype(np.float32)])
        y = x = leaf(abs(values) if step == 3 else values)
        alpha, n_alpha = leaf(bounds[:1]), leaf(bounds[1:])
        floor = torch.zeros(1) if x.min() >= 0 else -alpha if symmetric else n_alpha
        if observer_on:
            y = torch.where(x > alpha, alpha, torch.where(x < floor, floor, x))
            scale, zero = qparams(floor.detach(), alpha.detach(), settings)
        if fake_quant_on:
            limits = settings["quant_min"], settings["quant_max"]
            y = torch.fake_quantize_per_tensor_affine(y, scale.item(), zero.item(), *limits)
        dy = torch.tensor(gradients(r.rng, values))
        found = torch.autograd.grad(y, (x, alpha, n_alpha), dy, materialize_grads=True)
        above, below = (dy.abs()[beyond].sum()[None] for beyond in (x > alpha, x < floor))
        fields = {"x": x, "alpha": alpha, "n_alpha": n_alpha, "y": y, "dy": dy}
        fields.update(zip(["dx", "dalpha", "dn_alpha"], found), scale=scale, zero_point=zero)
        fields.update(alpha_terms=above + below * symmetric, n_alpha_terms=below * (not symmetric))
        steps.append(fields)
    switches = {"observer_on": OBSERVING, "fake_quant_on": FAKE_QUANT_ON}
    r.add("pact", **switches, **stacked(steps), **settings)


def main() -> None:
    r = recorder("mqbench")
    dsq_functions(r)
    per_tensor = [
        settings_of(torch.per_tensor_affine, 0, 255),
        settings_of(torch.per_tensor_affine, 0, 15, pot_scale=True),
        settings_of(torch.per_tensor_symmetric, -128, 127),
        settings_of(torch.per_tensor_symmetric, -7, 7),
    ]
    per_channel = [
        settings_of(torch.per_channel_symmetric, -8, 7, ch_axis=0),
        settings_of(torch.per_channel_affine, 0, 15, ch_axis=1),
    ]
    for settings in per_tensor + per_channel:
        dsq_module(r, "dsq_min_max", settings)
        dsq_module(r, "dsq_ema_min_max", settings)
    for settings in per_tensor:
        pact_module(r, settings)
    r.save()


if __name__ == "__main__":
    main()
