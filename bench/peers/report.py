"""Turns the raw figures into the table of performance.md, its chart and the README's headline."""

from __future__ import annotations

import argparse
import sys
import textwrap
from pathlib import Path
from statistics import median
from typing import Iterable

from chart import chart
from standings import AHEAD, CLEAR, LOST, Standing, Standings, figure, read


def paragraph(words: str, indent: str = "") -> str:
    return textwrap.fill(
        words, 104, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def lead(row: Standing) -> str:
    return figure(row.closest.lead.median) + ("" if row.verdict == "ahead" else f" ({row.verdict})")


def table(standings: Standings) -> str:
    """Each library's time at 4 MiB, and the lead at every size."""
    peers = list(standings.versions)
    lines = [["Kernel", "fakequant", *peers, *(f"Lead, {size}" for size in standings.sizes)]]
    lines.append(["---", *["---:"] * (len(lines[0]) - 1)])
    for name, row in standings.sizes["4 MiB"].items():
        times = {peer: figure(cell.theirs.median) for peer, cell in row.cells.items()}
        times[row.closest.peer] = f"**{times[row.closest.peer]}**"
        leads = [lead(rows[name]) for rows in standings.sizes.values()]
        ours = figure(row.closest.ours.median)
        lines.append([row.label, ours, *(times.get(peer, "-") for peer in peers), *leads])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def clear_leads(rows: Iterable[Standing]) -> int:
    return sum(row.closest.lead.median >= CLEAR for row in rows)


def noise(standings: Standings) -> str:
    rows = [row for named in standings.sizes.values() for row in named.values()]
    spreads = [row.closest.lead.spread for row in rows]
    return (
        f"The middle half of a lead's repeats span {median(spreads):.0%} of it in the median row,"
        f" and {max(spreads):.0%} in the worst."
    )


def tables(standings: Standings) -> str:
    versions = ", ".join(f"{peer} {version}" for peer, version in standings.versions.items())
    setting = (
        f"The processor is {standings.processor}, and fakequant runs its"
        f" `{standings.instruction_set}` kernels. The peers are {versions}. A row is lost if its"
        f" lead is under {LOST}, and otherwise level if it is under {AHEAD}. {noise(standings)}"
    )
    return f"{table(standings)}\n\n{paragraph(setting)}"


def headline(standings: Standings) -> str:
    rows = standings.sizes["4 MiB"]
    forward = rows["forward/half_even"].closest
    counts = [f"{clear_leads(each.values())} at {size}" for size, each in standings.sizes.items()]
    return paragraph(
        f"On {standings.processor}, the forward of 4 MiB takes {figure(forward.ours.median)} times"
        f" as long as a copy. Of [{len(rows)} kernels](docs/performance.md), the number that are at"
        f" least {CLEAR} times as fast as the best of {len(standings.versions)} other libraries is"
        f" {', '.join(counts[:-1])} and {counts[-1]}.",
        indent="  ",
    )


def rewrite(page: Path, marker: str, between: str) -> bool:
    """Returns whether the page has the markers."""
    begin, end = f"<!-- {marker}:begin -->", f"<!-- {marker}:end -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    _, found, after = rest.partition(end)
    if found:
        page.write_text(f"{before}{begin}{between}{end}{after}", encoding="utf-8")
    return bool(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", type=Path)
    parser.add_argument("figures", type=Path, nargs="+")
    arguments = parser.parse_args()
    docs, standings = arguments.docs.resolve(), read(arguments.figures)
    markdown, summary = tables(standings), headline(standings)
    print(markdown, summary, sep="\n\n")
    if not rewrite(docs / "performance.md", "peers", f"\n\n{markdown}\n\n"):
        sys.exit(f"{docs}/performance.md lacks <!-- peers:begin --> or <!-- peers:end -->.")
    (docs / "images").mkdir(exist_ok=True)
    (docs / "images" / "peers.svg").write_text(chart(standings), encoding="utf-8")
    readme = docs.parent / "README.md"
    if not (readme.is_file() and rewrite(readme, "speed", f"\n{summary}\n  ")):
        print(
            f"No headline was written: no {readme} has <!-- speed:begin --> and <!-- speed:end -->."
        )


if __name__ == "__main__":
    main()
