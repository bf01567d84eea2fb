"""The scheme for a weight whose rows the wanted scheme's blocks do not divide."""

from __future__ import annotations

from dataclasses import replace

from ..functional import parse_scheme
from ..ops import ops
from ..scheme import GranularityKind, IntFormat, Scheme, per_group

# As llama-quantize has them. Each has blocks of 32, and more bits than the type that it replaces.
GGUF_FALLBACKS = {
    "TQ2_0": "Q4_0",
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "IQ4_XS": "IQ4_NL",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
LEAST_GROUP = 16


def gguf_type(scheme: Scheme) -> str | None:
    try:
        return str(ops._gguf_type(scheme.encode()))
    except RuntimeError:
        return None


def block_size(scheme: Scheme) -> int:
    """How many neighbours along a row are stored together."""
    groups = scheme.granularity
    if groups.kind is not GranularityKind.group or groups.axis != -1:
        return 1
    return groups.block[0] * (scheme.nested.groups if scheme.nested else 1)


def next_scheme(scheme: Scheme) -> Scheme | None:
    """One with smaller blocks and no fewer bits, if there is one."""
    if name := gguf_type(scheme):
        if name not in GGUF_FALLBACKS:
            return None
        wider = parse_scheme(f"gguf:{GGUF_FALLBACKS[name]}")
        return replace(wider, rounding=scheme.rounding, convention=scheme.convention)
    size = scheme.granularity.block[0]
    has_own_groups = not isinstance(scheme.format, IntFormat) or scheme.scale_rule.name[:3] == "mx_"
    if has_own_groups or size % 2 or size // 2 < LEAST_GROUP:
        return None
    return replace(scheme, granularity=per_group(-1, size // 2))


def scheme_for_rows(scheme: Scheme, length: int) -> Scheme | None:
    """The scheme itself or its first fallback that fits; or None, to leave the weight float."""
    if length % block_size(scheme) == 0:
        return scheme
    fallback = next_scheme(scheme)
    return None if fallback is None else scheme_for_rows(fallback, length)
