"""The mode of `fakequant-gguf` that keeps a model as close to the float one as it can."""

from __future__ import annotations

import json
import math
import shutil
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..calibration import choose_rules, round_weights
from ..calibration._budget import bit_range
from ..calibration._pipeline import bytes_on_disk
from ..calibration._sampling import continued
from ..calibration._store import Store, fingerprint
from ..deploy._files import check_room
from ..deploy._gguf.llama_cpp import LlamaCpp
from ..deploy._gguf.vocabulary import Vocabulary
from ..nn._prepare import prepare, unprepare
from ._openings import OPENINGS
from ._scoring import read_scored, score
from ._shipping import MOST_CHARACTERS, give_types, load, move_beside, target_of, windows_in, write
from ._text import read_named

# Those that --bits chooses among. The others take as many bits as one of these, for more error.
_TYPES = "q2_k q3_k iq4_xs iq4_nl q4_k q5_0 q5_k q5_1 q6_k q8_0"
_SCHEMES = [f"gguf:{name}" for name in _TYPES.split()]
_WEIGHING_WINDOWS = 16
_FLOAT_BITS = 32  # of a tensor that is not quantized
_PIECE = 256  # short pieces of text are quicker to write, and have more subjects
_SETTINGS = "seed", "windows", "context", "type", "embedding_type", "bits"


def _given_windows(text: str, vocabulary: Vocabulary, arguments: Namespace) -> Tensor:
    """Up to a quarter of all, from places that are spread over the text."""
    length, count = arguments.context, -(-arguments.windows // 4)
    size = length * MOST_CHARACTERS
    starts = range(0, len(text), max(size, len(text) // count))
    found = torch.cat(
        [windows_in(text[at : at + size], vocabulary, length) for at in starts or [0]]
    )
    if not len(found):
        raise ValueError(f"{arguments.text} is too short: it must have {length} tokens")
    generator = torch.Generator().manual_seed(arguments.seed)
    return found[torch.randperm(len(found), generator=generator)[:count]]


def _windows(model: Any, given: Tensor, vocabulary: Vocabulary, arguments: Namespace) -> Tensor:
    """The model writes the rest. Half of its pieces have an opening, and half a random token."""
    count = (arguments.windows - len(given)) * arguments.context // _PIECE
    texts = [vocabulary.tokenizer.encode(each, add_special_tokens=False).ids for each in OPENINGS]
    openings: list[list[int]] = [[] if i % 2 else texts[i // 2 % len(texts)] for i in range(count)]
    pieces = continued(model, openings, _PIECE, arguments.seed, vocabulary.start, arguments.device)
    written = pieces.view(-1, arguments.context)
    generator = torch.Generator().manual_seed(arguments.seed)
    return torch.cat([given, written])[torch.randperm(arguments.windows, generator=generator)]


def _bits_to_share(model: Any, arguments: Namespace) -> float:
    """For each of the weights that a file can quantize, once the others have their floats. It
    leaves the model prepared, so that only those are chosen for."""
    prepare(model, "q8_0", target_of(arguments))
    (count, least), total = bit_range(model, _SCHEMES), model.num_parameters()
    floats = _FLOAT_BITS * (total - count)
    if arguments.bits * total < least + floats:
        needed = math.ceil((least + floats) / total * 100) / 100
        raise ValueError(f"--bits must be at least {needed} for rows of its lengths")
    return max(arguments.bits * total - floats, least * (1 + 1e-12)) / count


def _choose_types(
    model: Any, windows: Tensor, bits: float, store: Store, arguments: Namespace
) -> Path:
    """The path of the rules."""
    path = store.folder / "rules.json"
    if not path.exists():
        settings = {"scratch": store.folder, "device": arguments.device}
        rules = choose_rules(model, windows[:_WEIGHING_WINDOWS], _SCHEMES, bits, **settings)
        lines = (json.dumps({"match": key, "scheme": text}) for key, text in rules.items())
        text = '{"rules": [\n  ' + ",\n  ".join(lines) + "\n]}\n"
        store.write(path, lambda part: part.write_text(text))
    unprepare(model)
    return path


def _keep_rules(path: Path, output: Path) -> None:
    counts = Counter(rule["scheme"] for rule in json.loads(path.read_bytes())["rules"])
    kept = move_beside(path, output.with_suffix(".rules.json"))
    listed = ", ".join(f"{count} {text[5:].upper()}" for text, count in counts.most_common())
    print(f"Wrote {kept}, the rules that give these types: {listed}.")


def run(arguments: Namespace, scratch: Path) -> None:
    llama = LlamaCpp(arguments.llama_cpp, "quantize", "imatrix") if arguments.score else None
    model, length = load(arguments), arguments.context
    vocabulary = Vocabulary(arguments.model, model)
    given = torch.empty(0, length, dtype=torch.int64)
    if arguments.text is not None:
        given = _given_windows(read_named(arguments.text), vocabulary, arguments)
    texts = [read_scored(path, vocabulary, arguments) for path in arguments.score]
    if arguments.bits is None:
        give_types(model, arguments, must_be_pure=bool(texts))
    else:
        bits = _bits_to_share(model, arguments)

    store = Store(arguments.output.with_name(f"{arguments.output.name}.checkpoint"))
    if not store.folder.exists():
        check_room(scratch, bytes_on_disk(model, arguments.windows * length))
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    store.claim(
        {**settings, "text": fingerprint([given]), "model": fingerprint(model.parameters())}
    )
    print(f"If this stops, the same command goes on from {store.folder}.", flush=True)
    if not store.has("windows"):
        store.save_list("windows", [_windows(model, given, vocabulary, arguments)])
    windows = store.load_list("windows")[0].clone()
    if arguments.bits is not None:
        rules = _choose_types(model, windows, bits, store, arguments)
        give_types(model, arguments, rules=rules)
    print(round_weights(model, windows, None, store.folder / "rounding", device=arguments.device))
    write(model, arguments, scratch)
    if arguments.bits is not None:
        _keep_rules(rules, arguments.output)
    shutil.rmtree(store.folder)
    if llama is not None:
        del model
        score(llama, vocabulary, windows, texts, arguments, scratch)
