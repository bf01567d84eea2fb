"""Export to a folder in the `pack-quantized` format, which transformers loads."""

from __future__ import annotations

import copy
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer
from transformers.utils import cached_file

from ..nn._layers import Layer, device_of
from ..ops import ops
from ..scheme import GranularityKind
from ._files import PathName
from ._structure import check_structure, class_of, rebuilt
from ._target import Target, check_close
from ._weights import Encoded, checked, digest, encode, encode_sample, finite, float_tensors

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
)


class _Contents(NamedTuple):
    model: Any  # with no values, and the config to save
    tensors: dict[str, Tensor]
    digests: dict[str, bytes]  # of the values that the forward uses
    files: list[str]  # of the tokenizer
    output: Tensor | None  # for the trial's inputs


def _packed(layer: Layer, encoded: Encoded) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The layer's settings, and the tensors that replace its weight."""
    scheme, scale, (packed, zero_point, bits) = encoded
    dtype = layer.weight.dtype
    stored = {torch.bfloat16: "bfloat16", torch.float16: "half"}.get(dtype)
    if stored and (scheme.nested or scheme.scale_type is None or scheme.scale_type.name != stored):
        raise ValueError(f"{layer.name}: a model of {dtype} needs the setting scale_type {stored}")
    grouped = scheme.granularity.kind is GranularityKind.group
    settings = {
        "type": "int",
        "num_bits": bits,
        "symmetric": zero_point.numel() == 0,
        "strategy": "group" if grouped else "channel",
        "group_size": scheme.granularity.block[0] if grouped else None,
    }
    tensors = {
        "packed": packed,
        "scale": scale.to(dtype),
        "shape": torch.tensor(layer.weight.shape, device="cpu"),
    }
    if not settings["symmetric"]:
        tensors["zero_point"] = zero_point.reshape(-1, scale.shape[1])
    return settings, {f"{layer.name}.weight_{key}": tensor for key, tensor in tensors.items()}


def _inputs(model: Any, device: torch.device) -> dict[str, Tensor]:
    """Something to run a model of text or of images on."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        tokens = torch.randint(config.get_text_config().vocab_size, (2, 8), generator=generator)
        names = ["input_ids", *(["decoder_input_ids"] if config.is_encoder_decoder else [])]
        return dict.fromkeys(names, tokens.to(device))
    if model.main_input_name != "pixel_values" or not isinstance(
        getattr(config, "image_size", None), int
    ):
        return {}
    image = torch.randn(
        1, config.num_channels, config.image_size, config.image_size, generator=generator
    )
    return {"pixel_values": image.to(device, model.dtype)}


def _check_loads(plain: Any, quantized: list[Layer]) -> None:
    """A packed layer has no `weight` while transformers loads it."""
    for layer in quantized:
        del plain.get_submodule(layer.path).weight
    try:
        plain.initialize_weights()
    except AttributeError as error:
        raise ValueError(
            f"transformers could not load a packed {type(plain).__name__}: {error}"
        ) from None


class CompressedTensors(Target):
    """`tokenizer` is the name or folder whose tokenizer is copied: by default, the model's own."""

    _format = "compressed-tensors"

    def __init__(self, tokenizer: PathName | None = None) -> None:
        self.tokenizer = tokenizer

    def export(self, model: nn.Module, path: PathName) -> None:
        """Writes the folder, which must be new or empty."""
        if Path(path).exists() and (not Path(path).is_dir() or any(Path(path).iterdir())):
            raise FileExistsError(f"{path} exists, and is not an empty folder")
        super().export(model, path)

    def _inspect(self, model: Any, layers: list[Layer]) -> None:
        plain = check_structure(model, layers)
        users = Counter(id(layer.weight) for layer in layers)
        quantized = [layer for layer in layers if layer.quantizer is not None]
        if not quantized:
            raise ValueError("none of its layers is quantized")
        for layer in quantized:
            if class_of(layer.module) is not nn.Linear or users[id(layer.weight)] > 1:
                raise ValueError(f"{layer.name}: only a Linear whose weight is not tied is packed")
            _packed(layer, encode_sample(ops._encode_pack_quantized, layer))
        _check_loads(plain, quantized)

    def _contents(self, model: Any, layers: list[Layer]) -> _Contents:
        plain, state = rebuilt(model), float_tensors(model, layers)
        own = dict(model.named_parameters(remove_duplicate=False))
        ties = plain.all_tied_weights_keys
        if any(own[name] is not own[source] for name, source in ties.items()):
            plain.config.tie_word_embeddings, ties = False, {}
            plain = rebuilt(plain)
        tensors = {
            name: finite(name, t).cpu().clone() for name, t in state.items() if name not in ties
        }
        digests = {name: digest(tensors[ties.get(name, name)]) for name in state}
        groups: dict[str, dict[str, Any]] = {}
        for layer in (checked(layer) for layer in layers if layer.quantizer is not None):
            settings, packed = _packed(layer, encode(ops._encode_pack_quantized, layer))
            group = groups.setdefault(repr(settings), {"targets": [], "weights": settings})
            group["targets"].append(layer.name)
            tensors.update(packed)
            digests[layer.key] = digest(layer.evaluated())

        plain.to(model.dtype).config.quantization_config = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        }
        # The second tells how the checkpoint that it came from named its tensors.
        for name in ("generation_config", "_weight_conversions"):
            if hasattr(model, name):
                setattr(plain, name, copy.copy(getattr(model, name)))
        source = str(self.tokenizer or model.name_or_path)
        found = (
            cached_file(source, name, _raise_exceptions_for_missing_entries=False)
            for name in (_TOKENIZER_FILES if source else ())
        )
        inputs = _inputs(model, device_of(model))
        output = model(**inputs)[0] if inputs else None
        return _Contents(plain, tensors, digests, [file for file in found if file], output)

    def _write(self, contents: _Contents, draft: Path) -> None:
        # In a packed folder, transformers can join the matrices of experts only if they are packed.
        is_fused = any(hasattr(part, "is_transposed") for part in contents.model.modules())
        state = dict(contents.tensors)
        contents.model.save_pretrained(draft, state_dict=state, save_original_format=not is_fused)
        if contents.files:
            source = str(self.tokenizer or contents.model.name_or_path)
            AutoTokenizer.from_pretrained(source).save_pretrained(draft)
        # transformers' classes replace parts of what they load.
        for file in contents.files:
            shutil.copyfile(file, draft / Path(file).name)

    def _prove(self, contents: _Contents, draft: Path) -> None:
        try:
            loaded, found = type(contents.model).from_pretrained(draft, output_loading_info=True)
            if wrong := sorted(found["missing_keys"] | found["unexpected_keys"]):
                raise ValueError(f"it does not find {wrong[0]} where it looks for it")
            loaded.hf_quantizer.compressor.decompress_model(loaded)
        except Exception as error:  # each architecture fails in its own way
            raise ValueError(f"transformers cannot load it: {error}") from None
        state = loaded.state_dict()
        for name, wanted in contents.digests.items():
            if digest(state[name]) != wanted:
                raise ValueError(f"the values of {name} are not those of the forward")
        if contents.output is not None:
            # The model may have run under autocast, or on another device.
            output = loaded(**_inputs(loaded, torch.device("cpu")))[0]
            check_close("its output", output, contents.output, tolerance=0.1)
