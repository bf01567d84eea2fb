"""The mode of `fakequant-gguf` that fine-tunes on a text, and scores on its last tenth."""

from __future__ import annotations

import argparse
import copy
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..deploy._gguf.llama_cpp import LlamaCpp, perplexity, windows_of
from ..deploy._gguf.vocabulary import Vocabulary
from ..nn._widening import in_float32
from ._shipping import give_types, load, target_of, windows_in, write
from ._text import read_text


class Data(NamedTuple):
    batches: Tensor
    held_out_text: str
    held_out: Tensor


def split(text: str, vocabulary: Vocabulary, arguments: argparse.Namespace) -> Data:
    length = arguments.context
    cut = len(text) * 9 // 10
    # llama-perplexity drops a last line break.
    parts = text[:cut], text[cut:].rstrip()
    training, held_out = (windows_in(part, vocabulary, length) for part in parts)
    if len(held_out) < 2 or len(training) < 1:
        raise ValueError(f"the text is too short: its last tenth must have {2 * length} tokens")
    generator = torch.Generator().manual_seed(arguments.seed)
    needed = arguments.steps * arguments.batch
    epochs = range(math.ceil(needed / len(training)))
    order = torch.cat([torch.randperm(len(training), generator=generator) for _ in epochs])
    batches = training[order[:needed]].reshape(arguments.steps, arguments.batch, length)
    return Data(batches, parts[1], held_out[: arguments.held_out])


def train(model: nn.Module, batches: Tensor, learning_rate: float, label: str) -> None:
    """Adam, with a learning rate that falls linearly to zero, and no dropout. It steps a float32
    copy of each 16-bit weight, as soon as that has its gradient."""
    exact = {each: each.detach().float() for each in model.parameters()}
    optimizer = torch.optim.Adam(exact.values(), learning_rate, fused=True)

    @torch.no_grad()
    def step(parameter: Tensor) -> None:
        own = exact[parameter]
        own.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        own.grad = None
        parameter.data.copy_(own)

    with ExitStack() as hooks:
        for parameter in exact:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(step))
        for i, batch in enumerate(bar := tqdm(batches, desc=label, unit="step")):
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - i / len(batches))
            loss = model(batch, labels=batch, use_cache=False).loss
            if not loss.isfinite():
                raise ValueError("the loss is no longer finite; lower --learning-rate")
            loss.backward()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def score_baseline(model: Any, data: Data, llama: LlamaCpp, text: Path, arguments: Any) -> None:
    train(model, data.batches.to(arguments.device), arguments.learning_rate, "Fine-tuning in float")
    wide, narrow = text.with_name("float.gguf"), text.with_name("quantized.gguf")
    target_of(arguments).export(model, wide)
    llama.quantize(wide, narrow, arguments.type, arguments.embedding_type)
    show("Fine-tuned in float, in PyTorch", perplexity(model, data.held_out))
    show("That after llama-quantize, on llama.cpp", llama.perplexity(narrow, text, data.held_out))


def show(label: str, value: float) -> None:
    print(f"  {label:44}{value:10.4f}", flush=True)


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    llama = LlamaCpp(arguments.llama_cpp, "quantize", "tokenize")
    text = read_text(arguments.text)
    model = load(arguments)
    in_float = copy.deepcopy(model) if arguments.compare else None
    give_types(model, arguments, must_be_pure=arguments.compare)
    data = split(text, vocabulary := Vocabulary(arguments.model, model), arguments)
    held_out = scratch / "held_out.txt"
    held_out.write_bytes(data.held_out_text.encode())

    with in_float32(model.to(arguments.device)):
        train(
            model,
            data.batches.to(arguments.device),
            arguments.learning_rate,
            f"Fine-tuning through {arguments.type}",
        )
        write(model, arguments, scratch)
        # llama.cpp splits some texts unlike the model's own tokenizer.
        tokens = [] if vocabulary.start is None else [vocabulary.start]
        tokens += llama.tokens(arguments.output, held_out)
        windows = windows_of(tokens, arguments.context, vocabulary.start)
        data = data._replace(held_out=windows[: arguments.held_out])
        print(f"Perplexity on {len(data.held_out)} held-out windows of {arguments.context} tokens:")
        show("The trained model, in PyTorch", perplexity(model, data.held_out))
    show("The file, on llama.cpp", llama.perplexity(arguments.output, held_out, data.held_out))
    if in_float is not None:
        del model
        score_baseline(
            in_float.to(arguments.device, torch.float32), data, llama, held_out, arguments
        )
