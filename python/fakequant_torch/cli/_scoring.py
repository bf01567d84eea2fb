"""How far a file is from the float model on llama.cpp, beside those of its own quantizer."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..deploy._gguf.llama_cpp import LlamaCpp
from ..deploy._gguf.vocabulary import Vocabulary
from ._shipping import MOST_CHARACTERS, load, target_of, windows_in
from ._text import read_named

# The mixtures of llama-quantize, from the smallest.
_MIXTURES = "Q2_K Q3_K_S Q3_K_M Q3_K_L IQ4_XS Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0".split()


class Text(NamedTuple):
    name: str
    text: str
    windows: Tensor


def read_scored(path: Path, vocabulary: Vocabulary, arguments: Namespace) -> Text:
    length, count = arguments.context, max(arguments.held_out, 2)
    # llama-perplexity drops a last line break.
    text = read_named(path)[: count * length * MOST_CHARACTERS].rstrip()
    if len(windows := windows_in(text, vocabulary, length)) < 2:
        raise ValueError(f"{path} is too short: it must have {2 * length} tokens")
    return Text(path.name, text, windows[: arguments.held_out])


def _rivals(llama: LlamaCpp, half: Path, matrix: Path, arguments: Namespace) -> dict[str, Path]:
    """The same types; or under --bits, the first mixture that has no fewer bits."""
    nearest, weighted = (half.with_name(f"{name}.gguf") for name in ("nearest", "weighted"))
    if arguments.bits is None:
        types = arguments.type, arguments.embedding_type
        llama.quantize(half, nearest, *types)
        llama.quantize(half, weighted, *types, "--imatrix", matrix)
        return {"llama-quantize": nearest, "The same with llama-imatrix": weighted}
    for name in _MIXTURES:
        if llama.bits_per_weight(half, name) >= arguments.bits:
            break
    llama.run("quantize", "--imatrix", matrix, half, weighted, name)
    return {f"{name} with llama-imatrix": weighted}


def score(
    llama: LlamaCpp,
    vocabulary: Vocabulary,
    calibration: Tensor,
    texts: list[Text],
    arguments: Namespace,
    scratch: Path,
) -> None:
    """Prints how far each file is from the F16 one."""
    wide, half, matrix = (scratch / f"{name}.gguf" for name in ("wide", "half", "matrix"))
    text, logits = scratch / "text.txt", scratch / "logits"
    print("Running llama-imatrix and llama-quantize, to compare.", flush=True)
    target_of(arguments).export(load(arguments), wide)
    llama.run("quantize", wide, half, "F16")
    wide.unlink()
    # The second copy makes up for any tokens that the text loses as it is split again.
    text.write_bytes(2 * vocabulary.tokenizer.decode(calibration.flatten().tolist()).encode())
    llama.read("imatrix", half, text, calibration, "--no-ppl", "-o", matrix)
    files = {**_rivals(llama, half, matrix, arguments), arguments.output.name: arguments.output}
    for name, content, windows in texts:
        text.write_bytes(content.encode())
        llama.save_logits(half, text, windows, logits)
        print(f"Mean KL divergence from the F16 file, on {len(windows)} windows of {name}:")
        for label, path in files.items():
            divergence = llama.divergence(path, text, windows, logits)
            print(f"  {label:32}{divergence:8.4f}{path.stat().st_size / 1e6:10.1f} MB", flush=True)
