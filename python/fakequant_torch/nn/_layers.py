"""A model's weights of two or more axes, each with the quantizer that it may have.

A weight stays where it is, under its name. Its quantizer is its module's child NAME_quantizer. Of
the modules that share one, only the first has it as a child, so that it is saved once.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack, contextmanager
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
        write(self.weight, self.from_rows(rows))

    @torch.no_grad()
    def evaluated(self, weight: Tensor | None = None) -> Tensor:
        """The rows that a forward uses in evaluation."""
        with evaluating(self.quantizer):
            return self.quantizer(self.rows(weight))


def quantizer_of(module: nn.Module, attribute: str) -> Any:
    name = f"{attribute}_quantizer"
    return module._modules[name] if name in module._modules else module.__dict__.get(name)


def set_quantizer(layer: Any, quantizer: nn.Module) -> None:
    """Replaces the one that this Layer or Site has."""
    name, module = f"{layer.attribute}_quantizer", layer.module
    (module._modules if name in module._modules else module.__dict__)[name] = quantizer


def layers_of(model: nn.Module) -> Iterator[Layer]:
    """Each weight comes under each of its names. The parameters of quantizers are left out."""
    skipped: set[int] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if id(module) in skipped:
            continue
        quantized = getattr(type(module), "_quantized", {})
        for attribute in getattr(type(module), "_sites", ()):
            if (own := quantizer_of(module, attribute)) is not None:
                skipped.update(map(id, own.modules()))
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


def by_weight(layers: list[Layer]) -> dict[int, list[Layer]]:
    """The layers that share each weight, by its id."""
    tied: dict[int, list[Layer]] = {}
    for layer in layers:
        tied.setdefault(id(layer.weight), []).append(layer)
    return tied


def check_merged(layers: list[Layer]) -> None:
    for layer in layers:
        if layer.quantizer is not None and layer.path.endswith("base_layer"):
            raise ValueError(f"{layer.name} has an adapter; call merge_and_unload first")


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for a sharded one."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def write(tensor: Tensor, values: Tensor) -> None:
    """Of a sharded tensor, each rank writes its own part."""
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(
            values, tensor.device_mesh, tensor.placements, src_data_rank=None
        )
    tensor.detach().copy_(values)


def gathered(layer: Layer) -> Layer:
    """The layer with all of its weight and of its quantizer's parameters, which may be sharded."""
    check_started(layer.quantizer)
    own = {id(each): nn.Parameter(whole(each)) for each in layer.quantizer.parameters()}
    return layer._replace(weight=whole(layer.weight), quantizer=copy.deepcopy(layer.quantizer, own))


def check_started(quantizer: nn.Module) -> None:
    if "_start" in quantizer.__dict__:
        raise ValueError(
            "the model was prepared on the meta device; load a state that has its quantizers', or "
            "load its weights and call start_quantizers"
        )


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, (torch._dynamo.OptimizedModule, nn.parallel.DistributedDataParallel)):
        (model,) = model.children()
    return model


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """For a while the model is in evaluation, and none of its parameters needs a gradient."""
    with evaluating(model), ExitStack() as undo:
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        model.requires_grad_(False)
        undo.enter_context(torch.enable_grad())
        yield
