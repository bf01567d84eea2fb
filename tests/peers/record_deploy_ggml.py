"""Records ggml: its decoder on random blocks, and its quantizer's error on real weights.

The weights are rows of HuggingFaceTB/SmolLM2-135M-Instruct, which is under the Apache 2.0 licence.
"""

from __future__ import annotations

import ctypes as c
import os
from pathlib import Path

import numpy as np
import torch
from common import Recorder
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from huggingface_hub import hf_hub_download
from safetensors import safe_open

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL IQ4_XS Q2_K Q3_K Q4_K Q5_K Q6_K TQ2_0 MXFP4".split()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ggml = c.CDLL(str(Path(os.environ["LLAMA_CPP"]).parent / "lib/libggml-base.so"))
ggml.ggml_version.restype = c.c_char_p
record = Recorder("ggml", {"ggml": ggml.ggml_version().decode()})


def address(array: np.ndarray) -> c.c_void_p:
    return c.c_void_p(array.ctypes.data)


def decode(name: str, data: np.ndarray) -> np.ndarray:
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[name]]
    values = np.empty((len(data), data.shape[1] // size * weights), np.float32)
    function = ggml["dequantize_row_" + name.lower().replace("_k", "_K")]
    function(address(data), address(values), c.c_int64(values.size))
    return values


def quantize(name: str, x: np.ndarray) -> np.ndarray:
    """As llama-quantize does with no importance matrix."""
    kind = GGMLQuantizationType[name]
    weights, size = GGML_QUANT_SIZES[kind]
    data = np.empty((len(x), x.shape[1] // weights * size), np.uint8)
    extents = map(c.c_int64, (0, *x.shape))
    ggml.ggml_quantize_chunk(int(kind), address(x), address(data), *extents, None)
    return data


def random_blocks(name: str) -> np.ndarray:
    """Two rows of 512 finite weights. The ternary type's fourth code is never written."""
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[name]]
    blocks = record.rng.integers(0, 256, (4096, size), np.uint8)
    if name == "TQ2_0":
        blocks[:, :64] &= ~(blocks[:, :64] >> 1 & 0x55)
    if name == "MXFP4":
        blocks[:, 0] %= 253
    finite = np.isfinite(decode(name, blocks)).all(1)
    return blocks[finite][: 1024 // weights].reshape(2, -1)


def real_weights() -> np.ndarray:
    """Runs of 256 from every kind of matrix and from the embedding, as bfloat16 has them."""
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        names = sorted(name for name in file.keys() if "norm" not in name)
        chosen = [names[0], *record.rng.choice(names[1:], 127, replace=False)]
        matrices = (file.get_tensor(name) for name in chosen)
        rows = torch.stack([m[record.rng.integers(len(m)), :256] for m in matrices])
    return rows.float().numpy()


x = real_weights()
record.add("weights", bfloat16=(x.view(np.uint32) >> 16).astype(np.uint16))
for name in TYPES:
    kind = GGMLQuantizationType[name]
    weights, size = GGML_QUANT_SIZES[kind]
    data, own = random_blocks(name), quantize(name, x)
    record.add(
        "type",
        name=name,
        id=int(kind),
        block_size=weights,
        block_bytes=size,
        random_bytes=data,
        random_values=decode(name, data),
        own_bytes=own[:2],
        own_values=decode(name, own[:2]),
        squared_error=np.square(decode(name, own) - x.astype(np.float64)).sum(),
    )
record.save()
