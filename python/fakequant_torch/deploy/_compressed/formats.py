"""The schemes that the format holds and vLLM runs, and the tensors that stand for each."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from torch import Tensor

from ...functional import parse_scheme, to_string
from ...nn._layers import Layer
from ...nn._quantizers import DynamicQuantizer
from ...nn._sites import Site, leader_of
from ...ops import ops
from ...scheme import Convention, GranularityKind, IntFormat, ScaleRule, Scheme, Symmetry
from .._weights import encode, encode_sample

SCALE_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "half"}
_INT8, _FP8 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
_NVFP4["scale_dtype"], _MXFP4["scale_dtype"] = torch.float8_e4m3fn, torch.uint8

# By the scheme, and whether any scale of it is calibrated.
_INPUTS: dict[tuple[str, bool], dict[str, Any]] = {
    ("int8 token", False): {**_INT8, "strategy": "token", "dynamic": True},
    ("int8 token half_range", False): {**_INT8, "strategy": "token", "dynamic": True},
    ("int8", True): {**_INT8, "strategy": "tensor"},
    ("e4m3fn token", False): {**_FP8, "strategy": "token", "dynamic": True},
    ("e4m3fn", True): {**_FP8, "strategy": "tensor"},
    ("e4m3fn group:128", False): {**_FP8, "strategy": "group", "group_size": 128, "dynamic": True},
    ("nvfp4", True): {**_NVFP4, "dynamic": "local"},
    ("mxfp4:even", False): {**_MXFP4, "dynamic": True},
}


class _Row(NamedTuple):
    scheme: str  # of which only the format and the groups count
    format: str
    weights: dict[str, Any]
    inputs: tuple[str | None, ...]


_BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
_WITH_INT8 = "int8 token", "int8 token half_range", "int8"
_WITH_FP8 = None, "e4m3fn token", "e4m3fn"
_ROWS = [
    _Row("int8 channel", "int-quantized", {**_INT8, "strategy": "channel"}, _WITH_INT8),
    _Row("e4m3fn channel", "float-quantized", {**_FP8, "strategy": "channel"}, _WITH_FP8),
    _Row("e4m3fn", "float-quantized", {**_FP8, "strategy": "tensor"}, _WITH_FP8),
    _Row(
        "e4m3fn block:128x128", "float-quantized", {**_FP8, **_BLOCKS}, (None, "e4m3fn group:128")
    ),
    _Row("nvfp4", "nvfp4-pack-quantized", _NVFP4, (None, "nvfp4")),
    _Row("mxfp4", "mxfp4-pack-quantized", _MXFP4, (None, "mxfp4:even")),
]


def _is_like(scheme: Scheme, text: str) -> bool:
    own = parse_scheme(text)
    is_within = isinstance(scheme.format, IntFormat) and scheme.format == IntFormat(-127, 127)
    has_format = scheme.format == own.format or (is_within and own.format == IntFormat(-128, 127))
    kinds = [
        (each.scale_rule.name[:3] == "mx_", each.scale_rule is ScaleRule.nvfp4)
        for each in (scheme, own)
    ]
    is_plain = scheme.symmetry is Symmetry.symmetric and not scheme.signed_scales
    return (
        has_format and scheme.granularity == own.granularity and kinds[0] == kinds[1] and is_plain
    )


def _check_scale_type(name: str, scheme: Scheme, dtype: torch.dtype) -> None:
    """A loader converts scales to the model's type."""
    stored = SCALE_TYPES.get(dtype)
    if stored and (scheme.nested or scheme.scale_type is None or scheme.scale_type.name != stored):
        raise ValueError(f"{name}: a model of {dtype} needs the setting scale_type {stored}")


def _input_of(site: Site, dtype: torch.dtype) -> tuple[str, bool]:
    quantizer = leader_of(site.quantizer)
    scheme, is_static = quantizer.scheme, type(quantizer) is not DynamicQuantizer
    is_static = is_static or scheme.tensor_scale is not None
    for text, needs_calibrating in _INPUTS:
        own = parse_scheme(text)
        # A runtime that finds scales itself has its own rule for them.
        same_rule = scheme.scale_rule is own.scale_rule or (is_static and text != "nvfp4")
        rounds = scheme.rounding is own.rounding and scheme.convention in (
            own.convention,
            Convention.onnx,
            Convention.pytorch,
        )
        if _is_like(scheme, text) and needs_calibrating == is_static and same_rule and rounds:
            if is_static and text != "nvfp4":
                _check_scale_type(site.name, scheme, dtype)
            return text, is_static
    known = ", ".join(f"{'static ' * static}{text!r}" for text, static in _INPUTS)
    raise ValueError(f"{site.name}: an input's scheme is one of {known}; got {to_string(scheme)!r}")


def settings_of(layer: Layer, site: Site | None) -> QuantizationScheme:
    """The layer's group in the config, with no targets."""
    dtype, scheme = layer.weight.dtype, encode_sample(lambda *_: None, layer).scheme
    key = None if site is None else _input_of(site, dtype)
    text = key and key[0]
    row = next((row for row in _ROWS if _is_like(scheme, row.scheme) and text in row.inputs), None)
    if row is None and site is None and isinstance(scheme.format, IntFormat):
        _, zero_point, bits = encode_sample(ops._encode_pack_quantized, layer).result
        size = scheme.granularity.block[0] if scheme.granularity.block else None
        weights = {"type": "int", "num_bits": bits, "symmetric": zero_point.numel() == 0}
        weights.update(strategy="group" if size else "channel", group_size=size)
        row = _Row("", "pack-quantized", weights, (None,))
    if row is None:
        known = "; ".join(f"{row.scheme!r} with {row.inputs}" for row in _ROWS)
        raise ValueError(
            f"{layer.name}: vLLM does not run {to_string(scheme)!r} with inputs of {text!r}. "
            f"Beside integer weights alone, it runs {known}"
        )
    if "scale_dtype" not in row.weights:
        _check_scale_type(layer.name, scheme, dtype)
    elif dtype != torch.bfloat16:
        raise ValueError(f"{layer.name}: FP4 needs a model of bfloat16, got {dtype}")
    blocks = row.weights.get("block_structure", [1, row.weights.get("group_size") or 1])
    shape = (
        layer.rows().shape[0] // (len(layer.weight) if layer.weight.dim() == 3 else 1),
        layer.rows().shape[1],
    )
    if any(size % block for size, block in zip(shape, blocks)):
        raise ValueError(
            f"{layer.name}: blocks of {blocks} do not divide its {list(shape)} weights"
        )
    return QuantizationScheme(
        targets=[],
        format=row.format,
        weights=QuantizationArgs(**row.weights),
        input_activations=key and QuantizationArgs(**_INPUTS[key]),
    )


def tensor_scale_of(scheme: Scheme, scale: Tensor) -> float | None:
    """The one number that a runtime would want fused layers to have in common."""
    return (
        float(scale) if scheme.granularity.kind is GranularityKind.tensor else scheme.tensor_scale
    )


def _input_tensors(quantizer: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    if quantizer is None:
        return {}
    if isinstance(quantizer, DynamicQuantizer):
        whole = quantizer.scheme.tensor_scale
        return {"input_global_scale": torch.tensor([1 / whole], device="cpu")} if whole else {}
    scale = quantizer.deployed(torch.ones(1, device="cpu"))[1].scale
    return {"input_scale": scale.detach().reshape(1).to(dtype)}


class Packer:
    """Packs a weight, or any run of its rows as an expert's matrix."""

    def __init__(self, layer: Layer, settings: QuantizationScheme, inputs: Any) -> None:
        self.layer, self.settings = layer, settings
        self.values = layer.evaluated(layer.weight.float()).cpu()
        self.scheme, self.qparams = layer.quantizer.deployed(layer.rows())
        self.scale = (
            self.qparams.scale.detach()
            .cpu()
            .reshape(self.scheme.granularity.grid_shape(self.values.shape))
        )
        self.inputs = _input_tensors(inputs, layer.weight.dtype)
        self.packed = (
            encode(ops._encode_pack_quantized, layer).result
            if settings.format == "pack-quantized"
            else None
        )

    def tensors(self, rows: slice) -> dict[str, Tensor]:
        values, dtype = self.values[rows], self.layer.weight.dtype
        height = len(self.values) // len(self.scale)
        scale = (
            self.scale[rows.start // height : rows.stop // height]
            if len(self.scale) > 1
            else self.scale
        )
        if self.packed is not None:
            words, zero_point, _ = self.packed
            state = {"weight_packed": words[rows], "weight_scale": scale.to(dtype)}
            state["weight_shape"] = torch.tensor(values.shape, device="cpu")
            if zero_point.numel():
                state["weight_zero_point"] = zero_point.reshape(-1, scale.shape[1])
            return state
        is_one = self.settings.weights.strategy == "tensor"
        state = {"weight": values, "weight_scale": scale.reshape(1) if is_one else scale}
        if self.scheme.tensor_scale is not None:
            state["weight_global_scale"] = torch.tensor(
                [1 / self.scheme.tensor_scale], device="cpu"
            )
        state = _compressor(self.settings).compress(state, self.settings)
        if self.settings.weights.num_bits == 8:
            state["weight_scale"] = state["weight_scale"].to(dtype)
        return {**state, **self.inputs}


def _compressor(settings: QuantizationScheme) -> Any:
    return BaseCompressor.get_value_from_registry(settings.format)


def decoded(state: dict[str, Tensor], settings: QuantizationScheme) -> Tensor:
    """As the package `compressed_tensors` decodes it."""
    return _compressor(settings).decompress(state, settings)["weight"]
