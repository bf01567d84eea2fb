"""Draws the table of KL divergences in docs/language-models.md, as docs/images/divergence.svg."""

from __future__ import annotations

from pathlib import Path

from chart import BARS, OURS, THEIRS, bar, picture, text

DOCS = Path(__file__).resolve().parents[2] / "docs"
LEFT, PANEL, TOP, PITCH = 330, 310, 70, 22


def read_table(page: str) -> tuple[list[str], list[list[str]]]:
    """The names of the texts, and the rows: a type, a maker, a size, and a figure for each text."""
    lines = page[page.index("| Type | Made by |") :].split("\n\n")[0].splitlines()
    header, _, *rows = (
        [cell.strip(" *").replace("`", "") for cell in line.split("|")[1:-1]] for line in lines
    )
    return header[3:], rows


def draw(texts: list[str], rows: list[list[str]]) -> str:
    unit = BARS / max(float(cell) for row in rows for cell in row[3:])
    title = "SmolLM2-135M-Instruct: mean KL divergence from the F16 file (shorter is better)"
    parts = [text(16, 28, title, 'font-size="16"')]
    for column, name in enumerate(texts):
        parts.append(text(LEFT + PANEL * column, TOP - 12, name, 'font-weight="bold"'))
    for index, (kind, maker, _, *cells) in enumerate(rows):
        y, colour = TOP + PITCH * index, OURS if "fakequant" in maker else THEIRS
        parts.append(text(LEFT - 10, y + 10, f"{kind}, {maker}", 'text-anchor="end"'))
        for column, cell in enumerate(cells):
            length = min(float(cell) * unit, BARS)
            parts.append(bar(LEFT + PANEL * column, y, length, colour, cell))
    return picture(LEFT + PANEL * len(texts), TOP + PITCH * len(rows) + 8, parts)


if __name__ == "__main__":
    table = read_table((DOCS / "language-models.md").read_text(encoding="utf-8"))
    (DOCS / "images" / "divergence.svg").write_text(draw(*table), encoding="utf-8")
