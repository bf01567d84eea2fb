"""Encoding a weight with the parameters of its forward."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional import dynamic_qparams
from ..nn._layers import Layer
from ..nn._quantizers import settled
from ..scheme import Rounding, Scheme


class Encoded(NamedTuple):
    scheme: Scheme
    scale: Tensor  # a row for each output, unless all share one
    result: Any  # of the op


def _run(op: Any, scheme: Scheme, values: Tensor, *qparams: Tensor) -> Encoded:
    if scheme.rounding is Rounding.stochastic:
        raise ValueError("stochastic rounding has no one result to export")
    scale, zero_point = (each.detach().cpu() for each in qparams)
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


def digest(values: Tensor) -> bytes:
    """It stands in for values that would take too much memory to keep. Adding 0 makes -0 into 0."""
    return hashlib.sha256((values.detach().cpu().float() + 0).contiguous().numpy()).digest()
