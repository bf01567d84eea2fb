"""Turns the raw figures into the table of performance.md and the chart beside it."""

from __future__ import annotations

import argparse
import json
import math
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rows import ROWS, X

BEGIN, END = "<!-- peers:begin -->", "<!-- peers:end -->"
LEGEND = "The fastest is bold, a dash was not timed, and a step is a forward and a backward."
WIDTH, LEFT, RIGHT, TOP, PITCH = 860, 220, 130, 76, 30
OURS, THEIRS = "#1f6feb", "#b8bfc7"


class Column(NamedTuple):
    name: str
    version: str
    times: dict[str, float]
    copy_seconds: float


def read_ours(path: Path) -> Column:
    record = json.loads(path.read_text())
    timed = {run["name"].split("/iterations:")[0]: run for run in record["benchmarks"]}
    if missing := [row for row in ROWS if f"4MiB/{row}" not in timed]:
        sys.exit(f"{path} has no figure for {', '.join(missing)}.")
    times = {row: timed[f"4MiB/{row}"]["x_copy"] for row in ROWS}
    copy = median(timed[f"4MiB/{row}"]["ns_each"] / times[row] for row in ROWS) * X.size / 1e9
    return Column("fakequant", f"on {record['context']['instruction_set']}", times, copy)


def read_peer(path: Path) -> Column:
    """Keeps the peer's fastest way of doing each row."""
    record = json.loads(path.read_text())
    slowest_first = sorted(record["results"], key=lambda result: -result["x_copy"])
    times = {result["row"]: result["x_copy"] for result in slowest_first}
    copy = median(result["copy_seconds"] for result in slowest_first)
    return Column(record["peer"], record["version"].split("+")[0], times, copy)


def fastest(row: str, peers: list[Column]) -> tuple[float, str]:
    return min((peer.times[row], peer.name) for peer in peers if row in peer.times)


def figure(value: float) -> str:
    return f"{value:.{2 if value < 1 else 1 if value < 10 else 0}f}"


def table(ours: Column, peers: list[Column]) -> str:
    columns = [ours, *peers]
    cells = [["Kernel", *(column.name for column in columns), "Fastest peer / fakequant"]]
    cells.append(["---", *["---:"] * (len(columns) + 1)])
    lost = []
    for name, row in ROWS.items():
        theirs, rival = fastest(name, peers)
        best = min(theirs, ours.times[name])
        line = [row.label]
        for time in (column.times.get(name) for column in columns):
            text = "-" if time is None else figure(time)
            line.append(f"**{text}**" if time == best else text)
        cells.append([*line, figure(theirs / ours.times[name])])
        if theirs < ours.times[name]:
            lost.append(f"{row.label} (to {rival})")
    versions = ", ".join(f"{c.name} {c.version} ({c.copy_seconds * 1e6:.0f} µs)" for c in columns)
    verdict = f"Rows lost: {'; '.join(lost)}." if lost else "No row is lost."
    lines = [f"| {' | '.join(line)} |" for line in cells]
    return "\n".join(
        [*lines, "", verdict, LEGEND, f"Versions, with each one's memcpy: {versions}."]
    )


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{words}</text>'


def bar(x: float, y: float, length: float, colour: str, words: str) -> str:
    box = f'<rect x="{x}" y="{y}" width="{length:.1f}" height="11" fill="{colour}"/>'
    return box + text(x + length + 5, y + 10, words, 'font-size="11"')


def chart(ours: Column, peers: list[Column]) -> str:
    rivals = {name: fastest(name, peers) for name in ROWS}
    longest = max(max(ours.times[name], rivals[name][0]) for name in ROWS)
    unit, bottom = (WIDTH - LEFT - RIGHT) / longest, TOP + PITCH * len(ROWS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}"'
        ' font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 28, "Time as a multiple of memcpy (shorter is faster)", 'font-size="16"'),
        text(16, 54, "4 MiB of float32, one thread"),
        bar(LEFT, 44, 22, OURS, ours.name),
        bar(LEFT + 110, 44, 22, THEIRS, "fastest peer"),
    ]
    for tick in range(0, int(longest) + 1, math.ceil(longest / 10)):
        x = LEFT + tick * unit
        parts.append(f'<path d="M{x:.1f} {TOP - 6}V{bottom}" stroke="#e6e9ec"/>')
        parts.append(text(x, bottom + 16, str(tick), 'text-anchor="middle"'))
    for index, (name, row) in enumerate(ROWS.items()):
        y, (theirs, rival) = TOP + PITCH * index, rivals[name]
        parts.append(text(LEFT - 10, y + 16, row.label, 'text-anchor="end"'))
        parts.append(bar(LEFT, y, ours.times[name] * unit, OURS, figure(ours.times[name])))
        parts.append(bar(LEFT, y + 12, theirs * unit, THEIRS, f"{figure(theirs)} {rival}"))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", type=Path)
    parser.add_argument("ours", type=Path)
    parser.add_argument("peers", type=Path, nargs="+")
    arguments = parser.parse_args()
    ours, peers = read_ours(arguments.ours), [read_peer(path) for path in arguments.peers]
    markdown = table(ours, peers)
    print(markdown)
    page = arguments.docs / "performance.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{page} needs the lines {BEGIN} and {END}.")
    page.write_text(f"{before}{BEGIN}\n\n{markdown}\n\n{END}{after}", encoding="utf-8")
    (arguments.docs / "images").mkdir(exist_ok=True)
    (arguments.docs / "images" / "peers.svg").write_text(chart(ours, peers))


if __name__ == "__main__":
    main()
