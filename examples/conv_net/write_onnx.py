"""Writes a graph as an ONNX file, whose input and output are codes, channels last."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from graph import Graph, Layer, Tensor
from onnx import helper, numpy_helper

# Each kind of layer's operator in a QDQ graph, and the operator on codes that it is fused into.
OPERATORS = {
    "conv": ("Conv", "QLinearConv"),
    "depthwise": ("Conv", "QLinearConv"),
    "dense": ("Gemm", "QGemm"),
    "add": ("Add", "QLinearAdd"),
    "multiply": ("Mul", "QLinearMul"),
    "average_pool": ("AveragePool", "QLinearAveragePool"),
    "mean": ("GlobalAveragePool", "QLinearGlobalAveragePool"),
}


class Writer:
    def __init__(self, fused: bool) -> None:
        self.fused = fused
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, values: Any, dtype: Any = None) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def node(self, operator: str, inputs: list[str], **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        domain = "" if onnx.defs.has(operator) else "com.microsoft"
        self.nodes.append(helper.make_node(operator, inputs, [name], domain=domain, **attributes))
        return name

    def parameters(self, tensor: Tensor) -> list[str]:
        return [
            self.constant(tensor.scale, np.float32),
            self.constant(tensor.zero_point, tensor.dtype),
        ]

    def layer(self, layer: Layer, names: list[str], sources: list[Tensor]) -> str:
        source = sources[0]
        attributes: dict[str, Any] = {}
        if layer.kind in ("conv", "depthwise", "average_pool"):
            attributes = {"kernel_shape": [layer.window] * 2, "strides": [layer.stride] * 2}
            sides = zip(source.shape[1:3], layer.output.shape[1:3], strict=True)
            padding = [max((new - 1) * layer.stride + layer.window - old, 0) for old, new in sides]
            attributes["pads"] = [p // 2 for p in padding] + [p - p // 2 for p in padding]
        if layer.kind == "depthwise":
            attributes["group"] = source.shape[-1]
        if layer.kind == "dense":
            attributes["transB"] = 1

        # Each operand is its codes, scale and zero point.
        operands = [[n, *self.parameters(s)] for n, s in zip(names, sources, strict=True)]
        bias: list[str] = []
        if weight := layer.weight:
            codes = weight.codes.transpose(0, 3, 1, 2)
            if layer.kind == "dense":
                codes = codes.reshape(len(codes), -1)
            scale, zero_point = weight.scale.squeeze(), weight.zero_point.squeeze()
            operands.append([self.constant(part) for part in (codes, scale, zero_point)])
            bias = [self.constant(weight.bias)]
            if not self.fused:
                operands.append([*bias, self.constant(np.float32(source.scale) * scale)])

        output = self.parameters(layer.output)
        if self.fused:
            rest = bias + output if layer.kind == "dense" else output + bias
            inputs = [name for operand in operands for name in operand] + rest
            result = self.node(OPERATORS[layer.kind][1], inputs, **attributes)
        else:
            values = [self.node("DequantizeLinear", operand, axis=0) for operand in operands]
            real = self.node(OPERATORS[layer.kind][0], values, **attributes)
            result = self.node("QuantizeLinear", [real, *output])
        # A Clip of floats, before QuantizeLinear, could keep the layer from being fused.
        if layer.clip and layer.activation != "none":
            ends = [self.constant(end, layer.output.dtype) for end in layer.clip]
            result = self.node("Clip", [result, *ends])
        if layer.kind == "mean" and len(layer.output.shape) == 2:
            result = self.node("Flatten", [result])
        return result

    def transposed(self, name: str, tensor: Tensor, order: list[int]) -> str:
        return self.node("Transpose", [name], perm=order) if len(tensor.shape) == 4 else name


def write_onnx(graph: Graph, fused: bool = False) -> bytes:
    """A QDQ graph of standard operators; or, if `fused`, one of QLinear operators."""

    def value(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        return helper.make_tensor_value_info(name, element, tensor.shape)

    writer = Writer(fused)
    tensors = graph.tensors
    inputs = [value(f"input{i}", tensor) for i, tensor in enumerate(graph.inputs)]
    names = [writer.transposed(i.name, tensors[k], [0, 3, 1, 2]) for k, i in enumerate(inputs)]
    for layer in graph.layers:
        sources = [tensors[i] for i in layer.inputs]
        names.append(writer.layer(layer, [names[i] for i in layer.inputs], sources))
    output = value(writer.transposed(names[-1], tensors[-1], [0, 2, 3, 1]), tensors[-1])
    body = helper.make_graph(writer.nodes, "network", inputs, [output], writer.constants)
    opsets = [helper.make_opsetid("", 13)] + [helper.make_opsetid("com.microsoft", 1)] * fused
    return helper.make_model(body, opset_imports=opsets, ir_version=8).SerializeToString()
