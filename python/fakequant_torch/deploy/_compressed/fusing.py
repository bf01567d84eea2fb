"""The layers that vLLM runs as one, under the first one's scheme and the largest tensor scale."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any, Iterable

import torch

from ...functional import dynamic_qparams, with_tensor_scale
from ...nn._layers import Layer, whole
from ...nn._plan import Choice, Plan
from ...nn._quantizers import DynamicQuantizer, FixedQuantizer, TensorScaled, power_of_two_above
from ...scheme import FloatFormat, GranularityKind, ScaleRule

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FIRST = {name: names[0] for names in _FUSED for name in names}
# A tensor scale stays while the weights train. In a small float, room for them to grow is free.
_HEADROOM = 2


def scale_set(layer: Layer) -> str:
    """It is the same for the layers that must have one tensor scale."""
    parent, _, last = re.sub(r"experts\.\d+\.", "experts.", layer.name).rpartition(".")
    return f"{parent}.{_FIRST.get(last, last)}"


def scheme_set(layer: Layer) -> str:
    """It is the same for the layers that must have one scheme."""
    return re.sub(r"(?<=\.experts\.).*", "", scale_set(layer))


def check_alike(sets: Iterable[tuple[str, str, Any]], what: str) -> None:
    """Each item has its set, its name and its value."""
    firsts: dict[str, tuple[str, Any]] = {}
    for key, name, value in sets:
        first, wanted = firsts.setdefault(key, (name, value))
        if value != wanted:
            raise ValueError(f"vLLM runs {first} and {name} as one, so they need the same {what}")


def _join(layers: list[Layer]) -> None:
    scales = []
    for layer in layers:
        rows, scheme = (
            layer.rows(whole(layer.module._parameters[layer.attribute])),
            layer.quantizer.scheme,
        )
        if scheme.scale_rule is ScaleRule.nvfp4:
            scales.append(with_tensor_scale(scheme, rows).tensor_scale or 0)
        else:
            scales.append(float(dynamic_qparams(rows, scheme).scale))
    scale = power_of_two_above(_HEADROOM * max(scales))
    for layer in layers:
        if isinstance(layer.quantizer, FixedQuantizer):
            layer.quantizer.scale.fill_(scale)
        else:
            layer.quantizer.scheme = replace(layer.quantizer.scheme, tensor_scale=scale)


@torch.no_grad()
def share_tensor_scales(plan: Plan) -> None:
    """Gives each set whose tensor scales would follow its weights one scale that stays."""
    sets: dict[tuple[str, Any], list[Choice]] = {}
    for choice in plan.choices:
        if type(choice.quantizer) is not DynamicQuantizer:
            continue
        scheme = choice.quantizer.scheme
        if scheme.scale_rule is ScaleRule.nvfp4 and scheme.tensor_scale is None:
            choice.rule = scheme, TensorScaled
        elif (
            isinstance(scheme.format, FloatFormat)
            and scheme.granularity.kind is GranularityKind.tensor
        ):
            choice.rule = scheme, FixedQuantizer
        else:
            continue
        choice.choose()
        sets.setdefault((scale_set(choice.tied[0]), scheme), []).append(choice)
    for choices in sets.values():
        layers = [choice.layers[0] for choice in choices]
        if layers[0].weight.is_meta:
            layers[0].quantizer._join = partial(_join, layers)
        else:
            _join(layers)
