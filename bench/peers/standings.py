"""Reads the raw figures, and finds how each row stands."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rows import ROWS
from timing import SIZES, Ratio, ratio

# A row is lost if a peer takes under LOST times our time, and level if one takes under AHEAD.
LOST, AHEAD = 0.95, 1.15
CLEAR = 1.3  # the lead that we aim at


class Cell(NamedTuple):
    """A peer's fastest way to do a row, and fakequant in the same process."""

    peer: str
    theirs: Ratio  # in copies
    ours: Ratio  # in copies
    lead: Ratio  # their time over ours


class Standing(NamedTuple):
    label: str
    cells: dict[str, Cell]

    @property
    def closest(self) -> Cell:
        return min(self.cells.values(), key=lambda cell: cell.lead.median)

    @property
    def verdict(self) -> str:
        lead = self.closest.lead.median
        return "lost" if lead < LOST else "level" if lead < AHEAD else "ahead"


class Standings(NamedTuple):
    processor: str
    instruction_set: str
    versions: dict[str, str]
    sizes: dict[str, dict[str, Standing]]


def cell(peer: str, seconds: dict[str, Any]) -> Cell:
    """Ways that fell far behind have fewer repeats, and are left out."""
    copy, ours = seconds["copy"], seconds["fakequant"]
    theirs = min((way for way in seconds["ways"].values() if len(way) == len(ours)), key=median)
    return Cell(peer, ratio(theirs, copy), ratio(ours, copy), ratio(theirs, ours))


def standing(records: list[Any], size: str, row: str) -> Standing:
    timed = {record["peer"]: record["seconds"][size].get(row) for record in records}
    cells = {peer: cell(peer, seconds) for peer, seconds in timed.items() if seconds}
    if not cells:
        sys.exit(f"No peer has a figure for {size}/{row}.")
    return Standing(ROWS[row].label, cells)


def read(paths: list[Path]) -> Standings:
    records = [json.loads(path.read_text()) for path in paths]
    (processor, instruction_set), *others = {
        (r["processor"], r["instruction_set"]) for r in records
    }
    if others:
        sys.exit("The figures were taken on different processors.")
    versions = {record["peer"]: record["version"].split("+")[0] for record in records}
    sizes = {
        re.sub(r"(\d+)", r"\1 ", size): {row: standing(records, size, row) for row in ROWS}
        for size in SIZES
    }
    return Standings(processor, instruction_set, versions, sizes)


def figure(value: float) -> str:
    return f"{value:.{2 if value < 2 else 1 if value < 10 else 0}f}"
