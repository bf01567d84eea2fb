"""Turns the raw figures into the tables of performance.md, its chart and the README's headline."""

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


def table(rows: list[Standing], peers: list[str]) -> str:
    lines = [["Kernel", "fakequant", *peers, "Closest peer / fakequant"]]
    lines.append(["---", *["---:"] * (len(peers) + 2)])
    for row in rows:
        times = {peer: figure(cell.theirs.median) for peer, cell in row.cells.items()}
        times[row.closest.peer] = f"**{times[row.closest.peer]}**"
        low, middle, high = map(figure, row.closest.lead)
        lead = f"{middle} ({low} to {high})" + (
            "" if row.verdict == "ahead" else f", {row.verdict}"
        )
        ours = figure(row.closest.ours.median)
        lines.append([row.label, ours, *(times.get(peer, "-") for peer in peers), lead])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def clear_leads(rows: Iterable[Standing]) -> int:
    return sum(row.closest.lead.median >= CLEAR for row in rows)


def verdicts(rows: list[Standing]) -> str:
    sentences = [f"{clear_leads(rows)} of the {len(rows)} rows lead by {CLEAR} or more."]
    for verdict in ("lost", "level"):
        names = [f"{row.label} ({row.closest.peer})" for row in rows if row.verdict == verdict]
        listed = f"Rows {verdict}: {'; '.join(names)}."
        sentences.append(listed if names else f"No row is {verdict}.")
    return " ".join(sentences)


def noise(rows: list[Standing]) -> str:
    cells = [cell for row in rows for cell in row.cells.values()]
    spreads = [ratio.spread for cell in cells for ratio in (cell.ours, cell.theirs)]
    copies = [cell.copy_seconds * 1e6 for cell in cells]
    return (
        f"The middle half of a cell's repeats span {median(spreads):.0%} of its figure in the"
        f" median cell, and {max(spreads):.0%} in the worst. A copy took {median(copies):,.0f} µs"
        f" ({min(copies):,.0f} to {max(copies):,.0f} over the cells)."
    )


def tables(standings: Standings) -> str:
    versions = ", ".join(f"{peer} {version}" for peer, version in standings.versions.items())
    parts = [
        paragraph(
            f"The processor is {standings.processor}, and fakequant runs its"
            f" `{standings.instruction_set}` kernels. The peers are {versions}. A row is lost if"
            f" its ratio is under {LOST}, and otherwise level if it is under {AHEAD}."
        )
    ]
    for size, named in standings.sizes.items():
        rows = list(named.values())
        parts += [f"### {size}", table(rows, list(standings.versions))]
        parts += [paragraph(verdicts(rows)), paragraph(noise(rows))]
    return "\n\n".join(parts)


def headline(standings: Standings) -> str:
    rows = standings.sizes["4 MiB"]
    forward = rows["forward/half_even"].closest
    counts = [f"{clear_leads(each.values())} at {size}" for size, each in standings.sizes.items()]
    return paragraph(
        f"On {standings.processor}, the forward of 4 MiB takes {figure(forward.ours.median)} times"
        f" as long as a copy. Of [{len(rows)} kernels](docs/performance.md), so many are at least"
        f" {CLEAR} times as fast as the best of {len(standings.versions)} other libraries:"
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
