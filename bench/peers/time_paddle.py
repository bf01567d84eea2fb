"""Times Paddle: its fake-quantization ops, which are all symmetric, and the formulas."""

from __future__ import annotations

from itertools import chain
from typing import Iterator

import paddle
from formulas import BINS, DECAY, operations
from paddle import _C_ops
from rows import ROWS, grid
from timing import Way, formula_ways, race

paddle.set_device("cpu")

TIES_TO_EVEN = 0
PADDLE = operations(
    paddle,
    amin=paddle.min,
    amax=paddle.max,
    exp2=lambda x: 2.0**x,
    through_fp8=lambda x: x.astype("float8_e4m3fn").astype("float32"),
    uniform=paddle.rand,
    histogram=lambda x: paddle.histogram(x, BINS),
)


def per_tensor(row: str, is_test: bool) -> Way:
    g = grid("tensor", -128, 127)
    x, peak = paddle.to_tensor(g.x), paddle.to_tensor(g.scale.flatten() * g.qmax)
    op = _C_ops.fake_quantize_dequantize_moving_average_abs_max
    arguments = x, peak, peak.clone(), paddle.ones([1]), DECAY, 8, is_test, TIES_TO_EVEN
    return Way(row, op.__name__, lambda: [op(*arguments)[0]], g)


def per_channel(row: str, bits: int) -> Way:
    """The op always finds its own scales."""
    g = grid(ROWS[row].layout, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    x, op = paddle.to_tensor(g.x), _C_ops.fake_channel_wise_quantize_dequantize_abs_max
    return Way(row, op.__name__, lambda: [op(x, bits, TIES_TO_EVEN, g.axis)[0]], g)


def fused_ways() -> Iterator[Way]:
    yield per_tensor("forward/half_even", is_test=True)
    yield per_tensor("moving_average", is_test=False)
    yield from (per_channel(f"forward/{axis}_channel", 8) for axis in ("leading", "inner"))
    yield from (per_channel(row, 4) for row in ("forward/group32", "dynamic/int4_group32"))


race("Paddle", paddle.__version__, chain(fused_ways(), formula_ways(PADDLE, paddle.to_tensor)))
