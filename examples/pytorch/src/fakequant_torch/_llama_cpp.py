"""llama.cpp's programs, and its measure of perplexity as PyTorch computes it."""

from __future__ import annotations

import math
import re
import shutil
import subprocess
from pathlib import Path

import torch
from torch import Tensor, nn


class LlamaCpp:
    """The programs in a folder, or else on the PATH."""

    def __init__(self, folder: str | None) -> None:
        self.programs = {}
        for name in ("perplexity", "quantize"):
            program = shutil.which(f"llama-{name}", path=folder)
            if program is None:
                raise ValueError(
                    f"llama-{name} is not in {folder or 'the PATH'}; install llama.cpp, as "
                    "conda-forge has it, or name the folder of its programs with --llama-cpp"
                )
            self.programs[name] = program

    def run(self, name: str, *arguments: object) -> str:
        command = [self.programs[name], *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise ValueError(f"llama-{name} failed, after this:\n{result.stderr[-2000:]}")
        return result.stdout + result.stderr

    def perplexity(self, model: Path, text: Path, windows: Tensor) -> float:
        """On as many windows of the text, of the same length, each in one batch."""
        count, length = windows.shape
        sizes = "-c", length, "-b", length, "-ub", length, "--chunks", count
        log = self.run(
            "perplexity",
            "-m",
            model,
            "-f",
            text,
            "--no-escape",
            *sizes,
            "-t",
            torch.get_num_threads(),
        )
        found = re.search(r"Final estimate: PPL = ([0-9.]+)", log)
        if found is None:
            raise ValueError(f"llama-perplexity gave no result, after this:\n{log[-2000:]}")
        return float(found[1])


def windows_of(tokens: list[int], length: int, start: int | None) -> Tensor:
    """Whole windows. If the tokenizer has a start token, that replaces the first of each."""
    windows = torch.tensor(tokens[: len(tokens) - len(tokens) % length]).reshape(-1, length)
    if start is not None:
        windows[:, 0] = start
    return windows


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    """llama.cpp scores only what the second half of each window predicts."""
    half = windows.shape[1] // 2
    losses = []
    for window in windows:
        logits = model(window[None], use_cache=False).logits[0, half:-1]
        losses.append(nn.functional.cross_entropy(logits, window[half + 1 :]).item())
    return math.exp(sum(losses) / len(losses))
