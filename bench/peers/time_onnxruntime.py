"""Times ONNX Runtime, with inputs and outputs bound to buffers. It has no backward."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
import onnxruntime as ort
from formulas import Array
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from race import Peer, Task, Way, race
from rows import GROUP, INTEGER_FORWARDS, aligned, named


def constant(name: str, dtype: int, values: Array) -> Any:
    values = np.asarray(values)
    tensor = helper.make_tensor(name, dtype, values.shape, values.flatten().tolist())
    return node("Constant", [], [name], value=tensor)


def bound(how: str, nodes: list[Any], x: Array, **buffers: Array) -> Way:
    """Runs `nodes` from "x" into `buffers`, which are named as the results are."""
    source, *results = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in {"x": x, **buffers}.items()
    ]
    graph = helper.make_graph(nodes, how, [source], results)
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

    return Way(how, work)


def there_and_back(dtype: int, zero: Array, **attributes: Any) -> list[Any]:
    return [
        constant("zero", dtype, zero.astype(int)),
        node("QuantizeLinear", ["x", "scale", "zero"], ["codes"], **attributes),
        node("DequantizeLinear", ["codes", "scale", "zero"], ["y"], **attributes),
    ]


def forward(task: Task, dtype: int) -> Way:
    g = task.grid
    nodes = [constant("scale", TensorProto.FLOAT, g.scale.squeeze())]
    nodes += there_and_back(dtype, g.zero.squeeze(), axis=g.axis or 0)
    return bound(TensorProto.DataType.Name(dtype), nodes, g.x, y=task.y.reshape(g.x.shape))


def arithmetic(task: Task) -> Way:
    g = task.grid
    values = {"scale": g.scale, "lowest": g.qmin - g.zero, "highest": g.qmax - g.zero}
    nodes = [constant(name, TensorProto.FLOAT, value) for name, value in values.items()]
    nodes += [
        node("Div", ["x", "scale"], ["scaled"]),
        node("Round", ["scaled"], ["rounded"]),
        node("Max", ["rounded", "lowest"], ["raised"]),
        node("Min", ["raised", "highest"], ["level"]),
        node("Mul", ["level", "scale"], ["y"]),
    ]
    return bound("arithmetic", nodes, g.x, y=task.y.reshape(g.x.shape))


def blocked(task: Task, dtype: int) -> Way:
    x, scale = (array.reshape(task.shape[0], -1) for array in (task.grid.x, task.grid.scale))
    nodes = [constant("scale", TensorProto.FLOAT, scale)]
    nodes += there_and_back(dtype, np.zeros_like(scale), axis=1, block_size=GROUP)
    return bound(f"blocked {TensorProto.DataType.Name(dtype)}", nodes, x, y=task.y)


def dynamic(task: Task, dtype: int) -> Way:
    g = task.grid
    nodes = [
        constant("axes", TensorProto.INT64, g.reduced),
        constant("qmax", TensorProto.FLOAT, g.qmax),
        node("Abs", ["x"], ["sizes"]),
        node("ReduceMax", ["sizes", "axes"], ["peaks"], keepdims=0),
        node("Div", ["peaks", "qmax"], ["scale"]),
        *there_and_back(dtype, g.zero.squeeze(), axis=0),
    ]
    return bound(TensorProto.DataType.Name(dtype), nodes, g.x, y=task.y.reshape(g.x.shape))


def moving_average(task: Task) -> Way:
    """The nearest op, which is spared the averaging of two numbers."""
    made = ["codes", "scale", "zero"]
    nodes = [node("DynamicQuantizeLinear", ["x"], made), node("DequantizeLinear", made, ["y"])]
    return bound("DynamicQuantizeLinear", nodes, task.grid.x, y=task.y)


def min_max(task: Task) -> Way:
    g = task.grid
    nodes = [
        constant("axes", TensorProto.INT64, g.reduced),
        node("ReduceMin", ["x", "axes"], ["lower"]),
        node("ReduceMax", ["x", "axes"], ["upper"]),
    ]
    lower, upper = (aligned(np.zeros_like(g.scale)) for _ in range(2))
    return bound("ReduceMin and ReduceMax", nodes, g.x, lower=lower, upper=upper)


def ways(task: Task) -> Iterator[Way]:
    # The groups' scales clip nothing, so the codes may be held in whichever type is faster.
    group_types = TensorProto.INT4, TensorProto.INT8
    if task.name == "forward/group32":
        yield from (way(task, dtype) for way in (forward, blocked) for dtype in group_types)
    elif task.name in INTEGER_FORWARDS:
        yield forward(task, TensorProto.UINT8)
    if task.name in INTEGER_FORWARDS:
        yield arithmetic(task)
    if task.name == "dynamic/int4_group32":
        yield from (dynamic(task, dtype) for dtype in group_types)
    if task.name == "forward/fp8":
        yield forward(task, TensorProto.FLOAT8E4M3FN)
    if task.name == "moving_average":
        yield moving_average(task)
    if task.name in named("min_max/"):
        yield min_max(task)


race(Peer("ONNX Runtime", ort.__version__, ways, lambda array: array, lambda x: x.ctypes.data))
