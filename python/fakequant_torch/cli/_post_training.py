"""The mode of `fakequant-gguf` that keeps a model as close to the float one as it can."""

from __future__ import annotations

import copy
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..calibration import mean_divergence, round_weights, sample_windows
from ..deploy._gguf.llama_cpp import LlamaCpp
from ..deploy._gguf.vocabulary import Vocabulary
from ..nn._widening import in_float32
from ._shipping import give_types, load, target_of, windows_in, write
from ._text import read_text

_HELD_OUT = 4


class Text(NamedTuple):
    name: str
    text: str
    windows: Tensor


def read(path: Path, vocabulary: Vocabulary, length: int, least: int) -> Text:
    try:
        text = read_text(path).rstrip()  # llama-perplexity drops a last line break
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    windows = windows_in(text, vocabulary, length)
    if len(windows) < least:
        raise ValueError(f"{path} is too short: it must have {least * length} tokens")
    return Text(path.name, text, windows)


def choose_windows(
    model: Any, given: Tensor, start: int | None, arguments: Namespace
) -> tuple[Tensor, Tensor]:
    """Those to calibrate on, and those to hold out. Up to a quarter of each are given ones."""
    generator = torch.Generator().manual_seed(arguments.seed)
    count = arguments.windows
    given = given[torch.randperm(len(given), generator=generator)][: -(-count // 4) + 1]
    given_out = int(len(given) > 1)
    needed = count + _HELD_OUT - len(given)
    written = sample_windows(
        model, needed, arguments.context, seed=arguments.seed, bos_token_id=start
    )
    held_out = torch.cat([given[:given_out], written[: _HELD_OUT - given_out]])
    windows = torch.cat([given[given_out:], written[_HELD_OUT - given_out :]])
    return windows[torch.randperm(count, generator=generator)], held_out


def score(
    llama: LlamaCpp,
    in_float: nn.Module,
    calibration: Text,
    texts: list[Text],
    arguments: Namespace,
    scratch: Path,
) -> None:
    """Prints how far the output is from the F16 file, and how far llama.cpp's own files are."""
    wide, half, nearest, weighted, matrix = (
        scratch / f"{name}.gguf" for name in ("wide", "half", "nearest", "weighted", "matrix")
    )
    text, logits = scratch / "text.txt", scratch / "logits"
    types = arguments.type, arguments.embedding_type
    print("Running llama-imatrix and llama-quantize, to compare.", flush=True)
    target_of(arguments).export(in_float, wide)
    llama.run("quantize", wide, half, "F16")
    text.write_bytes(calibration.text.encode())
    llama.read("imatrix", half, text, calibration.windows, "--no-ppl", "-o", matrix)
    llama.quantize(half, nearest, *types)
    llama.quantize(half, weighted, *types, "--imatrix", matrix)
    files = {
        "llama-quantize": nearest,
        "The same with llama-imatrix": weighted,
        arguments.output.name: arguments.output,
    }
    for each in texts:
        windows = each.windows[: arguments.held_out]
        text.write_bytes(each.text.encode())
        llama.save_logits(half, text, windows, logits)
        print(f"Mean KL divergence from the F16 file, on {len(windows)} windows of {each.name}:")
        for label, path in files.items():
            divergence = llama.divergence(path, text, windows, logits)
            print(f"  {label:32}{divergence:8.4f}{path.stat().st_size / 1e6:10.1f} MB", flush=True)


def run(arguments: Namespace, scratch: Path) -> None:
    llama = LlamaCpp(arguments.llama_cpp, "quantize", "imatrix") if arguments.score else None
    model, length = load(arguments), arguments.context
    vocabulary = Vocabulary(arguments.model, model)
    given = torch.empty(0, length, dtype=torch.int64)
    if arguments.text is not None:
        given = read(arguments.text, vocabulary, length, least=1).windows
    texts = [read(path, vocabulary, length, least=2) for path in arguments.score]
    in_float = copy.deepcopy(model)
    give_types(model, arguments, must_be_pure=bool(texts))

    windows, held_out = choose_windows(in_float, given, vocabulary.start, arguments)
    nearest = mean_divergence(model, in_float, held_out)
    with in_float32(model):  # through the export, so that the balanced norms are not rounded
        round_weights(model, windows)
        after = mean_divergence(model, in_float, held_out)
        print(
            f"Mean KL divergence from the float model, on {len(held_out)} held-out windows: "
            f"{nearest:.4f} at first, and {after:.4f} after GPTQ."
        )
        if after < nearest:
            write(model, arguments, scratch)
    if not after < nearest:
        print("That is no better, so each weight is rounded to its nearest level instead.")
        give_types(model := copy.deepcopy(in_float), arguments, must_be_pure=False)
        with in_float32(model):
            write(model, arguments, scratch)
    if llama is not None:
        del model
        # The held-out windows make up for any that the text loses as it is tokenized again.
        tokens = torch.cat([windows, held_out]).flatten().tolist()
        calibration = Text("", vocabulary.tokenizer.decode(tokens), windows)
        score(llama, in_float, calibration, texts, arguments, scratch)
