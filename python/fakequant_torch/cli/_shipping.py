"""What both modes of `fakequant-gguf` do: prepare the model, and write and check the file."""

from __future__ import annotations

import itertools
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ..calibration._windows import check_length
from ..deploy._files import check_room
from ..deploy._gguf.llama_cpp import windows_of
from ..deploy._gguf.vocabulary import Vocabulary
from ..deploy.gguf import Gguf, rules_for
from ..functional import parse_scheme
from ..nn._prepare import prepare

MOST_CHARACTERS = 16  # in a token, on average over a window


def load(arguments: Namespace) -> Any:
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype="auto", output_loading_info=True
        )
    except OSError as error:
        if Path(arguments.model).is_dir():
            raise
        raise OSError(f"it is no local folder, and as a name on Hugging Face: {error}") from None
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"its safetensors files cannot be loaded: {error}") from None
    for kind in ("missing", "unexpected"):
        if names := sorted(found[f"{kind}_keys"]):
            raise ValueError(f"{len(names)} tensors are {kind}, such as {', '.join(names[:3])}")
    check_length(model, arguments.context)
    return model.eval()


def target_of(arguments: Namespace) -> Gguf:
    target = Gguf(converter=arguments.converter)
    target._llama_cpp = arguments.llama_cpp
    return target


def give_types(
    model: nn.Module, arguments: Namespace, must_be_pure: bool = False, rules: Path | None = None
) -> None:
    usual: Any = rules_for(model, arguments.type, arguments.embedding_type)
    report = prepare(model, rules or usual, target := target_of(arguments))
    print(report, flush=True)
    check_room(arguments.output.parent, report.bits / 8 + target._scratch_bytes(model))
    wanted = {parse_scheme(text) for text in usual.values()}
    is_pure = all(each.scheme in wanted or "divide" not in each.note for each in report.values())
    if must_be_pure and (not is_pure or arguments.type == "MXFP4"):
        raise ValueError(f"llama-quantize cannot make this model pure {arguments.type} to compare")


def windows_in(text: str, vocabulary: Vocabulary, length: int) -> Tensor:
    # The text is only text, as it is to llama-perplexity.
    vocabulary.tokenizer.encode_special_tokens = True
    return windows_of(vocabulary.tokenizer.encode(text).ids, length, vocabulary.start)


def move_beside(draft: Path, path: Path) -> Path:
    """A file that is at the path already is kept, and ours goes beside it."""
    others = (path.with_suffix(f".{i}{path.suffix}") for i in itertools.count(1))
    free = next(each for each in itertools.chain([path], others) if not os.path.lexists(each))
    if free != path:
        print(f"{path} is there already, and was left as it is.")
    return draft.rename(free)


def write(model: nn.Module, arguments: Namespace, scratch: Path) -> None:
    target_of(arguments).export(model, draft := scratch / "model.gguf")
    arguments.output = move_beside(draft, arguments.output)
    count = model.num_parameters()
    print(
        f"Wrote {arguments.output}: each of its {count} weights is that of the forward.", flush=True
    )
