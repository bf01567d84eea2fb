"""Export to a folder in the format of compressed-tensors, for vLLM and transformers."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import torch
from compressed_tensors.quantization import disable_quantization
from safetensors import safe_open
from torch import Tensor, nn

from ..nn._layers import Layer, layers_of
from ..nn._plan import Plan, Rule
from ..nn._sites import BETWEEN_EXPERTS, has_fused_gate
from ._checkpoint import Checkpoint, save_shards, tokenizer_files
from ._compressed.formats import SCALE_TYPES, Packer, decoded, settings_of, tensor_scale_of
from ._compressed.fusing import check_alike, scale_set, scheme_set, share_tensor_scales
from ._files import PathName, tokenizer_source
from ._source import Source
from ._structure import check_is_pretrained, check_structure, class_of
from ._target import Target, check_close
from ._weights import digest

SHARD_BYTES = 2**30
MOST_LOADED_BYTES = 2**30  # a larger model is not loaded a second time to be run
_ROUTERS = ("gate", "router", "shared_expert_gate")
# The rules of the weights and of their inputs. {} is the type of the scales.
_NAMES: dict[str, tuple[str, Any]] = {
    "w4a16": ("compressed_tensors:int4 {}", None),
    "w8a16": ("int8 channel {}", None),
    "w8a8": ("int8 channel {}", "int8 token"),
    "fp8a16": ("e4m3fn channel {}", None),
    "fp8_dynamic": ("e4m3fn channel {}", "e4m3fn token"),
    "fp8_static": ("e4m3fn {}", ("e4m3fn {}", "min_max")),
    "fp8_block": ("e4m3fn block:128x128 {}", "e4m3fn group:128"),
    "nvfp4a16": ("nvfp4", None),
    "nvfp4": ("nvfp4", "nvfp4"),
    "mxfp4a16": ("mxfp4:even", None),
    "mxfp4": ("mxfp4:even", "mxfp4:even"),
}


class _Record(NamedTuple):
    model: Any  # with no values
    shards: list[Path]
    stored: dict[str, bytes]  # a digest of each tensor's bytes
    values: dict[str, bytes]  # and of the values that the forward uses


def _inputs(model: Any) -> dict[str, Tensor]:
    """Something to run a model of text or of images on."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        tokens = torch.randint(config.get_text_config().vocab_size, (2, 8), generator=generator)
        names = ["input_ids", *(["decoder_input_ids"] if config.is_encoder_decoder else [])]
        return dict.fromkeys(names, tokens)
    if model.main_input_name != "pixel_values" or not isinstance(
        getattr(config, "image_size", None), int
    ):
        return {}
    image = torch.randn(
        1, config.num_channels, config.image_size, config.image_size, generator=generator
    )
    return {"pixel_values": image.to(model.dtype)}


def _check_loads(plain: Any, quantized: list[Layer]) -> None:
    """A packed layer has no `weight` while transformers loads it."""
    for layer in quantized:
        if layer.attribute == "weight":
            del plain.get_submodule(layer.path).weight
    try:
        plain.initialize_weights()
    except AttributeError as error:
        raise ValueError(
            f"transformers could not load a packed {type(plain).__name__}: {error}"
        ) from None


def _experts(checkpoint: Checkpoint, layer: Layer) -> dict[str, slice]:
    """The rows that each expert's own layer has, if the checkpoint splits the fused experts."""
    if layer.layout != "experts" or not has_fused_gate(layer.module):
        return {}
    numbers = torch.arange(layer.rows().shape[0], device="cpu").view(*layer.weight.shape[:2], 1)
    found = {}
    for name, rows in checkpoint.renamed({layer.key: numbers}).items():
        first, last = int(rows.min()), int(rows.max())
        if rows.shape != (last + 1 - first, 1) or not name.endswith(".weight"):
            return {}
        found[name.removesuffix(".weight")] = slice(first, last + 1)
    return found


def _can_pack(checkpoint: Checkpoint, layer: Layer, users: Counter[int]) -> bool:
    is_linear = class_of(layer.module) is nn.Linear
    return users[id(layer.weight)] == 1 and (is_linear or bool(_experts(checkpoint, layer)))


def _input_attribute(layer: Layer) -> str:
    return BETWEEN_EXPERTS if layer.attribute == "down_proj" else "input"


def _places(source: Source) -> dict[str, int]:
    """For each weight whose input is quantized, where that is among the sites."""
    places = {(site.module, site.attribute): i for i, site in enumerate(source.sites)}
    found = {}
    for key, layer in source.quantized.items():
        if (place := places.pop((layer.module, _input_attribute(layer)), None)) is not None:
            found[key] = place
    for place in places.values():
        raise ValueError(
            f"{source.sites[place].name}: only a quantized layer's input can be quantized"
        )
    return found


def _settings(source: Source) -> dict[str, Any]:
    sites = {key: source.sites[place] for key, place in _places(source).items()}
    return {key: settings_of(layer, sites.get(key)) for key, layer in source.quantized.items()}


def _config(source: Source, settings: dict[str, Any]) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    for key, own in settings.items():
        layer, group = source.layers[key], groups.setdefault(repr(own), own.model_dump(mode="json"))
        target = layer.path if layer.attribute == "weight" else r"re:.*\.experts\..*"
        group["targets"] += [target] * (target not in group["targets"])
    floats = [each for each in source.layers.values() if each.quantizer is None]
    if len(groups) == 1 and all(each.weight.dim() != 3 for each in floats):
        group["targets"] = ["Linear"]  # which finds layers under any runtime's names
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        "ignore": sorted(
            {each.path for each in floats if not isinstance(each.module, nn.Embedding)}
        ),
    }


def _is_beyond_transformers(source: Source, settings: dict[str, Any]) -> bool:
    """Of experts, it drops the tensor scale, and takes neither blocks nor unpacked integers."""
    experts = [own for key, own in settings.items() if source.layers[key].attribute != "weight"]
    return any(
        own.weights.strategy in ("tensor_group", "block") or own.format == "int-quantized"
        for own in experts
    )


def _bytes(tensor: Tensor) -> bytes:
    return digest(tensor.contiguous().flatten().view(torch.uint8))


class CompressedTensors(Target):
    """`tokenizer` is the name or folder whose tokenizer is copied: by default, the model's own."""

    _format = "compressed-tensors"

    def __init__(self, tokenizer: PathName | None = None) -> None:
        self.tokenizer = tokenizer_source(tokenizer)

    def export(self, model: nn.Module, path: PathName) -> None:
        """Writes the folder, which must be new or empty."""
        if Path(path).exists() and (not Path(path).is_dir() or any(Path(path).iterdir())):
            raise FileExistsError(f"{path} exists, and is not an empty folder")
        super().export(model, path)

    def _rules(self, name: str, model: Any) -> Mapping[str, Rule]:
        if name not in _NAMES:
            raise ValueError(
                f"{name!r} is no file, and none of the short names {', '.join(_NAMES)}"
            )
        check_is_pretrained(model)
        # vLLM narrows a float32 folder to bfloat16.
        stored = f"scale_type {SCALE_TYPES.get(model.dtype, 'bfloat16')}"
        weights, inputs = _NAMES[name]
        inputs = (inputs[0].format(stored), inputs[1]) if isinstance(inputs, tuple) else inputs
        checkpoint, layers = Checkpoint(Source(model)), list(layers_of(model))
        users = Counter(id(layer.weight) for layer in layers)
        rules: dict[str, Rule] = {}
        for layer in layers:
            is_router = any(part in _ROUTERS for part in layer.path.split(".")[-2:])
            is_head = layer.module is model.get_output_embeddings()
            if not is_router and not is_head and _can_pack(checkpoint, layer, users):
                rules[layer.key] = weights.format(stored)
                rules.update({f"{layer.name}.input": inputs} if inputs else {})
        return rules

    def _fit(self, plan: Plan) -> None:
        share_tensor_scales(plan)

    def _check_tokenizer(self, model: Any) -> None:
        source = self.tokenizer or model.name_or_path
        with suppress(OSError):
            if tokenizer_files(source):
                return
        if self.tokenizer:
            raise ValueError(f"{source} has no tokenizer")
        if source and model.main_input_name == "input_ids":
            advice = "give CompressedTensors the name or folder of one"
            warnings.warn(f"{source} has no tokenizer to copy; {advice}.", stacklevel=5)

    def _inspect(self, source: Source) -> None:
        plain, checkpoint = check_structure(source), Checkpoint(source)
        users = Counter(id(layer.weight) for layer in source.layers.values())
        self._check_tokenizer(source.model)
        if not source.quantized:
            raise ValueError("none of its layers is quantized")
        for layer in source.quantized.values():
            if not _can_pack(checkpoint, layer, users):
                raise ValueError(
                    f"{layer.name}: only a Linear whose weight is not tied is packed, and experts "
                    "that their checkpoint keeps one by one"
                )
        settings = _settings(source)
        layers = source.layers.items()
        check_alike(((scheme_set(v), v.name, settings.get(k)) for k, v in layers), "rules")
        experts = [(k, v) for k, v in layers if has_fused_gate(v.module) and v.weight.dim() == 3]
        if any(settings.get(key) != settings.get(experts[0][0]) for key, _ in experts):
            raise ValueError("transformers has one scheme for the experts of all its layers")
        if any(key in settings and not settings[key].weights.symmetric for key, _ in experts):
            raise ValueError("neither vLLM nor transformers takes experts with zero points")
        for key, layer in source.quantized.items():
            has_one = settings[key].weights.strategy in ("tensor", "tensor_group")
            if has_one and next(layer.quantizer.parameters(), None) is not None:
                if (
                    sum(scale_set(each) == scale_set(layer) for each in source.quantized.values())
                    > 1
                ):
                    raise ValueError(
                        f"{layer.name} shares its tensor scale in vLLM, so it cannot learn one"
                    )
        packed = [each for key, each in source.quantized.items() if "pack" in settings[key].format]
        _check_loads(plain, packed)
        if _is_beyond_transformers(source, settings):
            warnings.warn(
                "This folder is for vLLM. transformers cannot load experts of W8A8 or FP8 blocks, "
                "and loads those of NVFP4 wrongly.",
                stacklevel=4,
            )

    def _write(self, source: Source, draft: Path) -> _Record:
        checkpoint, settings, places = Checkpoint(source), _settings(source), _places(source)
        record = _Record(checkpoint.plain, [], {}, {})
        scales = []
        # In a packed folder, transformers can join the matrices of experts only if they are packed.
        keeps_names = any(
            hasattr(each.module, "is_transposed") and not each.quantizer
            for each in source.layers.values()
            if each.weight.dim() == 3 and each.layout
        )

        def packed(key: str) -> Iterator[tuple[str, Tensor]]:
            layer = source.layer(key)
            packer = Packer(
                layer, settings[key], source.activation(places[key]) if key in places else None
            )
            values = packer.values.to(layer.weight.dtype)
            record.values[key] = digest(layer.from_rows(values))
            scales.append(
                (scale_set(layer), layer.name, tensor_scale_of(packer.scheme, packer.scale))
            )
            for name, rows in (
                _experts(checkpoint, layer) or {layer.path: slice(0, len(values))}
            ).items():
                state = packer.tensors(rows)
                if not torch.equal(decoded(state, settings[key]).to(values.dtype), values[rows]):
                    raise ValueError(f"the values of {key} are not those of the forward")
                yield from ((f"{name}.{part}", tensor) for part, tensor in state.items())

        def block(names: list[str]) -> dict[str, Tensor]:
            tensors: dict[str, Tensor] = {}
            experts: dict[str, Tensor] = {}
            for name in names:
                if name in source.floats:
                    tensors[name] = source.tensor(name)
                    record.values[name] = digest(tensors[name])
                else:
                    is_named = source.layers[name].attribute != "weight"
                    (experts if is_named else tensors).update(packed(name))
            tensors = {**(tensors if keeps_names else checkpoint.renamed(tensors)), **experts}
            record.stored.update({name: _bytes(tensor) for name, tensor in tensors.items()})
            return tensors

        checkpoint.plain.config.quantization_config = _config(source, settings)
        checkpoint.save_settings(draft, str(self.tokenizer or source.model.name_or_path))
        record.shards.extend(
            save_shards(draft, map(block, checkpoint.blocks.values()), SHARD_BYTES)
        )
        check_alike(scales, "tensor scale, which prepare gives them under this target")
        return record

    def _prove(self, source: Source, record: _Record, draft: Path) -> None:
        for shard in record.shards:
            with safe_open(shard, "pt") as file:
                for name in file.keys():
                    if _bytes(file.get_tensor(name)) != record.stored[name]:
                        raise ValueError(f"the bytes of {name} are not those that were written")
        size = sum(each.numel() * each.element_size() for each in source.model.parameters())
        if size > MOST_LOADED_BYTES or _is_beyond_transformers(source, _settings(source)):
            return
        try:
            loaded, found = type(record.model).from_pretrained(draft, output_loading_info=True)
            # It leaves the inputs of experts in float.
            extra = {
                key for key in found["unexpected_keys"] if not re.search(r"experts.*input_", key)
            }
            if wrong := sorted(found["missing_keys"] | extra):
                raise ValueError(f"it does not find {wrong[0]} where it looks for it")
            loaded.hf_quantizer.compressor.decompress_model(loaded)
        except Exception as error:  # each architecture fails in its own way
            raise ValueError(f"transformers cannot load it: {error}") from None
        state = loaded.state_dict()
        for name, wanted in record.values.items():
            if digest(state[name]) != wanted:
                raise ValueError(f"the values of {name} are not those of the forward")
        if inputs := _inputs(source.model):
            # The model may have run under autocast, or on another device.
            output = loaded.apply(disable_quantization)(**inputs)[0]
            check_close("its output", output, source.output(inputs), tolerance=0.1)
