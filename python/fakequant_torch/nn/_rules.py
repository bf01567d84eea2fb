"""The JSON file of rules, which the C++ library's `io::load_rules` checks."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from ..functional import parse_scheme
from ..ops import ops
from ..scheme import Scheme
from ._methods import MakeQuantizer, method_of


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


def load_rules(path: str | os.PathLike[str]) -> dict[str, FileRule]:
    with open(path, "rb") as file:
        try:
            ops._check_rules(os.fsencode(path))
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        entries = json.load(file)["rules"]
    return {
        entry["match"]: FileRule(
            parse_scheme(entry["scheme"]) if "scheme" in entry else None,
            entry.get("method", ""),
            entry.get("start", ""),
        )
        for entry in entries
    }
