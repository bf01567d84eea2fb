"""Records QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, and ONNX's packing.

ONNX Runtime runs them. ONNX's reference runs FP4 and bfloat16.
"""

from itertools import product

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from common import Recorder, hard_inputs, with_neighbours
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

record = Recorder("onnx", {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__})
rng = record.rng
INTEGERS = ("UINT8", "INT8", "UINT16", "INT16", "UINT4", "INT4", "UINT2", "INT2")
FLOATS = ("FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E4M3FNUZ", "FLOAT8E5M2FNUZ", "FLOAT4E2M1")
# The shape of x, the shape of the scale, and the attributes. The last blocks are short.
LAYOUTS = (
    ((67,), (), {}),
    ((3, 29), (3,), {"axis": 0}),
    ((5, 3, 5), (3,), {}),
    ((25, 3), (3,), {"axis": -1}),
    ((2, 57), (2, 2), {"axis": 1, "block_size": 32}),
    ((45, 2), (2, 2), {"axis": 0, "block_size": 24}),
)


def run(nodes, x, constants, outputs, reference=False):
    x_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        "record",
        [helper.make_tensor_value_info("x", x_type, x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)], ir_version=12)
    if reference:
        return ReferenceEvaluator(model).run(None, {"x": x})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})


def group_of_each_element(shape, scale_shape, axis=1, block_size=0):
    groups = np.arange(np.prod(scale_shape, dtype=int)).reshape(scale_shape)
    if block_size:
        return groups.take(np.arange(shape[axis]) // block_size, axis)
    if scale_shape:
        return groups[np.indices(shape)[axis]]
    return np.zeros(shape, int)


def float_inputs(code_type, step, count, dtype):
    """Midpoints of the format's values with their neighbours, and values past both ends."""
    info = ml_dtypes.finfo(code_type)
    values = np.arange(2**info.bits, dtype=np.uint8).view(code_type).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    middles = rng.choice((values[1:] + values[:-1]) / 2, count)
    fixed = np.array([0, 1.1 * float(info.max), -1.1 * float(info.max)]) * step
    near = rng.permutation(with_neighbours(middles * step, dtype))
    return np.concatenate([fixed.astype(dtype), near])[:count]


def linear_pair(name, dtype, shape, scale_shape, attributes, **precision):
    code = getattr(TensorProto, name)
    code_type = helper.tensor_dtype_to_np_dtype(code)
    exponent = rng.uniform(-9, -2, scale_shape)
    exponent = np.where(rng.random(scale_shape) < 0.4, np.round(exponent), exponent)
    scale = np.array(np.exp2(exponent), dtype)
    zero_point = np.zeros(scale_shape, np.int32)
    if name in INTEGERS:
        info = ml_dtypes.iinfo(code_type)
        zero_point[...] = rng.integers(info.min, info.max, scale_shape, endpoint=True) | 1
    group, x = group_of_each_element(shape, scale_shape, **attributes), np.empty(shape, dtype)
    for i, (s, z) in enumerate(zip(scale.astype(float).flat, zero_point.flat)):
        count = np.count_nonzero(group == i)
        if name in INTEGERS:
            x[group == i] = hard_inputs(rng, s, info.min - z, info.max - z, count, dtype)
        else:
            x[group == i] = float_inputs(code_type, s, count, dtype)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes, **precision),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
        helper.make_node("Cast", ["q"], ["levels"], to=TensorProto.FLOAT),
    ]
    constants = {"s": scale, "z": zero_point.astype(code_type)}
    reference = name == "FLOAT4E2M1" or dtype == ml_dtypes.bfloat16
    levels, y = run(nodes, x, constants, ["levels", "y"], reference)
    typed = levels.astype(code_type)
    arrays = {"codes": levels.astype(np.int32) if name in INTEGERS else typed.view(np.uint8)}
    if name[-1] in "24" and name in INTEGERS or name == "FLOAT4E2M1":
        arrays["packed"] = np.frombuffer(numpy_helper.from_array(typed).raw_data, np.uint8)
    arrays.update(x=x.astype("f4"), y=y.astype("f4"), scale=scale.astype("f4"))
    settings = {"type": name, "real": x.dtype.name, **attributes, **precision}
    record.add("linear_pair", zero_point=zero_point, **arrays, **settings)


def dynamic_quantize_linear():
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"])
    a, b = np.exp(rng.uniform(-3, 3, 2))
    for low, high in ((-a, b), (-b, a), (a, a + b), (-a - b, -a), (-1.25, 126.25), (-0.75, 126.75)):
        step = (max(high, 0) - min(low, 0)) / 255
        first = round(min(low, 0) / step)
        x = np.append(hard_inputs(rng, step, first, first + 255), [low, high])
        x = np.clip(x, low, high).astype(np.float32)
        codes, scale, zero_point = run([node], x, {}, ["q", "s", "z"])
        record.add("dynamic_quantize_linear", x=x, codes=codes, scale=scale, zero_point=zero_point)


def mixed_types(name, dtype, scale_type, step, **precision):
    """x and the scale differ in type. Some values of x overflow a half."""
    code_type = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    scale = np.array(step, scale_type)
    x = rng.uniform(-1.1, 1.1, 600) * np.iinfo(code_type).max * step
    x = np.clip(x, -np.finfo(dtype).max, np.finfo(dtype).max).astype(dtype)
    nodes = [helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **precision)]
    (codes,) = run(nodes, x, {"s": scale, "z": np.array(0, code_type)}, ["q"])
    arrays = {"x": x.astype("f4"), "scale": scale.astype("f4"), "codes": codes.astype(np.int32)}
    record.add("mixed_types", type=name, real=x.dtype.name, **arrays, **precision)


def overflowing_values():
    codes, scale = np.array([127, -128, 109], np.int8), np.array(600, np.float16)
    node = helper.make_node("DequantizeLinear", ["x", "s"], ["y"])
    (y,) = run([node], codes, {"s": scale}, ["y"])
    record.add("overflowing_values", codes=codes, scale=scale.astype("f4"), y=y.astype("f4"))


for type_name, layout in product(INTEGERS + FLOATS, LAYOUTS):
    linear_pair(type_name, np.float32, *layout)
for type_name, layout in product(("UINT8", "INT4", "FLOAT8E4M3FN"), LAYOUTS):
    linear_pair(type_name, np.float16, *layout)
    linear_pair(type_name, np.float16, *layout, precision=TensorProto.FLOAT)
    linear_pair(type_name, ml_dtypes.bfloat16, *layout)
dynamic_quantize_linear()
for type_name, step in product(("INT8", "INT16"), (0.0123, 11.3)):
    mixed_types(type_name, np.float32, np.float16, step)
    mixed_types(type_name, np.float32, np.float16, step, precision=TensorProto.FLOAT)
    mixed_types(type_name, np.float16, np.float32, step)
overflowing_values()
record.save()
