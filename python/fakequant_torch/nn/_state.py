"""Loading a `state_dict` into a prepared model."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..functional import QParams
from ._layers import Layer, quantized_layers, set_quantizer
from ._quantizers import DynamicQuantizer, FixedQuantizer, Quantizer, scheme_in, scheme_text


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
    if type(layer.quantizer) is not DynamicQuantizer or any(state.get(key) is None for key in keys):
        return None
    text, *qparams = (state[key] for key in keys)
    scheme, rows = scheme_in(text, layer.quantizer.scheme), layer.rows()
    fixed = FixedQuantizer(scheme, rows, QParams(*(each.to(rows.device) for each in qparams)))
    return fixed.train(layer.quantizer.training)


def _has_started(state: dict[str, Any], prefix: str, quantizer: nn.Module) -> bool:
    """Distributed loading fills in what a file lacks from the model's own state, with its blank."""
    names = [name for name in quantizer.state_dict() if name.endswith("_extra_state")]
    return all(scheme_text(state.get(f"{prefix}.{name}")) for name in names)


def make_ready_for(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Runs before any of the module's tensors is loaded, so that a refusal changes none."""
    layers = quantized_layers(module)
    _migrate(state, prefix, layers)
    rounded = {}
    try:
        for name, part in module.named_modules(prefix=prefix[:-1]):
            if (
                isinstance(part, Quantizer)
                and (text := state.get(f"{name}._extra_state")) is not None
            ):
                scheme_in(text, part.scheme)
                if (
                    isinstance(text, Tensor)
                    and not scheme_text(text)
                    and "_start" not in vars(part)
                ):
                    raise ValueError("it was saved before start_quantizers, and holds no values")
        for layer in layers:
            name = f"{prefix}{layer.key}_quantizer"
            if fixed := _rounded(state, f"{name}.", layer):
                rounded[layer.quantizer] = fixed
    except (ValueError, RuntimeError) as error:
        raise RuntimeError(f"cannot load the state of {name}: {error}") from None
    for layer in layers:
        own = f"{prefix}{layer.key}_quantizer"
        if "_start" in vars(layer.quantizer) and _has_started(state, own, layer.quantizer):
            layer.quantizer.__dict__.pop("_start", None)
        if layer.quantizer in rounded:
            set_quantizer(layer, rounded[layer.quantizer])
