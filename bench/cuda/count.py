"""Counts the instructions for each element in the main loops of a disassembly by nvdisasm.

The count is of the shortest way through a loop that does all of its divisions and stores. That is
the way of a dense tensor with ordinary values. An instruction under a predicate always counts.
"""

from __future__ import annotations

import math
import re
import subprocess
import sys
from collections.abc import Iterator

KERNEL = re.compile(r"(Map|Reduce)Kernel<.*?Path<([\w:]+), \S+Access\)0, \S+?(Common|Plain<.*?>)")
FORMULAS = {"Map": "forward", "Reduce": "LSQ backward"}
NEEDED = re.compile(r"FCHK|STG\S*\.128")


def kernels(text: str) -> Iterator[tuple[str, list[str], dict[str, int]]]:
    """Each one's name, its instructions, and the places of its labels."""
    for part in text.split("\n.text.")[1:]:
        code: list[str] = []
        labels = {}
        for line in part.splitlines():
            if found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*);", line):
                code.append(found[1])
            elif line.endswith(":"):
                labels[line[:-1]] = len(code)
        name = subprocess.check_output(["c++filt", part[: part.index(":")]], text=True)
        yield name, code, labels


def target(instruction: str, labels: dict[str, int]) -> int | None:
    found = re.search(r"BRA.*`\((\S+)\)", instruction)
    return labels[found[1]] if found else None


def per_element(code: list[str], labels: dict[str, int]) -> float:
    store = max(
        i
        for i, each in enumerate(code)
        if re.search(r"STG\S*\.128", each) and _in_loop(i, code, labels)
    )
    end = next(i for i in range(store, len(code)) if (target(code[i], labels) or math.inf) < store)
    begin = target(code[end], labels) or 0
    needed = [i for i in range(begin, end) if NEEDED.search(code[i])]
    shortest = dict.fromkeys(range(begin, end + 1), math.inf) | {begin: 1}
    for i in range(begin, end):
        jump = target(code[i], labels)
        ways = [] if code[i].startswith("BRA") and "," not in code[i] else [i + 1]
        if jump is not None and i < jump <= end and not any(i < k < jump for k in needed):
            ways.append(jump)
        for way in ways:
            shortest[way] = min(shortest[way], shortest[i] + 1)
    return shortest[end] / sum("FCHK" in code[i] for i in needed)


def _in_loop(place: int, code: list[str], labels: dict[str, int]) -> bool:
    return any((target(each, labels) or math.inf) < place for each in code[place:])


def variant_of(name: str) -> str:
    if "FormatKind)1" in name:
        return "small float"
    return "signs or offsets" if "true" in name else "integer"


def main() -> None:
    rows = []
    for name, code, labels in kernels(sys.stdin.read()):
        if (found := KERNEL.search(name)) and found[3] != "Common":
            count = per_element(code, labels)
            rows.append(
                f"{FORMULAS[found[1]]:14}{found[2]:17}{variant_of(found[3]):18}{count:5.1f}"
            )
    print("\n".join(sorted(rows)))


if __name__ == "__main__":
    main()
