"""Records PyTorch's stateful quantizers over several steps, with their switches thrown."""

from __future__ import annotations

import numpy as np
import torch
from common import Recorder, gradients
from torch.ao import quantization as tq
from torch_support import drifting_batches, leaf, name_of, recorder, stacked

OBSERVER_ON = np.array([1, 1, 0, 1, 0, 1], np.uint8)
FAKE_QUANT_ON = np.array([1, 0, 1, 1, 0, 1], np.uint8)

PRESETS = [
    "default_fake_quant",
    "default_weight_fake_quant",
    "default_per_channel_weight_fake_quant",
    "default_embedding_fake_quant",
    "default_fused_act_fake_quant",
    "default_fused_wt_fake_quant",
    "default_fused_per_channel_wt_fake_quant",
]

# Keyword arguments of FakeQuantize, apart from the observer.
SETTINGS = [
    {},
    {"dtype": torch.qint8, "reduce_range": True},
    {"qscheme": torch.per_tensor_symmetric},
    {"qscheme": torch.per_tensor_symmetric, "quant_min": 0, "quant_max": 255},
    {"dtype": torch.qint8, "quant_min": -7, "quant_max": 7, "reduce_range": True},
    {"dtype": torch.int16, "qscheme": torch.per_tensor_symmetric, "eps": 2.0**-12},
    {"dtype": torch.uint16, "qscheme": torch.per_tensor_symmetric},
    {"dtype": torch.quint4x2},
    {"qscheme": torch.per_channel_affine, "ch_axis": 1},
    {"qscheme": torch.per_channel_symmetric, "dtype": torch.qint8, "quant_min": -8, "quant_max": 7},
    {"qscheme": torch.per_channel_affine_float_qparams},
]

FUSED_SETTINGS = [
    {"quant_min": 0, "quant_max": 255, "qscheme": torch.per_tensor_symmetric},
    {"quant_min": -127, "quant_max": 127, "dtype": torch.qint8, "averaging_constant": 0.3},
    {"quant_min": 0, "quant_max": 15, "qscheme": torch.per_channel_affine},
    {"quant_min": -7, "quant_max": 7, "dtype": torch.qint8, "qscheme": torch.per_channel_symmetric},
]


def batches(rng: np.random.Generator) -> np.ndarray:
    return drifting_batches(rng, len(OBSERVER_ON), (3, 2, 3))


def degenerate_batches(rng: np.random.Generator) -> np.ndarray:
    """Rows that are zero, constant, one-sided, subnormal, or below each floor of the scale."""
    x = drifting_batches(rng, len(OBSERVER_ON), (4,))
    rows = [0 * x, 0 * x + 2, abs(x), -abs(x), x * 1e-40, x * 1e-7, x * 1e-3, abs(x) * 1e-3]
    return np.stack([*rows, -abs(x) * 1e-3], 1).astype(np.float32)


def train(r: Recorder, op: str, module: tq.FakeQuantize, x: np.ndarray, **about: object) -> None:
    dy, steps = gradients(r.rng, x), []
    for step, (observer_on, fake_quant_on) in enumerate(zip(OBSERVER_ON, FAKE_QUANT_ON)):
        module.enable_observer(bool(observer_on))
        module.enable_fake_quant(bool(fake_quant_on))
        batch = leaf(x[step])
        y = module(batch)
        (dx,) = torch.autograd.grad(y, batch, torch.tensor(dy[step]))
        scale, zero_point = module.scale.clone(), module.zero_point.clone()
        steps.append({"y": y, "dx": dx, "scale": scale, "zero_point": zero_point})
    observer = module.activation_post_process
    final_scale, final_zero_point = module.calculate_qparams()
    final = {
        "min_val": observer.min_val,
        "max_val": observer.max_val,
        "final_scale": final_scale,
        "final_zero_point": final_zero_point,
    }
    switches = {"observer_on": OBSERVER_ON, "fake_quant_on": FAKE_QUANT_ON}
    r.add(op, x=x, dy=dy, **switches, **stacked(steps), **stacked([final]), **about)


def is_per_channel(settings: dict) -> bool:
    return "channel" in str(settings.get("qscheme"))


def attributes(settings: dict) -> dict:
    return {k: v if isinstance(v, (int, float)) else name_of(v) for k, v in settings.items()}


def inputs_for(rng: np.random.Generator, settings: dict) -> list[np.ndarray]:
    if is_per_channel(settings) and "ch_axis" not in settings:
        return [batches(rng), degenerate_batches(rng)]
    return [batches(rng)]


def moving_average(settings: dict) -> type:
    if is_per_channel(settings):
        return tq.MovingAveragePerChannelMinMaxObserver
    return tq.MovingAverageMinMaxObserver


def main() -> None:
    r = recorder("pytorch_modules")
    for name in PRESETS:
        op = "fused_preset" if "fused" in name else "preset"
        train(r, op, getattr(tq.fake_quantize, name)(), batches(r.rng), name=name)
    for settings in SETTINGS:
        extremes = tq.PerChannelMinMaxObserver if is_per_channel(settings) else tq.MinMaxObserver
        for op, observer in ("min_max", extremes), ("moving_average", moving_average(settings)):
            for x in inputs_for(r.rng, settings):
                train(r, op, tq.FakeQuantize(observer, **settings), x, **attributes(settings))
    for settings in FUSED_SETTINGS:
        for x in inputs_for(r.rng, settings):
            module = tq.FusedMovingAvgObsFakeQuantize(moving_average(settings), **settings)
            train(r, "fused", module, x, **attributes(settings))
    r.save()


if __name__ == "__main__":
    main()
