"""The JSON file of rules that the C++ library's `io::load_rules` reads."""

from __future__ import annotations

import json
from os import PathLike
from typing import Any, NamedTuple

from ..functional import parse_scheme
from ..scheme import Scheme
from ._methods import MakeQuantizer, method_of

MAX_BYTES = 2**20
KEYS = ("match", "scheme", "method", "start")


class Pairs(tuple):
    """A JSON object, with any key that it has twice."""


KINDS = {Pairs: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}


def kind_of(value: Any) -> str:
    return "empty text" if value == "" else KINDS.get(type(value), "a number")


class FileRule(NamedTuple):
    scheme: Scheme | None
    method: str
    start: str

    def resolve(self, default: Scheme | str | None) -> tuple[Scheme | str, MakeQuantizer] | None:
        """The same as a rule of `prepare`, for a weight that would have the default."""
        scheme = self.scheme or default
        method = self.method or ("dynamic" if scheme else "float")
        make = method_of(method, self.start)
        if make is None:
            return None
        if scheme is None:
            raise ValueError("the layer has no scheme, so the rule must give one")
        return scheme, make


def fields(pairs: Pairs, where: str, keys: tuple[str, ...]) -> dict[str, Any]:
    """The first of the keys must be there."""
    found = {}
    for key, value in pairs:
        if key not in keys:
            takes = ", ".join(keys)
            raise ValueError(f"{where} has the unknown key {json.dumps(key)}; it takes {takes}")
        if key in found:
            raise ValueError(f'{where} has "{key}" twice')
        found[key] = value
    if keys[0] not in found:
        raise ValueError(f'{where} has no "{keys[0]}"')
    return found


def parse_rule(entry: Any, where: str) -> tuple[str, FileRule]:
    if not isinstance(entry, Pairs):
        raise ValueError(f"{where} must be an object, got {kind_of(entry)}")
    rule = fields(entry, where, KEYS)
    for key, value in rule.items():
        if kind_of(value) != "text":
            raise ValueError(f'"{key}" of {where} must be text, got {kind_of(value)}')
    method, start = rule.get("method", ""), rule.get("start", "")
    try:
        method_of(method or "lsq", start)
        scheme = parse_scheme(rule["scheme"]) if "scheme" in rule else None
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"the rule {rule['match']!r}: {error}") from None
    return rule["match"], FileRule(scheme, method, start)


def parse_rules(data: bytes) -> dict[str, FileRule]:
    if len(data) > MAX_BYTES:
        raise ValueError("the file is over the limit of 1 MiB")
    try:
        root = json.loads(data.decode("utf-8-sig"), object_pairs_hook=Pairs)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON in UTF-8: {error}") from None
    if not isinstance(root, Pairs):
        raise ValueError(f'the file must be an object with "rules", got {kind_of(root)}')
    entries = fields(root, "the file", ("rules",))["rules"]
    if not isinstance(entries, list):
        raise ValueError(f'"rules" must be a list, got {kind_of(entries)}')
    rules = {}
    for number, entry in enumerate(entries, 1):
        pattern, rule = parse_rule(entry, f"rule {number}")
        if pattern in rules:
            raise ValueError(f"the rule {pattern!r}: its pattern is there twice")
        rules[pattern] = rule
    return rules


def load_rules(path: str | PathLike[str]) -> dict[str, FileRule]:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        return parse_rules(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
