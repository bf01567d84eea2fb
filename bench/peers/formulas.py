"""The work of each row, over any array library.

Over NumPy these are the definitions that every result is checked against. The peers also run them,
compiled where they can, with each backward written out so that none pays for autograd.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

Array = Any
BINS = 2048
DECAY = 0.9
FP8_MAX = 448
OPERATIONS = "abs amax amin clip exp2 floor log log2 reshape round sum tanh where zeros_like"


class Grid(NamedTuple):
    """A matrix, its gradient, and parameters that broadcast against it."""

    x: Array
    dy: Array
    scale: Array
    zero: Array
    lower: Array
    upper: Array
    alpha: Array
    qmin: int
    qmax: int
    reduced: tuple[int, ...]

    @property
    def axis(self) -> int | None:
        """The channel axis, if there is one."""
        return 1 - self.reduced[0] if len(self.reduced) == 1 else None

    @property
    def lsq_factor(self) -> float:
        """What LSQ multiplies the gradient of a scale by."""
        return (math.prod([self.x.shape[axis] for axis in self.reduced]) * self.qmax) ** -0.5

    def converted(self, convert: Any) -> Grid:
        arrays = {name: value for name, value in self._asdict().items() if hasattr(value, "shape")}
        return self._replace(**{name: convert(value) for name, value in arrays.items()})


def operations(library: Any, **own: Any) -> Any:
    """The `xp` of the formulas. `own` has through_fp8, uniform, histogram, and what is renamed."""
    common = {name: getattr(library, name) for name in OPERATIONS.split() if name not in own}
    return SimpleNamespace(**common, **own)


def per_group(xp: Any, reduce: Any, values: Array, g: Grid) -> Array:
    return xp.reshape(reduce(values, g.reduced), g.scale.shape)


def masked(xp: Any, keep: Array, values: Array) -> Array:
    return xp.where(keep, values, xp.zeros_like(values))


def dequantized(xp: Any, rounded: Array, g: Grid) -> Array:
    return (xp.clip(rounded + g.zero, g.qmin, g.qmax) - g.zero) * g.scale


def in_range(level: Array, g: Grid) -> Array:
    return (level >= g.qmin) & (level <= g.qmax)


def affine(xp: Any, g: Grid) -> Grid:
    """`g` with the scale and zero point that cover its range."""
    scale = (g.upper - g.lower) / (g.qmax - g.qmin)
    return g._replace(scale=scale, zero=g.qmin - xp.round(g.lower / scale))


def forward(xp: Any, g: Grid) -> list[Array]:
    return [dequantized(xp, xp.round(g.x / g.scale), g)]


def symmetric(xp: Any, g: Grid) -> list[Array]:
    return [xp.clip(xp.round(g.x / g.scale), g.qmin, g.qmax) * g.scale]


def stochastic(xp: Any, g: Grid) -> list[Array]:
    return [dequantized(xp, xp.floor(g.x / g.scale + xp.uniform(g.x.shape)), g)]


def fp8(xp: Any, g: Grid) -> list[Array]:
    return [xp.through_fp8(xp.clip(g.x / g.scale, -FP8_MAX, FP8_MAX)) * g.scale]


def dynamic(xp: Any, g: Grid) -> list[Array]:
    return symmetric(xp, g._replace(scale=per_group(xp, xp.amax, xp.abs(g.x), g) / g.qmax))


def mxfp4(xp: Any, g: Grid) -> list[Array]:
    scale = xp.exp2(xp.floor(xp.log2(per_group(xp, xp.amax, xp.abs(g.x), g))) - 2)
    u = xp.clip(g.x / scale, -6, 6)
    size = xp.abs(u)
    coarse = xp.where(size < 4, xp.round(u), xp.round(u * 0.5) * 2)
    return [xp.where(size < 2, xp.round(u * 2) * 0.5, coarse) * scale]


def min_max(xp: Any, g: Grid) -> list[Array]:
    return [per_group(xp, xp.amin, g.x, g), per_group(xp, xp.amax, g.x, g)]


def moving_average(xp: Any, g: Grid) -> list[Array]:
    lower, upper = min_max(xp, g)
    lower, upper = DECAY * g.lower + (1 - DECAY) * lower, DECAY * g.upper + (1 - DECAY) * upper
    return forward(xp, affine(xp, g._replace(lower=lower, upper=upper)))


def histogram(xp: Any, g: Grid) -> list[Array]:
    return [xp.histogram(g.x)]


def ste_backward(xp: Any, g: Grid) -> list[Array]:
    return [masked(xp, in_range(xp.round(g.x / g.scale) + g.zero, g), g.dy)]


def lsq_backward(xp: Any, g: Grid) -> list[Array]:
    u = g.x / g.scale
    level = xp.round(u)
    inside = in_range(level, g)
    slope = xp.clip(level, g.qmin, g.qmax) - masked(xp, inside, u)
    return [masked(xp, inside, g.dy), per_group(xp, xp.sum, g.dy * slope, g) * g.lsq_factor]


def dsq_backward(xp: Any, g: Grid) -> list[Array]:
    """The gradients of x, alpha, upper and lower, through a tanh curve in each cell."""
    scaled = g.x / g.scale
    u = scaled + g.zero
    inside, level = in_range(u, g), xp.clip(u, g.qmin, g.qmax)
    hard = xp.clip(xp.round(scaled) + g.zero, g.qmin, g.qmax)  # with the forward's ties
    gain, sharpness = 1 / (1 - g.alpha), xp.log((2 - g.alpha) / g.alpha)
    offset = level - xp.floor(level) - 0.5
    curve = xp.tanh(sharpness * offset)
    bend, passed = 1 - curve * curve, masked(xp, inside, g.dy)
    dx = passed * bend * (gain * sharpness / 2)
    by_alpha = gain * curve - bend * offset * (2 / (g.alpha * (2 - g.alpha)))
    d_alpha = per_group(xp, xp.sum, passed * by_alpha, g) * g.scale * gain / 2
    d_upper = per_group(xp, xp.sum, g.dy * hard - dx * level, g) / (g.qmax - g.qmin)
    return [dx, d_alpha, d_upper, per_group(xp, xp.sum, g.dy - dx, g) - d_upper]
