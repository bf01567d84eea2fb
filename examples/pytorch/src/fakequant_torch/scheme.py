"""The C++ library's Scheme as plain Python values. The enumerations have its numbers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Sequence


class Symmetry(Enum):
    symmetric = 0
    affine = 1


class ScaleRule(Enum):
    fit = 0
    half_range = 1
    power_of_two = 2
    mx_floor = 3
    mx_ceil = 4
    mx_rceil = 5
    mx_even = 6
    nvfp4 = 7


class Rounding(Enum):
    half_even = 0
    half_away = 1
    half_up = 2
    floor = 3
    ceil = 4
    toward_zero = 5


class Convention(Enum):
    onnx = 0
    pytorch = 1


class FloatSpecials(Enum):
    none = 0
    ieee = 1
    fn = 2
    fnuz = 3


class GranularityKind(Enum):
    tensor = 0
    channel = 1
    token = 2
    group = 3
    block = 4


@dataclass(frozen=True)
class IntFormat:
    qmin: int
    qmax: int

    def encode(self) -> list[int]:
        return [0, self.qmin, self.qmax, 0]


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    specials: FloatSpecials = FloatSpecials.none

    def encode(self) -> list[int]:
        return [1, self.exponent_bits, self.mantissa_bits, self.specials.value]


qint4, quint4 = IntFormat(-8, 7), IntFormat(0, 15)
qint8, quint8 = IntFormat(-128, 127), IntFormat(0, 255)
float8_e4m3fn = FloatFormat(4, 3, FloatSpecials.fn)
float8_e5m2 = FloatFormat(5, 2, FloatSpecials.ieee)
float4_e2m1fn = FloatFormat(2, 1)


@dataclass(frozen=True)
class Granularity:
    kind: GranularityKind = GranularityKind.tensor
    axis: int = 0
    block: tuple[int, ...] = ()

    def grid_shape(self, shape: Sequence[int]) -> list[int]:
        """How many groups lie along each axis of a tensor: the shape of its parameters."""
        grid = [1] * len(shape) if self.kind.value <= GranularityKind.channel.value else list(shape)
        if self.kind is GranularityKind.channel:
            grid[self.axis] = shape[self.axis]
        if self.kind is GranularityKind.token:
            grid[-1] = 1
        for axis, size in enumerate(self.block, self.axis):
            grid[axis] = (shape[axis] + size - 1) // size
        return grid


def per_tensor() -> Granularity:
    return Granularity()


def per_channel(axis: int) -> Granularity:
    return Granularity(GranularityKind.channel, axis)


def per_token() -> Granularity:
    return Granularity(GranularityKind.token)


def per_group(axis: int, size: int) -> Granularity:
    return Granularity(GranularityKind.group, axis, (size,))


def per_block(extents: Sequence[int]) -> Granularity:
    return Granularity(GranularityKind.block, -len(extents), tuple(extents))


@dataclass(frozen=True)
class Scheme:
    format: IntFormat | FloatFormat
    granularity: Granularity = Granularity()
    symmetry: Symmetry = Symmetry.symmetric
    scale_rule: ScaleRule = ScaleRule.fit
    rounding: Rounding = Rounding.half_even
    convention: Convention = Convention.onnx

    def encode(self) -> list[int]:
        """The scheme as an op takes it, and as a traced graph holds it."""
        groups = self.granularity
        settings = self.symmetry, self.scale_rule, self.rounding, self.convention, groups.kind
        return [*self.format.encode(), *(s.value for s in settings), groups.axis, *groups.block]


def mx(element: IntFormat | FloatFormat, rule: ScaleRule = ScaleRule.mx_floor) -> Scheme:
    """OCP microscaling: a power-of-two scale for every 32 along the last axis."""
    return Scheme(element, per_group(-1, 32), scale_rule=rule)


def nvfp4() -> Scheme:
    """E2M1 elements, an E4M3 scale for every 16 along the last axis, and one for the tensor."""
    return Scheme(
        float4_e2m1fn, per_group(-1, 16), scale_rule=ScaleRule.nvfp4, convention=Convention.pytorch
    )


def decode_granularity(code: Sequence[int]) -> Granularity:
    kind, axis, *block = code[8:]
    return Granularity(GranularityKind(kind), axis, tuple(block))
