"""Records MegEngine's fake quantization, TQT and LSQ on the CPU."""

from itertools import product

import megengine
import numpy as np
from common import Recorder, gradients, hard_inputs, with_neighbours
from megengine.autodiff import GradManager
from megengine.core.tensor.dtype import _builtin_quant_dtypes as DTYPES
from megengine.quantization import utils

record = Recorder("megengine", {"megengine": megengine.__version__})
rng = record.rng
MODES = {"symmetric": utils.QuantMode.SYMMERTIC, "asymmetric": utils.QuantMode.ASYMMERTIC}
# Shapes of x and of the parameters that are broadcast against it.
PER_TENSOR = ((67,), (1,))
BROADCASTS = (
    ((3, 5, 7), (3, 1, 1)),
    ((5, 3, 7), (3, 1)),
    ((29, 3), (3,)),
    ((2, 29, 2), (2, 1, 2)),
)
RANGES = ((-128, 127), (-8, 7), (0, 15), (-2, 1))


def tensor(values):
    return megengine.Tensor(np.array(values, np.float32))


def steps(shape):
    """Random steps, of which about half are powers of two and so have exact ties."""
    exponent = rng.uniform(-9, 2, shape)
    return np.exp2(np.where(rng.random(shape) < 0.5, np.round(exponent), exponent), dtype="f4")


def inputs(shape, step, zero_point, qmin, qmax):
    group = np.broadcast_to(np.arange(step.size).reshape(step.shape), shape)
    x = np.empty(shape, np.float32)
    for i, (s, z) in enumerate(zip(step.flat, zero_point.flat)):
        x[group == i] = hard_inputs(rng, s, qmin - z, qmax - z, x.size // step.size)
    return x


def differentiate(op, dy, *arguments):
    """The result of `op` and the gradient of each argument."""
    tensors = [tensor(a) for a in arguments]
    with GradManager().attach(tensors) as manager:
        y = op(*tensors)
        manager.backward(y, tensor(dy))
    return [y.numpy()] + [t.grad.numpy() for t in tensors]


def group_sums(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def learned(op, x, parameter):
    """The arrays of a case. A parameter for each element makes MegEngine show each term."""
    dy = gradients(rng, x)
    y, dx, dscale = differentiate(op, dy, x, parameter)
    terms = differentiate(op, dy, x, np.broadcast_to(parameter, x.shape))[2]
    magnitude = group_sums(np.abs(terms), parameter.shape)
    return {"x": x, "dy": dy, "y": y, "dx": dx, "dscale": dscale, "magnitude": magnitude}


def dtype_table():
    for meta in DTYPES.values():
        fields = {**meta._asdict(), "cname": meta.cname or ""}
        record.add("dtype_meta", printed=repr(meta), **fields)


def quantized_dtypes():
    class Module(utils.QParamsModuleMixin):
        def __init__(self, qparams):
            self.qparams = qparams

        def get_qparams(self):
            return self.qparams

    for name, zero_point in product(DTYPES, (None, 3, 16, -1)):
        given = {} if zero_point is None else {"zero_point": zero_point}
        held = {key: tensor(value) for key, value in given.items()}
        module = Module(utils.create_qparams(MODES["symmetric"], name, tensor(0.25), **held))
        try:
            dtype = module.get_quantized_dtype()
        except ValueError:
            record.add("get_quantized_dtype", dtype=name, refused=True, **given)
        else:
            got = {f"out_{key}": value for key, value in dtype.metadata["mgb_dtype"].items()}
            got["out_storage"] = dtype.name
            record.add("get_quantized_dtype", dtype=name, refused=False, **given, **got)


def round_op():
    x = np.concatenate([hard_inputs(rng, 1, -9, 9), with_neighbours([0.5, -0.5, 2**23, 3e38])])
    dy = gradients(rng, x)
    y, dx = differentiate(utils.Round(), dy, x)
    record.add("round", x=x, dy=dy, y=y, dx=dx)


def fake_quant_tensor():
    jobs = [*product(DTYPES, MODES, [PER_TENSOR] * 2)]
    jobs += product(("qint8_narrow", "quint4"), MODES, BROADCASTS)
    for name, mode, (shape, parameter_shape) in jobs:
        meta, scale = DTYPES[name], steps(parameter_shape)
        zero_point = rng.choice([-3, 1, 5, 2.3, 300], parameter_shape).astype(np.float32)
        used = zero_point * (mode == "asymmetric")
        x = inputs(shape, scale, used.astype(np.float64), meta.qmin, meta.qmax)
        qparams = utils.create_qparams(MODES[mode], name, tensor(scale), tensor(zero_point))
        dy = gradients(rng, x)
        y, dx = differentiate(lambda t, q=qparams: utils.fake_quant_tensor(t, q), dy, x)
        arrays = {"x": x, "dy": dy, "y": y, "dx": dx, "scale": scale, "zero_point": zero_point}
        record.add("fake_quant_tensor", dtype=name, mode=mode, **arrays)


def fake_quant_bias():
    kinds = [("symmetric", n) for n in ("qint8", "qint4", "quint8")] + [("asymmetric", "qint8")]
    for (x_kind, w_kind), shape in product(product(kinds, kinds), ((1,), (37,))):
        operands, fields = [], {}
        for role, (mode, name), scale in (("x", x_kind, steps((1,))), ("w", w_kind, steps(shape))):
            operands.append(tensor([0]))
            operands[-1].qparams.update(utils.create_qparams(MODES[mode], name, tensor(scale)))
            fields.update({f"{role}_mode": mode, f"{role}_dtype": name, f"{role}_scale": scale})
        step = fields["x_scale"] * fields["w_scale"]
        bias = hard_inputs(rng, 1, -(2 ** rng.choice([9, 31])), 2**9, 37) * step
        bias[:2] = 3e9 * np.resize(step, 2) * [1, -1]
        got = utils.fake_quant_bias(tensor(bias), *operands)
        if got.qparams.scale is not None:
            fields.update(scale=got.qparams.scale.numpy(), dtype=got.qparams.dtype_meta.name)
        record.add("fake_quant_bias", bias=bias, y=got.numpy(), **fields)


def tqt():
    for (qmin, qmax), (shape, parameter_shape) in product(RANGES, (PER_TENSOR, *BROADCASTS)):
        scale = np.log2(steps(parameter_shape))
        x = inputs(shape, np.exp2(scale), np.zeros(parameter_shape), qmin, qmax)
        arrays = learned(lambda x, s, a=qmin, b=qmax: utils.tqt_forward(a, b, x, s), x, scale)
        record.add("tqt", qmin=qmin, qmax=qmax, scale=scale, **arrays)


def lsq():
    jobs = product(RANGES, (PER_TENSOR, *BROADCASTS[::3]), ([0], [-1, 1, 3, 0.3]))
    for (qmin, qmax), (shape, parameter_shape), zero_points in jobs:
        scale = steps(parameter_shape)
        zero_point = rng.choice(zero_points, parameter_shape).astype(np.float32)
        scale_grad = np.float32(rng.choice([1, 0.037]))
        x = inputs(shape, scale, zero_point.astype(np.float64), qmin, qmax)

        def op(x, s, a=qmin, b=qmax, z=zero_point, g=scale_grad):
            return utils.lsq_forward(a, b, x, s, tensor(z), tensor([g]))

        arrays = learned(op, x, scale)
        clipped = np.where(arrays["dx"] == 0, arrays["dy"], 0).astype(np.float64)
        arrays.update(scale=scale, zero_point=zero_point)
        arrays["clipped_dy"] = group_sums(clipped, parameter_shape)
        arrays["clipped_magnitude"] = group_sums(np.abs(clipped), parameter_shape)
        record.add("lsq", qmin=qmin, qmax=qmax, scale_grad=scale_grad, **arrays)


dtype_table()
quantized_dtypes()
round_op()
fake_quant_tensor()
fake_quant_bias()
tqt()
lsq()
record.save()
