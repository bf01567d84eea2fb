"""Runs clang-tidy on C++ files, several to a translation unit.

Much of clang-tidy's time goes to parsing the headers and instantiating their templates, once for
each unit. Files share a unit when their top-level names differ, and a unit that does not compile
is halved until it does.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

MAX_SOURCES = 12
# clang-format starts only top-level declarations in the first column.
DECLARATION = re.compile(
    r"^(?!namespace|template|using namespace|static_assert|[A-Z_]+\()"
    r"(?=[A-Za-z\[])[^=({;\n]*?(\w+)(?:\[\w*\])?(?: =|\(| ?\{| :|;)",
    re.MULTILINE,
)
CLASH = re.compile(r"\S+\.cpp:\d+:\d+: error: .*\[clang-diagnostic-error\]")
ALIAS = re.compile(r"^using [\w:]+;", re.MULTILINE)


@dataclass
class Unit:
    files: list[Path] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def pack(sources: list[Path]) -> list[list[Path]]:
    """Tests mix with tests, and programs with programs. A file that defines macros stays alone."""
    alone = []
    families: dict[str, list[Unit]] = {}
    for path in sources:
        text = path.read_text(encoding="utf-8")
        if "\n#define " in text:
            alone.append([path])
            continue
        names = set(DECLARATION.findall(ALIAS.sub("", text))) - {"main"}
        units = families.setdefault(path.parts[0], [])
        unit = next((u for u in units if len(u.files) < MAX_SOURCES and not u.names & names), None)
        if unit is None:
            units.append(unit := Unit())
        unit.files.append(path)
        unit.names |= names
    return [unit.files for units in families.values() for unit in units] + alone


def lint(files: list[Path], flags: list[str]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as source:
        for index, path in enumerate(files):
            source.write(f'#define main main_{index}\n#include "{path.resolve()}"\n#undef main\n')
        source.flush()
        command = ["clang-tidy-22", "--quiet", "--config-file=.clang-tidy", source.name, "--"]
        command += [*flags, "-Wno-return-type"]  # a renamed main may end without a return
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if len(files) > 1 and (clash := CLASH.search(result.stdout)):
        middle = len(files) // 2
        print(f"Halving the unit of {files[0]}: {clash[0]}", flush=True)
        return all([lint(files[:middle], flags), lint(files[middle:], flags)])
    passed = result.returncode == 0
    print("ok" if passed else f"{result.stdout}{result.stderr}FAILED", *files, flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flags", required=True, help="the compiler's flags")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    units = pack([path for path in arguments.files if path.suffix == ".cpp"])
    if headers := [path for path in arguments.files if path.suffix != ".cpp"]:
        units.append(headers)
    units.sort(key=len, reverse=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(lambda files: lint(files, arguments.flags.split()), units))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
