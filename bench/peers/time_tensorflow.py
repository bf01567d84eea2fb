"""Times TensorFlow: its fake-quantization ops, and the formulas compiled by XLA."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
import tensorflow as tf
from formulas import BINS, Array, operations
from race import Peer, Task, Way, formula_way, race

tf.config.set_visible_devices([], "GPU")
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)

TENSORFLOW = operations(
    tf,
    amin=tf.reduce_min,
    amax=tf.reduce_max,
    sum=tf.reduce_sum,
    clip=tf.clip_by_value,
    log=tf.math.log,
    log2=tf.experimental.numpy.log2,
    exp2=lambda x: 2.0**x,
    through_fp8=lambda x: tf.cast(tf.cast(x, tf.dtypes.experimental.float8_e4m3fn), tf.float32),
    uniform=tf.random.uniform,
)


def compiled(stage: Any) -> Any:
    return tf.function(lambda: stage(), jit_compile=True, autograph=False).get_concrete_function()


def own_ops(task: Task) -> Iterator[Way]:
    g, ops = task.grid, tf.quantization
    x, dy = task.tensors.x.value(), task.tensors.dy.value()  # these share the variables' memory

    def extremes() -> list[Array]:
        return [tf.reduce_min(x), tf.reduce_max(x)]

    if task.name in ("forward/half_even", "ste"):
        op, backward = ops.fake_quant_with_min_max_args, ops.fake_quant_with_min_max_args_gradient
        limits = g.lower.item(), g.upper.item()
        if task.name == "ste":
            yield Way(op.__name__, lambda: [op(x, *limits), backward(dy, x, *limits)])
        else:
            yield Way(op.__name__, lambda: [op(x, *limits)])
    if task.name == "forward/inner_channel":
        lower, upper = tf.constant(g.lower[0]), tf.constant(g.upper[0])
        op = ops.fake_quant_with_min_max_vars_per_channel
        yield Way(op.__name__, lambda: [op(x, lower, upper)])
    if task.name == "min_max/tensor":
        yield Way("reduce_min and reduce_max", extremes)
    if task.name == "histogram":
        yield Way("histogram_fixed_width", lambda: [tf.histogram_fixed_width(x, extremes(), BINS)])


def ways(task: Task) -> Iterator[Way]:
    yield from own_ops(task)
    if task.name != "histogram":  # which XLA cannot compile
        yield formula_way(TENSORFLOW, task, compiled)


def address(variable: Any) -> int:
    return int(np.from_dlpack(variable.value()).ctypes.data)


# The inputs are variables, since XLA would fold constants away.
race(Peer("TensorFlow", tf.__version__, ways, tf.Variable, address))
