"""The ops, for CPU tensors of float32, bfloat16 or float16. Results have x's type and layout."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ._registration import ops
from .scheme import Scheme


class QParams(NamedTuple):
    scale: Tensor
    zero_point: Tensor


def fake_quant(
    x: Tensor, scheme: Scheme, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    """(clamp(round(x / s) + z, qmin, qmax) - z) * s. Only x gets a gradient, where not clipped."""
    return ops.fake_quant(x, scale, zero_point, scheme.encode())


def dynamic_fake_quant(x: Tensor, scheme: Scheme) -> Tensor:
    """`fake_quant` with the parameters that fit x, in one pass where the groups are small."""
    return ops.dynamic_fake_quant(x, scheme.encode())


def dynamic_qparams(x: Tensor, scheme: Scheme) -> QParams:
    """The float32 parameters that fit each group's finite values. They carry no gradient."""
    return QParams(*ops.dynamic_qparams(x.detach(), scheme.encode()))


def lsq(
    x: Tensor,
    scheme: Scheme,
    scale: Tensor,
    zero_point: Tensor | None = None,
    gradient_scale: float | None = None,
) -> Tensor:
    """Learned step size quantization; LSQ+ with an affine scheme and a zero point."""
    return ops.lsq(x, scale, zero_point, scheme.encode(), gradient_scale)


def dsq(
    x: Tensor, scheme: Scheme, alpha: Tensor, upper: Tensor, lower: Tensor | None = None
) -> Tensor:
    """Differentiable soft quantization, with a learned range and a learned softness in (0, 1)."""
    return ops.dsq(x, alpha, upper, lower, scheme.encode())
