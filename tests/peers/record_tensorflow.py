"""Records TensorFlow's fake_quant_with_min_max ops and their gradients on the CPU."""

from itertools import product

import numpy as np
import tensorflow as tf
from common import Recorder, gradients, hard_inputs, stack_channels

record = Recorder("tensorflow", {"tensorflow": tf.__version__})
rng = record.rng
ops = tf.quantization


def ranges(levels):
    """Rows of (min, max): random, off zero on each side, and with a zero point that is a tie."""
    a, b = np.exp(rng.uniform(-3, 3, 2))
    rows = [(-a, b), (-6, 6), (0, b), (a, a + b), (-a - b, -a), (-1.5 / 4, (levels - 1.5) / 4)]
    return np.array(rows, np.float32)


def inputs(low, high, count, **settings):
    """Hard inputs for the grid that TensorFlow nudges this range to."""
    levels = 2 ** settings["num_bits"] - 1 - settings["narrow_range"]
    if low == high:
        return hard_inputs(rng, 1, -2, 2, count)
    step = (high - low) / np.float32(levels)
    lowest = ops.fake_quant_with_min_max_vars(np.float32(-1e30), low, high, **settings).numpy()
    first = round(float(lowest / step))
    return hard_inputs(rng, step, first, first + levels, count)


def record_vars(op, x, low, high, **settings):
    forward, backward = getattr(ops, op), getattr(ops, f"{op}_gradient")
    dy = gradients(rng, x)
    dx, dmin, dmax = (g.numpy() for g in backward(dy, x, low, high, **settings))
    _, below, above = (g.numpy() for g in backward(np.abs(dy), x, low, high, **settings))
    y = forward(x, low, high, **settings).numpy()
    groups = {"min": low, "max": high, "dmin": dmin, "dmax": dmax, "below": below, "above": above}
    groups = {name: np.atleast_1d(value) for name, value in groups.items()}
    record.add(op, x=x, dy=dy, y=y, dx=dx, **groups, **settings)


def record_args(x, **settings):
    dy = gradients(rng, x)
    y = ops.fake_quant_with_min_max_args(x, **settings).numpy()
    dx = ops.fake_quant_with_min_max_args_gradient(dy, x, **settings).numpy()
    record.add("fake_quant_with_min_max_args", x=x, dy=dy, y=y, dx=dx, **settings)


for bits, narrow in product((2, 4, 8, 16), (False, True)):
    options = {"num_bits": bits, "narrow_range": narrow}
    limits = np.concatenate([ranges(2**bits - 1 - narrow), np.zeros((1, 2), np.float32)])
    for lo, hi in limits:
        data = inputs(lo, hi, 67, **options)
        record_vars("fake_quant_with_min_max_vars", data, lo, hi, **options)
        if lo < hi:
            record_args(data, min=float(lo), max=float(hi), **options)
    columns = [inputs(lo, hi, 45, **options) for lo, hi in limits]
    shape = (45, len(limits)) if narrow else (3, 3, 5, len(limits))
    data = stack_channels(columns, shape, len(shape) - 1)
    record_vars("fake_quant_with_min_max_vars_per_channel", data, *limits.T, **options)
record.save()
