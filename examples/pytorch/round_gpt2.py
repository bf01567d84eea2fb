"""Rounds the blocks of GPT-2 with no fine-tuning, and prints each method's mean KL divergence.

It calibrates on the first 4,096 tokens of the text, and scores on 2,048 from its middle.
"""

from __future__ import annotations

import argparse
import copy
from pathlib import Path

import fakequant_torch as fq
import torch
from fakequant_torch.calibration import mean_divergence, round_weights
from fakequant_torch.cli._text import read_text
from finetune import prepared
from transformers import AutoTokenizer, GPT2LMHeadModel

WINDOW, CALIBRATED, SCORED = 512, 4096, 2048


def run(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.text)
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    if len(tokens) < 2 * CALIBRATED:
        raise ValueError(f"it has {len(tokens)} tokens, and needs {2 * CALIBRATED}")
    windows = torch.tensor(tokens[:CALIBRATED]).view(-1, WINDOW)
    scored = torch.tensor(tokens[len(tokens) // 2 :][:SCORED]).view(-1, WINDOW)
    teacher = prepared(GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32))
    for method in arguments.methods:
        model = copy.deepcopy(teacher)
        fq.prepare(model, {"transformer.h.*": arguments.scheme})
        if method != "nearest":
            round_weights(model, windows, method=method)
        print(f"{method:12}{mean_divergence(model, teacher, scored):.3f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a text file of at most 16 MiB")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2: name or folder")
    parser.add_argument("--scheme", default="int3 group:32 peak signed_scales", help="as text")
    methods = "nearest", "gptq", "auto_round", "ada_round"
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods[:2], help="to run")
    arguments = parser.parse_args(argv)
    try:
        run(arguments)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot round {arguments.model} on {arguments.text}: {error}") from None


if __name__ == "__main__":
    main()
