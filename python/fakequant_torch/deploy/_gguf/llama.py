"""The layout of a plain Llama, which needs no converter."""

from __future__ import annotations

from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from .._source import Source
from .layout import Entry, Layout, Part, kind_of
from .vocabulary import Vocabulary


def why_not_plain(model: Any, vocabulary: Vocabulary) -> str | None:
    if not isinstance(model, LlamaForCausalLM):
        return f"it is a {type(model).__name__}"
    config = model.config
    rope = config.rope_parameters
    for setting, value, needed in (
        ("rope_type", rope["rope_type"], "default"),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1),
        ("attention_bias", config.attention_bias, False),
        ("mlp_bias", config.mlp_bias, False),
    ):
        if value != needed:
            return f"its {setting} is {value!r}"
    try:
        vocabulary.splitter()
    except ValueError as error:
        return str(error)
    return None


def _write_settings(config: Any, vocabulary: Vocabulary, writer: gguf.GGUFWriter) -> None:
    """It writes no `general.name`, from which llama.cpp would guess at other architectures."""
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
    vocabulary.write(writer)


def _floats(source: Source, key: str, rows: Tensor | slice) -> Any:
    return source.tensor(key).float()[rows].numpy()


def layout_of_llama(source: Source, vocabulary: Vocabulary) -> Layout:
    config, entries = source.model.config, []
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    weights = {**source.floats, **{key: layer.weight for key, layer in source.layers.items()}}
    if weights["lm_head.weight"] is weights["model.embed_tokens.weight"]:
        del weights["lm_head.weight"]
    for key, weight in weights.items():
        name, shape = names.get_name(key, try_suffixes=(".weight",)), tuple(weight.shape)
        rows: Tensor | slice = slice(None)
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows together, and transformers the halves of a head.
            halves = torch.arange(len(weight), device="cpu").view(-1, 2, config.head_dim // 2)
            rows = halves.mT.flatten()
        if key in source.quantized:
            part = Part(key, slice(None), rows)
            entries.append(Entry(name, shape, kind_of(source, key), shape[1], (part,)))
        else:
            entries.append(Entry(name, shape, "F32", read=partial(_floats, source, key, rows)))
    return Layout("llama", partial(_write_settings, config, vocabulary), entries)
