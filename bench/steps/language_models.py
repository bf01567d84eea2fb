"""Times training steps of a language model, quantized and in float, in turn on the same tokens."""

from __future__ import annotations

import copy
import sys
from statistics import median
from typing import Any, Callable, NamedTuple

import fakequant_torch as fq
import torch
from finetune import QuantizedWeight, Training, prepared, with_fakequant, with_torchao
from processor import processor
from timing import ratio
from transformers import AutoModelForCausalLM

WARM_STEPS = 2


def as_gguf(model: Any) -> Any:
    fq.prepare(model, {"*.embed_tokens": "gguf:q8_0", "*": "gguf:q4_0"})
    return model


def cloned(model: Any) -> Any:
    """Only copies each weight that would be quantized, which no quantizer can beat."""
    for layer in list(with_fakequant(model).modules()):
        if isinstance(layer, QuantizedWeight):
            layer.forward = torch.clone
    return model


class Example(NamedTuple):
    """A model with the settings of its example."""

    name: str
    to_train: Callable[[Any], Any]
    ways: dict[str, Callable[[Any], Any]]
    tokens: int
    steps: int


EXAMPLES = {
    "distilgpt2": Example(
        "distilbert/distilgpt2",
        prepared,
        {"fakequant": with_fakequant, "a copy of each weight": cloned, "torchao": with_torchao},
        tokens=128,
        steps=30,
    ),
    "smollm2": Example(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        torch.nn.Module.eval,
        {"fakequant": as_gguf},
        tokens=512,
        steps=10,
    ),
}


def main() -> None:
    name, to_train, ways, tokens, steps = EXAMPLES[sys.argv[1]]
    model = to_train(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    in_float = Training(copy.deepcopy(model), 1e-5, steps)
    runs = {how: Training(way(copy.deepcopy(model)), 1e-5, steps) for how, way in ways.items()}
    turns = [in_float, *runs.values()]
    torch.manual_seed(0)
    for _ in range(WARM_STEPS + steps):
        window = torch.randint(model.config.vocab_size, (1, tokens + 1))
        for turn in torch.randperm(len(turns)).tolist():
            turns[turn].step(window)
    seconds = in_float.seconds[WARM_STEPS:]
    print(f"{name} on {processor()}, with {torch.get_num_threads()} threads.")
    print(f"A float step takes {median(seconds) * 1000:.0f} ms. Against that:")
    for how, run in runs.items():
        low, middle, high = ratio(run.seconds[WARM_STEPS:], seconds)
        print(f"  {how}: {middle:.3f} ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
