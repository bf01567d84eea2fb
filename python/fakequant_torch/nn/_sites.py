"""The places in a model where an activation can be quantized, and what happens at one.

A site's quantizer is its module's child `input_quantizer` or `output_quantizer`. Fused experts also
have `down_proj_input_quantizer`.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..scheme import Scheme
from ._layers import layers_of, quantizer_of
from ._methods import LEARNED, MakeQuantizer, Method
from ._observing import FakeQuantize
from ._quantizers import DynamicQuantizer, Quantizer
from ._scope import last_input, remember_input

BETWEEN_EXPERTS = "down_proj_input"
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict


class Site(NamedTuple):
    path: str  # of the module
    module: nn.Module
    attribute: str
    quantizer: Any = None

    @property
    def name(self) -> str:
        if self.attribute == BETWEEN_EXPERTS:
            return f"{self.path}.down_proj.input"
        is_first = self.attribute == "input" and has_fused_gate(self.module)
        return f"{self.path}.{'gate_up_proj.' * is_first}{self.attribute}"


class Recipe(NamedTuple):
    """What a static quantizer is made from, once it has a tensor. It keeps this as `_recipe`."""

    scheme: Scheme
    make: MakeQuantizer
    group: str  # the name of the process group that shares its range

    @property
    def learns(self) -> bool:
        return isinstance(self.make, Method) and self.make.name in LEARNED

    def made(self, x: Tensor, *given: Any) -> Quantizer:
        quantizer = self.make(self.scheme, x.detach(), *given)
        quantizer._flatten()
        quantizer._recipe = self
        if isinstance(quantizer, FakeQuantize):
            quantizer._group = self.group
            quantizer._forget()
        return quantizer


class Unstarted(Quantizer):
    """It stands in for a static quantizer, until that has a tensor to start from."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.scheme)
        self._recipe = recipe

    def forward(self, x: Tensor) -> Tensor:
        if self.quantizing:
            raise ValueError(
                "an activation has no range yet; call fakequant_torch.calibrate before you train "
                "or make the optimizer, or load a state that has one"
            )
        return x


class Shared(Quantizer):
    """For a layer that reads the tensor of an earlier one, the `leader`, which is no child of this.
    Its state is how many sites lie between the two."""

    def __init__(self, leader: Quantizer, distance: int) -> None:
        super().__init__(leader.scheme)
        self.__dict__["leader"], self.distance, self._recipe = leader, distance, leader._recipe

    def forward(self, x: Tensor) -> Tensor:
        is_observer = isinstance(self.leader, FakeQuantize)
        return self.leader(x, moves=False) if is_observer else self.leader(x)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.distance], dtype=torch.int64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """`make_ready_for` has read it."""


def leader_of(quantizer: Any) -> Any:
    return quantizer.leader if isinstance(quantizer, Shared) else quantizer


def has_fused_gate(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and "gate_up_proj" in module._parameters


def possible_sites(model: nn.Module) -> tuple[list[Site], list[Site]]:
    """Those of the layers that have a weight of a known kind, and those of all other modules."""
    weighted = {layer.module for layer in layers_of(model) if layer.layout is not None}
    # Attention uses the weight of its last layer, and never calls it.
    uncalled = {each.out_proj for each in weighted if isinstance(each, nn.MultiheadAttention)}
    layers: list[Site] = []
    others: list[Site] = []
    for path, module in model.named_modules():
        if module in uncalled or isinstance(module, (*_CONTAINERS, Quantizer)):
            continue
        attributes = ["input", *[BETWEEN_EXPERTS] * has_fused_gate(module), "output"]
        is_layer = module in weighted and not isinstance(module, nn.MultiheadAttention)
        for attribute in attributes[isinstance(module, (nn.Embedding, nn.EmbeddingBag)) :]:
            (layers if is_layer else others).append(Site(path, module, attribute))
    return layers, others


def sites_of(model: nn.Module) -> Iterator[Site]:
    """Those that have a quantizer."""
    for path, module in model.named_modules():
        for attribute in getattr(type(module), "_sites", ()):
            if (quantizer := quantizer_of(module, attribute)) is not None:
                yield Site(path, module, attribute, quantizer)


@torch.compiler.disable
def _start(module: nn.Module, attribute: str, waiting: Unstarted, x: Tensor) -> Quantizer:
    """As in C++, an observer starts at its first forward in training."""
    make = waiting._recipe.make
    names = "moving_average", "min_max", "abs_max", "sliding_window"
    if not (waiting.training and waiting.observing and getattr(make, "name", "") in names):
        return waiting
    started = module._modules[f"{attribute}_quantizer"] = waiting._recipe.made(x)
    started._take_switches(waiting)
    return started


def quantized_at(module: nn.Module, attribute: str, x: Tensor) -> Tensor:
    quantizer = quantizer_of(module, attribute)
    if quantizer is None:
        return x
    if isinstance(quantizer, Unstarted):
        quantizer = _start(module, attribute, quantizer, x)
    if attribute != "input" or torch.compiler.is_compiling():
        return quantizer(x)
    is_plain = type(quantizer) is DynamicQuantizer and quantizer.quantizing
    key = (quantizer.scheme, quantizer.ste) if is_plain else leader_of(quantizer)
    y = last_input(module, key, x)
    return remember_input(module, key, x, quantizer(x)) if y is None else y


def around(
    module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    """Runs a forward with the module's quantizers on its first input and its first output."""
    if arguments:
        arguments = quantized_at(module, "input", arguments[0]), *arguments[1:]
    elif name := next((key for key in keywords if isinstance(keywords[key], Tensor)), None):
        keywords[name] = quantized_at(module, "input", keywords[name])
    result = forward(*arguments, **keywords)
    if type(result) is tuple:
        return quantized_at(module, "output", result[0]), *result[1:]
    return quantized_at(module, "output", result)
