"""Times Paddle: its fake-quantization ops, which are all symmetric, and the formulas."""

from __future__ import annotations

from typing import Iterator

import paddle
from formulas import BINS, DECAY, operations
from paddle import _C_ops
from race import Peer, Task, Way, formula_way, race
from rows import ROWS, grid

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


def per_tensor(task: Task, is_test: bool) -> Way:
    g = grid(task.shape, "tensor", -128, 127)
    x, peak = task.tensors.x, paddle.to_tensor(g.scale.flatten() * g.qmax)
    op = _C_ops.fake_quantize_dequantize_moving_average_abs_max
    arguments = x, peak, peak.clone(), paddle.ones([1]), DECAY, 8, is_test, TIES_TO_EVEN
    return Way(op.__name__, lambda: [op(*arguments)[0]], g)


def per_channel(task: Task, bits: int) -> Way:
    """The op always finds its own scales."""
    g = grid(task.shape, ROWS[task.name].layout, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    x, op = task.tensors.x, _C_ops.fake_channel_wise_quantize_dequantize_abs_max
    return Way(op.__name__, lambda: [op(x, bits, TIES_TO_EVEN, g.axis)[0]], g)


def ways(task: Task) -> Iterator[Way]:
    if task.name in ("forward/half_even", "moving_average"):
        yield per_tensor(task, is_test=task.name != "moving_average")
    if task.name in ("forward/leading_channel", "forward/inner_channel"):
        yield per_channel(task, 8)
    if task.name in ("forward/group32", "dynamic/int4_group32"):
        yield per_channel(task, 4)
    yield formula_way(PADDLE, task)


race(Peer("Paddle", paddle.__version__, ways, paddle.to_tensor, lambda x: x.data_ptr()))
