"""Export to a folder in the `pack-quantized` format, which transformers loads."""

from __future__ import annotations

import copy
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ..nn._layers import Layer, layers_of
from ..ops import ops
from ..scheme import GranularityKind
from ._common import PathName, check_only_weights, encode, float_tensors, whole_or_nothing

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


def _packed(layer: Layer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The layer's settings, and the tensors that replace its weight."""
    scheme, scale, (packed, zero_point, bits) = encode(ops._encode_pack_quantized, layer)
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
        "shape": torch.tensor(layer.weight.shape),
    }
    if not settings["symmetric"]:
        tensors["zero_point"] = zero_point.reshape(-1, scale.shape[1])
    return settings, {f"{layer.name}.weight_{key}": tensor for key, tensor in tensors.items()}


def _quantized(model: nn.Module, layers: list[Layer]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The `quantization_config`, and the tensors of the quantized layers."""
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"it is a {type(model).__name__}, which transformers cannot load")
    check_only_weights(model, layers)
    users = Counter(id(layer.weight) for layer in layers)
    groups: dict[str, dict[str, Any]] = {}
    tensors = {}
    for layer in layers:
        if layer.quantizer is None:
            continue
        if not isinstance(layer.module, nn.Linear) or users[id(layer.weight)] > 1:
            raise ValueError(f"{layer.name}: only a Linear whose weight is not tied is packed")
        settings, own = _packed(layer)
        group = groups.setdefault(repr(settings), {"targets": [], "weights": settings})
        group["targets"].append(layer.name)
        tensors.update(own)
    if not groups:
        raise ValueError("none of its layers is quantized")
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
    }
    return config, tensors


class CompressedTensors:
    """`tokenizer` is the name or folder whose tokenizer is copied: by default, the model's own."""

    def __init__(self, tokenizer: PathName | None = None) -> None:
        self.tokenizer = tokenizer

    def _check(self, model: nn.Module, layers: list[Layer]) -> None:
        """`prepare` calls this, to refuse a model that `export` could not write."""
        self._contents(model, layers)

    def export(self, model: nn.Module, path: PathName) -> None:
        """Writes the folder, which must be new or empty."""
        if Path(path).exists() and (not Path(path).is_dir() or any(Path(path).iterdir())):
            raise FileExistsError(f"{path} exists, and is not an empty folder")
        layers = list(layers_of(model))
        settings, tensors, files = self._contents(model, layers)
        tensors.update(float_tensors(model, layers))
        for name in model.all_tied_weights_keys:
            del tensors[name]
        config = copy.deepcopy(model.config)
        config.quantization_config, config.dtype = settings, model.dtype
        with whole_or_nothing(path) as draft:
            config.save_pretrained(draft)
            if model.can_generate():
                model.generation_config.save_pretrained(draft)
            dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            save_file(dense, draft / "model.safetensors", {"format": "pt"})
            for file in files:
                shutil.copyfile(file, draft / Path(file).name)

    def _contents(
        self, model: Any, layers: list[Layer]
    ) -> tuple[Any, dict[str, Tensor], list[str]]:
        try:
            settings, tensors = _quantized(model, layers)
        except ValueError as error:
            raise ValueError(f"compressed-tensors cannot hold this model: {error}") from None
        source = str(self.tokenizer or model.name_or_path)
        found = (
            cached_file(source, name, _raise_exceptions_for_missing_entries=False)
            for name in (_TOKENIZER_FILES if source else ())
        )
        return settings, tensors, [file for file in found if file]
