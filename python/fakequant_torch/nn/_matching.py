"""Which pattern counts for each weight and each activation."""

from __future__ import annotations

from fnmatch import filter as matching
from typing import Mapping, Sequence

from ._layers import Layer
from ._plan import unknown_layout
from ._sites import Site


def is_for_activations(pattern: str) -> bool:
    return pattern.endswith((".input", ".output"))


def _places(patterns: Sequence[str], names: list[list[str]]) -> dict[str, list[int]]:
    """For each pattern, where it matches one of the names."""
    index: dict[str, list[int]] = {}
    for place, own in enumerate(names):
        for name in own:
            index.setdefault(name, []).append(place)
    found = {}
    for pattern in patterns:
        matched = matching(index, pattern) if set(pattern) & set("*?[") else [pattern]
        found[pattern] = sorted({place for name in matched for place in index.get(name, ())})
    return found


def _first(
    rules: Mapping[str, object], places: dict[str, list[int]], names: list[str]
) -> dict[int, str]:
    """The first pattern for each place. Every rule must count for one."""
    first: dict[int, str] = {}
    for pattern, own in places.items():
        if not own:
            some = ", ".join(names[:3])
            whole = f"{pattern}.weight"
            hint = f". Did you mean {whole!r}?" if matching(dict.fromkeys(names), whole) else ""
            raise ValueError(f"the rule {pattern!r} matches no layer; the first are {some}{hint}")
        counting = [first.setdefault(place, pattern) for place in own]
        # A catch-all may find nothing left, and a hidden rule may agree with the one before it.
        if pattern != "*" and all(rules[each] != rules[pattern] for each in counting):
            raise ValueError(
                f"the rule {pattern!r} never counts, since an earlier one matches all that it "
                f"does, as {counting[0]!r} does {names[own[0]]}"
            )
    return first


def match_weights(
    rules: Mapping[str, object], weights: list[list[Layer]], by_layer: bool
) -> list[str | None]:
    names = [
        [each.path for each in tied if by_layer] + [each.key for each in tied] for tied in weights
    ]
    places = _places([each for each in rules if not is_for_activations(each)], names)
    first = _first(rules, places, [tied[0].name if by_layer else tied[0].key for tied in weights])
    for pattern, own in places.items():
        is_float = rules[pattern] is None or getattr(rules[pattern], "method", "") == "float"
        odd = [unknown_layout(weights[place]) for place in own]
        if not is_float and all(odd) and odd[0] is not None:
            raise ValueError(
                f"the rule {pattern!r} matches only weights whose layout is unknown, such as "
                f"{odd[0].key} of a {type(odd[0].module).__name__}"
            )
    return [first.get(place) for place in range(len(weights))]


def match_activations(
    rules: Mapping[str, object], of_layers: list[Site], others: list[Site]
) -> list[tuple[Site, str]]:
    """Only a pattern that matches no layer takes other modules, so "*.input" skips blocks."""
    sites = of_layers + others
    names = [[site.name, f"{site.path}.{site.attribute}"] for site in sites]
    places = _places([each for each in rules if is_for_activations(each)], names)
    for pattern, own in places.items():
        places[pattern] = [place for place in own if place < len(of_layers)] or own
    first = _first(rules, places, [site.name for site in sites])
    return [(sites[place], first[place]) for place in sorted(first)]
