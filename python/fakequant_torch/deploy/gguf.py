"""Export to a GGUF file, which llama.cpp runs."""

from __future__ import annotations

import os
import shutil
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Mapping

import gguf
import torch

from ..functional import parse_scheme
from ..nn._plan import Plan, Rule
from ..nn._widening import in_float32
from ._files import PathName, tokenizer_source
from ._gguf.converter import SCRATCH_BYTES, Converter, find_converter
from ._gguf.layout import check_file, kind_of, write_file
from ._gguf.llama import layout_of_llama, why_not_plain
from ._gguf.llama_cpp import LlamaCpp
from ._gguf.vocabulary import Vocabulary
from ._source import Source
from ._structure import check_is_pretrained, check_structure
from ._target import Target

# llama.cpp rounds activations to 8 bits, and a model of 16 bits rounds its own.
_MOST_LOGIT_ERROR = 0.06
_WINDOW = 256  # llama.cpp's shortest
_SAMPLE = (
    "It's 12345 miles to the sea, and the naïve traveller said:\n\n  \"We'll walk (slowly).\" "
)


def rules_for(model: Any, blocks: str, embedding: str) -> dict[str, Rule]:
    check_is_pretrained(model)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if any(module is end for end in ends)]
    return {**dict.fromkeys(names, f"gguf:{embedding}"), "*": f"gguf:{blocks}"}


def _check_config(config: Any) -> None:
    """llama.cpp takes these from the architecture, whatever the config says."""
    if not getattr(config, "is_causal", True):
        raise ValueError("its is_causal is False, and only True is written")
    for name in ("hidden_act", "hidden_activation", "activation_function"):
        values = getattr(config, name, None), getattr(type(config), name, None)
        kinds = {each.replace("swish", "silu")[:4] for each in values if isinstance(each, str)}
        if len(kinds) > 1:
            raise ValueError(f"its {name} is {values[0]!r}, and llama.cpp would use {values[1]!r}")


class Gguf(Target):
    """`tokenizer` is the name or folder that has the tokenizer: by default, the model's own.

    Any model but a plain Llama needs llama.cpp's `converter`: its script, or that one's folder.
    By default that is $LLAMA_CPP_CONVERTER, or its command on the PATH.
    """

    _format = "GGUF"

    def __init__(
        self, tokenizer: PathName | None = None, *, converter: PathName | None = None
    ) -> None:
        self.tokenizer, self.converter = tokenizer_source(tokenizer), converter
        self._llama_cpp = os.environ.get("LLAMA_CPP")  # the folder of its programs

    def _rules(self, name: str, model: Any) -> Mapping[str, Rule]:
        parse_scheme(f"gguf:{(name := name.removeprefix('gguf:'))}")
        return rules_for(model, name, "q8_0")

    def _vocabulary(self, model: Any) -> Vocabulary:
        if not (source := str(self.tokenizer or model.name_or_path)):
            raise ValueError("it was not loaded by name, so Gguf needs a tokenizer's folder")
        return Vocabulary(source, model)

    def _converter(self, source: Source, vocabulary: Vocabulary) -> Converter | None:
        reason = why_not_plain(source.model, vocabulary)
        return (
            Converter(find_converter(self.converter, reason), source, vocabulary)
            if reason
            else None
        )

    def _scratch_bytes(self, model: Any) -> int:
        """The least that an export takes on the disk, beside its file."""
        needs_converter = why_not_plain(model, self._vocabulary(model)) is not None
        return int(SCRATCH_BYTES["bf16"] * model.num_parameters() * needs_converter)

    def _inspect(self, source: Source) -> None:
        check_structure(source)
        _check_config(source.model.config.get_text_config())
        for site in source.sites:
            raise ValueError(
                f"llama.cpp rounds activations in its own way; drop the rule of {site.name}"
            )
        for key in source.quantized:
            kind_of(source, key)

    def _fit(self, plan: Plan) -> None:
        self._inspect(source := Source(plan.model, plan.layers, plan.sites))
        if (converter := self._converter(source, self._vocabulary(plan.model))) is None:
            return
        runs = converter.placing().runs
        for choice in plan.choices:
            run = runs.get(choice.tied[0].key)
            if choice.quantizer is not None and run is None:
                choice.quantizer, choice.note = None, "llama.cpp has no place for its blocks"
            elif choice.quantizer is not None and run != choice.tied[0].rows().shape[1]:
                choice.choose(run, "llama.cpp reorders its columns")
        _placeable(Source(plan.model, plan.layers), converter)

    def _write(self, source: Source, draft: Path) -> Any:
        vocabulary = self._vocabulary(source.model)
        if (converter := self._converter(source, vocabulary)) is None:
            layout = layout_of_llama(source, vocabulary)
        else:
            marked = _placeable(source, converter)
            if others := sorted(source.quantized.keys() - set(marked)):
                warnings.warn(
                    f"llama.cpp has no place for the blocks of {len(others)} weights, such as "
                    f"{others[0]}, so their trained values are written as floats. Given this "
                    "target, prepare chooses types that fit.",
                    stacklevel=3,
                )
            (scratch := draft.with_name(".scratch")).mkdir()
            layout = converter.layout(marked, scratch)
        return write_file(source, layout, draft)

    def _prove(self, source: Source, record: Any, draft: Path) -> None:
        check_file(draft, record)
        config = source.model.config.get_text_config()
        predicts = source.model.can_generate() and not config.is_encoder_decoder
        is_long = getattr(config, "max_position_embeddings", _WINDOW) >= _WINDOW
        if not (predicts and is_long and shutil.which("llama-perplexity", path=self._llama_cpp)):
            return
        text = draft.with_name(".trial")
        text.write_bytes("".join(f"{i}. {_SAMPLE}" for i in range(40)).encode())
        tokens, theirs = LlamaCpp(self._llama_cpp).predictions(draft, text, _WINDOW)
        with nullcontext() if source.is_shared else in_float32(source.model):
            logits = source.output({"input_ids": tokens[None], "use_cache": False})
        error = logit_error(theirs, logits[0, _WINDOW // 2 : -1, : theirs.shape[1]])
        if not error <= _MOST_LOGIT_ERROR:
            raise ValueError(f"llama.cpp's logits are {error:.0%} away from the model's")


def logit_error(theirs: torch.Tensor, logits: torch.Tensor) -> float:
    """The median over the tokens, since a few may go to other experts."""
    ours = logits.float().maximum(logits.amax(-1, keepdim=True).float() - 16)
    ours, theirs = (each - each.mean(-1, keepdim=True) for each in (ours, theirs))
    return float(((ours - theirs).norm(dim=-1) / ours.norm(dim=-1).clamp(min=1e-3)).median())


def _placeable(source: Source, converter: Converter) -> list[str]:
    """The quantized weights whose blocks the converter moves whole."""
    placing, kinds = converter.placing(), {}
    for key in source.quantized:
        kind = kind_of(source, key)
        if (
            placing.runs.get(key, 1) % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
            == 0
        ):
            kinds[key] = kind
    for keys in placing.joined:
        if odd := next((key for key in keys if kinds.get(key) != kinds.get(keys[0])), None):
            raise ValueError(f"{keys[0]} and {odd} become one tensor, and so need one type")
    return list(kinds)
