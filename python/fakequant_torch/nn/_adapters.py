"""peft's LoRA adapters, trained through the quantizers of the weights that they will merge into."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ._classes import Kind, become, class_of, quantize
from ._layers import layers_of
from ._scope import kept_or_made
from ._sites import around


def _forward(adapter: Any, x: Tensor, **settings: Any) -> Tensor:
    if settings.get("adapter_names") is not None:
        raise ValueError("one batch cannot mix adapters that train through a quantizer")
    if adapter.disable_adapters or adapter.merged:
        return adapter._kind.base.forward(adapter, x, **settings)
    base = adapter.base_layer
    weight, layout = base._parameters["weight"], base._quantized["weight"]
    names = [name for name in adapter.active_adapters if name in adapter.lora_A]

    def merged() -> Tensor:
        """It rounds as peft's merge does."""
        total = weight
        with torch.autocast(weight.device.type, enabled=False):
            for name in names:
                total = (total + adapter.get_delta_weight(name)).to(weight.dtype)
        return quantize(base, "weight", layout, total)

    factors = [half[name].weight for name in names for half in (adapter.lora_A, adapter.lora_B)]
    quantized = kept_or_made([weight, *factors], adapter, merged)

    def product(x: Tensor) -> Tensor:
        if layout == "plain":
            return nn.functional.linear(x, quantized, base.bias)
        return torch.addmm(base.bias, x.flatten(0, -2), quantized).unflatten(0, x.shape[:-1])

    return around(base, product, x)


def _check(name: str, adapter: Any) -> None:
    kind = adapter.base_layer._kind.base
    if not hasattr(adapter, "lora_A") or not (kind is nn.Linear or kind.__name__ == "Conv1D"):
        raise ValueError(f"{name}: only LoRA on a Linear or a Conv1D trains through a quantizer")
    if adapter.lora_variant or any(adapter.lora_bias.values()):
        raise ValueError(f"{name}: the adapter must be plain LoRA, with no DoRA and no lora_bias")
    if any(getattr(dropout, "p", 0) for dropout in adapter.lora_dropout.values()):
        raise ValueError(f"{name}: dropout cannot act within a weight; set lora_dropout to 0")


def prepare_adapters(model: nn.Module) -> None:
    """Makes each LoRA layer of a prepared model compute with Q(W + BA), as it will once merged."""
    adapters = {
        name: module
        for name, module in model.named_modules()
        if getattr(getattr(module, "base_layer", None), "_quantized", None)
        and "base_layer" in module._modules
    }
    if not adapters:
        raise ValueError("no quantized layer has an adapter; call prepare, and then get_peft_model")
    users = Counter(id(layer.weight) for layer in layers_of(model))
    for name, adapter in adapters.items():
        _check(name, adapter)
        if users[id(adapter.base_layer.weight)] > 1:
            raise ValueError(f"{name}: its weight is tied, so a merge would change another layer")
    for adapter in adapters.values():
        if "_kind" not in vars(type(adapter)):
            # A repeated forward would not find the input that another layer had quantized.
            recomputes = adapter.base_layer._kind.recomputes and not adapter.base_layer._sites
            become(adapter, class_of(Kind(type(adapter), (), recomputes, _forward)))
