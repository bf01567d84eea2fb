"""Records what ONNX Runtime, compressed-tensors, bitsandbytes and Model Optimizer decode."""

from __future__ import annotations

from importlib.metadata import version

import numpy as np
import onnxruntime
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from common import Recorder
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from onnx import TensorProto, helper, numpy_helper

# Model Optimizer's import needs this name, which PyTorch has dropped. Its NVFP4 code does not.
torch.jit.script = lambda function: function
from modelopt.torch.quantization.qtensor import NVFP4QTensor  # noqa: E402

PEERS = ("onnxruntime", "compressed-tensors", "bitsandbytes", "nvidia-modelopt")
record = Recorder("runtimes", {name: version(name) for name in PEERS})
rng = record.rng


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def random_fields(rows: int, count: int, bits: int, row_bytes: int) -> np.ndarray:
    """Rows whose first `count` fields are random, and whose padding is zero."""
    stream = rng.integers(0, 2, (rows, 8 * row_bytes), np.uint8)
    stream[:, count * bits :] = 0
    return np.packbits(stream, axis=1, bitorder="little")


def matmul_nbits(bits: int, block_size: int, k: int, has_zero_points: bool) -> None:
    """An identity matrix as the input gives the weights back."""
    n, groups = 3, -(-k // block_size)
    inputs = {
        "B": random_fields(n, k, bits, groups * block_size * bits // 8).reshape(n, groups, -1),
        "scales": normal(n, groups),
    }
    inputs["scales"][0, 0] = 0
    if has_zero_points:
        inputs["zero_points"] = random_fields(n, groups, bits, -(-groups * bits // 8))
    settings = {"K": k, "N": n, "bits": bits, "block_size": block_size}
    node = helper.make_node(
        "MatMulNBits", ["A", *inputs], ["Y"], domain="com.microsoft", **settings
    )
    a, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "AY")
    constants = [numpy_helper.from_array(array, name) for name, array in inputs.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "weights", [a], [y], constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = session.run(None, {"A": np.eye(k, dtype=np.float32)})[0].T
    record.add("MatMulNBits", **settings, **inputs, values=values)


def pack_quantized(bits: int, group_size: int, symmetric: bool) -> None:
    rows, columns = 11, 48
    groups = columns // group_size if group_size else 1
    strategy = (
        {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    )
    weights = QuantizationArgs(num_bits=bits, symmetric=symmetric, **strategy)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    scale = np.abs(normal(rows, groups)) + np.float32(0.1)
    half = 2 ** (bits - 1)
    zero_point = rng.integers(-half, half, (rows, groups), np.int8) * (not symmetric)
    given = {
        "weight": normal(rows, columns) * np.float32(half / 2),
        "weight_scale": scale,
        "weight_zero_point": zero_point.astype(np.int8),
    }
    tensors = {name: torch.from_numpy(array) for name, array in given.items()}
    packed = PackedQuantizationCompressor.compress(tensors, scheme)
    values = PackedQuantizationCompressor.decompress(packed, scheme)["weight"].numpy()
    arrays = {name: tensor.numpy() for name, tensor in packed.items()}
    record.add("pack_quantized", num_bits=bits, group_size=group_size, **arrays, values=values)


def nf4(blocksize: int) -> None:
    x = normal(3, 256)
    x[0, :128] = 0
    data, state = quantize_4bit(torch.from_numpy(x), blocksize=blocksize, quant_type="nf4")
    values = dequantize_4bit(data, state).numpy()
    record.add(
        "nf4", blocksize=blocksize, weight=data.numpy(), absmax=state.absmax.numpy(), values=values
    )


def nvfp4(tensor_scale: float | None) -> None:
    """The blocks span so many binades that some have the least scale, and some the largest."""
    x = (normal(64, 16) * np.exp2(rng.uniform(-22, 2, (64, 1)), dtype=np.float32)).reshape(8, -1)
    given = None if tensor_scale is None else torch.tensor(tensor_scale)
    codes, scale, outer = NVFP4QTensor.quantize(torch.from_numpy(x), 16, None, given)
    values = codes.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
    record.add(
        "nvfp4",
        x=x,
        is_given=given is not None,
        weight=codes._quantized_data.numpy(),
        weight_scale=scale.view(torch.uint8).numpy(),
        weight_scale_2=outer.item(),
        values=values.numpy(),
    )


for has_zero_points in (False, True):
    for bits in (2, 4, 8):
        for block_size, k in ((16, 80), (32, 72), (256, 256)):
            matmul_nbits(bits, block_size, k, has_zero_points)
    for bits in range(1, 9):
        pack_quantized(bits, 0 if bits % 3 == 0 else 16, not has_zero_points)
for blocksize in (64, 128):
    nf4(blocksize)
for tensor_scale in (None, 0.0007, 0.03):
    nvfp4(tensor_scale)
record.save()
