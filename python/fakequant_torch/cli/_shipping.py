"""What both modes of `fakequant-gguf` do: prepare the model, and write and check the file."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ..calibration._blocks import check_length
from ..deploy._vocabulary import Vocabulary
from ..deploy.gguf import Gguf, _entries
from ..functional import parse_scheme
from ..nn._layers import layers_of
from ..nn._prepare import prepare
from ._llama_cpp import windows_of


def load(arguments: Namespace) -> Any:
    try:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    except OSError as error:
        if Path(arguments.model).is_dir():
            raise
        raise OSError(f"it is no local folder, and as a name on Hugging Face: {error}") from None
    Gguf()._check(model, list(layers_of(model)))  # before any rules, which only a Llama matches
    check_length(model, arguments.context)
    return model


def give_types(model: nn.Module, arguments: Namespace, must_be_pure: bool) -> None:
    embedding = f"gguf:{arguments.embedding_type}"
    rules = {"*.embed_tokens": embedding, "lm_head": embedding, "*": f"gguf:{arguments.type}"}
    report = prepare(model, rules, Gguf())
    print(report, flush=True)
    wanted = {parse_scheme(text) for text in rules.values()}
    is_pure = all(outcome.scheme in wanted for outcome in report.values())
    if must_be_pure and (not is_pure or arguments.type == "MXFP4"):
        raise ValueError(f"llama-quantize cannot make this model pure {arguments.type} to compare")


def start_token(vocabulary: Vocabulary) -> int | None:
    return vocabulary.settings.bos_token_id if vocabulary.adds_start else None


def windows_in(text: str, vocabulary: Vocabulary, length: int) -> Tensor:
    # The text is only text, as it is to llama-perplexity.
    vocabulary.tokenizer.encode_special_tokens = True
    return windows_of(vocabulary.tokenizer.encode(text).ids, length, start_token(vocabulary))


@torch.no_grad()
def count_differences(model: nn.Module, path: Path) -> tuple[int, int]:
    """How many of the file's weights, as `gguf` decodes them, differ from the forward; and all."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    differing = total = 0
    for name, weight, layer, rows in _entries(model, list(layers_of(model))):
        trained = (weight if layer is None else layer.evaluated()).cpu()[rows].numpy()
        differing += int(
            (gguf.dequantize(stored[name].data, stored[name].tensor_type) != trained).sum()
        )
        total += trained.size
    return differing, total


def write(model: nn.Module, path: Path) -> None:
    Gguf().export(model, path)
    differing, total = count_differences(model, path)
    print(f"Wrote {path}: {differing} of {total} weights differ from the forward.", flush=True)
