"""A quantized network, as the training program describes it. All tensors are channels last."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open


@dataclass
class Tensor:
    """The codes that pass between two layers."""

    shape: tuple[int, ...]
    dtype: str
    scale: float
    zero_point: int


@dataclass
class Weight:
    """Codes are outputs x height x width x inputs, with one input for a depthwise layer."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    bias: np.ndarray
    bits: int = 8


@dataclass
class Layer:
    """Padding is TensorFlow's SAME, which puts the odd element last."""

    kind: str  # conv, depthwise, dense, add, multiply, average_pool or mean
    inputs: list[int]  # places in Graph.tensors
    output: Tensor
    activation: str = "none"
    clip: tuple[int, int] | None = None  # the codes that the activation leaves
    window: int = 1
    stride: int = 1
    weight: Weight | None = None


@dataclass
class Graph:
    """The last layer's output is the graph's."""

    inputs: list[Tensor]
    layers: list[Layer]

    @property
    def tensors(self) -> list[Tensor]:
        return self.inputs + [layer.output for layer in self.layers]


def read(path: Path) -> tuple[str, Graph]:
    """The runtime that a model was trained for, and its graph for one image at a time."""
    with safe_open(path, "numpy") as file:
        about = json.loads(file.metadata()["graph"])

        def weight(name: str, bits: int) -> Weight:
            parts = ("codes", "scale", "zero_point", "bias")
            codes, scale, zero_point, bias = (file.get_tensor(f"{name}.{part}") for part in parts)
            dtype = np.uint8 if zero_point.any() else np.int8
            return Weight(codes.astype(dtype), scale, zero_point.astype(dtype), bias, bits)

        layers = []
        for each in about["layers"]:
            name, bits, output = each.pop("name"), each.pop("bits"), Tensor(**each.pop("output"))
            layers.append(Layer(**each, output=output, weight=weight(name, bits) if bits else None))
    return about["runtime"], Graph([Tensor(**about["input"])], layers)
