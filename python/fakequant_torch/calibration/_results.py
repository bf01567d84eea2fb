"""The rounded tensors of a block or of the ends, as they are saved and then given to the model.

A parameter is under its key, its scales under KEY/NAME, and a note is an empty tensor under /NOTE.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ..functional import QParams, fake_quant
from ..nn._layers import Layer, layers_of, quantized_layers, quantizer_of, set_quantizer
from ..nn._quantizers import FixedQuantizer
from ..scheme import Scheme
from ._gptq import Rounded

Tensors = Mapping[str, Tensor]
Users = Mapping[int, list[Layer]]  # the quantized layers of each weight of the model, by its id


class Copy(NamedTuple):
    """A working copy of a part of the model. A tied weight has a scheme under its first key."""

    original: nn.Module
    module: nn.Module
    layers: dict[str, Layer]
    schemes: dict[str, Scheme]

    @classmethod
    def of(cls, original: nn.Module, module: nn.Module) -> Copy:
        keys = dict(module.named_parameters())
        quantized = (each for each in quantized_layers(original) if each.key in keys)
        schemes = {each.key: each.quantizer.scheme for each in quantized}
        return cls(original, module, {each.key: each for each in layers_of(module)}, schemes)


def to_tensors(
    copy: Copy, done: Mapping[str, Rounded], notes: Iterable[str] = ()
) -> dict[str, Tensor]:
    """The parameters that have changed, in the original's types. A weight that is narrowed to 16
    bits still rounds to the level that was chosen for it."""
    tensors = {f"/{note}": torch.empty(0) for note in notes}
    for key, (scheme, rows, qparams) in done.items():
        copy.layers[key].assign(fake_quant(rows, scheme, *qparams))
        grid = scheme.granularity.grid_shape(rows.shape)
        for name, values in qparams._asdict().items():
            tensors[f"{key}/{name}"] = values.view(grid).clone()
        if scheme.tensor_scale is not None:
            tensors[f"{key}/tensor_scale"] = torch.tensor(scheme.tensor_scale, dtype=torch.float64)
    for key, parameter in copy.module.named_parameters():
        own = copy.original.get_parameter(key)
        values = parameter.detach().to(own.dtype).cpu()
        if key in done or not values.equal(own.cpu()):
            tensors[key] = values.clone()
    return tensors


def notes_in(tensors: Tensors) -> list[str]:
    return sorted(key[1:] for key in tensors if key.startswith("/"))


def _scales_in(tensors: Tensors, key: str, scheme: Scheme, like: Tensor) -> tuple[Scheme, QParams]:
    if (whole := tensors.get(f"{key}/tensor_scale")) is not None:
        scheme = replace(scheme, tensor_scale=float(whole))
    return scheme, QParams(*(tensors[f"{key}/{name}"].to(like.device) for name in QParams._fields))


def load_into_copy(copy: Copy, tensors: Tensors) -> None:
    """It gets the exact values that an export would have."""
    for key, parameter in copy.module.named_parameters():
        if key in tensors:
            parameter.copy_(tensors[key])
    for key, wanted in copy.schemes.items():
        scheme, qparams = _scales_in(tensors, key, wanted, rows := copy.layers[key].rows())
        copy.layers[key].assign(fake_quant(rows, scheme, *qparams))


def _fix(layers: list[Layer], fixed: FixedQuantizer) -> None:
    for layer in layers:
        set_quantizer(layer, fixed.train(layers[0].module.training))


def load_into_model(part: nn.Module, users: Users, tensors: Tensors) -> None:
    """Like `round_to_nearest`, it may be called again after an interrupt."""
    for key in (each for each in tensors if "/" not in each):
        (parameter := part.get_parameter(key)).copy_(tensors[key])
        if layers := users.get(id(parameter)):
            scheme, qparams = _scales_in(tensors, key, layers[0].quantizer.scheme, parameter)
            _fix(layers, FixedQuantizer(scheme, layers[0].rows(), qparams))


def round_to_nearest(users: Users) -> None:
    for layers in users.values():
        first = layers[0]
        fixed = quantizer_of(first.module, first.attribute)
        if not isinstance(fixed, FixedQuantizer):
            fixed = FixedQuantizer(fixed.scheme, first.rows())
        _fix(layers, fixed)
        first.assign(fixed(first.rows()))
