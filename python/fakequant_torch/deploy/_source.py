"""A model as an export reads it: one tensor at a time, whole, and on the CPU.

Of the ranks of a sharded model, the first exports. It calls on the others, which `serve`, whenever
it needs a tensor or a forward.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, Callable

import torch
from torch import Tensor, distributed, nn

from ..nn._layers import Layer, device_of, gathered, is_sharded, layers_of, whole
from ..nn._quantizers import Quantizer
from ..nn._sites import Site, Unstarted, leader_of, sites_of


def _on_all_ranks(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Source, *arguments: Any) -> Any:
        if self.is_shared and distributed.get_rank() == 0:
            distributed.broadcast_object_list([method.__name__, arguments], 0)
        return method(self, *arguments)

    return call


def _finite(name: str, values: Tensor) -> Tensor:
    if values.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values")
    ends = values.aminmax() if values.is_floating_point() and values.numel() else ()
    if not all(end.isfinite() for end in ends):
        nans, infinities = int(values.isnan().sum()), int(values.isinf().sum())
        raise ValueError(f"{name} holds {nans} NaNs and {infinities} infinities")
    return values


class Source:
    """`layers` and `sites` are those that `prepare` is about to attach, or else the model's own."""

    def __init__(
        self, model: Any, layers: list[Layer] | None = None, sites: list[Site] | None = None
    ) -> None:
        self.model = model
        self.reshard()
        self.is_shared = any(map(is_sharded, model.parameters()))
        self.layers = {each.key: each for each in (layers_of(model) if layers is None else layers)}
        self.quantized = {key: each for key, each in self.layers.items() if each.quantizer}
        self.sites = list(sites_of(model)) if sites is None else sites
        owners = {*self.quantized, *(f"{s.path}.{s.attribute}".lstrip(".") for s in self.sites)}
        # The model's state, but for its quantized weights and its quantizers.
        self.floats = {
            name: tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if name.partition("_quantizer.")[0] not in owners
        }

    def reshard(self) -> None:
        """After a forward with no backward, FSDP leaves some parameters whole."""
        for module in self.model.modules():
            if hasattr(module, "reshard"):
                module.reshard()

    def other_modules(self) -> list[tuple[str, nn.Module]]:
        """All but the quantizers. A file would leave out one that `prepare` did not place."""
        own = [each.quantizer for each in self.quantized.values()]
        own += [each.quantizer for each in self.sites]
        placed = {part for each in own for part in each.modules()}
        others = [(name, each) for name, each in self.model.named_modules() if each not in placed]
        for name, module in others:
            if isinstance(module, Quantizer):
                raise ValueError(f"its quantizer {name} is not that of a weight or of a rule")
        if not all(each.quantizing for each in own):
            raise ValueError("some of its quantizers are off; call set_quantizing(model, True)")
        return others

    @_on_all_ranks
    def tensor(self, name: str) -> Tensor:
        return _finite(name, whole(self.floats[name])).cpu()

    @_on_all_ranks
    def layer(self, key: str) -> Layer:
        layer = gathered(self.quantized[key])
        _finite(key, layer.weight)
        return layer

    @_on_all_ranks
    def activation(self, place: int) -> Any:
        """The quantizer of one of the sites."""
        quantizer = leader_of(self.sites[place].quantizer)
        if isinstance(quantizer, Unstarted):
            raise ValueError(f"{self.sites[place].name} has no range yet; call calibrate first")
        own = {id(each): nn.Parameter(whole(each)) for each in quantizer.parameters()}
        return copy.deepcopy(quantizer, own).cpu()

    @_on_all_ranks
    def output(self, inputs: dict[str, Any]) -> Tensor:
        """The model's first result, with its activations in float."""
        device = device_of(self.model)
        given = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        with ExitStack() as undo, torch.no_grad():
            undo.callback(self.reshard)
            for site in self.sites:
                undo.callback(site.quantizer._set_quantizing, True)
                site.quantizer._set_quantizing(False)
            return self.model(**given)[0].cpu()

    def serve(self) -> None:
        """It returns when the first rank has finished, and raises if that failed."""
        while True:
            distributed.broadcast_object_list(order := [None, None], 0)
            name, arguments = order
            if name is None and arguments is not None:
                raise RuntimeError(f"the export failed on the first rank: {arguments}")
            if name is None:
                return
            with suppress(ValueError):  # the first rank has it too
                getattr(self, name)(*arguments)

    def dismiss(self, failure: str | None) -> None:
        if self.is_shared:
            distributed.broadcast_object_list([None, failure], 0)
