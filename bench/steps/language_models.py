"""Times training steps of a language model, quantized and in float, in turn on the same tokens."""

from __future__ import annotations

import copy
import sys
from statistics import median
from typing import Any

import fakequant_torch as fq
import torch
from finetune import Training, prepared, with_fakequant
from processor import processor
from timing import ratio
from transformers import AutoModelForCausalLM

WARM_STEPS = 2


def as_gguf(model: Any) -> Any:
    fq.prepare(model, {"*.embed_tokens": "gguf:q8_0", "*": "gguf:q4_0"})
    return model


# Each has the settings of its example: what learns, how it is quantized, and a step's tokens.
MODELS: dict[str, tuple[str, Any, Any, int, int]] = {
    "distilgpt2": ("distilbert/distilgpt2", prepared, with_fakequant, 128, 40),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", torch.nn.Module.eval, as_gguf, 512, 10),
}


def main() -> None:
    name, to_train, quantized, tokens, steps = MODELS[sys.argv[1]]
    model = to_train(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    runs = [Training(each, 1e-5, steps) for each in (quantized(copy.deepcopy(model)), model)]
    torch.manual_seed(0)
    for step in range(WARM_STEPS + steps):
        window = torch.randint(model.config.vocab_size, (1, tokens + 1))
        for run in runs[:: 1 if step % 2 else -1]:
            run.step(window)
    ours, in_float = (run.seconds[WARM_STEPS:] for run in runs)
    low, middle, high = ratio(ours, in_float)
    print(
        f"{name} on {processor()}, threads: {torch.get_num_threads()}. A float step takes"
        f" {median(in_float) * 1000:.0f} ms, and a quantized one {middle:.3f} times that"
        f" ({low:.3f} to {high:.3f})."
    )


if __name__ == "__main__":
    main()
