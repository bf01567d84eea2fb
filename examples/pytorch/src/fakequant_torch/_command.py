"""Fine-tunes a language model through a GGUF type, writes the file, and scores it with llama.cpp.

The last tenth of the text is held out for the scores.
"""

from __future__ import annotations

import argparse
import copy
import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from ._llama_cpp import LlamaCpp, perplexity, windows_of
from ._prepare import layers_of, prepare
from ._registration import ops
from ._text import read_text
from .deploy._vocabulary import Vocabulary
from .deploy.gguf import Gguf, _entries
from .functional import parse_scheme


class Data(NamedTuple):
    batches: Tensor
    held_out_text: str
    held_out: Tensor


def gguf_type(name: str) -> str:
    try:
        return str(ops._gguf_type(parse_scheme(f"gguf:{name}").encode()))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fakequant-gguf",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("model", help="a Llama: its name on Hugging Face, or a folder")
    parser.add_argument("text", type=Path, help="a text file of at most 16 MiB")
    parser.add_argument("output", type=Path, help="the .gguf file to write, which must be new")
    parser.add_argument("--type", type=gguf_type, default="q4_0", help="of the blocks' matrices")
    parser.add_argument(
        "--embedding-type", type=gguf_type, default="q8_0", help="and the output layer's"
    )
    parser.add_argument("--steps", type=int, default=64, help="of training")
    parser.add_argument("--batch", type=int, default=1, help="windows in a step")
    parser.add_argument(
        "--context", type=int, default=512, help="tokens in a window: a multiple of 256"
    )
    parser.add_argument("--held-out", type=int, default=16, help="the most windows to score")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="at the first step")
    parser.add_argument("--seed", type=int, default=0, help="chooses the windows")
    parser.add_argument(
        "--llama-cpp",
        metavar="FOLDER",
        default=os.environ.get("LLAMA_CPP"),
        help="of llama.cpp's programs, if not $LLAMA_CPP or the PATH",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also fine-tune in float, and then run llama-quantize",
    )
    arguments = parser.parse_args(argv)
    for name in ("steps", "batch", "context", "held_out", "learning_rate"):
        if not 0 < getattr(arguments, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if arguments.context % 256:
        parser.error("--context must be a multiple of 256, as llama.cpp's is")
    if arguments.output.suffix.lower() != ".gguf" or arguments.output.exists():
        parser.error(f"{arguments.output} must be a new file whose name ends with .gguf")
    return arguments


def split(text: str, vocabulary: Vocabulary, arguments: argparse.Namespace) -> Data:
    tokenizer, length = vocabulary.tokenizer, arguments.context
    tokenizer.encode_special_tokens = True  # the text is only text, as it is to llama-perplexity
    start = vocabulary.settings.bos_token_id if vocabulary.adds_start else None
    cut = len(text) * 9 // 10
    # llama-perplexity drops a last line break.
    parts = text[:cut], text[cut:].rstrip()
    training, held_out = (windows_of(tokenizer.encode(part).ids, length, start) for part in parts)
    if len(held_out) < 2 or len(training) < 1:
        raise ValueError(f"the text is too short: its last tenth must have {2 * length} tokens")
    generator = torch.Generator().manual_seed(arguments.seed)
    needed = arguments.steps * arguments.batch
    epochs = range(math.ceil(needed / len(training)))
    order = torch.cat([torch.randperm(len(training), generator=generator) for _ in epochs])
    batches = training[order[:needed]].reshape(arguments.steps, arguments.batch, length)
    return Data(batches, parts[1], held_out[: arguments.held_out])


def train(model: nn.Module, batches: Tensor, learning_rate: float, label: str) -> None:
    """Adam, with a learning rate that falls linearly to zero, and no dropout."""
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in (bar := tqdm(batches, desc=label, unit="step")):
        loss = model(batch, labels=batch, use_cache=False).loss
        if not loss.isfinite():
            raise ValueError("the loss is no longer finite; lower --learning-rate")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def count_differences(model: nn.Module, path: Path) -> tuple[int, int]:
    """How many of the file's weights, as `gguf` decodes them, differ from the forward; and all."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    differing = total = 0
    for name, weight, layer, rows in _entries(model, list(layers_of(model))):
        trained = (weight if layer is None else layer.module.weight)[rows].numpy()
        differing += int(
            (gguf.dequantize(stored[name].data, stored[name].tensor_type) != trained).sum()
        )
        total += trained.size
    return differing, total


def score_baseline(model: Any, data: Data, llama: LlamaCpp, text: Path, arguments: Any) -> None:
    train(model, data.batches, arguments.learning_rate, "Fine-tuning in float")
    wide, narrow = text.with_name("float.gguf"), text.with_name("quantized.gguf")
    Gguf().export(model, wide)
    kind = arguments.embedding_type
    flags = "--pure", "--token-embedding-type", kind, "--output-tensor-type", kind
    llama.run("quantize", *flags, wide, narrow, arguments.type)
    show("Fine-tuned in float, in PyTorch", perplexity(model, data.held_out))
    show("That after llama-quantize, on llama.cpp", llama.perplexity(narrow, text, data.held_out))


def show(label: str, value: float) -> None:
    print(f"  {label:44}{value:10.4f}", flush=True)


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    llama = LlamaCpp(arguments.llama_cpp)
    text = read_text(arguments.text)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    in_float = copy.deepcopy(model) if arguments.compare else None
    embedding = f"gguf:{arguments.embedding_type}"
    rules = {"*.embed_tokens": embedding, "lm_head": embedding, "*": f"gguf:{arguments.type}"}
    Gguf().check(model, list(layers_of(model)))  # before the rules, which only a Llama matches
    report = prepare(model, rules, Gguf())
    print(report, flush=True)
    wanted = {parse_scheme(text) for text in rules.values()}
    is_pure = all(outcome.scheme in wanted for outcome in report.values())
    if arguments.compare and (not is_pure or arguments.type == "MXFP4"):
        raise ValueError(f"llama-quantize cannot make this model pure {arguments.type} to compare")
    if arguments.context > model.config.max_position_embeddings:
        raise ValueError(f"the model's context is at most {model.config.max_position_embeddings}")
    data = split(text, Vocabulary(arguments.model, model.config.vocab_size), arguments)
    held_out = scratch / "held_out.txt"
    held_out.write_bytes(data.held_out_text.encode())

    train(model, data.batches, arguments.learning_rate, f"Fine-tuning through {arguments.type}")
    Gguf().export(model, arguments.output)
    differing, total = count_differences(model, arguments.output)
    print(f"Wrote {arguments.output}: {differing} of {total} weights differ from the forward.")
    print(f"Perplexity on {len(data.held_out)} held-out windows of {arguments.context} tokens:")
    show("The trained model, in PyTorch", perplexity(model, data.held_out))
    show("The file, on llama.cpp", llama.perplexity(arguments.output, held_out, data.held_out))
    if in_float is not None:
        del model
        score_baseline(in_float, data, llama, held_out, arguments)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    try:
        # Beside the output, so that a folder that cannot be written is found before any training.
        with TemporaryDirectory(prefix=".fakequant-", dir=arguments.output.parent) as scratch:
            run(arguments, Path(scratch))
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot train {arguments.model} on {arguments.text}: {error}") from None


if __name__ == "__main__":
    main()
