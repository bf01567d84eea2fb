"""The rows of the table, under the names that bench/kernels gives them, and their inputs."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, NamedTuple, Sequence

import formulas as f
import numpy as np
from formulas import Array, Grid
from timing import Shape

GROUP = 32


def round_to_e4m3(values: Array) -> Array:
    step = np.exp2(np.maximum(np.frexp(values)[1] - 4, -9))
    return np.round(values / step) * step


NUMPY = f.operations(
    np, through_fp8=round_to_e4m3, histogram=lambda x: np.histogram(x, f.BINS)[0].astype(float)
)


def aligned(values: Array) -> Array:
    """A float32 copy that starts on a cache line, as the peers' own tensors do."""
    room = np.empty(values.size + 16, np.float32)
    start = -room.ctypes.data % 64 // 4
    result = room[start : start + values.size].reshape(values.shape)
    result[...] = values
    return result


@lru_cache(maxsize=None)
def inputs(shape: Shape) -> list[Array]:
    """x and dy."""
    generator = np.random.default_rng(0)
    return [aligned(generator.standard_normal(shape, np.float32)) for _ in range(2)]


# The axes that one scale spans. Groups are the rows of a tall matrix.
LAYOUTS = {"tensor": (0, 1), "leading": (1,), "inner": (0,), "group": (1,)}


@lru_cache(maxsize=None)
def grid(shape: Shape, layout: str, qmin: int, qmax: int) -> Grid:
    """Parameters that cover the data: affine if the levels are unsigned, else symmetric."""
    x, dy = (array.reshape(-1, GROUP if layout == "group" else shape[1]) for array in inputs(shape))
    reduced = LAYOUTS[layout]
    lower, upper = x.min(reduced, keepdims=True), x.max(reduced, keepdims=True)
    scale, alpha = np.maximum(-lower, upper) / qmax, np.full_like(lower, 0.4)
    g = Grid(x, dy, scale, np.zeros_like(scale), lower, upper, alpha, qmin, qmax, reduced)
    return g if qmin else f.affine(NUMPY, g)


def with_first_lsq_step(g: Grid) -> Grid:
    """2 mean|x| / sqrt(steps), counting from the zero point to the farther end if it is affine."""
    steps = g.qmax if g.qmin else np.maximum(g.zero, g.qmax - g.zero).astype(np.float64)
    mean = np.abs(g.x).mean(g.reduced, np.float64, keepdims=True)
    return g._replace(scale=(2 * mean / np.sqrt(steps)).astype(np.float32))


def with_first_dsq_range(g: Grid) -> Grid:
    """The range that LSQ's first step spans, but no wider than the data."""
    scale = with_first_lsq_step(g).scale
    lower = np.maximum((g.qmin - g.zero) * scale, g.lower)
    upper = np.minimum((g.qmax - g.zero) * scale, g.upper)
    return f.affine(NUMPY, g._replace(lower=lower, upper=upper))


class Row(NamedTuple):
    label: str
    layout: str
    levels: tuple[int, int]
    stages: Sequence[Callable[[Any, Grid], list[Array]]]

    @property
    def only_observes(self) -> bool:
        return self.stages[0] in (f.min_max, f.histogram)

    def grid(self, shape: Shape) -> Grid:
        """The parameters that bench/kernels finds for the same data."""
        g = grid(shape, self.layout, *self.levels)
        if f.dsq_backward in self.stages:
            return with_first_dsq_range(g)
        return with_first_lsq_step(g) if f.lsq_backward in self.stages else g


UINT8, UINT4, INT4, FP8 = (0, 255), (0, 15), (-8, 7), (-f.FP8_MAX, f.FP8_MAX)
LSQ = [f.symmetric, f.lsq_backward]
ROWS = {
    "forward/half_even": Row("Forward, per tensor", "tensor", UINT8, [f.forward]),
    "forward/leading_channel": Row("Forward, leading channel", "leading", UINT8, [f.forward]),
    "forward/inner_channel": Row("Forward, channel innermost", "inner", UINT8, [f.forward]),
    "forward/group32": Row("Forward, int4 groups of 32", "group", INT4, [f.symmetric]),
    "forward/stochastic": Row("Forward, stochastic", "tensor", UINT8, [f.stochastic]),
    "forward/fp8": Row("Forward, FP8", "tensor", FP8, [f.fp8]),
    "dynamic/int4_group32": Row("Scale and forward, int4 groups", "group", INT4, [f.dynamic]),
    "dynamic/mxfp4": Row("Scale and forward, MXFP4", "group", INT4, [f.mxfp4]),
    "moving_average": Row("Moving average and forward", "tensor", UINT8, [f.moving_average]),
    "ste": Row("STE step", "tensor", UINT8, [f.forward, f.ste_backward]),
    "lsq/tensor": Row("LSQ step, per tensor", "tensor", INT4, LSQ),
    "lsq/leading_channel": Row("LSQ step, leading channel", "leading", INT4, LSQ),
    "lsq/inner_channel": Row("LSQ step, channel innermost", "inner", INT4, LSQ),
    "lsq/group32": Row("LSQ step, groups of 32", "group", INT4, LSQ),
    "dsq": Row("DSQ step", "tensor", UINT4, [f.forward, f.dsq_backward]),
    "min_max/tensor": Row("Min-max, per tensor", "tensor", UINT8, [f.min_max]),
    "min_max/leading_channel": Row("Min-max, leading channel", "leading", UINT8, [f.min_max]),
    "min_max/inner_channel": Row("Min-max, channel innermost", "inner", UINT8, [f.min_max]),
    "histogram": Row("Histogram", "tensor", UINT8, [f.histogram]),
}


def named(prefix: str) -> list[str]:
    return [name for name in ROWS if name.startswith(prefix)]


INTEGER_FORWARDS = [name for name in named("forward/") if name[8:] not in ("stochastic", "fp8")]
