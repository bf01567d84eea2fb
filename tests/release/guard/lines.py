"""Compares the named lines of the release with today's, under the listed differences."""

from __future__ import annotations

from collections import Counter, defaultdict
from fnmatch import fnmatchcase

from differences import FIELDS, Difference
from shell import WORK, Failure

MISSING = "missing"
MOST_SHOWN = 40


def parse(output: str) -> dict[str, str]:
    pairs = [line.split(" ") for line in output.splitlines()]
    lines = dict(pairs)
    if not lines or len(lines) != len(pairs):
        raise Failure(f"The probe printed {len(pairs)} lines under {len(lines)} names.")
    return lines


def matching(pattern: str, names: list[str]) -> list[str]:
    for index, field in enumerate(pattern.split("/")[1:]):
        values = {name.split("/")[index] for name in names}
        wanted = {v for v in values if any(fnmatchcase(v, one) for one in field.split("|"))}
        names = [name for name in names if name.split("/")[index] in wanted]
    return names


def idle_alternatives(pattern: str, matched: list[str]) -> list[str]:
    return [
        one
        for index, field in enumerate(pattern.split("/")[1:])
        for one in field.split("|")
        if not any(fnmatchcase(name.split("/")[index], one) for name in matched)
    ]


def may_differ(kind: str, name: str, old: str, new: str) -> bool:
    """Nothing that was released may vanish, and nothing that it stored may fail to open."""
    if new == MISSING or name.startswith("load_checkpoint/"):
        return False
    if name.startswith("load_") and new.startswith("refused"):
        return False
    return kind == "corrected" or (old.startswith("refused") and not new.startswith("refused"))


def as_patterns(check: str, names: list[str]) -> list[str]:
    """Patterns that match these lines and no other, by joining those that differ in one field."""
    rows = [tuple(frozenset([field]) for field in name.split("/")) for name in names]
    for index in reversed(range(len(FIELDS[check]))):
        joined = defaultdict(frozenset)
        for row in rows:
            joined[row[:index], row[index + 1 :]] |= row[index]
        rows = [(*before, values, *after) for (before, after), values in joined.items()]
    return sorted("/".join([check, *("|".join(sorted(field)) for field in row)]) for row in rows)


def explain(check: str, unlisted: dict[str, tuple[str, str]]) -> str:
    text = [f"{len(unlisted)} lines differ from the release, and are not listed."]
    changes = Counter(
        " to ".join(v if v.startswith(("refused", MISSING)) else "a result" for v in pair)
        for pair in unlisted.values()
    )
    counts = {"change": changes}
    for index, title in enumerate(FIELDS[check]):
        counts[title] = Counter(name.split("/")[index] for name in unlisted)
    for title, count in counts.items():
        text.append(f"  by {title}: " + ", ".join(f"{v} ({n})" for v, n in count.most_common()))

    patterns = as_patterns(check, list(unlisted))
    details = [f"{check}/{name} {old} {new}" for name, (old, new) in unlisted.items()]
    file = WORK / f"{check}.differences"
    file.write_text("\n".join([*patterns, "", *details, ""]), encoding="utf-8")
    text.append(f"Exactly these, in {len(patterns)} patterns:")
    text += [f"  {pattern}" for pattern in patterns[:MOST_SHOWN]]
    text.append(f"Every pattern, and each line with both values, is in {file}")
    return "\n".join(text)


def compare(
    check: str, released: dict[str, str], today: dict[str, str], listed: list[Difference]
) -> list[str]:
    """Returns the problems. A line that only today's code gives is none."""
    (WORK / f"{check}.differences").unlink(missing_ok=True)
    differing = {
        name: (old, today.get(name, MISSING))
        for name, old in released.items()
        if today.get(name) != old
    }
    unlisted = dict(differing)
    problems = []
    for entry in listed:
        for pattern in entry.lines:
            if not pattern.startswith(check + "/"):
                continue
            matched = matching(pattern, list(differing))
            allowed = [name for name in matched if may_differ(entry.kind, name, *differing[name])]
            if not allowed:
                problems.append(
                    f"In {entry}, {pattern} matches no difference that "
                    f"the kind '{entry.kind}' allows."
                )
            elif idle := idle_alternatives(pattern, allowed):
                problems.append(f"In {entry}, no difference matches {idle} of {pattern}.")
            for name in allowed:
                unlisted.pop(name, None)
    if unlisted:
        problems.append(explain(check, unlisted))
    print(f"{check}: {len(released)} lines, of which {len(differing)} differ", flush=True)
    return problems
