"""Rounding a whole language model well, with no fine-tuning."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..nn._layers import Layer, device_of, frozen, quantized_layers
from ..nn._quantizers import DynamicQuantizer
from ..nn._widening import in_float32
from ..scheme import Rounding
from ._blocks import (
    blocks_of,
    check_windows,
    search_the_rest,
    swapped,
)
from ._distillation import distil, mean_divergence
from ._gptq_driver import run_gptq
from ._rounding_driver import METHODS, learn_rounding
from ._sampling import sample_windows

__all__ = ["distil", "mean_divergence", "round_weights", "sample_windows"]


def round_weights(
    model: Any, windows: Tensor, *, method: str = "gptq", steps: int | None = None
) -> None:
    """Chooses the scales and levels of a prepared model's weights, one block at a time.

    Each row of `windows` is a text's tokens. The method is "gptq", or "auto_round" or "ada_round"
    with so many `steps` for each block. The float weights are replaced by the rounded ones.
    """
    layers = quantized_layers(model)
    _check(layers, method, steps)
    check_windows(model, windows)
    windows = windows.to(device_of(model))
    with frozen(model), in_float32(model):
        with swapped(layers, {}):
            blocks = blocks_of(model, windows[0])
        if method == "gptq":
            run_gptq(model, blocks, windows)
        else:
            learn_rounding(model, blocks, windows, method, steps or METHODS[method][1])
    search_the_rest(model)


def _check(layers: list[Layer], method: str, steps: int | None) -> None:
    if method != "gptq" and method not in METHODS:
        raise ValueError(f"the method must be gptq, {' or '.join(METHODS)}, got {method!r}")
    if steps is not None and (method == "gptq" or steps < 1):
        raise ValueError(f"{method} cannot take {steps} steps")
    if not layers:
        raise ValueError("no weight has a quantizer; call prepare first")
    for layer in layers:
        name, weight, quantizer = layer.name, layer.weight, layer.quantizer
        if not isinstance(quantizer, DynamicQuantizer):
            raise ValueError(f"{name} has a {type(quantizer).__name__}, whose scales are its own")
        if quantizer.scheme.rounding not in (
            Rounding.half_even,
            Rounding.half_away,
            Rounding.half_up,
        ):
            raise ValueError(f"{name} must round to the nearest level")
        if not weight.isfinite().all():
            raise ValueError(f"the weight of {name} is not finite")
