"""The C++ library's Scheme as plain Python values. The enumerations have its numbers."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from enum import Enum
from typing import Sequence

# As in scheme_code.hpp, which describes the list that `Scheme.encode` makes.
_UNSET = -(2**40)
_SETTINGS = 19


class Symmetry(Enum):
    symmetric = 0
    affine = 1
    offset = 2


class ScaleRule(Enum):
    fit = 0
    half_range = 1
    power_of_two = 2
    mx_floor = 3
    mx_ceil = 4
    mx_rceil = 5
    mx_even = 6
    nvfp4 = 7
    peak = 8
    search = 9
    mean_abs = 10


class ScaleType(Enum):
    half = 0
    bfloat16 = 1
    e4m3 = 2
    e8m0 = 3


class Rounding(Enum):
    half_even = 0
    half_away = 1
    half_up = 2
    floor = 3
    ceil = 4
    toward_zero = 5
    stochastic = 6


class Convention(Enum):
    onnx = 0
    pytorch = 1
    pytorch_float_zero_point = 2
    megengine = 3
    megengine_lsq = 4
    megengine_tqt = 5
    mqbench_dsq = 6
    paddle = 7
    tensorflow = 8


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
    bias: int | None = None  # by default the usual one

    def encode(self) -> list[int]:
        return [1, self.exponent_bits, self.mantissa_bits, self.specials.value]


@dataclass(frozen=True)
class Codebook:
    """From 2 to 256 rising levels, which are rounded to float32."""

    levels: tuple[float, ...]

    def encode(self) -> list[int]:
        return [2, 0, len(self.levels) - 1, 0]


@dataclass(frozen=True)
class NestedScales:
    """Each scale is one of the codes times an outer scale, which so many groups share."""

    groups: int
    codes: IntFormat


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


def _bits(value: float) -> int:
    return int(struct.unpack("I", struct.pack("f", value))[0])


def _float(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("I", bits))[0])


@dataclass(frozen=True)
class Scheme:
    format: IntFormat | FloatFormat | Codebook
    granularity: Granularity = field(default_factory=Granularity)
    symmetry: Symmetry = Symmetry.symmetric
    scale_rule: ScaleRule = ScaleRule.fit
    rounding: Rounding = Rounding.half_even
    convention: Convention = Convention.onnx
    least_scale: float | None = None
    scale_type: ScaleType | None = None
    signed_scales: bool = False
    nested: NestedScales | None = None
    tensor_scale: float | None = None
    # It is made once, since torch.compile cannot trace a float's bits, and a call must be quick.
    _code: tuple[int, ...] = field(default=(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        nested, groups = self.nested, self.granularity
        choices = self.symmetry, self.scale_rule, self.rounding, self.convention
        numbers = [
            *self.format.encode(),
            *(each.value for each in choices),
            self.format.bias if isinstance(self.format, FloatFormat) else None,
            None if self.least_scale is None else _bits(self.least_scale),
            None if self.scale_type is None else self.scale_type.value,
            int(self.signed_scales),
            *([nested.groups, nested.codes.qmin, nested.codes.qmax] if nested else [None] * 3),
            None if self.tensor_scale is None else _bits(self.tensor_scale),
            *(groups.kind.value, groups.axis, len(groups.block), *groups.block),
            *(map(_bits, self.format.levels) if isinstance(self.format, Codebook) else ()),
        ]
        code = (_UNSET if number is None else number for number in numbers)
        object.__setattr__(self, "_code", tuple(code))

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle's list of numbers may be that of another version."""
        vars(self).update(state)
        self.__post_init__()

    def encode(self) -> list[int]:
        """The scheme as an op takes it, and as a traced graph holds it."""
        return list(self._code)


def _checked(scheme: Scheme) -> Scheme:
    """Text and formats have an `encode` too, whose result an op could not explain."""
    if not isinstance(scheme, Scheme):
        raise TypeError(
            f'the scheme must be a Scheme, got {scheme!r}; call parse_scheme("int4") on text, '
            "or Scheme(qint4) on a format"
        )
    return scheme


def _encoded(scheme: Scheme) -> list[int]:
    return _checked(scheme).encode()


def mx(element: IntFormat | FloatFormat, rule: ScaleRule = ScaleRule.mx_floor) -> Scheme:
    """OCP microscaling: a power-of-two scale for every 32 along the last axis."""
    return Scheme(element, per_group(-1, 32), scale_rule=rule)


def nvfp4() -> Scheme:
    """E2M1 elements, an E4M3 scale for every 16 along the last axis, and one for the tensor."""
    return Scheme(
        float4_e2m1fn, per_group(-1, 16), scale_rule=ScaleRule.nvfp4, convention=Convention.pytorch
    )


def decode_granularity(code: Sequence[int]) -> Granularity:
    kind, axis, extents = code[_SETTINGS - 3 : _SETTINGS]
    block = code[_SETTINGS : _SETTINGS + extents]
    if GranularityKind(kind) is GranularityKind.block:
        return per_block(block)
    return Granularity(GranularityKind(kind), axis, tuple(block))


def _decode_scheme(code: Sequence[int]) -> Scheme:
    """The scheme of a list that the C++ library made."""
    kind, first, second, specials, symmetry, rule, rounding, convention = code[:8]
    bias, least, scale_type, signed, groups, _, _, tensor_scale = (
        None if number == _UNSET else number for number in code[8:16]
    )
    formats: list[IntFormat | FloatFormat | Codebook] = [
        IntFormat(first, second),
        FloatFormat(first, second, FloatSpecials(specials), bias),
        Codebook(tuple(map(_float, code[_SETTINGS + code[_SETTINGS - 1] :]))),
    ]
    return Scheme(
        formats[kind],
        decode_granularity(code),
        Symmetry(symmetry),
        ScaleRule(rule),
        Rounding(rounding),
        Convention(convention),
        least_scale=None if least is None else _float(least),
        scale_type=None if scale_type is None else ScaleType(scale_type),
        signed_scales=bool(signed),
        nested=None if groups is None else NestedScales(groups, IntFormat(*code[13:15])),
        tensor_scale=None if tensor_scale is None else _float(tensor_scale),
    )
