"""How the parts of a Llama's block are joined, by their names within it."""

from __future__ import annotations

from torch import nn

# The module that makes some channels, and the layers that read them.
READERS = {
    "mlp.up_proj": ("mlp.down_proj",),
    "self_attn.v_proj": ("self_attn.o_proj",),
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}

# A layer whose output is added to the residual stream, and the module whose input that stream is.
STREAM_BEFORE = {"self_attn.o_proj": "input_layernorm", "mlp.down_proj": "post_attention_layernorm"}


def is_llama_block(module: nn.Module) -> bool:
    return type(module).__name__ == "LlamaDecoderLayer"
