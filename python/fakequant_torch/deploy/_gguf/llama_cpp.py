"""llama.cpp's programs, and its measure of perplexity as PyTorch computes it."""

from __future__ import annotations

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn

from ...nn._layers import device_of

_MOST_RUNS = 10


class LlamaCpp:
    """The programs in a folder, or else on the PATH."""

    def __init__(self, folder: str | None, *others: str) -> None:
        self.programs = {}
        for name in ("perplexity", *others):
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

    def quantize(self, source: Path, to: Path, kind: str, embedding: str, *flags: object) -> None:
        ends = "--token-embedding-type", embedding, "--output-tensor-type", embedding
        self.run("quantize", "--pure", *ends, *flags, source, to, kind)

    def bits_per_weight(self, source: Path, mixture: str) -> float:
        log = self.run("quantize", "--dry-run", source, mixture)
        return float(re.findall(r"([0-9.]+) BPW", log)[-1])

    def read(self, name: str, model: Path, text: Path, windows: Tensor, *flags: object) -> str:
        """Runs a program on as many windows of the text, of the same length, each in one batch."""
        count, length = windows.shape
        sizes = "-c", length, "-b", length, "-ub", length, "--chunks", count
        threads = "-t", torch.get_num_threads()
        return self.run(name, "-m", model, "-f", text, "--no-escape", *sizes, *threads, *flags)

    def perplexity(self, model: Path, text: Path, windows: Tensor) -> float:
        return self._number_after("Final estimate: PPL =", model, text, windows)

    def save_logits(self, model: Path, text: Path, windows: Tensor, logits: Path) -> None:
        self.read("perplexity", model, text, windows, "--kl-divergence-base", logits)

    def tokens(self, model: Path, text: Path) -> list[int]:
        """With no start token. The text is only text, as it is to llama-perplexity."""
        flags = "--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"
        log = self.run("tokenize", "-m", model, "-f", text, *flags)
        return list(json.loads(log[log.index("[") : log.index("]") + 1]))

    def predictions(self, model: Path, text: Path, length: int) -> tuple[Tensor, Tensor]:
        """The first window of the text, as llama.cpp splits it, and the log-probabilities that its
        second half gives. They have 16 bits, and stop at 16 below the largest of their row."""
        self.save_logits(model, text, torch.empty(1, length), saved := text.with_suffix(".logits"))
        with saved.open("rb") as file:
            _, size, _ = numpy.fromfile(file, numpy.int32, 3, offset=len(b"_logits_"))
            tokens = numpy.fromfile(file, numpy.int32, length)
            row = [("step", "f4"), ("least", "f4"), ("codes", "u2", size + size % 2)]
            rows = numpy.fromfile(file, numpy.dtype(row))
        values = rows["codes"][:, :size] * rows["step"][:, None] + rows["least"][:, None]
        return torch.tensor(tokens, dtype=torch.int64), torch.tensor(values)

    def divergence(self, model: Path, text: Path, windows: Tensor, logits: Path) -> float:
        """The mean KL divergence from the logits that were saved."""
        flags = "--kl-divergence-base", logits, "--kl-divergence"
        return self._number_after("Mean +KLD:", model, text, windows, *flags)

    def _number_after(
        self, label: str, model: Path, text: Path, windows: Tensor, *flags: object
    ) -> float:
        """On a busy machine, llama.cpp may exit before its log thread has written the result."""
        for _ in range(_MOST_RUNS):
            log = self.read("perplexity", model, text, windows, *flags)
            if found := re.search(f"{label} +(-?[0-9.]+)", log):
                return float(found[1])
        raise ValueError(f"llama-perplexity gave no result, after this:\n{log[-2000:]}")


def windows_of(tokens: list[int], length: int, start: int | None) -> Tensor:
    """Whole windows. If the tokenizer has a start token, that replaces the first of each."""
    windows = torch.tensor(tokens[: len(tokens) - len(tokens) % length], dtype=torch.int64).reshape(
        -1, length
    )
    if start is not None:
        windows[:, 0] = start
    return windows


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    """llama.cpp scores only what the second half of each window predicts."""
    half = windows.shape[1] // 2
    losses = []
    for window in windows.to(device_of(model)):
        logits = model(window[None], use_cache=False).logits[0, half:-1].float()
        losses.append(nn.functional.cross_entropy(logits, window[half + 1 :]).item())
    return math.exp(sum(losses) / len(losses))
