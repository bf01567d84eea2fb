"""Export to a GGUF file of the `llama` architecture, which llama.cpp runs."""

from __future__ import annotations

import math
import os
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import gguf
import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from ..nn._layers import Layer
from ..ops import ops
from ._files import PathName
from ._llama_cpp import LlamaCpp, perplexity, windows_of
from ._structure import check_structure
from ._target import Target
from ._vocabulary import Vocabulary
from ._weights import checked, digest, encode, encode_sample, finite, float_tensors

# llama.cpp shows a file as mostly of one type, and has other names for these.
_FILE_TYPES = {
    "F32": "ALL_F32",
    "Q3_K": "MOSTLY_Q3_K_S",
    "Q4_K": "MOSTLY_Q4_K_S",
    "Q5_K": "MOSTLY_Q5_K_S",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}

# llama.cpp rounds activations too, which moves a perplexity a little.
_MOST_PERPLEXITY_GAP = 0.1
_SAMPLE = (
    "It's 12345 miles to the sea, and the naïve traveller said:\n\n  \"We'll walk (slowly).\" "
)


class _Entry(NamedTuple):
    """A tensor of the file. `layer` is None if it is not quantized."""

    name: str
    weight: Tensor
    layer: Layer | None
    rows: Tensor | slice  # the model's row for each of the file's


class _Tensor(NamedTuple):
    kind: str
    data: Any
    digest: bytes  # of the values that the forward uses


class _Contents(NamedTuple):
    config: Any
    vocabulary: Vocabulary
    tensors: dict[str, _Tensor]
    trial: tuple[str, Tensor, float] | None  # a text, its windows, and the model's perplexity


def _check_config(model: nn.Module) -> None:
    if not isinstance(model, LlamaForCausalLM):
        raise ValueError(f"it is a {type(model).__name__}, and only LlamaForCausalLM is written")
    config = model.config
    rope = config.rope_parameters
    for setting, value, needed in (
        ("rope_type", rope["rope_type"], "default"),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1),
        ("hidden_act", config.hidden_act, "silu"),
        ("attention_bias", config.attention_bias, False),
        ("is_causal", getattr(config, "is_causal", True), True),
        ("mlp_bias", config.mlp_bias, False),
    ):
        if value != needed:
            raise ValueError(f"its {setting} is {value!r}, and only {needed!r} is written")


def _entries(model: Any, layers: list[Layer]) -> Iterator[_Entry]:
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    by_name = {layer.key: layer for layer in layers}
    weights = {
        **float_tensors(model, layers),
        **{name: layer.weight for name, layer in by_name.items()},
    }
    if weights["lm_head.weight"] is weights["model.embed_tokens.weight"]:
        del weights["lm_head.weight"]
    for own_name, weight in weights.items():
        name = names.get_name(own_name, try_suffixes=(".weight",))
        if name is None:
            raise ValueError(f"llama.cpp has no place for its tensor {own_name}")
        rows: Tensor | slice = slice(None)
        if own_name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows together, and transformers the halves of a head.
            rows = (
                torch.arange(len(weight), device="cpu")
                .view(-1, 2, config.head_dim // 2)
                .mT.flatten()
            )
        layer = by_name.get(own_name)
        yield _Entry(name, weight, layer if layer and layer.quantizer else None, rows)


def _tensor(entry: _Entry) -> _Tensor:
    if entry.layer is None:
        values = finite(entry.name, entry.weight).cpu().float()[entry.rows].contiguous()
        return _Tensor("F32", values.numpy(), digest(values))
    layer = checked(entry.layer)
    scheme, _, data = encode(ops._encode_gguf, layer)
    values = layer.evaluated(layer.weight.float()).cpu()[entry.rows]
    return _Tensor(ops._gguf_type(scheme.encode()), data[entry.rows].numpy(), digest(values))


def _trial(model: Any, vocabulary: Vocabulary) -> tuple[str, Tensor, float] | None:
    """llama.cpp's shortest measure is on two windows of 256 tokens."""
    if model.config.max_position_embeddings < 256:
        return None
    text = "".join(f"{i}. {_SAMPLE}" for i in range(40)).rstrip()
    windows = windows_of(vocabulary.tokenizer.encode(text).ids, 256, vocabulary.start)[:2]
    return text, windows, perplexity(model, windows)


def _write_config(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


class Gguf(Target):
    """`tokenizer` is the name or folder that has the tokenizer: by default, the model's own.

    Weights with no quantizer are written as float32.
    """

    _format = "GGUF"

    def __init__(self, tokenizer: PathName | None = None) -> None:
        self.tokenizer = tokenizer
        self._llama_cpp = os.environ.get("LLAMA_CPP")  # the folder of its programs

    def _vocabulary(self, model: Any) -> Vocabulary:
        if not (source := str(self.tokenizer or model.name_or_path)):
            raise ValueError("it was not loaded by name, so Gguf needs a tokenizer's folder")
        return Vocabulary(source, model)

    def _inspect(self, model: Any, layers: list[Layer]) -> None:
        check_structure(model, layers)
        _check_config(model)
        self._vocabulary(model)
        for entry in _entries(model, layers):
            if entry.layer is not None:
                encode_sample(ops._encode_gguf, entry.layer)

    def _contents(self, model: Any, layers: list[Layer]) -> _Contents:
        vocabulary = self._vocabulary(model)
        tensors = {entry.name: _tensor(entry) for entry in _entries(model, layers)}
        can_run = shutil.which("llama-perplexity", path=self._llama_cpp)
        return _Contents(
            model.config, vocabulary, tensors, _trial(model, vocabulary) if can_run else None
        )

    def _write(self, contents: _Contents, draft: Path) -> None:
        """It writes no `general.name`, from which llama.cpp would guess at other architectures."""
        sizes: Counter[str] = Counter()
        with closing(gguf.GGUFWriter(draft, "llama")) as writer:
            _write_config(writer, contents.config)
            contents.vocabulary.write(writer)
            for name, (kind, data, _) in contents.tensors.items():
                writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
                sizes[kind] += data.nbytes
            usual = max(sizes, key=sizes.__getitem__)
            writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    def _prove(self, contents: _Contents, draft: Path) -> None:
        try:
            stored = {tensor.name: tensor for tensor in gguf.GGUFReader(draft).tensors}
        except (ValueError, IndexError) as error:
            raise ValueError(f"the file cannot be read back; is the disk full? {error}") from None
        for name, wanted in contents.tensors.items():
            values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
            if digest(torch.tensor(values)) != wanted.digest:
                raise ValueError(f"the values of {name} are not those of the forward")
        if contents.trial is not None:
            text, windows, ours = contents.trial
            (path := draft.with_name(".trial")).write_bytes(text.encode())
            theirs = LlamaCpp(self._llama_cpp).perplexity(draft, path, windows)
            if abs(math.log(theirs / ours)) > _MOST_PERPLEXITY_GAP * max(1, math.log(ours) / 5):
                raise ValueError(f"llama.cpp has a perplexity of {theirs:.4g}, not {ours:.4g}")
