"""Times each case of bench/kernels in two builds of its library, in turn on the same buffers."""

from __future__ import annotations

import argparse
import ctypes
import mmap
import re
import sys
from statistics import geometric_mean, median

from library import Library
from processor import processor
from timing import best_call, ratio

# Each pass visits every case and readies it afresh, so that neither a slow spell of the machine
# nor the place of its parameters in memory decides a figure.
PASSES, REPEATS = 4, 4


def time_pass(case: str, sides: dict[Library, list[float]], addresses: list[int]) -> None:
    """Adds the seconds of one step to each side's list. The two take turns to go first."""
    first, second = sides
    first.fill(case, addresses)
    with first.job(case, addresses) as one, second.job(case, addresses) as other:
        turns = [(one, sides[first]), (other, sides[second])]
        for job, _ in turns:
            job()
        for _ in range(REPEATS):
            for job, seconds in turns:
                seconds.append(best_call(job) / job.batch)
            turns.reverse()


def time_cases(cases: list[str], libraries: list[Library]) -> dict[str, dict[Library, list[float]]]:
    size = max(map(libraries[0].bytes, cases))
    buffers = [mmap.mmap(-1, size, mmap.MAP_PRIVATE) for _ in range(4)]
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in buffers]
    seconds: dict[str, dict[Library, list[float]]] = {
        case: {library: [] for library in libraries} for case in cases
    }
    for number in range(PASSES):
        print(f"Pass {number + 1} of {PASSES}", file=sys.stderr)
        for case in cases:
            order = libraries[::-1] if number % 2 else libraries
            time_pass(case, {library: seconds[case][library] for library in order}, addresses)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("today", type=Library)
    parser.add_argument("release", type=Library)
    parser.add_argument("--filter", default="")
    parser.add_argument("--noise", type=float, default=5)
    parser.add_argument("--names", nargs=2, default=["Today", "Release"], help="of the two builds")
    arguments = parser.parse_args()
    today, release = arguments.today, arguments.release
    try:
        shared = [case for case in today.cases if case in release.cases]
        cases = list(filter(re.compile(arguments.filter).search, shared))
    except re.error as error:
        parser.error(f"--filter is not a regular expression: {error}")
    if not cases:
        parser.error(f"no kernel's name matches {arguments.filter}")
    seconds = time_cases(cases, [today, release])
    ratios = {case: ratio(sides[today], sides[release]) for case, sides in seconds.items()}
    slower = [case for case in cases if ratios[case].low > 1 + arguments.noise / 100]

    new, old = arguments.names
    print(f"{processor()}: {today.instruction_set} ({new}), {release.instruction_set} ({old})")
    width = max(map(len, ["Kernel", *cases]))
    print(f"{'Kernel':{width}}{old:>11}, µs{new:>11}, µs  {new} / {old.lower()} (middle half)")
    for case, (low, middle, high) in ratios.items():
        times = "".join(f"{median(seconds[case][side]) * 1e6:15.3f}" for side in (release, today))
        mark = "  slower" if case in slower else ""
        print(f"{case:{width}}{times}  {middle:.3f} ({low:.3f} to {high:.3f}){mark}")
    print(f"The geometric mean is {geometric_mean(r.median for r in ratios.values()):.3f}.")
    if slower:
        sys.exit(f"Slower by more than {arguments.noise:g}%: {', '.join(slower)}.")
    print(f"No kernel is slower by more than {arguments.noise:g}%.")


if __name__ == "__main__":
    main()
