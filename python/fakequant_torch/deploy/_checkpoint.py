"""A folder as `save_pretrained` writes it, but a block at a time."""

from __future__ import annotations

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Iterable

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from ._source import Source
from ._structure import rebuilt

_TOKENIZER_FILES = (
    "tokenizer.json tokenizer_config.json tokenizer.model spiece.model special_tokens_map.json "
    "added_tokens.json vocab.json vocab.txt merges.txt chat_template.jinja"
).split()


def tokenizer_files(source: str) -> list[str]:
    found = (
        cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        for name in (_TOKENIZER_FILES if source else ())
    )
    return [file for file in found if file]


def block_of(name: str) -> str:
    """The start of a name up to its first number; or all of it, if it has none."""
    found = re.match(r"(.*?\.)?\d+\.", name)
    return found[0] if found else name


class Checkpoint:
    """`plain` has no values, and the config to save. `ties` are the tensors that are left out."""

    def __init__(self, source: Source) -> None:
        model, self.plain = source.model, rebuilt(source.model)
        own = dict(model.named_parameters(remove_duplicate=False))
        self.ties = self.plain.all_tied_weights_keys
        if any(own[name] is not own[other] for name, other in self.ties.items()):
            self.plain.config.tie_word_embeddings, self.ties = False, {}
            self.plain = rebuilt(self.plain)
        self.plain.config.architectures = [type(self.plain).__name__]
        self.plain.config.dtype = model.dtype
        # The second tells how the checkpoint that it came from named its tensors. It is empty for
        # one that a prepared model saved, and the usual names then hold.
        for name in ("generation_config", "_weight_conversions"):
            if getattr(model, name, None):
                setattr(self.plain, name, copy.copy(getattr(model, name)))
        self.blocks: dict[str, list[str]] = {}
        for name in (*source.quantized, *source.floats):
            if name not in self.ties:
                self.blocks.setdefault(block_of(name), []).append(name)

    def renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """With the names and shapes of the architecture's published checkpoints."""
        return dict(revert_weight_conversion(self.plain, dict(tensors))) if tensors else {}

    def save_settings(self, folder: Path, tokenizer: str) -> None:
        folder.mkdir(exist_ok=True)
        self.plain.config.save_pretrained(folder)
        if self.plain.can_generate():
            self.plain.generation_config.save_pretrained(folder)
        if files := tokenizer_files(tokenizer):
            AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        for file in files:  # transformers' classes replace parts of what they load
            shutil.copyfile(file, folder / Path(file).name)


def save_shards(folder: Path, blocks: Iterable[dict[str, Tensor]], most_bytes: int) -> list[Path]:
    """Only one shard is in memory at a time. A block is never split."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def save() -> None:
        (path := folder / f"{len(shards)}.shard").touch()
        mode = path.stat().st_mode  # safetensors would let only the owner read it
        try:
            save_file(held, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder}: {error}") from None
        path.chmod(mode)
        shards.append(list(held))
        held.clear()

    for block in blocks:
        for name in list(block):
            held[name] = block.pop(name).contiguous().clone()
            size += held[name].nbytes
        if size > most_bytes:
            save()
            total, size = total + size, 0
    if held:
        save()
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        files = {key: name for name, keys in zip(names, shards) for key in keys}
        index = {"metadata": {"total_size": total + size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return [(folder / f"{i}.shard").rename(folder / name) for i, name in enumerate(names)]
