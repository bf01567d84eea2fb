"""Records Paddle's fake-quantization ops on the CPU."""

from itertools import product

import numpy as np
import paddle
from common import Recorder, gradients, hard_inputs, stack_channels, with_neighbours
from paddle import _C_ops

record = Recorder("paddle", {"paddle": paddle.__version__})
rng = record.rng
ROUND_TYPES = (0, 1)
TINY = (0.0, 1e-40, 1e-31, 1e-30, 1e-29)


def floats(*values):
    return np.array(values, np.float32)


def run(op, inputs, outputs, **attributes):
    """Runs one op of a static graph, where the buffer of an output can be filled beforehand.

    `outputs` maps each output to those contents, or to None.
    """
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        program, scope, place = paddle.static.Program(), paddle.static.Scope(), paddle.CPUPlace()
        block = program.global_block()
        for name, value in {**inputs, **outputs}.items():
            if value is None:
                block.create_var(name=name, dtype="float32", persistable=True)
            else:
                block.create_var(name=name, dtype=value.dtype, shape=value.shape, persistable=True)
                scope.var(name).get_tensor().set(value, place)
        reads, writes = {n: n for n in inputs}, {n: n for n in outputs}
        block.append_op(type=op, inputs=reads, outputs=writes, attrs=attributes)
        paddle.static.Executor(place).run(program, scope=scope)
        tensors = {name: scope.find_var(name).get_tensor() for name in outputs}
        results = {name: np.array(t) for name, t in tensors.items() if t._is_initialized()}
    paddle.disable_static()
    return results


def bound(bit_length):
    return 2 ** (bit_length - 1) - 1


def threshold():
    return np.float32(np.exp(rng.uniform(-4, 3)))


def around(scale, qmax, count=67):
    return hard_inputs(rng, float(scale) / qmax, -qmax - 1, qmax, count)


def with_abs_max(x, peak):
    """`x` cut to `peak`, which one element attains."""
    x = np.clip(x, -peak, peak)
    x[np.argmax(np.abs(x))] = rng.choice([-peak, peak])
    return x


def channels(scales, qmax, axis):
    rows = [with_abs_max(around(s, qmax, 45), s) for s in scales]
    return stack_channels(rows, np.insert([5, 9], axis, len(scales)), axis)


def abs_max_ops():
    for op in ("fake_quantize_abs_max", "fake_quantize_dequantize_abs_max"):
        for round_type, bits in product(ROUND_TYPES, (2, 4, 8, 16)):
            scales = [threshold(), np.float32(bound(bits) / 4)]
            scales += list(floats(*TINY)) if bits == 8 else []
            inputs = [with_abs_max(around(s, bound(bits)), s) for s in scales]
            # Only the GPU has float16 kernels. They widen, run this arithmetic and narrow once.
            for x in [*inputs, inputs[0].astype(np.float16), inputs[1].astype(np.float16)]:
                settings = {"bit_length": bits, "round_type": round_type}
                outputs = {"Out": None, "OutScale": None}
                got = run(op, {"X": x.astype(np.float32)}, outputs, **settings)
                out, half = got["Out"].astype(x.dtype), x.dtype == np.float16
                record.add(op, x=x, out=out, scale=got["OutScale"], half=half, **settings)


def channel_wise_ops():
    quantize = "fake_channel_wise_quantize_abs_max"
    for round_type, bits, axis in product(ROUND_TYPES, (3, 8), (0, 1)):
        settings = {"bit_length": bits, "round_type": round_type, "quant_axis": axis}
        scales = floats(threshold(), bound(bits) / 8, 0, 1e-40)
        x = channels(scales, bound(bits), axis)
        for op, data, extra in (
            (quantize, x, {"is_test": False}),
            (quantize, np.concatenate([x, 2 * x], 2), {"is_test": True}),
            ("fake_channel_wise_quantize_dequantize_abs_max", x, {}),
        ):
            given = scales if extra.get("is_test") else None
            got = run(op, {"X": data}, {"Out": None, "OutScale": given}, **settings, **extra)
            record.add(op, x=data, out=got["Out"], scale=got["OutScale"], **settings, **extra)


def sequence(op, step, state, peaks, top, **settings):
    """Records `step(x, state, is_test) -> (out, state)` over training batches and one test batch.

    A trial step on each batch's peak finds the scale in advance, so that the batch has its ties.
    """
    rows = []
    first = {f"first_{name}": value for name, value in state.items()}
    for i, peak in enumerate([*peaks, 2 * max(peaks)]):
        is_test = i == len(peaks)
        scale = step(floats(peak), state, is_test)[1]["scale"][0]
        x = with_abs_max(around(scale, top, 37), peak)
        out, state = step(x, state, is_test)
        rows.append({"x": x, "out": out, **state})
    stacked = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    record.add(op, **stacked, **first, **settings)


def range_op():
    op = "fake_quantize_range_abs_max"
    for round_type, (size, bits) in product(ROUND_TYPES, ((1, 8), (3, 4), (5, 8))):
        settings = {"window_size": size, "bit_length": bits, "round_type": round_type}

        def step(x, state, is_test, settings=settings):
            inputs = {"X": x, "InScale": state["scale"], "Iter": state["iter"]}
            outputs = {"Out": None, "OutScale": state["scale"], "OutScales": state["window"]}
            got = run(op, inputs, outputs, is_test=is_test, **settings)
            count = state["iter"] + int(not is_test)
            return got["Out"], {"scale": got["OutScale"], "window": got["OutScales"], "iter": count}

        falling = floats(1, 9, 8, 2, 8, 3, 1, 0.5, 0.7, 0.2, 0.1, 0.1, 4) * threshold()
        below_tolerance = floats(0, 1e-40, 5e-7, 2e-7, 0, 1, 0, 0)
        for first, peaks in ((0.001, falling), (0, below_tolerance), (8e-7, below_tolerance)):
            state = {"scale": floats(first), "window": np.zeros(size, np.float32)}
            sequence(op, step, {**state, "iter": np.array([0])}, peaks, bound(bits), **settings)


def moving_average(op, top, first, out="Out", extra_inputs=(), **settings):
    def step(x, state, is_test):
        known = {"InScale": state["scale"], "Scale": state["scale"], "ZeroPoint": floats(3)}
        inputs = {"X": x, "InAccum": state["accum"], "InState": state["state"]}
        inputs.update({name: known[name] for name in extra_inputs})
        slots = {name: f"Out{name.title()}" for name in state}
        outputs = {out: None, **{slots[name]: value for name, value in state.items()}}
        got = run(op, inputs, outputs, is_test=is_test, **settings)
        return got[out], {name: got[slot] for name, slot in slots.items()}

    state = dict(zip(("scale", "accum", "state"), map(floats, first)))
    peaks = floats(0, 1e-40, threshold(), threshold(), 40, threshold())
    sequence(op, step, state, peaks, top, **settings)


def moving_average_ops():
    for op in ("fake_quantize", "fake_quantize_dequantize"):
        for round_type, (bits, rate) in product(ROUND_TYPES, ((8, 0.9), (4, 0.5), (8, 0.999))):
            settings = {"bit_length": bits, "round_type": round_type, "moving_rate": rate}
            name = f"{op}_moving_average_abs_max"
            moving_average(name, bound(bits), (0.001, 1, 1), "Out", ["InScale"], **settings)
    for rate in (0.9, 0.3):
        moving_average("moving_average_abs_max_scale", 127, (0, 0, 0), moving_rate=rate)
    for round_type, (qmax, observe) in product(ROUND_TYPES, ((127, False), (7, False), (7, True))):
        settings = {"qmax": qmax, "round_type": round_type, "only_observer": observe}
        inputs = ["Scale", "ZeroPoint"]
        moving_average("quantize_linear", qmax, (1, 0, 0), "Y", inputs, quant_axis=-1, **settings)


def float8_ties(scale):
    """Inputs that scale to the values and midpoints of E4M3 and E5M2, and their neighbours."""
    middles = (8 + rng.integers(0, 16, 15) / 2) * 2.0 ** rng.integers(-19, -2, 15)
    return with_neighbours(middles * rng.choice([-1, 1], 15) * scale / 1.75)


def linear_ops():
    for round_type, qmax, axis in product(ROUND_TYPES, (7, 127, 448, 57344), (-1, 0, 1)):
        scales = floats(threshold(), qmax / 16, 0)
        rows = [around(s, qmax, 45) for s in scales]
        if qmax in (448, 57344):
            rows[1] = float8_ties(scales[1])
        if axis < 0:
            jobs = [(row, floats(s), True) for row, s in zip(rows, scales)]
        else:
            x = stack_channels(rows, np.insert([5, 9], axis, 3), axis)
            jobs = [(x, scales, True), (x, scales, False)]
        for x, scale, is_test in jobs:
            settings = {"qmax": qmax, "quant_axis": axis, "round_type": round_type}
            given = {"Scale": scale, "ZeroPoint": np.full_like(scale, 3)}
            outputs = {"Y": None, "OutScale": scale}
            got = run("quantize_linear", {"X": x, **given}, outputs, is_test=is_test, **settings)
            given["Scale"] = got["OutScale"]
            back = run("dequantize_linear", {"X": got["Y"], **given}, {"Y": None}, **settings)
            arrays = {"x": x, "codes": got["Y"], "scale": got["OutScale"], "y": back["Y"]}
            record.add("linear_pair", is_test=is_test, **arrays, **settings)


def dequantize_ops():
    codes = rng.integers(-128, 128, (3, 4, 5)).astype(np.float32)
    scale, x = floats(threshold()), paddle.to_tensor(codes)
    out = _C_ops.fake_dequantize_max_abs(x, paddle.to_tensor(scale), 127.0).numpy()
    record.add("fake_dequantize_max_abs", x=codes, scale=scale, max_range=127, out=out)


def gradient_ops():
    one = paddle.ones([1])
    for name, op in {
        "abs_max": lambda x: _C_ops.fake_quantize_dequantize_abs_max(x, 4, 1),
        "channel_wise": lambda x: _C_ops.fake_channel_wise_quantize_dequantize_abs_max(x, 4, 1, 0),
        "moving_average": lambda x: _C_ops.fake_quantize_dequantize_moving_average_abs_max(
            x, one, one, one, 0.9, 4, False, 1
        ),
    }.items():
        x = paddle.to_tensor(around(20, 7, 60).reshape(3, 20), stop_gradient=False)
        dy = gradients(rng, x.numpy())
        op(x)[0].backward(paddle.to_tensor(dy))
        record.add("grad", forward=name, dy=dy, dx=x.grad.numpy())


abs_max_ops()
channel_wise_ops()
range_op()
moving_average_ops()
linear_ops()
dequantize_ops()
gradient_ops()
record.save()
