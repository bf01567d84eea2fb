"""The working copy of one block, and its layers that multiply an input by a matrix."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Iterable

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..nn._layers import Layer, layers_of
from ._chain import Chain, hidden_of
from ._experts import Unfused, can_unfuse
from ._precision import autocast


@dataclass(eq=False)
class Linear:
    """`key` is that of the block's weight, and `rows` are those of it that this layer has."""

    key: str
    rows: slice
    module: nn.Module
    weight: Tensor  # outputs x inputs, in the module's own memory
    experts: Unfused | None = None
    number: int = 0  # among those


class Block:
    def __init__(self, chain: Chain, place: int) -> None:
        self.module, self.device = chain.block(place), chain.device
        self.calls, self.trial = chain.calls[place], chain.trials[place]
        self.layers: dict[str, Layer] = {each.key: each for each in layers_of(self.module)}
        self.experts: list[Unfused] = []
        self.is_narrow = True  # whether its products may be of bfloat16
        self.batch = 0  # the one that is running

    def close(self) -> None:
        """The forwards that it has replaced are cycles, which would keep its memory for long."""
        for module in self.module.modules():
            vars(module).pop("forward", None)

    def unfuse(self) -> list[Linear]:
        """All of its linear layers. A matrix of no known kind, such as a router's, is one too."""
        linears = []
        for key, layer in self.layers.items():
            if layer.attribute != "weight" and can_unfuse(layer.module):
                if not isinstance(layer.module.forward, Unfused):
                    self.experts.append(Unfused(layer.module))
                for i, own in enumerate(self.experts[-1].linears.get(layer.attribute, ())):
                    rows = slice(i * len(own.weight), (i + 1) * len(own.weight))
                    linears.append(Linear(key, rows, own, own.weight, self.experts[-1], i))
            elif (
                layer.attribute == "weight"
                and layer.weight.dim() == 2
                and not isinstance(layer.module, nn.Embedding)
            ):
                linears.append(Linear(key, slice(None), layer.module, layer.rows()))
        return linears

    def __call__(self, batch: int, hidden: Tensor, keeps_routes: bool = False) -> Tensor:
        self.batch = batch
        for experts in self.experts:
            experts.batch = batch if keeps_routes else None
        with autocast(self.device) if self.is_narrow else nullcontext():
            return hidden_of(
                self.calls[batch].run(self.module, hidden.to(self.device, torch.float32))
            )

    def keep_outputs(self, done: Iterable[str], keys: Iterable[str]) -> None:
        """Once all of these weights of a part are done, as of the attention, each batch runs
        through it only once more. Experts would keep the routes of the float model."""
        waiting = {key.partition(".")[0] for key in set(keys) - set(done)}
        fused = {each.fused for each in self.experts}
        for name in {key.partition(".")[0] for key in done} - waiting:
            part = getattr(self.module, name)
            if waiting and "forward" not in vars(part) and fused.isdisjoint(part.modules()):
                part.forward = partial(self._once, part.forward, {})

    def _once(self, forward: Any, kept: dict[int, Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self.batch not in kept:
            output = forward(*arguments, **keywords)
            if type(output) is tuple:  # the rest is the attention's weights, which are large
                output = (
                    output[0],
                    *(None if getattr(each, "ndim", 0) == 4 else each for each in output[1:]),
                )
            kept[self.batch] = tree_map_only(Tensor, Tensor.cpu, output)
        return tree_map_only(Tensor, lambda x: x.to(self.device, copy=True), kept[self.batch])

    def try_out(self) -> Tensor:
        """The output for a few tokens, in full precision."""
        hidden, call = self.trial
        return hidden_of(call.run(self.module, hidden))

    def advance(self, stream: list[Tensor]) -> None:
        """Replaces each batch's input by its output, which waits in the host's memory."""
        for batch, hidden in enumerate(stream):
            stream[batch] = finite(self(batch, hidden)).cpu()


def finite(x: Tensor) -> Tensor:
    if not x.sum(dtype=torch.float32).isfinite():
        raise ValueError("the model's activations or their gradients are not finite")
    return x
