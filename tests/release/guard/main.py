"""Runs the named checks against a released commit. tests/release/run is the way in."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import commands
import differences
import probes
import suites
import tree
from shell import JOBS, Failure

CHECKS = {
    "tests": suites.check_tests,
    "examples": suites.check_examples,
    "python": suites.check_python,
    "commands": commands.check_commands,
    "hashes": probes.check_hashes,
    "stored": probes.check_stored,
    "edits": suites.check_edits,
}
# The lanes share no folder that both write. `edits` changes the released tree, so it comes last.
LANES = (["tests", "examples"], ["hashes", "stored", "python", "commands"])


def passes(name: str, listed: list[differences.Difference]) -> bool:
    start = time.monotonic()
    try:
        problems = CHECKS[name](listed)
    except Failure as failure:
        problems = [str(failure)]
    verdict = f"{name}: {'FAILED' if problems else 'passed'} in {time.monotonic() - start:.0f} s"
    print("\n".join([*problems, verdict]), flush=True)
    return not problems


def main(commit: str, *names: str) -> None:
    try:
        listed = differences.load()
        tree.check_out(commit)
        tree.lay_out(listed)
    except Failure as failure:
        sys.exit(str(failure))

    def failed_of(lane: list[str]) -> list[str]:
        return [name for name in lane if name in names and not passes(name, listed)]

    with ThreadPoolExecutor(JOBS) as pool:
        failed = [name for lane in pool.map(failed_of, LANES) for name in lane]
    failed += failed_of(["edits"])
    if failed:
        sys.exit(f"These checks failed: {', '.join(failed)}. See docs/compatibility.md.")


if __name__ == "__main__":
    main(*sys.argv[1:])
