"""Records single layers on the integer runtimes, through the conv net example's file writers.

The record holds a sample. A live run has over 200,000 outputs for each runtime and kind of kernel.
"""

from __future__ import annotations

import math
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import OpResolverType
from common import Recorder

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "conv_net"))
import runtimes
from graph import Graph, Layer, Tensor, Weight

runtimes.RESOLVERS["litert-optimized"] = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
PACKAGES = ("ai-edge-litert", "tflite-micro", "onnxruntime")
recorder = Recorder("integer", {name: version(name) for name in PACKAGES})
rng = recorder.rng
f32 = np.float32
ACTIVATIONS = ("none", "relu", "relu6")

# A kind of layer, its activations, its weights' bits, its bias, and whether it has one scale.
EIGHT_BITS = [("conv", False), ("depthwise", False), ("dense", False), ("dense", True)]
LITERT_ONLY = [
    ("conv", "int8", 4, "int32", False),
    ("dense", "int8", 4, "int32", True),
    ("conv", "int16", 8, "int64", False),
    ("dense", "int16", 8, "int64", False),
    ("conv", "int16", 8, "int32", False),
]


def codes(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def tensor(shape: tuple[int, ...], dtype: str, scale: float, trial: int) -> Tensor:
    """A scale near the given one. In every other trial it is a simple number, which gives ties."""
    scale *= rng.uniform(0.7, 1.4)
    if trial % 2:
        scale = float(f"{scale:.0e}") if trial % 4 == 1 else 2.0 ** round(math.log2(scale))
    middle = 128 if dtype == "uint8" else 0
    zero_point = 0 if dtype == "int16" else middle + int(rng.integers(-60, 60))
    return Tensor(shape, dtype, float(f32(scale)), zero_point)


def record(op: str, runtime: str, layer: Layer, inputs: list[Tensor], **fields: Any) -> int:
    output = layer.output
    if layer.activation != "none":
        top = np.iinfo(output.dtype).max
        six = int(np.rint(f32(6) / f32(output.scale) + f32(output.zero_point)))
        layer.clip = (output.zero_point, top if layer.activation == "relu" else min(six, top))
    values = [codes(each.shape, each.dtype) for each in inputs]
    file = runtimes.write(runtime, Graph(inputs, [layer]))
    values.append(runtimes.load(runtime, file, 1 << 22)(values))
    for name, each, array in zip(
        ["x", "x2"][: len(inputs)] + ["y"], [*inputs, output], values, strict=True
    ):
        fields |= {name: array, f"{name}_scale": each.scale, f"{name}_zero_point": each.zero_point}
    about = {name: getattr(layer, name) for name in ("kind", "activation", "window", "stride")}
    recorder.add(op, runtime=runtime, dtype=output.dtype, **about, **fields)
    return values[-1].size


def product(
    trial: int, runtime: str, kernel: tuple[str, str, int, str, bool], unsigned: int
) -> int:
    """Every third trial has huge biases under tiny multipliers, which shows their last bits."""
    kind, dtype, bits, bias_type, one_scale = kernel
    channels, side = (19, 24) if recorder.is_live else (3, 5)
    window, stride = (1, 1) if kind == "dense" else (3, 1 + trial % 2)
    depth = channels if kind == "depthwise" else 2
    shapes = [(1, side, side, depth), (1, *[math.ceil(side / stride)] * 2, channels)]
    if kind == "dense":
        # XNNPACK takes 4-bit weights only for an even number of inputs.
        depth = 5 + trial % 2
        shapes = [(side * side, depth), (side * side, channels)]
    reach = np.iinfo(dtype).max - np.iinfo(dtype).min
    source, output = (
        tensor(shape, dtype, size / reach, trial)
        for shape, size in zip(shapes, (5, 16), strict=True)
    )

    most = {4: 7, 8: 127}[bits] if unsigned or dtype != "uint8" or kind == "depthwise" else 64
    levels = rng.integers(
        -most - (bits == 4),
        most + 1,
        (channels, window, window, 1 if kind == "depthwise" else depth),
    )
    scale = rng.uniform(0.5, 2, 1 if one_scale else channels) / most / math.sqrt(levels[0].size)
    bias = rng.uniform(-3, 3, channels)
    if trial % 3 == 2:
        scale *= 2**-11 if dtype != "int16" else 2**-3
        bias = (np.rint(bias / output.scale) + 0.5) * output.scale
        # The products of the levels of x then fall on both sides of a threshold.
        levels = np.sign(levels)
    scale, bias = scale.astype(f32), bias.astype(f32)
    stored = scale.copy()
    if not one_scale and trial % 3 == 0:
        # A dead channel, whose scale is doubled until its bias fits.
        levels[0], scale[0], stored[0], bias[0] = 0, 2**-40, 2**-40, 1.5
        while 1.5 / source.scale / float(stored[0]) > 2**31 - 1:
            stored[0] *= 2
    bias_codes = np.rint(bias / (f32(source.scale) * stored)).astype(bias_type)
    weight_type = "uint8" if unsigned else "int8"
    zero_point = np.full(scale.shape, 128 * unsigned, weight_type)
    weight = Weight(
        (levels + 128 * unsigned).astype(weight_type), stored, zero_point, bias_codes, bits
    )
    layer = Layer(
        kind,
        [0],
        output,
        ACTIVATIONS[(trial + 2) % 3 if trial % 3 != 2 else 0],
        None,
        window,
        stride,
        weight,
    )
    return record(
        "product",
        runtime,
        layer,
        [source],
        weight=weight.codes,
        weight_scale=scale,
        bias=bias,
        weight_bits=bits,
        unsigned=unsigned,
        bias_bits=int(bias_type[3:]),
        bias_codes=bias_codes,
    )


def pair(trial: int, runtime: str, kind: str, dtype: str, ratio: float = 1) -> int:
    """With a tiny `ratio`, XNNPACK leaves the layer to another kernel."""
    shape = (1, 48, 47, 3) if recorder.is_live else (1, 4, 8, 3)
    if ratio == 1 and runtime != "litert-optimized":
        shape = (1, shape[1] + 1, *shape[2:])
    a, b = tensor(shape, dtype, 0.04 * ratio, trial), tensor(shape, dtype, 0.04, trial)
    output = tensor(shape, dtype, 0.06 if kind == "add" else 0.1, trial)
    return record("pair", runtime, Layer(kind, [0, 1], output, ACTIVATIONS[trial % 3]), [a, b])


def average(trial: int, runtime: str, kind: str, dtype: str) -> int:
    """The poolings are 2x2, 3x3 with padding, and of the whole image."""
    channels = 4096 if recorder.is_live else 16 if runtime == "litert-optimized" else 9
    side = 4 if kind == "average_pool" else (2, 7, 3)[trial % 3]
    window, stride = ((2, 2), (3, 2), (4, 4))[trial % 3] if kind == "average_pool" else (side, side)
    source = tensor((1, side, side, channels), dtype, 0.04, trial)
    output = tensor((1, side // stride, side // stride, channels), dtype, 0.02, trial)
    if kind == "average_pool" and (not runtimes.is_onnx(runtime) or trial % 2):
        output.scale, output.zero_point = source.scale, source.zero_point
    if kind == "mean" and trial % 2 and runtime != "litert-optimized":
        output.shape = (1, channels)
    return record(
        "average", runtime, Layer(kind, [0], output, window=window, stride=stride), [source]
    )


def repeat(make: Any, *arguments: Any) -> None:
    trial = outputs = 0
    while outputs < 420_000 if recorder.is_live else trial < 3:
        outputs += make(trial, *arguments)
        trial += 1


for runtime, dtype in [
    ("tflite-micro", "int8"),
    ("litert-reference", "int8"),
    ("xnnpack", "int8"),
    ("onnxruntime", "uint8"),
    ("onnxruntime-qlinear", "int8"),
]:
    kernels = [(kind, dtype, 8, "int32", one_scale) for kind, one_scale in EIGHT_BITS]
    for kernel in kernels + ([] if runtimes.is_onnx(runtime) else LITERT_ONLY):
        for unsigned in range(1 + (dtype == "uint8")):
            repeat(product, runtime, kernel, unsigned)
    for kind in ("add", "multiply"):
        repeat(pair, runtime, kind, dtype)
    for kind in ("average_pool", "mean"):
        repeat(average, runtime, kind, dtype)
repeat(pair, "xnnpack", "add", "int8", 5e-4)
repeat(pair, "xnnpack", "multiply", "int8", 4e-4)
repeat(pair, "litert-optimized", "add", "int8")
repeat(average, "litert-optimized", "mean", "int8")
recorder.save()
