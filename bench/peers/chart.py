"""Draws each row beside its closest peer, with a panel for each size."""

from __future__ import annotations

import math
from html import escape

from standings import Standing, Standings, figure

LEFT, PANEL, BARS, TOP, PITCH = 210, 340, 200, 104, 30
OURS, THEIRS, WARNING = "#1f6feb", "#b8bfc7", "#cf222e"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str, words: str, style: str = "") -> str:
    """A bar that is too long for its panel is cut, and ends in a point."""
    end, gap = ("l8 5.5l-8 5.5", 13) if length > BARS else ("v11", 5)
    length = min(length, BARS)
    box = f'<path d="M{x} {y}h{length:.1f}{end}H{x}z" fill="{colour}"/>'
    return box + text(x + length + gap, y + 10, words, f'font-size="11" {style}')


def picture(width: int, height: int, parts: list[str]) -> str:
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="12" fill="#1f2328">'
    )
    paper = f'<rect width="{width}" height="{height}" fill="white"/>'
    return "\n".join([start, paper, *parts, "</svg>\n"])


def panel(left: float, size: str, rows: list[Standing], bottom: float) -> list[str]:
    # The axis follows our own times, so that a few slow peers do not squeeze the close rows.
    longest = math.ceil(1.5 * max(row.closest.ours.median for row in rows))
    unit = BARS / longest
    parts = [text(left, TOP - 14, size, 'font-size="14" font-weight="bold"')]
    for tick in range(0, longest + 1, math.ceil(longest / 8)):
        x = left + tick * unit
        parts.append(f'<path d="M{x:.1f} {TOP - 6}V{bottom}" stroke="#e6e9ec"/>')
        parts.append(text(x, bottom + 16, str(tick), 'text-anchor="middle"'))
    for index, row in enumerate(rows):
        y, cell = TOP + PITCH * index, row.closest
        ours, theirs = cell.ours.median, cell.theirs.median
        words, style = figure(ours), ""
        if row.verdict != "ahead":
            words, style = f"{words} ({row.verdict})", f'fill="{WARNING}"'
        parts.append(bar(left, y, ours * unit, OURS, words, style))
        parts.append(bar(left, y + 12, theirs * unit, THEIRS, f"{figure(theirs)} {cell.peer}"))
    return parts


def chart(standings: Standings) -> str:
    labels = [row.label for row in next(iter(standings.sizes.values())).values()]
    width, bottom = LEFT + PANEL * len(standings.sizes), TOP + PITCH * len(labels)
    parts = [
        text(
            16,
            28,
            "Time as a multiple of a copy (shorter is faster; pointed bars are cut)",
            'font-size="16"',
        ),
        text(16, 52, f"float32, one thread, {standings.processor}"),
        bar(width - 340, 18, 22, OURS, f"fakequant ({standings.instruction_set})"),
        bar(width - 340, 40, 22, THEIRS, "closest peer, in the same process"),
    ]
    for index, label in enumerate(labels):
        parts.append(text(LEFT - 10, TOP + PITCH * index + 16, label, 'text-anchor="end"'))
    for index, (size, rows) in enumerate(standings.sizes.items()):
        parts += panel(LEFT + PANEL * index, size, list(rows.values()), bottom)
    return picture(width, bottom + 30, parts)
