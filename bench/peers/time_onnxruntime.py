"""Times ONNX Runtime, with inputs and outputs bound to buffers. It has no backward."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
import onnxruntime as ort
from formulas import Array
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from rows import GROUP, INTEGER_FORWARDS, ROWS, SIDE, X, aligned, named
from timing import Way, race


def constant(name: str, dtype: int, values: Array) -> Any:
    values = np.asarray(values)
    tensor = helper.make_tensor(name, dtype, values.shape, values.flatten().tolist())
    return node("Constant", [], [name], value=tensor)


def bound(row: str, how: str, nodes: list[Any], x: Array, **outputs: Array) -> Way:
    """Runs `nodes` from "x" to `outputs`, which give the names and shapes of the results."""
    buffers = {name: aligned(np.zeros_like(like)) for name, like in outputs.items()}
    source, *results = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in {"x": x, **buffers}.items()
    ]
    graph = helper.make_graph(nodes, row, [source], results)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)])
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name, buffer in buffers.items():
        binding.bind_output(name, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)

    def work() -> list[Array]:
        session.run_with_iobinding(binding)
        return list(buffers.values())

    return Way(row, how, work)


def there_and_back(dtype: int, zero: Array, **attributes: Any) -> list[Any]:
    return [
        constant("zero", dtype, zero.astype(int)),
        node("QuantizeLinear", ["x", "scale", "zero"], ["codes"], **attributes),
        node("DequantizeLinear", ["codes", "scale", "zero"], ["y"], **attributes),
    ]


def forward(row: str, dtype: int) -> Way:
    g = ROWS[row].grid
    nodes = [constant("scale", TensorProto.FLOAT, g.scale.squeeze())]
    nodes += there_and_back(dtype, g.zero.squeeze(), axis=g.axis or 0)
    return bound(row, TensorProto.DataType.Name(dtype), nodes, g.x, y=g.x)


def arithmetic(row: str) -> Way:
    g = ROWS[row].grid
    values = {"scale": g.scale, "lowest": g.qmin - g.zero, "highest": g.qmax - g.zero}
    nodes = [constant(name, TensorProto.FLOAT, value) for name, value in values.items()]
    nodes += [
        node("Div", ["x", "scale"], ["scaled"]),
        node("Round", ["scaled"], ["rounded"]),
        node("Max", ["rounded", "lowest"], ["raised"]),
        node("Min", ["raised", "highest"], ["level"]),
        node("Mul", ["level", "scale"], ["y"]),
    ]
    return bound(row, "arithmetic", nodes, g.x, y=g.x)


def blocked(dtype: int) -> Way:
    row = "forward/group32"
    scale = ROWS[row].grid.scale.reshape(SIDE, -1)
    nodes = [constant("scale", TensorProto.FLOAT, scale)]
    nodes += there_and_back(dtype, np.zeros_like(scale), axis=1, block_size=GROUP)
    return bound(row, f"blocked {TensorProto.DataType.Name(dtype)}", nodes, X, y=X)


def dynamic(dtype: int) -> Way:
    row = "dynamic/int4_group32"
    g = ROWS[row].grid
    nodes = [
        constant("axes", TensorProto.INT64, g.reduced),
        constant("qmax", TensorProto.FLOAT, g.qmax),
        node("Abs", ["x"], ["sizes"]),
        node("ReduceMax", ["sizes", "axes"], ["peaks"], keepdims=0),
        node("Div", ["peaks", "qmax"], ["scale"]),
        *there_and_back(dtype, g.zero.squeeze(), axis=0),
    ]
    return bound(row, TensorProto.DataType.Name(dtype), nodes, g.x, y=g.x)


def moving_average() -> Way:
    """The nearest op, which is spared the averaging of two numbers."""
    made = ["codes", "scale", "zero"]
    nodes = [node("DynamicQuantizeLinear", ["x"], made), node("DequantizeLinear", made, ["y"])]
    return bound("moving_average", "DynamicQuantizeLinear", nodes, X, y=X)


def min_max(row: str) -> Way:
    g = ROWS[row].grid
    nodes = [
        constant("axes", TensorProto.INT64, g.reduced),
        node("ReduceMin", ["x", "axes"], ["lower"]),
        node("ReduceMax", ["x", "axes"], ["upper"]),
    ]
    return bound(row, "ReduceMin and ReduceMax", nodes, g.x, lower=g.lower, upper=g.upper)


def ways() -> Iterator[Way]:
    yield from (forward(row, TensorProto.UINT8) for row in INTEGER_FORWARDS if "group" not in row)
    yield from map(arithmetic, INTEGER_FORWARDS)
    # These scales clip nothing, so the codes may be held in whichever type is faster.
    for dtype in (TensorProto.INT4, TensorProto.INT8):
        yield from (forward("forward/group32", dtype), blocked(dtype), dynamic(dtype))
    yield from (forward("forward/fp8", TensorProto.FLOAT8E4M3FN), moving_average())
    yield from map(min_max, named("min_max/"))


race("ONNX Runtime", ort.__version__, ways())
