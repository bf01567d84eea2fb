"""An activation's quantizer as QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...functional import dynamic_qparams, to_string
from ...nn._quantizers import DynamicQuantizer
from ...nn._sites import BETWEEN_EXPERTS, Site, leader_of
from ...scheme import (
    GranularityKind,
    IntFormat,
    Rounding,
    ScaleRule,
    Scheme,
    Symmetry,
    float8_e4m3fn,
    float8_e5m2,
)

OPSET = 21
_FLOATS = {float8_e4m3fn: torch.float8_e4m3fn, float8_e5m2: torch.float8_e5m2}


def _type_of(scheme: Scheme) -> torch.dtype | None:
    numbers = scheme.format
    if not isinstance(numbers, IntFormat):
        return _FLOATS.get(numbers)  # type: ignore[arg-type]
    kinds = torch.uint8, torch.int8, torch.uint16, torch.int16
    holding = (
        t for t in kinds if torch.iinfo(t).min <= numbers.qmin <= numbers.qmax <= torch.iinfo(t).max
    )
    return next(holding, None)


def check_site(site: Site) -> None:
    quantizer = leader_of(site.quantizer)
    scheme, is_dynamic = quantizer.scheme, isinstance(quantizer, DynamicQuantizer)
    own = GranularityKind.token if is_dynamic else GranularityKind.channel
    is_plain = Scheme(scheme.format, scheme.granularity, scheme.symmetry) == scheme
    for is_wrong, cause in (
        (site.attribute == BETWEEN_EXPERTS, "it lies within fused experts"),
        (_type_of(scheme) is None, "QuantizeLinear takes FP8, and integers of up to 16 bits"),
        (
            scheme.granularity.kind not in (GranularityKind.tensor, own),
            f"its scales must be for the tensor, or for each {own.name}",
        ),
        (scheme.symmetry is Symmetry.offset, "QuantizeLinear has no offsets"),
        (scheme.rounding is not Rounding.half_even, "QuantizeLinear rounds half to even"),
        (scheme.convention.name not in ("onnx", "pytorch"), "its convention is not ONNX's"),
        (is_dynamic and not is_plain, f"a dynamic scheme has only the rule {ScaleRule.fit.name}"),
    ):
        if is_wrong:
            raise ValueError(f"{site.name} cannot be {to_string(scheme)!r}: {cause}")


def _pair(x: Tensor, scale: Tensor, zero_point: Tensor, scheme: Scheme, axis: int) -> Tensor:
    kind, numbers = _type_of(scheme), scheme.format
    assert kind is not None
    if (
        isinstance(numbers, IntFormat)
        and numbers.qmax - numbers.qmin < 2 ** (8 * kind.itemsize) - 1
    ):
        shape = [-1, *[1] * (x.dim() - 1 - axis % x.dim())]
        low, high = (
            ((q - zero_point) * scale).reshape(shape) for q in (numbers.qmin, numbers.qmax)
        )
        x = x.maximum(low).minimum(high)
    for op, result in ("QuantizeLinear", kind), ("DequantizeLinear", torch.float32):
        inputs, settings = (x, scale, zero_point.to(kind)), {"axis": axis} if scale.dim() else {}
        x = torch.onnx.ops.symbolic(
            op, inputs, settings, dtype=result, shape=x.shape, version=OPSET
        )
    return x


def _dynamic(x: Tensor, scheme: Scheme, steps: int, middle: float) -> Tensor:
    """The graph finds the scales as `dynamic_qparams` does. The last two are for symmetric ones."""
    by_token, numbers = scheme.granularity.kind is GranularityKind.token, scheme.format
    rows, axes = x.reshape(-1, x.shape[-1]), (1,) if by_token else (0, 1)
    low, high = rows.amin(axes).clamp(max=0), rows.amax(axes).clamp(min=0)
    if isinstance(numbers, IntFormat) and scheme.symmetry is Symmetry.affine:
        scale = ((high - low) / (numbers.qmax - numbers.qmin)).clamp(min=torch.finfo().tiny)
        zero_point = (numbers.qmin - low / scale).round()
    else:
        scale = (high.maximum(-low) / steps).clamp(min=torch.finfo().tiny)
        zero_point = torch.full_like(scale, middle)
    return _pair(rows, scale, zero_point, scheme, 0).reshape(x.shape)


class Pair(nn.Module):
    """It is its quantizer, except while it is traced."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.__dict__["quantizer"], self.is_on = quantizer.eval(), True
        self.is_static = not isinstance(quantizer, DynamicQuantizer)
        self.scheme = quantizer.scheme
        if self.is_static:
            self.scheme, qparams = quantizer.deployed(torch.ones(1, device="cpu"))
            self.scale, self.zero_point = (
                nn.Buffer(each.detach().flatten().squeeze().clone()) for each in qparams
            )
        else:
            unit = dynamic_qparams(torch.ones(1, device="cpu"), self.scheme)
            self.steps, self.middle = round(1 / float(unit.scale)), float(unit.zero_point)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return self.quantizer(x) if self.is_on else x
        if self.is_static:
            return _pair(x, self.scale, self.zero_point, self.scheme, self.scheme.granularity.axis)
        return _dynamic(x, self.scheme, self.steps, self.middle)
