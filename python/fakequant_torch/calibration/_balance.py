"""Scaling a Llama's inner channels so that its weights round better, with no change of output."""

from __future__ import annotations

from typing import Mapping

import torch
from torch import Tensor, nn

from ..nn._layers import Layer
from ._blocks import scheme_of
from ._curvature import Curvature, has_own_rows
from ._llama import READERS, is_llama_block


@torch.no_grad()
def balance(block: nn.Module, layers: list[Layer], curvatures: Mapping[str, Curvature]) -> None:
    """Enlarges the columns whose errors cost most, and shrinks the channels that they read."""
    by_rows = all(has_own_rows(scheme_of(layer), layer.weight) for layer in layers)
    if not (is_llama_block(block) and by_rows):
        return
    weights = {layer.name: layer.weight for layer in layers}
    for source, readers in READERS.items():
        if not weights.keys() >= set(readers):
            continue
        makers = list(block.get_submodule(source).parameters())
        # Under grouped-query attention, several heads read each value.
        shape = -1, weights[readers[0]].shape[1] // len(makers[0]), block.self_attn.head_dim
        channel = torch.arange(len(makers[0]), device=makers[0].device)
        if shape[1] > 1:
            channel = channel.view(-1, 1, shape[2]).expand(shape).flatten()
        factors = _factors([(weights[name], curvatures[name]) for name in readers], channel)
        for name in readers:
            weights[name] *= factors[channel]
            curvatures[name].divide_inputs(factors[channel])
        for parameter in makers:
            parameter /= factors.view(-1, *[1] * (parameter.dim() - 1))
        if source in curvatures:
            curvatures[source].divide_outputs(factors)


def _factors(readers: list[tuple[Tensor, Curvature]], channel: Tensor) -> Tensor:
    """A column that is c times as large has errors that cost 1 / c^2 as much, and adds c^2 as much
    to the squares that set its groups' steps. That makes c the fourth root of their ratio, but a
    step follows its group's peak, and so the sixth root does better."""
    sums = channel.new_zeros(2, int(channel.max()) + 1, dtype=torch.float64)
    for weight, curvature in readers:
        squares = curvature.outputs.importance() @ weight.double().square()
        inputs = curvature.squares
        sums.index_add_(1, channel, torch.stack([inputs / inputs.mean() * squares.mean(), squares]))
    cost, size = sums + 0.01 * sums.mean(1, keepdim=True)
    logarithms = (cost / size).log() / 6
    return (logarithms - logarithms.mean()).nan_to_num(0, 0, 0).exp().float()
