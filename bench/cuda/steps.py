"""Times a training step against float, beside torchao, and finds its extra memory.

The model is random and in bfloat16, with the blocks of Llama 3.2 1B and 32,000 tokens.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import fakequant_torch as fq
import torch
from timing import cell, device_to_use, seconds_of
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
TINY = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
# The tokens of a step, in windows of 2,048, and whether each block is compiled.
COLUMNS = [(2048, False), (8192, False), (8192, True)]


def with_torchao(model: Any) -> None:
    from torchao.quantization import qat, quantize_

    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    quantize_(model.model.layers, qat.QATConfig(weight_config=weights, step="prepare"))


ROWS: dict[str, Callable[[Any], object]] = {
    "float": lambda _: None,
    "int4 group:32": partial(fq.prepare, rules={"*_proj": "int4 group:32"}),
    "nvfp4": partial(fq.prepare, rules={"*_proj": "nvfp4"}),
    "int4, recompute": partial(fq.prepare, rules={"*_proj": "int4 group:32"}, recompute=True),
    "torchao, int4": with_torchao,
}


def measure(row: str, count: int, compiles: bool, device: torch.device) -> tuple[float, float]:
    """The seconds of a step, and its peak in GiB."""
    is_real = device.type == "cuda"
    gc.collect()
    torch.compiler.reset()
    sizes = {"vocab_size": 32000, "num_attention_heads": 32, "num_key_value_heads": 8}
    with device:
        model = LlamaForCausalLM(LlamaConfig(**sizes, **(SIZES if is_real else TINY))).bfloat16()
        tokens = torch.randint(32000, (count // 2048, 2048 if is_real else 8))
    ROWS[row](model)
    for block in model.model.layers if compiles else ():
        block.compile()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    if not is_real:
        return seconds_of(step, device, 1), 0
    torch.cuda.reset_peak_memory_stats()
    return seconds_of(step, device, 10), torch.cuda.max_memory_allocated() / 2**30


def main() -> None:
    device = device_to_use(__doc__)

    def against(floats: tuple[float, float], *arguments: Any) -> str:
        seconds, memory = measure(*arguments)
        return f"{seconds / floats[0]:.2f} of float's time, {memory - floats[1]:+.1f} GiB"

    for count, compiles in COLUMNS:
        floats = measure("float", count, compiles, device)
        mode = "compiled" if compiles else "eager"
        print(f"{count} tokens, {mode}: float takes {floats[0] * 1e3:.0f} ms")
        for row in list(ROWS)[1:]:
            print(
                f"  {row:18}{cell(partial(against, floats, row, count, compiles, device))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
