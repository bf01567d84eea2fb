"""Fine-tunes a language model for 4-bit group-32 weights: in float, with fakequant, with torchao.

The three copies take each batch in turn. The report gives held-out perplexities and step times.
"""

from __future__ import annotations

import argparse
import copy
import math
import statistics
import time
from pathlib import Path

import fakequant_torch as fq
import torch
from fakequant_torch.cli._text import MAX_TEXT_BYTES, read_text
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torchao.quantization import quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

GROUP_SIZE = 32
# torchao's symmetric int4: s = absmax / 7.5, and x is multiplied by 1 / s.
SCHEME = fq.Scheme(
    fq.qint4,
    fq.per_group(-1, GROUP_SIZE),
    scale_rule=fq.ScaleRule.half_range,
    convention=fq.Convention.pytorch,
)
MAX_LOSS_GAP = 0.005


class QuantizedWeight(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return fq.dynamic_fake_quant(weight, SCHEME)


def with_fakequant(model: GPT2LMHeadModel) -> GPT2LMHeadModel:
    for layer in list(model.transformer.h.modules()):
        if isinstance(layer, nn.Linear):
            parametrize.register_parametrization(layer, "weight", QuantizedWeight())
    return model


def with_torchao(model: GPT2LMHeadModel) -> GPT2LMHeadModel:
    weights = IntxFakeQuantizeConfig(torch.int4, group_size=GROUP_SIZE)
    quantize_(model.transformer.h, QATConfig(weight_config=weights, step="prepare"))
    return model


def prepared(model: GPT2LMHeadModel) -> GPT2LMHeadModel:
    """Only the blocks learn, without dropout. Their Conv1D layers become Linear, for torchao."""
    model.requires_grad_(False)
    blocks = model.transformer.h
    for name, layer in list(blocks.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(*layer.weight.shape, device="meta")
            linear.weight = nn.Parameter(layer.weight.T.contiguous())
            linear.bias = layer.bias
            blocks.set_submodule(name, linear)
    blocks.requires_grad_(True)
    return model.eval()


def split(tokens: list[int], context: int) -> tuple[Tensor, Tensor]:
    """Windows of context + 1 tokens: nine tenths to train on, and the last tenth to hold out."""
    width = context + 1
    if len(tokens) < 10 * width:
        raise ValueError(f"it has {len(tokens)} tokens, and this context needs {10 * width}")
    windows = torch.tensor(tokens).unfold(0, width, width)
    held_out = len(windows) // 10
    return windows[:-held_out], windows[-held_out:]


def loss_of(model: GPT2LMHeadModel, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def perplexity(model: GPT2LMHeadModel, windows: Tensor) -> float:
    total = sum(loss_of(model, batch).item() * len(batch) for batch in windows.split(8))
    return math.exp(total / len(windows))


class Training:
    """Adam, with a learning rate that falls linearly to zero."""

    def __init__(self, model: GPT2LMHeadModel, learning_rate: float, steps: int) -> None:
        self.model = model
        learned = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(learned, learning_rate, fused=True)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.0, steps)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, windows: Tensor) -> None:
        start = time.perf_counter()
        loss = loss_of(self.model, windows)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())


def train(model: GPT2LMHeadModel, batches: Tensor, learning_rate: float) -> dict[str, Training]:
    models = {
        "float": copy.deepcopy(model),
        "fakequant": with_fakequant(copy.deepcopy(model)),
        "torchao": with_torchao(copy.deepcopy(model)),
    }
    runs = {name: Training(each, learning_rate, len(batches)) for name, each in models.items()}
    print("step", *(f"{name:>10}" for name in runs))
    for step, batch in enumerate(batches, 1):
        for run in runs.values():
            run.step(batch)
        print(f"{step:4}", *(f"{run.losses[-1]:10.4f}" for run in runs.values()), flush=True)
    return runs


def loss_gap(run: Training, reference: Training) -> float:
    """The mean distance between the losses of a step, as a share of the mean loss."""
    return sum(abs(a - b) for a, b in zip(run.losses, reference.losses)) / sum(reference.losses)


def report(model: GPT2LMHeadModel, runs: dict[str, Training], held_out: Tensor) -> None:
    print(f"\nPerplexity of {held_out[:, 1:].numel()} held-out tokens")
    for name, each in {
        "float, before fine-tuning": model,
        "float": runs["float"].model,
        "4-bit, calibration alone": with_fakequant(copy.deepcopy(runs["float"].model)),
        "4-bit, QAT with fakequant": runs["fakequant"].model,
        "4-bit, QAT with torchao": runs["torchao"].model,
    }.items():
        print(f"  {name:26} {perplexity(each, held_out):8.2f}", flush=True)

    print(f"\nMedian step (threads: {torch.get_num_threads()})")
    seconds = {name: statistics.median(run.seconds) for name, run in runs.items()}
    for name, median in seconds.items():
        print(f"  {name:26} {median * 1000:8.0f} ms  {median / seconds['float']:.2f}x float")

    print("\nMean distance from torchao's training loss")
    for name in ("float", "fakequant"):
        print(f"  {name:26} {loss_gap(runs[name], runs['torchao']):8.3%}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "text", type=Path, help=f"a text file of at most {MAX_TEXT_BYTES >> 20} MiB"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2: name or folder")
    parser.add_argument("--steps", type=int, default=64, help="of each training")
    parser.add_argument("--batch", type=int, default=1, help="windows in a step")
    parser.add_argument("--context", type=int, default=128, help="tokens in a window")
    parser.add_argument("--held-out", type=int, default=64, help="the most windows to score")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="at the first step")
    parser.add_argument("--seed", type=int, default=0, help="chooses the windows")
    arguments = parser.parse_args(argv)
    for name in ("steps", "batch", "context", "held_out", "learning_rate"):
        if not 0 < getattr(arguments, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    try:
        text = read_text(arguments.text)
        tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
        windows, held_out = split(tokens, arguments.context)
        model = prepared(GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32))
        if arguments.context > model.config.n_positions:
            raise ValueError(f"the model's context is at most {model.config.n_positions}")
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot train {arguments.model} on {arguments.text}: {error}") from None

    torch.manual_seed(arguments.seed)
    held_out = held_out[torch.randperm(len(held_out))[: arguments.held_out]]
    batches = windows[torch.randint(len(windows), (arguments.steps, arguments.batch))]
    runs = train(model, batches, arguments.learning_rate)
    report(model, runs, held_out)
    if not loss_gap(runs["fakequant"], runs["torchao"]) <= MAX_LOSS_GAP:
        raise SystemExit(f"The loss strayed from torchao's by more than {MAX_LOSS_GAP:.1%}.")


if __name__ == "__main__":
    main()
