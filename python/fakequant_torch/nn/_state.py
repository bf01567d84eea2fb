"""Loading a `state_dict` into a prepared model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..functional import QParams
from ._layers import Layer, quantized_layers, set_quantizer
from ._quantizers import DynamicQuantizer, FixedQuantizer, Quantizer, scheme_in, scheme_text
from ._sites import Shared, Site, Unstarted, sites_of


def _migrate(state: dict[str, Any], prefix: str, layers: list[Layer]) -> None:
    """The release 22fbdaa saved weights as parametrized, and a shared quantizer for each layer."""
    old = [key for key in state if key.startswith(prefix) and "parametrizations.weight." in key]
    by_path = {f"{prefix}{layer.path}.".lstrip(".").replace("..", "."): layer for layer in layers}
    for key in old:
        path, _, rest = key.partition("parametrizations.weight.")
        if path not in by_path:
            continue
        if rest == "original":
            state[f"{path}weight"] = state.pop(key)
        elif rest.startswith("0."):
            value = state.pop(key)
            if "weight_quantizer" in by_path[path].module._modules:
                state[f"{path}weight_quantizer.{rest[2:]}"] = value


def _rounded(state: dict[str, Any], prefix: str, layer: Layer) -> Quantizer | None:
    """`round_weights` puts a FixedQuantizer in the place of a DynamicQuantizer."""
    keys = [prefix + name for name in ("_extra_state", *QParams._fields)]
    if not isinstance(layer.quantizer, DynamicQuantizer) or any(
        state.get(key) is None for key in keys
    ):
        return None
    text, *qparams = (state[key] for key in keys)
    scheme, rows = scheme_in(text, layer.quantizer.scheme), layer.rows()
    fixed = FixedQuantizer(scheme, rows, QParams(*(each.to(rows.device) for each in qparams)))
    return fixed.train(layer.quantizer.training)


def _has_started(state: dict[str, Any], prefix: str, quantizer: nn.Module) -> bool:
    """Distributed loading fills in what a file lacks from the model's own state, with its blank."""
    names = [name for name in quantizer.state_dict() if name.endswith("_extra_state")]
    return all(scheme_text(state.get(f"{prefix}.{name}")) for name in names)


def _calibrated(state: dict[str, Any], prefix: str, sites: list[Site]) -> list[Quantizer]:
    """The quantizers that can take the state, with the shapes and joins that `calibrate` gave."""
    made: list[Quantizer] = []
    distances = {}
    for place, site in enumerate(sites):
        own, key = site.quantizer, f"{prefix}{site.path}.{site.attribute}_quantizer.".lstrip(".")
        key = key.replace("..", ".")
        extra = state.get(f"{key}_extra_state")
        if extra is not None and not own.state_dict() and not hasattr(own, "_recipe"):
            raise ValueError(f"it has a static range for {site.name}, which is dynamic here")
        if isinstance(extra, Tensor) and extra.dtype == torch.int64:
            distances[place] = int(extra)
        elif extra is not None and isinstance(own, (Unstarted, Shared)):
            scheme_in(extra, own.scheme)
            device = next(site.module.parameters(), extra).device
            own = own._recipe.made(torch.ones(1, 1, 1, 1, device=device))
            for name, values in (*own.named_parameters(), *own.named_buffers()):
                values.data = values.new_zeros(state.get(key + name, values).shape)
        made.append(own)
    for place, distance in distances.items():
        if 0 <= place - distance < len(made):
            made[place] = Shared(made[place - distance], distance)
    return made


def make_ready_for(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Runs before any of the module's tensors is loaded, so that a refusal changes none."""
    layers = quantized_layers(module)
    _migrate(state, prefix, layers)
    rounded, sites, name = {}, list(sites_of(module)), "an activation"
    try:
        calibrated = _calibrated(state, prefix, sites)
        for name, part in module.named_modules(prefix=prefix[:-1]):
            text = state.get(f"{name}._extra_state")
            if isinstance(part, Quantizer) and getattr(text, "dtype", None) == torch.uint8:
                scheme_in(text, part.scheme)
                if not scheme_text(text) and "_start" not in vars(part):
                    raise ValueError("it was saved before start_quantizers, and holds no values")
        for layer in layers:
            name = f"{prefix}{layer.key}_quantizer"
            if fixed := _rounded(state, f"{name}.", layer):
                rounded[layer.quantizer] = fixed
    except (ValueError, RuntimeError) as error:
        raise RuntimeError(f"cannot load the state of {name}: {error}") from None
    for site, quantizer in zip(sites, calibrated):
        quantizer._take_switches(site.quantizer)
        set_quantizer(site, quantizer)
    for layer in layers:
        own = f"{prefix}{layer.key}_quantizer"
        if "_start" in vars(layer.quantizer) and _has_started(state, own, layer.quantizer):
            layer.quantizer.__dict__.pop("_start", None)
            layer.quantizer.__dict__.pop("_join", None)
        if layer.quantizer in rounded:
            set_quantizer(layer, rounded[layer.quantizer])
