"""Export to a GGUF file of the `llama` architecture, which llama.cpp runs."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import gguf
import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from ..nn._layers import Layer, layers_of
from ..ops import ops
from ._common import PathName, check_only_weights, encode, float_tensors, whole_or_nothing
from ._vocabulary import Vocabulary

# llama.cpp shows a file as mostly of one type, and has other names for these.
_FILE_TYPES = {
    "F32": "ALL_F32",
    "Q3_K": "MOSTLY_Q3_K_S",
    "Q4_K": "MOSTLY_Q4_K_S",
    "Q5_K": "MOSTLY_Q5_K_S",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}


class _Entry(NamedTuple):
    """A tensor of the file. `layer` is None if it is not quantized."""

    name: str
    weight: Tensor
    layer: Layer | None
    rows: Tensor | slice  # the model's row for each of the file's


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


def _data(entry: _Entry) -> tuple[str, Any]:
    """The name of its type, and its rows as an array."""
    if entry.layer is None:
        return "F32", entry.weight.detach().cpu().float()[entry.rows].contiguous().numpy()
    scheme, _, data = encode(ops._encode_gguf, entry.layer)
    return ops._gguf_type(scheme.encode()), data[entry.rows].numpy()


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


class Gguf:
    """`tokenizer` is the name or folder that has the tokenizer: by default, the model's own."""

    def __init__(self, tokenizer: PathName | None = None) -> None:
        self.tokenizer = tokenizer

    def _check(self, model: nn.Module, layers: list[Layer]) -> None:
        """`prepare` calls this, to refuse a model that `export` could not write."""
        self._contents(model, layers)

    def export(self, model: nn.Module, path: PathName) -> None:
        """Writes the file, or replaces it. Weights with no quantizer are written as float32."""
        vocabulary, tensors = self._contents(model, list(layers_of(model)))
        sizes: Counter[str] = Counter()
        with whole_or_nothing(path) as draft, closing(gguf.GGUFWriter(draft, "llama")) as writer:
            writer.add_name(Path(path).stem)
            _write_config(writer, model.config)
            vocabulary.write(writer)
            for name, (kind, data) in tensors.items():
                writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
                sizes[kind] += data.nbytes
            usual = max(sizes, key=sizes.__getitem__)
            writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    def _contents(self, model: Any, layers: list[Layer]) -> tuple[Vocabulary, dict[str, Any]]:
        try:
            _check_config(model)
            check_only_weights(model, layers)
            source = str(self.tokenizer or model.name_or_path)
            if not source:
                raise ValueError("it was not loaded by name, so Gguf needs a tokenizer's folder")
            vocabulary = Vocabulary(source, model.config.vocab_size)
            return vocabulary, {entry.name: _data(entry) for entry in _entries(model, layers)}
        except ValueError as error:
            raise ValueError(f"GGUF cannot hold this model: {error}") from None
