"""The rows of the table, under the names that bench/kernels gives them, and their inputs."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, NamedTuple, Sequence

import formulas as f
import numpy as np
from formulas import Array, Grid

SIDE = 1024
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


X, DY = map(aligned, np.random.default_rng(0).standard_normal((2, SIDE, SIDE)))

# The columns of the matrix, and the axes that one scale spans. Groups are the rows of a tall one.
LAYOUTS = {
    "tensor": (SIDE, (0, 1)),
    "leading": (SIDE, (1,)),
    "inner": (SIDE, (0,)),
    "group": (GROUP, (1,)),
}


@lru_cache(maxsize=None)
def grid(layout: str, qmin: int, qmax: int) -> Grid:
    """Parameters that cover the data: affine if the levels are unsigned, else symmetric."""
    columns, reduced = LAYOUTS[layout]
    x, dy = X.reshape(-1, columns), DY.reshape(-1, columns)
    lower, upper = x.min(reduced, keepdims=True), x.max(reduced, keepdims=True)
    scale, alpha = np.maximum(-lower, upper) / qmax, np.full_like(lower, 0.4)
    g = Grid(x, dy, scale, np.zeros_like(scale), lower, upper, alpha, qmin, qmax, reduced)
    return g if qmin else f.affine(NUMPY, g)


class Row(NamedTuple):
    label: str
    layout: str
    levels: tuple[int, int]
    stages: Sequence[Callable[[Any, Grid], list[Array]]]

    @property
    def grid(self) -> Grid:
        return grid(self.layout, *self.levels)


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
