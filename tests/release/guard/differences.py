"""Reads the list of what may differ, and refuses an entry that has no meaning."""

from __future__ import annotations

from dataclasses import dataclass

import tomllib
from shell import HERE, Failure

FILE = HERE / "differences.toml"
KINDS = ("corrected", "feature", "wording")
FIELDS = {
    "hashes": ("op", "format", "variant", "element", "data"),
    "stored": ("step", "class", "format", "variant", "element", "data"),
    "commands": ("program", "case", "part"),
}
SUITES = ("ops", "core", "observers", "quantizers", "formats", "compat", "io", "bench", "docs")


@dataclass(frozen=True)
class Edit:
    file: str
    old: str
    new: str


@dataclass
class Difference:
    kind: str
    reason: str
    lines: list[str]
    tests: list[str]
    edits: list[Edit]

    def __str__(self) -> str:
        return f'the entry "{self.reason[:70]}"'


def is_texts(value) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def parse(entry: dict) -> Difference:
    if unknown := entry.keys() - {"kind", "reason", "lines", "tests", "edit"}:
        raise ValueError(f"it has the unknown keys {sorted(unknown)}")
    kind, reason = entry.get("kind"), entry.get("reason")
    lines, tests, edits = (entry.get(key, []) for key in ("lines", "tests", "edit"))
    if kind not in KINDS:
        raise ValueError(f"its kind is {kind!r}, and must be one of {', '.join(KINDS)}")
    if not isinstance(reason, str) or not reason.strip():
        raise ValueError("it needs a reason")
    if not (lines or tests or edits):
        raise ValueError("it names no lines, tests or edit")
    if not is_texts(lines) or not is_texts(tests):
        raise ValueError("lines and tests must be lists of strings")
    if kind == "wording" and (lines or tests):
        raise ValueError("a wording takes an edit: no line holds one, and a test checks more")
    for pattern in lines:
        check, *fields = pattern.split("/")
        if check not in FIELDS or len(fields) != len(FIELDS[check]):
            forms = " or ".join("/".join([name, *names]) for name, names in FIELDS.items())
            raise ValueError(f"{pattern} is not of the form {forms}")
    for test in tests:
        if test.partition(": ")[0] not in (*SUITES, "ctest", "pytest"):
            raise ValueError(f"{test!r} does not start with its suite, as in 'ops: '")
    for edit in edits:
        is_whole = isinstance(edit, dict) and edit.keys() == {"file", "old", "new"}
        if not is_whole or not is_texts(list(edit.values())):
            raise ValueError("each [[difference.edit]] needs the strings file, old and new")
    return Difference(kind, reason, lines, tests, [Edit(**edit) for edit in edits])


def load() -> list[Difference]:
    try:
        content = tomllib.loads(FILE.read_text(encoding="utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"{FILE.name}: {error}") from error
    entries = content.pop("difference", [])
    if content or not isinstance(entries, list):
        raise Failure(f"{FILE.name} may hold only [[difference]] entries.")
    listed = []
    for number, entry in enumerate(entries, 1):
        try:
            listed.append(parse(entry))
        except ValueError as error:
            raise Failure(f"{FILE.name}, entry {number}: {error}.") from error
    return listed
