"""Builds the probe on both sets of headers, and compares what the two print."""

from __future__ import annotations

import shutil
from concurrent.futures import ThreadPoolExecutor

import lines
import shell
from differences import Difference
from shell import BUILD, HERE, JOBS, PRISTINE, WORK

FOLDER = WORK / "probe"
SAVED = WORK / "saved"


def build() -> None:
    shell.build_todays("fakequant_compiled")
    shell.configure(HERE / "probe", FOLDER, RELEASED=PRISTINE, TODAYS_BUILD=BUILD)
    shell.build(FOLDER, "all")


def released_lines(*arguments) -> dict[str, str]:
    """The released probe runs again only when it has been built again."""
    program, kept = FOLDER / "released", WORK / f"{arguments[0]}.released"
    if not kept.exists() or kept.stat().st_mtime < program.stat().st_mtime:
        if SAVED in arguments:
            shutil.rmtree(SAVED, ignore_errors=True)
            SAVED.mkdir()
        kept.write_text(shell.run(program, *arguments), encoding="utf-8")
    return lines.parse(kept.read_text(encoding="utf-8"))


def todays_lines(*arguments) -> dict[str, str]:
    return lines.parse(shell.run(FOLDER / "today", *arguments))


def check_hashes(listed: list[Difference]) -> list[str]:
    build()
    with ThreadPoolExecutor(JOBS) as pool:
        released, today = pool.map(lambda side: side("hashes"), [released_lines, todays_lines])
    return lines.compare("hashes", released, today, listed)


def check_stored(listed: list[Difference]) -> list[str]:
    build()
    released = released_lines("save", SAVED)
    return lines.compare("stored", released, todays_lines("resume", SAVED), listed)
