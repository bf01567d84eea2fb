"""Scaling a block's inner channels so that its weights round better, with no change of output."""

from __future__ import annotations

from typing import Mapping

import torch
from torch import Tensor

from ._block import Linear
from ._statistics import Readers
from ._wiring import Scaling

# A column that is c times as large has errors that cost 1 / c^2 as much, and adds c^2 as much to
# the squares that set its groups' scales. That makes c the fourth root of their ratio, but a scale
# follows its group's peak, and so the sixth root does better.
_ROOT = 6


def _factors(scaling: Scaling, groups: Mapping[Linear, Readers]) -> Tensor:
    device = scaling.rows.device
    sums = torch.zeros(2, len(scaling.channels), device=device)
    readers = [each for each in scaling.readers if each in groups]
    for linear in readers:
        squares = groups[linear].outputs[linear].squares @ linear.weight.square()
        inputs = groups[linear].squares
        sums += torch.stack([(inputs / inputs.mean()).nan_to_num() * squares.mean(), squares])
    by_channel = sums[:, scaling.channels.argsort(stable=True)]
    sums = by_channel.view(2, int(scaling.channels.max()) + 1, -1).sum(2)
    damping = min((groups[each].outputs[each].damping() for each in readers), default=1)
    cost, size = sums + damping * sums.mean(1, keepdim=True)
    logarithms = (cost / size).log() / _ROOT
    return (logarithms - logarithms.mean()).nan_to_num(0, 0, 0).exp()


def balance(scaling: Scaling, groups: Mapping[Linear, Readers], source: Linear | None) -> None:
    """Enlarges the columns whose errors cost most, and shrinks the channels that they read."""
    scaling.apply(factors := _factors(scaling, groups))
    for group in {groups[each] for each in scaling.readers if each in groups}:
        group.divisors *= factors[scaling.channels]
    if source is not None and source in groups:
        whole = torch.cat([factors.new_ones(len(source.weight) - len(factors)), factors])
        groups[source].outputs[source].scale(whole)
