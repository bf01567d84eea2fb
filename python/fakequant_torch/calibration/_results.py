"""The rounded tensors of a block or of the ends, as they are saved and then given to the model."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..functional import QParams, fake_quant
from ..nn._layers import Layer, set_quantizer
from ..nn._quantizers import FixedQuantizer
from ..scheme import Scheme
from ._gptq import Rounded


def _scheme_in(tensors: Mapping[str, Tensor], key: str, scheme: Scheme) -> Scheme:
    saved = tensors.get(f"{key}/tensor_scale")
    return scheme if saved is None else replace(scheme, tensor_scale=float(saved))


def _qparams_in(tensors: Mapping[str, Tensor], key: str, device: torch.device) -> QParams:
    return QParams(*(tensors[f"{key}/{name}"].to(device) for name in QParams._fields))


def to_tensors(
    original: nn.Module, copy: nn.Module, layers: Mapping[str, Layer], done: Mapping[str, Rounded]
) -> dict[str, Tensor]:
    """The copy's parameters that have changed, in the original's types, and their scales. A weight
    that is narrowed to 16 bits still rounds to the level that was chosen for it."""
    tensors = {}
    for key, (scheme, rows, qparams) in done.items():
        layers[key].assign(fake_quant(rows, scheme, *qparams))
        grid = scheme.granularity.grid_shape(rows.shape)
        tensors.update(
            {f"{key}/{name}": each.view(grid).clone() for name, each in qparams._asdict().items()}
        )
        if scheme.tensor_scale is not None:
            tensors[f"{key}/tensor_scale"] = torch.tensor(scheme.tensor_scale, dtype=torch.float64)
    for key, parameter in copy.named_parameters():
        own = original.get_parameter(key)
        values = parameter.detach().to(own.dtype).cpu()
        if key in done or not values.equal(own.cpu()):
            tensors[key] = values.clone()
    return tensors


def load_into_copy(
    copy: nn.Module,
    layers: Mapping[str, Layer],
    schemes: Mapping[str, Scheme],
    tensors: Mapping[str, Tensor],
) -> None:
    """The copy gets the exact values that an export would have."""
    for key, parameter in copy.named_parameters():
        if key in tensors:
            parameter.copy_(tensors[key])
    for key, scheme in schemes.items():
        rows = layers[key].rows()
        qparams = _qparams_in(tensors, key, rows.device)
        layers[key].assign(fake_quant(rows, _scheme_in(tensors, key, scheme), *qparams))


def load_into_model(
    part: nn.Module, users: Mapping[int, Iterable[Layer]], tensors: Mapping[str, Tensor]
) -> None:
    """`users` has the quantized layers of each weight, by its id."""
    for key in (each for each in tensors if "/" not in each):
        (parameter := part.get_parameter(key)).copy_(tensors[key])
        if layers := list(users.get(id(parameter), ())):
            first = layers[0]
            scheme = _scheme_in(tensors, key, first.quantizer.scheme)
            fixed = FixedQuantizer(
                scheme, first.rows(), _qparams_in(tensors, key, parameter.device)
            )
            for layer in layers:
                set_quantizer(layer, fixed.train(first.module.training))
