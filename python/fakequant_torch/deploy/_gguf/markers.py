"""Stand-in weights that say where they came from, so that they can be found after a conversion.

Each unit of 32 neighbours has a number of its own in its first three values. The others follow from
that, so a unit that was scaled, split or turned is not taken for whole. The values are bfloat16s,
far larger than any real weight.
"""

from __future__ import annotations

from typing import Mapping

import torch
from torch import Tensor

from ...nn._layers import Layer
from .layout import Part

UNIT = 32
LONGEST_BLOCK = 256  # of any GGUF type
_DIGIT = 13  # bits in each value, under the fixed top of its exponent
_MASK = 2**_DIGIT - 1
_TOP = 0x5000
LEAST_MARKER = 2.0**33
_AT_ONCE = 2**18


def _units(numbers: Tensor) -> Tensor:
    digits = torch.stack([numbers >> _DIGIT * i & _MASK for i in range(3)], 1).short()
    places = torch.arange(UNIT, dtype=torch.int16, device="cpu")
    values = digits.sum(1, keepdim=True, dtype=torch.int16) + 37 * places
    values[:, :3], values[:, 3] = digits, 0
    return values.bitwise_and_(_MASK).add_(_TOP).view(torch.bfloat16)


def can_mark(layer: Layer) -> bool:
    return (
        layer.layout is not None and layer.rows().dim() == 2 and layer.rows().shape[1] % UNIT == 0
    )


class Markers:
    """Numbers the units of these weights, as their quantizers see them."""

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        self.layers, self.keys = layers, list(layers)
        counts = [0, *(layer.weight.numel() // UNIT for layer in layers.values())]
        self.firsts = torch.tensor(counts, device="cpu").cumsum(0)

    def weight(self, key: str) -> Tensor:
        layer, place = self.layers[key], self.keys.index(key)
        numbers = torch.arange(self.firsts[place], self.firsts[place + 1], device="cpu")
        return layer.from_rows(_units(numbers).view(layer.rows().shape))

    def find(self, values: Tensor) -> tuple[int, tuple[Part, ...]] | None:
        """The longest runs that stayed together in a converted tensor, and where each came from.
        None means that it is not just whole units, and rows of zeros that the converter added."""
        if values.dim() < 2 or values.shape[-1] % UNIT:
            return None
        found = [self._numbers(each) for each in values.view(-1, UNIT).split(_AT_ONCE)]
        if (numbers := torch.cat(found)).min() < -1 or numbers.max() < 0:
            return None
        owners = torch.bucketize(numbers, self.firsts, right=True) - 1
        within = torch.where(owners < 0, -1, numbers - self.firsts[owners])
        width = values.shape[-1] // UNIT
        for count in (width, LONGEST_BLOCK // UNIT, 1):
            if width % count == 0 and _are_runs(owners, within, count):
                break
        owners, runs = owners[::count], within[::count] // count
        places = {int(each): (owners == each).nonzero()[:, 0] for each in owners.unique()}
        parts = (Part(self.keys[i], at, runs[at]) for i, at in places.items() if i >= 0)
        return count * UNIT, tuple(parts)

    def _numbers(self, units: Tensor) -> Tensor:
        """-1 for a unit of zeros, and -2 for any other that is no marker."""
        digits = (units[:, :3].bfloat16().view(torch.int16).long() - _TOP) & _MASK
        numbers = digits[:, 0] | digits[:, 1] << _DIGIT | digits[:, 2] << 2 * _DIGIT
        is_whole = (_units(numbers) == units).all(1) & (numbers < self.firsts[-1])
        return torch.where(is_whole, numbers, -1 - units.any(1).long())


def _are_runs(owners: Tensor, within: Tensor, count: int) -> bool:
    owners, within = owners.view(-1, count), within.view(-1, count)
    in_order = within == within[:, :1] // count * count + torch.arange(count, device="cpu")
    return bool(((owners == owners[:, :1]) & (in_order | (owners < 0))).all())
