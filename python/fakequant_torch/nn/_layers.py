"""A model's weights of two or more axes, each with the quantizer that it may have.

A weight stays where it is, under its name. Its quantizer is its module's child NAME_quantizer. Of
the modules that share one, only the first has it as a child, so that it is saved once.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ._layouts import LAYOUTS, layout_of


class Layer(NamedTuple):
    path: str  # of the module
    module: nn.Module
    attribute: str
    weight: Tensor  # the float parameter
    layout: str | None  # None if it is unknown
    quantizer: Any

    @property
    def key(self) -> str:
        """The weight's, in a `state_dict`."""
        return f"{self.path}.{self.attribute}".lstrip(".")

    @property
    def name(self) -> str:
        return self.path if self.attribute == "weight" else self.key

    def rows(self, weight: Tensor | None = None) -> Tensor:
        """The weight, or another tensor of its shape, as the quantizer sees it."""
        values = self.weight.detach() if weight is None else weight
        return LAYOUTS[self.layout or "plain"].to_rows(self.module, values)

    def from_rows(self, rows: Tensor) -> Tensor:
        return LAYOUTS[self.layout or "plain"].from_rows(self.module, rows, self.weight)

    def assign(self, rows: Tensor) -> None:
        self.weight.detach().copy_(self.from_rows(rows))

    @torch.no_grad()
    def evaluated(self, weight: Tensor | None = None) -> Tensor:
        """The rows that a forward uses in evaluation."""
        modes = [(part, part.training) for part in self.quantizer.modules()]
        try:
            return self.quantizer.eval()(self.rows(weight))
        finally:
            for part, mode in modes:
                part.training = mode


def quantizer_of(module: nn.Module, attribute: str) -> Any:
    name = f"{attribute}_quantizer"
    return module._modules[name] if name in module._modules else module.__dict__.get(name)


def set_quantizer(layer: Layer, quantizer: nn.Module) -> None:
    """Replaces the one that this layer has."""
    name, module = f"{layer.attribute}_quantizer", layer.module
    (module._modules if name in module._modules else module.__dict__)[name] = quantizer


def layers_of(model: nn.Module) -> Iterator[Layer]:
    """Each weight comes under each of its names. The parameters of quantizers are left out."""
    skipped: set[int] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if id(module) in skipped:
            continue
        quantized = getattr(type(module), "_quantized", {})
        for attribute, weight in module._parameters.items():
            if weight is None or nn.parameter.is_lazy(weight) or weight.dim() < 2:
                continue
            quantizer = quantizer_of(module, attribute) if attribute in quantized else None
            if quantizer is not None:
                skipped.update(map(id, quantizer.modules()))
            layout = quantized.get(attribute) or layout_of(module, attribute, weight)
            yield Layer(path, module, attribute, weight, layout, quantizer)


def quantized_layers(model: nn.Module) -> list[Layer]:
    return [layer for layer in layers_of(model) if layer.quantizer is not None]
