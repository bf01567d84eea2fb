"""Where a model's weights go in a GGUF file, and the writing of that file a tensor at a time."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, NamedTuple

import gguf
import numpy
import torch
from torch import Tensor

from ...ops import ops
from .._source import Source
from .._weights import encode, encode_sample

# llama.cpp shows a file as mostly of one type, and has other names for these.
_FILE_TYPES = {
    "F32": "ALL_F32",
    "Q3_K": "MOSTLY_Q3_K_S",
    "Q4_K": "MOSTLY_Q4_K_S",
    "Q5_K": "MOSTLY_Q5_K_S",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}
_DECODED_AT_ONCE = 2**22


class Part(NamedTuple):
    """The runs of a tensor that come from one quantized weight."""

    key: str
    places: Tensor | slice  # among the tensor's runs
    runs: Tensor | slice  # which of the weight's runs lie there


class Entry(NamedTuple):
    """A tensor of the file: runs of so many quantized weights, or else the floats that it reads."""

    name: str
    shape: tuple[int, ...]
    kind: str
    run: int = 0
    parts: tuple[Part, ...] = ()
    read: Callable[[], Any] | None = None


class Layout(NamedTuple):
    architecture: str
    write_settings: Callable[[gguf.GGUFWriter], None]
    entries: list[Entry]


def kind_of(source: Source, key: str) -> str:
    return str(ops._gguf_type(encode_sample(ops._encode_gguf, source.layers[key]).scheme.encode()))


def _size(entry: Entry) -> int:
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.kind]]
    return int(math.prod(entry.shape) // block * size)


def _blocks(source: Source, key: str) -> Tensor:
    """The weight's bytes, once `gguf` has decoded them to the values of its forward."""
    layer = source.layer(key)
    scheme, _, data = encode(ops._encode_gguf, layer)
    kind = gguf.GGMLQuantizationType[ops._gguf_type(scheme.encode())]
    values = layer.evaluated(layer.weight.float())
    rows = max(1, _DECODED_AT_ONCE // values.shape[1])
    for got, wanted in zip(data.split(rows), values.split(rows)):
        if not torch.equal(torch.from_numpy(gguf.dequantize(got.numpy(), kind)), wanted.cpu()):
            raise ValueError(f"the values of {key} are not those of the forward")
    return data


def write_file(source: Source, layout: Layout, path: Path) -> dict[str, bytes]:
    """Returns a digest of each tensor's bytes."""
    blocks = lru_cache(2)(lambda key: _blocks(source, key))  # one weight may fill two tensors
    sizes: Counter[str] = Counter()
    digests = {}
    with closing(gguf.GGUFWriter(path, layout.architecture)) as writer:
        layout.write_settings(writer)
        for entry in layout.entries:
            kind = gguf.GGMLQuantizationType[entry.kind]
            writer.add_tensor_info(entry.name, entry.shape, numpy.dtype("f4"), _size(entry), kind)
            sizes[entry.kind] += _size(entry)
        usual = max(sizes, key=sizes.__getitem__)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in layout.entries:
            if entry.read is not None:
                data = numpy.ascontiguousarray(entry.read())
            else:
                runs = torch.zeros(_size(entry), dtype=torch.uint8, device="cpu")
                runs = runs.view(math.prod(entry.shape) // entry.run, -1)
                for part in entry.parts:
                    runs[part.places] = blocks(part.key).view(-1, runs.shape[1])[part.runs]
                data = runs.numpy()
            writer.write_tensor_data(data)
            digests[entry.name] = hashlib.sha256(data.data).digest()
    return digests


def bytes_in(path: Path, tensor: Any) -> Any:
    """It reads them, since the pages of the reader's own map would stay in memory."""
    return numpy.fromfile(path, numpy.uint8, tensor.n_bytes, offset=tensor.data_offset)


def check_file(path: Path, digests: dict[str, bytes]) -> None:
    try:
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    except (ValueError, IndexError) as error:
        raise ValueError(f"the file cannot be read back; is the disk full? {error}") from None
    for name, wanted in digests.items():
        if hashlib.sha256(bytes_in(path, stored[name])).digest() != wanted:
            raise ValueError(f"the bytes of {name} are not those that were written")
