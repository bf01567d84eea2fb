"""What the calibration shows of the layers that read one tensor."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Iterable

import torch
from torch import Tensor, nn

from ._block import Block, Linear, finite
from ._moments import Moments
from ._precision import narrowed

_LEAST_LENGTH = 1e-4  # of a token's row, over the mean of all


def lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).float()


def _above_zero(sizes: Tensor) -> Tensor:
    return sizes.maximum(_LEAST_LENGTH * sizes.mean() + 1e-18)


class Readers:
    """They share the moments of their `inputs`, and each has those of its `outputs`' gradients.

    A token counts as the root of its share of the cost, since a few would outweigh all the rest.
    """

    def __init__(self, linears: list[Linear]) -> None:
        weight = linears[0].weight
        self.linears = linears
        self.inputs = Moments(weight.shape[1], weight.device)
        self.outputs = {each: Moments(len(each.weight), weight.device) for each in linears}
        self.squares = weight.new_zeros(weight.shape[1])  # of the float inputs
        self.divisors = weight.new_ones(weight.shape[1])  # that balancing has given the inputs
        self._batches: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, batch: int, x: Tensor, gradients: list[Tensor]) -> None:
        if not len(x):
            return
        x = x.bfloat16()
        sizes = torch.cat([lengths(dy) for dy in gradients], 1).norm(dim=1, keepdim=True)
        roots = (_above_zero(sizes) / _above_zero(lengths(x))).sqrt()
        self.squares += (narrowed(roots).square().T @ narrowed(x).square())[0]
        for moments, dy in zip(self.outputs.values(), gradients):
            moments.add(dy * (1 / roots).to(dy.dtype))
        self._batches[batch] = x.cpu(), roots

    def take(self, batch: int) -> tuple[Tensor, Tensor] | None:
        """The batch's float inputs, and the root of what each token counts. It forgets them."""
        if batch not in self._batches:
            return None
        x, roots = self._batches.pop(batch)
        return x.to(roots.device) / self.divisors, roots


def measure(
    block: Block, groups: Iterable[Readers], stream: list[Tensor], gradients: list[Tensor]
) -> None:
    """Runs the float block forward and back, and advances the stream."""
    groups = list(groups)
    seen: dict[Linear, tuple[Tensor, Tensor]] = {}

    def watch(linear: Linear, _: nn.Module, arguments: Any, y: Tensor) -> None:
        seen.setdefault(linear, (arguments[0].detach().flatten(0, -2), y))

    with ExitStack() as hooks:
        for linear in (each for group in groups for each in group.linears):
            hooks.enter_context(linear.module.register_forward_hook(partial(watch, linear)))
        for batch, gradient in enumerate(gradients):
            with torch.enable_grad():
                output = block(batch, stream[batch].detach().requires_grad_(), keeps_routes=True)
            stream[batch] = finite(output.detach()).cpu()
            ys = {linear: y for linear, (_, y) in seen.items() if y.requires_grad}
            if ys:
                found = torch.autograd.grad(
                    output, list(ys.values()), gradient.to(output), materialize_grads=True
                )
                dys = {linear: dy.flatten(0, -2) for linear, dy in zip(ys, found)}
            for group in groups:
                if all(each in ys for each in group.linears):
                    group.add(
                        batch, seen[group.linears[0]][0], [dys[each] for each in group.linears]
                    )
            seen.clear()
