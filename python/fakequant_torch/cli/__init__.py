"""Writes a language model as a GGUF file that holds exactly the weights that it was tuned with.

It keeps the model as close to the float one as it can, unless --finetune trains it on the text.
"""

from __future__ import annotations

import argparse
import math
import os
import shutil
import signal
import sys
from pathlib import Path

import torch

from ..ops import ops

_TYPES = ops._gguf_types().lower().strip()
_MOST_WINDOWS = 1024
# The flags that only one mode takes, with their defaults.
_FINETUNING = {"steps": 64, "batch": 1, "learning_rate": 1e-4, "compare": False}
_POST_TRAINING = {"windows": 64, "score": (), "bits": None}


def gguf_type(name: str) -> str:
    if name.lower() not in _TYPES.split():
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {_TYPES}")
    return name.upper()


def device(name: str) -> torch.device:
    try:
        return torch.ones(1, device=name).cpu().to(name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(
            f"{name!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fakequant-gguf",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("model", help="a language model: its name on Hugging Face, or a folder")
    add("output", type=Path, help="the .gguf file to write, which must be new")
    add("--text", type=Path, metavar="FILE", help="to calibrate or fine-tune on: at most 16 MiB")
    add(
        "--type",
        type=gguf_type,
        default="q4_0",
        help=f"of all matrices but the embedding: {_TYPES}",
    )
    add(
        "--embedding-type",
        type=gguf_type,
        default="q8_0",
        help="and the output layer's: one of the same types",
    )
    add("--context", type=int, default=512, help="tokens in a window: a multiple of 256")
    add(
        "--held-out",
        type=int,
        default=16,
        help="the most windows that --score and --finetune score",
    )
    add(
        "--device",
        type=device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="to compute on",
    )
    add("--seed", type=int, default=0, help="chooses the windows")
    add(
        "--llama-cpp",
        metavar="FOLDER",
        default=os.environ.get("LLAMA_CPP"),
        help="of llama.cpp's programs, if not $LLAMA_CPP or the PATH",
    )
    add(
        "--converter",
        metavar="PATH",
        help="llama.cpp's folder or its converter, if not $LLAMA_CPP_CONVERTER or the PATH; "
        "a plain Llama needs none",
    )
    add = parser.add_argument_group("fine-tuning").add_argument
    add("--finetune", action="store_true", help="train on the text, which --text must give")
    add("--steps", type=int, help="of training")
    add("--batch", type=int, help="windows in a step")
    add("--learning-rate", type=float, help="at the first step")
    add("--compare", action="store_true", help="also fine-tune in float, and run llama-quantize")
    add = parser.add_argument_group("no fine-tuning").add_argument
    add("--windows", type=int, help="to calibrate on, of which up to a quarter are the text's")
    add("--bits", type=float, help="for each weight, on average: it chooses each tensor's type")
    add(
        "--score",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="texts on which llama.cpp scores the file, beside those of its own quantizer",
    )
    parser.set_defaults(**_FINETUNING, **_POST_TRAINING)
    return parser


def check_paths(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    model, output = arguments.model, arguments.output
    if output.suffix.lower() != ".gguf" or os.path.exists(output):
        parser.error(f"{output} must be a new file whose name ends with .gguf")
    if not os.path.isdir(output.parent) or not os.access(output.parent, os.W_OK):
        parser.error(f"{output.parent} must be a folder that exists and can be written to")
    if len(os.fsencode(f"{output.name}.checkpoint")) > os.pathconf(output.parent, "PC_NAME_MAX"):
        parser.error(f"the name {output.name} is too long for its folder")
    if os.path.isfile(model):
        parser.error(f"{model} is a file; the model must be a folder, or a name on Hugging Face")
    cannot_be_a_name = (
        model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1
    )
    if cannot_be_a_name and not os.path.isdir(model):
        parser.error(f"there is no folder {model}")
    for path in filter(None, (arguments.text, *arguments.score)):
        if not os.path.exists(path) or path.is_dir():
            parser.error(f"there is no text file {path}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.finetune and arguments.text is None:
        parser.error("--finetune needs --text")

    def flag(name: str) -> str:
        return f"--{name.replace('_', '-')}"

    for name, default in (_POST_TRAINING if arguments.finetune else _FINETUNING).items():
        if getattr(arguments, name) != default:
            relation = "cannot go with" if arguments.finetune else "needs"
            parser.error(f"{flag(name)} {relation} --finetune")
    for name in ("steps", "batch", "context", "held_out", "learning_rate", "windows"):
        if not 0 < getattr(arguments, name) < math.inf:
            parser.error(f"{flag(name)} must be positive")
    if arguments.bits is not None:
        if not 0 < arguments.bits < math.inf:
            parser.error("--bits must be positive")
        if (arguments.type, arguments.embedding_type) != ("Q4_0", "Q8_0"):
            parser.error(
                "--bits chooses the types, so it cannot go with --type or --embedding-type"
            )
    if arguments.windows > _MOST_WINDOWS:
        parser.error(f"--windows must be at most {_MOST_WINDOWS}")
    if arguments.context % 256:
        parser.error("--context must be a multiple of 256, as llama.cpp's is")
    check_paths(parser, arguments)
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    from . import _finetuning, _post_training  # only now, since transformers takes seconds

    mode = _finetuning if arguments.finetune else _post_training
    # As an exception, the signal lets the scratch folder be removed.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Beside the output, so that a folder that cannot be written is found before any training. Its
    # name is fixed, so that a run clears what a killed one has left.
    scratch = arguments.output.with_name(f".{arguments.output.name}.scratch")
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        mode.run(arguments, scratch)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        job = "train {model} on {text}" if arguments.finetune else "quantize {model}"
        raise SystemExit(f"Cannot {job.format_map(vars(arguments))}: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    main()
