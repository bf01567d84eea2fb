"""The ops, for tensors of float32, bfloat16 or float16. Results have x's type and layout."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from .ops import ops
from .scheme import Rounding, Scheme, Symmetry, _checked, _decode_scheme, _encoded


class QParams(NamedTuple):
    scale: Tensor
    zero_point: Tensor  # under Symmetry.offset, the offsets


def parse_scheme(text: str) -> Scheme:
    """The scheme that `to_string` wrote, or that words such as "gguf:q4_k" name."""
    try:
        return _decode_scheme(ops._parse_scheme(text))
    except RuntimeError as error:  # as which the stable ABI passes on every error
        raise ValueError(str(error)) from None


def to_string(scheme: Scheme) -> str:
    """Text that `parse_scheme` reads back, here and in C++."""
    return str(ops._scheme_text(_encoded(scheme)))


def bits_per_weight(scheme: Scheme, shape: Sequence[int]) -> float:
    """What a tensor of this shape takes for each element, with its scales as they are stored."""
    return float(ops._bits_per_weight(_encoded(scheme), list(shape)))


def with_tensor_scale(scheme: Scheme, *tensors: Tensor) -> Scheme:
    """An NVFP4 scheme, under the one tensor scale that fits all of these tensors."""
    free = replace(_checked(scheme), tensor_scale=None).encode()
    fitted = max(ops._tensor_scale(x.detach(), free).item() for x in tensors)
    return replace(scheme, tensor_scale=fitted)


def _seed(x: Tensor, scheme: Scheme) -> Tensor | None:
    """Noise follows from the generator of x's device, which activation checkpointing rewinds."""
    is_random = scheme.rounding is Rounding.stochastic
    return torch.randint(2**62, (), device=x.device) if is_random else None


def fake_quant(
    x: Tensor, scheme: Scheme, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    """(clamp(round(x / s) + z, qmin, qmax) - z) * s. Only x gets a gradient, where not clipped."""
    return ops.fake_quant(x, scale, zero_point, _encoded(scheme), _seed(x, scheme))


class Ste(Enum):
    """Where the straight-through estimator passes the gradient."""

    clipped = 0  # where the value was not clipped
    identity = 1  # everywhere


def dynamic_fake_quant(x: Tensor, scheme: Scheme, *, ste: Ste = Ste.identity) -> Tensor:
    """`fake_quant` with the parameters that fit x, in one pass where the groups are small."""
    if not isinstance(ste, Ste):
        raise TypeError(f"ste must be Ste.clipped or Ste.identity, got {ste!r}")
    arguments = x, _encoded(scheme), _seed(x, scheme)
    if ste is Ste.identity:
        return ops._identity_ste_fake_quant(*arguments)
    if torch.is_grad_enabled() and x.requires_grad:
        # The backward then neither reads x nor fits the scales again.
        return ops._fake_quant_with_mask(*arguments)[0]
    return ops.dynamic_fake_quant(*arguments)


def dynamic_qparams(x: Tensor, scheme: Scheme) -> QParams:
    """The float32 parameters that fit each group's finite values. They carry no gradient."""
    return QParams(*ops.dynamic_qparams(x.detach(), _encoded(scheme)))


def lsq(
    x: Tensor,
    scheme: Scheme,
    scale: Tensor,
    zero_point: Tensor | None = None,
    gradient_scale: float | None = None,
) -> Tensor:
    """Learned step size quantization; LSQ+ with an affine scheme and a zero point."""
    return ops.lsq(x, scale, zero_point, _encoded(scheme), gradient_scale, _seed(x, scheme))


def dsq(
    x: Tensor, scheme: Scheme, alpha: Tensor, upper: Tensor, lower: Tensor | None = None
) -> Tensor:
    """Differentiable soft quantization, with a learned range and a learned softness in (0, 1)."""
    return ops.dsq(x, alpha, upper, lower, _encoded(scheme), _seed(x, scheme))


def tqt(x: Tensor, scheme: Scheme, log2_threshold: Tensor) -> Tensor:
    """Trained quantization thresholds, whose steps are powers of two."""
    return ops.tqt(x, log2_threshold, _encoded(scheme), _seed(x, scheme))


def pact(x: Tensor, scheme: Scheme, upper: Tensor, lower: Tensor | None = None) -> Tensor:
    """A learned clipping range. `lower` is for an affine scheme."""
    return ops.pact(x, upper, lower, _encoded(scheme), _seed(x, scheme))


def pareto(x: Tensor, scheme: Scheme, alpha: Tensor) -> Tensor:
    """ParetoQ's learned range, for the formats codebook[2]{-1,1}, int[-1,1] and int2."""
    return ops.pareto(x, alpha, _encoded(scheme), _seed(x, scheme))


class LearnedRounding(Enum):
    auto_round = 0
    ada_round = 1
    hard_ada_round = 2


def learned_round(
    x: Tensor,
    scheme: Scheme,
    v: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    method: LearnedRounding,
) -> Tensor:
    """`fake_quant`, with the rounding that v chooses for each element."""
    shift = None if _checked(scheme).symmetry is Symmetry.symmetric else zero_point
    return ops.learned_round(x, v, scale, shift, scheme.encode(), method.value, None)


def ada_round_penalty(v: Tensor, beta: float) -> Tensor:
    """The sum of 1 - |2h - 1|^beta, which drives each of AdaRound's shares h to 0 or 1."""
    return ops.ada_round_penalty(v, beta)[0]


def hadamard(x: Tensor, size: int, signs: Tensor | None = None, axis: int = -1) -> Tensor:
    """Multiplies each run of `size` along the axis by its signs, and then by S / sqrt(size)."""
    return ops.hadamard(x, signs, size, axis, False)


def inverse_hadamard(x: Tensor, size: int, signs: Tensor | None = None, axis: int = -1) -> Tensor:
    """Undoes `hadamard`."""
    return ops.hadamard(x, signs, size, axis, True)
