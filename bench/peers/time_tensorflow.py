"""Times TensorFlow: its fake-quantization ops, and the formulas compiled by XLA."""

from __future__ import annotations

from itertools import chain
from typing import Any, Iterator

import tensorflow as tf
from formulas import BINS, Array, operations
from rows import ROWS, X
from timing import Way, formula_ways, race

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


def per_tensor() -> Iterator[Way]:
    g = ROWS["ste"].grid
    x, dy, limits = tf.constant(g.x), tf.constant(g.dy), (g.lower.item(), g.upper.item())
    op = tf.quantization.fake_quant_with_min_max_args
    backward = tf.quantization.fake_quant_with_min_max_args_gradient
    yield Way("forward/half_even", op.__name__, lambda: [op(x, *limits)])
    yield Way("ste", op.__name__, lambda: [op(x, *limits), backward(dy, x, *limits)])


def inner_channel() -> Way:
    row = "forward/inner_channel"
    g = ROWS[row].grid
    arguments = [tf.constant(array) for array in (g.x, g.lower[0], g.upper[0])]
    op = tf.quantization.fake_quant_with_min_max_vars_per_channel
    return Way(row, op.__name__, lambda: [op(*arguments)])


def observers() -> Iterator[Way]:
    x = tf.constant(X)

    def limits() -> list[Array]:
        return [tf.reduce_min(x), tf.reduce_max(x)]

    yield Way("min_max/tensor", "reduce_min and reduce_max", limits)
    yield Way(
        "histogram", "histogram_fixed_width", lambda: [tf.histogram_fixed_width(x, limits(), BINS)]
    )


# The inputs are variables, since XLA would fold constants away. It cannot compile a histogram.
formulas = formula_ways(TENSORFLOW, tf.Variable, compiled, [r for r in ROWS if r != "histogram"])
race("TensorFlow", tf.__version__, chain(per_tensor(), [inner_channel()], observers(), formulas))
