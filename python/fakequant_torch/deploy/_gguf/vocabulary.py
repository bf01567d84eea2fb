"""A model's tokenizer, and how to write one that is a byte-level BPE that llama.cpp knows."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.utils import cached_file

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
END_ROLES = ("eos", "eot", "eom")
BYTES = {"type": "ByteLevel", "add_prefix_space": False}
# llama.cpp's name for each way to split text: its steps, and whether a word that is a token skips
# the merges.
SPLITTERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([{**BYTES, "use_regex": True}], False),
    "smollm": (
        [{"type": "Digits", "individual_digits": True}, {**BYTES, "use_regex": True}],
        False,
    ),
    "llama-bpe": (
        [
            {
                "type": "Split",
                "pattern": {"Regex": LLAMA_3_WORDS},
                "behavior": "Isolated",
                "invert": False,
            },
            {**BYTES, "use_regex": False},
        ],
        True,
    ),
}


def splitter_name(description: dict[str, Any]) -> str:
    model, splitter = description["model"], description["pre_tokenizer"] or {}
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or model["byte_fallback"] or affixes:
        raise ValueError("its tokenizer is not byte-level BPE")
    if description["normalizer"] is not None:
        raise ValueError("its tokenizer normalizes text, which llama.cpp's BPE does not")
    for token in description["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise ValueError(f"its token {token['content']!r} depends on the spaces around it")
    steps = splitter.get("pretokenizers", [splitter])
    steps = [{key: step[key] for key in step if key != "trim_offsets"} for step in steps]
    for name, known in SPLITTERS.items():
        if (steps, model["ignore_merges"]) == known:
            return name
    raise ValueError(f"its tokenizer splits text in none of the ways {', '.join(SPLITTERS)}")


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Those at which `generate` stops, from the tokenizer's own on."""
    named = (
        getattr(getattr(model, "generation_config", None), "eos_token_id", None),
        getattr(model.config, "eos_token_id", None),
        tokenizer.eos_token_id,
    )
    found: Any = next((each for each in named if each is not None), [])
    ends = sorted({found} if isinstance(found, int) else set(found))
    if len(ends) > len(END_ROLES):
        raise ValueError(
            f"it stops at {len(ends)} tokens, and a file names at most {len(END_ROLES)}"
        )
    return sorted(ends, key=lambda each: each != tokenizer.eos_token_id)


class Vocabulary:
    """It follows tokenizer.json itself, since transformers' classes replace parts of that."""

    def __init__(self, source: str, model: Any) -> None:
        size = model.config.get_text_config().vocab_size
        path = cached_file(source, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
        try:
            own = path and Tokenizer.from_file(path)
        except Exception as error:  # it has no narrower kind
            raise ValueError(f"{path} is no tokenizer: {error}") from None
        self.source, self.settings = source, AutoTokenizer.from_pretrained(source)
        self.tokenizer: Any = own or getattr(self.settings, "backend_tokenizer", None)
        if self.tokenizer is None or self.tokenizer.get_vocab_size(with_added_tokens=False) < 16:
            raise ValueError(f"{source} has no tokenizer")
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.size = size
        if max(self.tokenizer.get_vocab(with_added_tokens=False).values()) >= size:
            raise ValueError(f"its tokenizer has more tokens than the model's {size}")
        config = cached_file(source, "config.json", _raise_exceptions_for_missing_entries=False)
        if config and json.loads(Path(config).read_bytes()).get("vocab_size", size) < size:
            raise ValueError(
                f"it has more tokens than {source}; save the new tokenizer in a folder of its own, "
                "and give that to Gguf"
            )
        self.ends = end_tokens(model, self.settings)
        self.plain = self.tokenizer.encode("a", add_special_tokens=False).ids
        self.marked = self.tokenizer.encode("a").ids
        self.start = self.marked[0] if self.marked[0] != self.plain[0] else None

    @cached_property
    def description(self) -> dict[str, Any]:
        return dict(json.loads(self.tokenizer.to_str()))

    def is_replaced(self) -> bool:
        """Whether transformers has put the usual splitter of the model's type in the place of a
        byte-level tokenizer's own."""
        text = "It's 12345 (or so)...\n\n   a.b, cafe\u0301!\n"
        own = self.tokenizer.encode(text, add_special_tokens=False).ids
        is_bytes = "ByteLevel" in json.dumps(self.description["decoder"])
        return is_bytes and own != self.settings.encode(text, add_special_tokens=False)

    def splitter(self) -> str:
        """It refuses a tokenizer that `write` does not take."""
        if self.marked not in (self.plain, [self.settings.bos_token_id, *self.plain]):
            raise ValueError("its tokenizer adds other tokens to a text than the start token")
        if max(self.tokenizer.get_vocab().values()) >= self.size:
            raise ValueError(f"its tokenizer has more tokens than the model's {self.size}")
        return splitter_name(self.description)

    def write_ends(self, writer: GGUFWriter) -> None:
        for role, number in zip(END_ROLES, self.ends):
            if number < self.size:
                getattr(writer, f"add_{role}_token_id")(number)

    def write(self, writer: GGUFWriter) -> None:
        tokens = [self.tokenizer.id_to_token(i) for i in range(self.size)]
        kinds = [TokenType.UNUSED if token is None else TokenType.NORMAL for token in tokens]
        for added in self.description["added_tokens"]:
            kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.splitter())
        writer.add_token_list([token or f"[PAD{i}]" for i, token in enumerate(tokens)])
        writer.add_token_types(kinds)
        writer.add_token_merges([" ".join(pair) for pair in self.description["model"]["merges"]])
        writer.add_add_bos_token(self.start is not None)
        for role in ("bos", "unk", "pad"):
            number = getattr(self.settings, f"{role}_token_id")
            if number is not None and number < self.size:
                getattr(writer, f"add_{role}_token_id")(number)
        self.write_ends(writer)
        template = self.settings.chat_template
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)
