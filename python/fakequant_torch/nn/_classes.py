"""The subclasses that the modules of a prepared model get, which look and pickle like their bases.

There is one for each kind of module, so that torch.compile traces a repeated block once.
"""

from __future__ import annotations

from functools import cache, partial, update_wrapper, wraps
from types import MethodType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..scheme import Rounding
from ._layers import (
    Layer,
    check_merged,
    check_started,
    quantized_layers,
    quantizer_of,
)
from ._layouts import LAYOUTS
from ._scope import as_forward, is_in_forward, kept_or_made, reading_once
from ._sites import BETWEEN_EXPERTS, Site, around, sites_of
from ._state import make_ready_for
from ._wrappers import WRAPPERS, gating_forward


class Kind(NamedTuple):
    base: Any
    layouts: tuple[tuple[str, str], ...] = ()  # of its own quantized weights, by their names
    recomputes: bool = False
    forward: Callable[..., Any] | None = None  # in place of the base's
    sites: tuple[str, ...] = ()  # the attributes of its own quantized activations


def quantize(module: nn.Module, attribute: str, layout: str, weight: Tensor) -> Tensor:
    (to_rows, from_rows), quantizer = LAYOUTS[layout], quantizer_of(module, attribute)
    check_started(quantizer)
    weight = weight.float() if "_widens" in module.__dict__ else weight
    return from_rows(module, quantizer(to_rows(module, weight)), weight)


def _weight(attribute: str, layout: str) -> property:
    def read(module: nn.Module) -> Any:
        # Tools such as pruning and DataParallel replace a parameter with a plain attribute.
        own = module._parameters if attribute in module._parameters else module.__dict__
        if attribute not in own:
            raise AttributeError(attribute)
        weight, quantizer = own[attribute], quantizer_of(module, attribute)
        if weight is None or quantizer is None or not is_in_forward():
            return weight
        if isinstance(quantizer, nn.Identity):  # which is not worth keeping
            return quantize(module, attribute, layout, weight)
        return kept_or_made(
            (weight,), (quantizer, layout), lambda: quantize(module, attribute, layout, weight)
        )

    def write(module: nn.Module, value: Tensor) -> None:
        module.__dict__[attribute] = value

    return property(read, write, lambda module: module.__dict__.pop(attribute))


def _may_draw(module: nn.Module, kind: Kind) -> bool:
    """Keeping the generator's state takes time, and cannot be captured in a CUDA graph."""
    if kind.base not in (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return True
    scheme = getattr(quantizer_of(module, "weight"), "scheme", None)
    return scheme is None or scheme.rounding is Rounding.stochastic


def _check_not_parametrized(module: nn.Module, kind: Kind) -> None:
    for name, _ in kind.layouts:
        if name in module.parametrizations and quantizer_of(module, name) is not None:
            raise ValueError(f"a parametrization has taken the place of a quantized {name}")


def _forward(kind: Kind) -> Callable[..., Any]:
    has_experts = any("experts" in layout for _, layout in kind.layouts)

    def run(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if "parametrizations" in self._modules:
            _check_not_parametrized(self, kind)
        forward = kind.forward or kind.base.forward
        if has_experts:
            return as_forward(reading_once, forward, self, *arguments, **keywords)
        return as_forward(forward, self, *arguments, **keywords)

    def recompute(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(self, *arguments, **keywords)
        # The second run stops at the last tensor that the backward needs, before any product.
        again = partial(run, self, **keywords)
        settings = {"use_reentrant": False, "preserve_rng_state": _may_draw(self, kind)}
        return as_forward(checkpoint, again, *arguments, **settings)

    inner = recompute if kind.recomputes else run

    def with_sites(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return as_forward(around, self, partial(inner, self), *arguments, **keywords)

    chosen = with_sites if kind.sites else inner
    # torch.compile limits how often it traces one code object.
    chosen.__code__ = chosen.__code__.replace()
    return update_wrapper(chosen, kind.base.forward)


def _new(kind: Kind) -> nn.Module:
    made = class_of(kind)
    return made.__new__(made)


@cache
def class_of(kind: Kind) -> Any:
    base = kind.base

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _new, (kind,), self.__getstate__()

    def load(self: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        make_ready_for(self, state, prefix)
        base._load_from_state_dict(self, state, prefix, *others)

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members.update(
        _kind=kind, _quantized=dict(kind.layouts), _sites=kind.sites, forward=_forward(kind)
    )
    members.update(__reduce_ex__=reduce, _load_from_state_dict=load)
    members.update({name: _weight(name, layout) for name, layout in kind.layouts})
    for name, wrap in _WRAPPED.items():
        if callable(getattr(base, name, None)):
            members[name] = wraps(getattr(base, name))(wrap(getattr(base, name)))
    return type(base)(base.__name__, (base,), members)


def _resizing(method: Callable[..., Any]) -> Callable[..., Any]:
    """transformers makes a new output layer, and changes the embedding's shape."""

    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        check_merged(quantized_layers(self))
        before = [(layer, layer.rows().shape) for layer in quantized_layers(self)]
        sites = list(sites_of(self))
        recomputes = any(layer.module._kind.recomputes for layer, _ in before)
        result = method(self, *arguments, **keywords)
        resized: dict[int, Any] = {}
        layers = []
        for old, shape in before:
            module = self.get_submodule(old.path)
            new = old._replace(module=module, weight=module._parameters[old.attribute])
            if new.rows().shape != shape and id(old.quantizer) not in resized:
                resized[id(old.quantizer)] = old.quantizer._resized(new.rows())
            layers.append(new._replace(quantizer=resized.get(id(old.quantizer), old.quantizer)))
        sites = [site._replace(module=self.get_submodule(site.path)) for site in sites]
        detach(self)
        attach(self, layers, sites, recomputes)
        return result

    return call


_WRAPPED = {**WRAPPERS, "resize_token_embeddings": _resizing}


def become(module: nn.Module, new: Any) -> None:
    """accelerate keeps a module's bound forward as an attribute, which must follow its class."""
    old = type(module)
    module.__class__ = new
    for name, value in list(module.__dict__.items()):
        if isinstance(value, MethodType) and value.__func__ is old.forward:
            module.__dict__[name] = MethodType(new.forward, value.__self__)


def attach(model: nn.Module, layers: list[Layer], sites: list[Site], recomputes: bool) -> None:
    """Gives these their quantizers. The modules around a layer may read its weight too."""
    layouts: dict[nn.Module, dict[str, Any]] = {}
    attributes: dict[nn.Module, list[str]] = {}
    children = set()
    for path in [each.path for each in layers] + [each.path for each in sites]:
        parts = path.split(".") if path else []
        for depth in range(len(parts) + 1):
            layouts.setdefault(model.get_submodule(".".join(parts[:depth])), {})
    for layer in layers:
        if layer.attribute in layouts[layer.module]:
            continue
        layouts[layer.module][layer.attribute] = layer.layout
        holder = layer.module.__dict__ if layer.quantizer in children else layer.module._modules
        holder[f"{layer.attribute}_quantizer"] = layer.quantizer
        children.add(layer.quantizer)
    for site in sites:
        attributes.setdefault(site.module, []).append(site.attribute)
        site.module._modules[f"{site.attribute}_quantizer"] = site.quantizer
    for module, own in layouts.items():
        own_sites = tuple(attributes.get(module, ()))
        forward = gating_forward if BETWEEN_EXPERTS in own_sites else None
        kind = Kind(type(module), tuple(own.items()), recomputes and bool(own), forward, own_sites)
        become(module, class_of(kind))
        if sites and isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # its fused path in evaluation calls no layer
        if own_forward := module.__dict__.get("forward"):
            module.forward = update_wrapper(partial(as_forward, own_forward), own_forward)


def detach(model: nn.Module) -> None:
    """A class that another tool has put on top of ours stays, and then quantizes nothing."""
    for module in list(model.modules()):
        kind = type(module)
        for attribute in (*getattr(kind, "_quantized", ()), *getattr(kind, "_sites", ())):
            module._modules.pop(f"{attribute}_quantizer", None)
            module.__dict__.pop(f"{attribute}_quantizer", None)
        if getattr(module.__dict__.get("forward"), "func", None) is as_forward:
            module.forward = module.forward.args[0]
        if "_kind" in vars(type(module)):
            become(module, type(module)._kind.base)


def drop_mixed_precision(model: nn.Module) -> None:
    """accelerate puts autocast around the forward of a model that `Trainer` has trained."""
    if model.__dict__.pop("_original_forward", None) is not None:
        del model.forward


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone other than accelerate has replaced the forward of its class."""
    own = module.__dict__.get("forward")
    own = own.args[0] if getattr(own, "func", None) is as_forward else own
    if own is None or getattr(own, "__func__", None) is type(module).forward:
        return False
    return not {"_original_forward", "_old_forward"} & module.__dict__.keys()
