"""A model's tensors, one at a time and whole, as an export takes them."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional import dynamic_qparams
from ..nn._layers import Layer, gathered, whole
from ..nn._quantizers import Quantizer, settled
from ..scheme import Rounding, Scheme


class Encoded(NamedTuple):
    scheme: Scheme
    scale: Tensor  # a row for each output, unless all share one
    result: Any  # of the op


def checked(layer: Layer) -> Layer:
    """The layer, gathered, if its weight is finite."""
    layer = gathered(layer)
    finite(layer.key, layer.weight)
    return layer


def finite(name: str, tensor: Tensor) -> Tensor:
    values = whole(tensor)
    if values.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values")
    if values.is_floating_point() and not values.isfinite().all():
        nans, infinities = int(values.isnan().sum()), int(values.isinf().sum())
        raise ValueError(f"{name} holds {nans} NaNs and {infinities} infinities")
    return values


def _run(op: Any, scheme: Scheme, values: Tensor, *qparams: Tensor) -> Encoded:
    if scheme.rounding is Rounding.stochastic:
        raise ValueError("stochastic rounding has no one result to export")
    scale, zero_point = (each.cpu() for each in qparams)
    result = op(values.cpu(), scale, zero_point, scheme.encode())
    return Encoded(scheme, scale.reshape(min(len(values), scale.numel()), -1), result)


def encode(op: Any, layer: Layer) -> Encoded:
    """Runs an encoding op on the layer's float weight, with the parameters of its forward."""
    try:
        scheme, qparams = layer.quantizer.deployed(layer.rows())
        return _run(op, scheme, layer.quantizer._to_encode(layer.rows()), *qparams)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{layer.name}: {error}") from None


def encode_sample(op: Any, layer: Layer) -> Encoded:
    """The same on two rows of ones, to find out whether the op takes the layer."""
    try:
        rows = torch.ones(2, *layer.rows().shape[1:], device="cpu")
        scheme = settled(layer.quantizer._deployed_scheme(rows), rows)
        return _run(op, scheme, rows, *dynamic_qparams(rows, scheme))
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{layer.name}: {error}") from None


def other_modules(model: nn.Module, layers: list[Layer]) -> list[tuple[str, nn.Module]]:
    """All but the weights' quantizers. A file would leave any other quantizer out."""
    of_weights = {part for each in layers if each.quantizer for part in each.quantizer.modules()}
    others = [(name, module) for name, module in model.named_modules() if module not in of_weights]
    for name, module in others:
        if isinstance(module, Quantizer):
            raise ValueError(f"its quantizer {name} is not that of a weight")
    return others


def float_tensors(model: nn.Module, layers: list[Layer]) -> dict[str, Tensor]:
    """The model's state, but for its quantized weights and their quantizers."""
    quantized = {layer.key for layer in layers if layer.quantizer is not None}
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name not in quantized and name.partition("_quantizer.")[0] not in quantized
    }


def digest(values: Tensor) -> bytes:
    """It stands in for values that would take too much memory to keep. Adding 0 makes -0 into 0."""
    return hashlib.sha256((values.detach().cpu().float() + 0).contiguous().numpy()).digest()
