"""Writes a graph as a .tflite file, with no TensorFlow."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from graph import Graph, Layer, Tensor, Weight

# Each kind of layer's operator, and the table of its options.
OPERATORS = {
    "conv": ("CONV_2D", "Conv2DOptions"),
    "depthwise": ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"),
    "dense": ("FULLY_CONNECTED", "FullyConnectedOptions"),
    "add": ("ADD", "AddOptions"),
    "multiply": ("MUL", "MulOptions"),
    "average_pool": ("AVERAGE_POOL_2D", "Pool2DOptions"),
    "mean": ("MEAN", "ReducerOptions"),
}


class Writer:
    def __init__(self) -> None:
        self.subgraph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(
            version=3, subgraphs=[self.subgraph], operatorCodes=[], buffers=[schema.BufferT()]
        )

    def tensor(self, shape: Any, dtype: str, scale: Any, zero_point: Any, axis: int = 0) -> int:
        tensor = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper()))
        tensor.name = f"tensor{len(self.subgraph.tensors)}"
        if scale is not None:
            scale = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale,
                zeroPoint=np.full(scale.shape, zero_point, np.int64),
                quantizedDimension=axis,
            )
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def fill(self, tensor: int, values: np.ndarray) -> int:
        self.subgraph.tensors[tensor].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return tensor

    def weight_and_bias(self, kind: str, weight: Weight, source: Tensor) -> list[int]:
        codes, axis = weight.codes, 0
        if kind == "depthwise":
            codes, axis = codes.transpose(3, 1, 2, 0), 3
        if kind == "dense":
            codes = codes.reshape(len(codes), -1)
        filters = self.tensor(
            codes.shape, f"int{weight.bits}", weight.scale, weight.zero_point, axis
        )
        if weight.bits == 4:
            nibbles = np.append(codes.ravel(), [0] * (codes.size % 2)).astype(np.int64) & 15
            codes = (nibbles[::2] | nibbles[1::2] << 4).astype(np.uint8)
        step = np.float32(source.scale) * weight.scale
        bias = self.tensor(weight.bias.shape, weight.bias.dtype.name, step, 0)
        return [self.fill(filters, codes), self.fill(bias, weight.bias)]

    def layer(self, layer: Layer, source: Tensor, output: int) -> None:
        operator, table = OPERATORS[layer.kind]
        # A table ignores the fields that it lacks.
        options = getattr(schema, f"{table}T")()
        options.fusedActivationFunction = getattr(
            schema.ActivationFunctionType, layer.activation.upper()
        )
        options.padding = schema.Padding.SAME
        options.strideH = options.strideW = layer.stride
        options.filterHeight = options.filterWidth = layer.window
        options.depthMultiplier = layer.output.shape[-1] // source.shape[-1]
        options.keepDims = len(layer.output.shape) == len(source.shape)

        inputs = list(layer.inputs)
        if layer.weight:
            inputs += self.weight_and_bias(layer.kind, layer.weight, source)
            if source.dtype == "int16":
                options.quantizedBiasType = self.subgraph.tensors[inputs[-1]].type
        if layer.kind == "mean":
            axes = np.array([1, 2], np.int32)
            inputs.append(self.fill(self.tensor(axes.shape, "int32", None, None), axes))

        code = getattr(schema.BuiltinOperator, operator)
        self.subgraph.operators.append(
            schema.OperatorT(
                opcodeIndex=len(self.model.operatorCodes),
                inputs=inputs,
                outputs=[output],
                builtinOptionsType=getattr(schema.BuiltinOptions, table),
                builtinOptions=options,
            )
        )
        self.model.operatorCodes.append(
            schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=code)
        )


def write_tflite(graph: Graph) -> bytes:
    writer = Writer()
    tensors = graph.tensors
    for each in tensors:
        writer.tensor(each.shape, each.dtype, each.scale, each.zero_point)
    for place, layer in enumerate(graph.layers, len(graph.inputs)):
        writer.layer(layer, tensors[layer.inputs[0]], place)
    writer.subgraph.inputs = list(range(len(graph.inputs)))
    writer.subgraph.outputs = [len(tensors) - 1]
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
