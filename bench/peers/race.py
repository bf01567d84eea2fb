"""Checks and times a peer's ways of doing each row, with fakequant and a copy in the same loop."""

from __future__ import annotations

import argparse
import ctypes
import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Callable, Iterable, NamedTuple

import checks
import numpy as np
from formulas import Array, Grid, histogram
from library import Job, Library
from processor import processor
from rows import ROWS, aligned, inputs
from timing import SIZES, SLOW_SECONDS, Shape, best_call

REPEATS = 9
# A way that takes this many times as long as the peer's fastest is not timed again.
HOPELESS = 2.5


class Task(NamedTuple):
    """A row at one size."""

    name: str
    shape: Shape
    grid: Grid  # in NumPy
    tensors: Grid  # the same in the peer's tensors, whose x and dy fakequant reads too
    y: Array  # where fakequant writes, and so may a peer that takes a buffer


class Way(NamedTuple):
    """One way to do a row. An op that has only other levels is checked as a forward on `grid`."""

    how: str
    work: Callable[[], list[Array]]
    grid: Grid | None = None


class Peer(NamedTuple):
    name: str
    version: str
    ways: Callable[[Task], Iterable[Way]]
    tensor: Callable[[Array], Any]  # makes one of its tensors from an array
    address: Callable[[Any], int]  # of the elements of one of its tensors


def formula_way(xp: Any, task: Task, prepare: Any = lambda stage: stage) -> Way:
    """The row's formulas. A forward and its backward are prepared apart, as training runs them."""
    stages = [prepare(partial(stage, xp, task.tensors)) for stage in ROWS[task.name].stages]
    return Way("formula", lambda: [result for stage in stages for result in stage()])


class Contest:
    """The sides of one row, and the seconds that each took in each repeat."""

    def __init__(self, copy: Callable[[], object], ours: Job, ways: list[Way]) -> None:
        self.copy, self.ours, self.ways = copy, ours, ways
        self.copy_seconds: list[float] = []
        self.our_seconds: list[float] = []
        self.their_seconds: dict[str, list[float]] = {way.how: [] for way in ways}

    def time(self, repeat: int) -> None:
        if repeat:
            fastest = min(map(min, self.their_seconds.values()))
            if fastest > SLOW_SECONDS and repeat % 3:
                return
            limit = HOPELESS * fastest
            self.ways = [way for way in self.ways if min(self.their_seconds[way.how]) < limit]
        self.copy_seconds.append(best_call(self.copy))
        self.our_seconds.append(best_call(self.ours))
        for way in self.ways:
            self.their_seconds[way.how].append(best_call(way.work))

    def figures(self) -> dict[str, Any]:
        return {
            "copy": self.copy_seconds,
            "fakequant": self.our_seconds,
            "ways": self.their_seconds,
        }


def wrong_sides(task: Task, ours: Job, dx: Array, ways: list[Way]) -> list[str]:
    """Runs each side once, which also warms it, and names those that differ from the definition."""
    row = ROWS[task.name]
    is_right = checks.definition(row, task.grid)
    outputs = [task.y, dx][: 0 if row.only_observes else len(row.stages)]
    for output in outputs:
        output.fill(np.nan)
    ours()
    got = [*outputs, *map(np.asarray, ours.results())]
    check = partial(checks.counts_in_own_bins, task.grid) if histogram in row.stages else is_right
    wrong = [] if check(got) else ["fakequant"]
    for way in ways:
        task.y.fill(np.nan)
        check = partial(checks.plain_forward, way.grid) if way.grid else is_right
        if not check([np.asarray(result) for result in way.work()]):
            wrong.append(way.how)
    return wrong


def converter(peer: Peer) -> Callable[[Array], Any]:
    """Makes each tensor once, so that the rows share their inputs where the peer must copy them."""
    made = {}

    def convert(array: Array) -> Any:
        key = array.ctypes.data, array.shape
        if key not in made:
            made[key] = array, peer.tensor(array)  # the array is kept, and so is its address
        return made[key][1]

    return convert


def race_at(size: str, peer: Peer, library: Library) -> dict[str, Any]:
    shape, convert, contests = SIZES[size], converter(peer), {}
    y, dx = map(aligned, inputs(shape))
    with ExitStack() as jobs:
        for name, row in ROWS.items():
            grid, case = row.grid(shape), f"{size}/{name}"
            task = Task(name, shape, grid, grid.converted(convert), y)
            if not (ways := list(peer.ways(task))):
                continue
            if library.bytes(case) != y.nbytes:
                sys.exit(f"{case} has another size in the kernel library.")
            x, dy = peer.address(task.tensors.x), peer.address(task.tensors.dy)
            ours = jobs.enter_context(library.job(case, [x, dy, y.ctypes.data, dx.ctypes.data]))
            if wrong := wrong_sides(task, ours, dx, ways):
                sys.exit(f"{peer.name}: {case} by {', '.join(wrong)} differs from the definition.")
            copy = partial(ctypes.memmove, y.ctypes.data, x, y.nbytes)
            contests[name] = Contest(copy, ours, ways)
        # Each round visits every row, so a row's repeats do not all fall in one slow spell.
        for repeat in range(REPEATS):
            for contest in contests.values():
                contest.time(repeat)
    return {name: contest.figures() for name, contest in contests.items()}


def race(peer: Peer) -> None:
    """Writes the figures to the file named on the command line. A wrong result ends the run."""
    parser = argparse.ArgumentParser(description=f"Times {peer.name} beside fakequant.")
    parser.add_argument("library", help="fakequant_kernels.so")
    parser.add_argument("figures", type=Path)
    arguments = parser.parse_args()
    library, seconds = Library(arguments.library), {}
    for size in SIZES:
        start = monotonic()
        seconds[size] = race_at(size, peer, library)
        took = monotonic() - start
        print(f"{peer.name}, {size}: {len(seconds[size])} rows in {took:.0f} s", flush=True)
    record = {
        "peer": peer.name,
        "version": peer.version,
        "processor": processor(),
        "instruction_set": library.instruction_set,
        "seconds": seconds,
    }
    arguments.figures.write_text(json.dumps(record, indent=1))
