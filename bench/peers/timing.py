"""Checks a peer's ways of doing each row, and times them beside a memcpy."""

from __future__ import annotations

import ctypes
import json
import resource
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np
from formulas import Array, Grid, forward, stochastic
from rows import NUMPY, ROWS, X, aligned

WARM_UPS = 2
ROUNDS = 15
BURST_SECONDS = 0.005


class Way(NamedTuple):
    """One way to do a row. An op that has only other levels is checked as a forward on `grid`."""

    row: str
    how: str
    work: Callable[[], list[Array]]
    grid: Grid | None = None


def in_turn(stages: list[Any]) -> list[Array]:
    return [result for stage in stages for result in stage()]


def formula_ways(
    xp: Any, convert: Any, prepare: Any = lambda stage: stage, names: Iterable[str] = ROWS
) -> Iterator[Way]:
    """The rows' formulas. A forward and its backward are prepared apart, as training runs them."""
    for name in names:
        g = ROWS[name].grid.converted(convert)
        stages = [prepare(partial(stage, xp, g)) for stage in ROWS[name].stages]
        yield Way(name, "formula", partial(in_turn, stages))


def agrees(got: Array, expected: Array) -> bool:
    """Loose enough for another order of summing and for ties, and far tighter than a step."""
    tolerance = (1e-3 if expected.size == X.size else 2e-2) * np.sqrt(np.mean(expected**2))
    return bool(np.mean(np.abs(got.reshape(expected.shape) - expected) <= tolerance) > 0.999)


def rounds_at_random(y: Array, g: Grid) -> bool:
    """Each value goes to a neighbouring level, which is the farther one a quarter of the time."""
    moved = np.mean(np.abs(y - forward(NUMPY, g)[0]) > g.scale / 2)
    on_levels = agrees(y, forward(NUMPY, g._replace(x=y))[0])
    return bool(on_levels and np.all(np.abs(y - g.x) < 1.01 * g.scale) and 0.24 < moved < 0.26)


def is_right(way: Way) -> bool:
    got = [np.asarray(result) for result in way.work()]
    if way.grid:
        return agrees(got[0], forward(NUMPY, way.grid)[0])
    stages, g = ROWS[way.row].stages, ROWS[way.row].grid
    if stochastic in stages:
        return rounds_at_random(got[0], g)
    expected = in_turn([partial(stage, NUMPY, g) for stage in stages])
    return len(got) == len(expected) and all(map(agrees, got, expected))


def seconds_of(work: Callable[[], object]) -> float:
    """Times the later half of a burst, once the cache holds this work's buffers again."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < BURST_SECONDS:
        work()
        marks.append(time.perf_counter())
    calls = np.diff(marks)
    return float(np.median(calls[len(calls) // 2 :]))


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def time_beside_copy(work: Callable[[], object]) -> dict[str, float]:
    target = aligned(X)
    copy = partial(ctypes.memmove, target.ctypes.data, X.ctypes.data, X.nbytes)
    for _ in range(WARM_UPS):
        work()
    faults = page_faults()
    copies, works = zip(*[(seconds_of(copy), seconds_of(work)) for _ in range(ROUNDS)])
    return {
        "x_copy": median(works) / median(copies),
        "seconds": median(works),
        "copy_seconds": median(copies),
        "page_faults": page_faults() - faults,
    }


def race(peer: str, version: str, ways: Iterable[Way]) -> None:
    """Writes the figures to the file named on the command line. A wrong result ends the run."""
    results = []
    for way in ways:
        if not is_right(way):
            sys.exit(f"{peer}: {way.row} by {way.how} differs from the definition.")
        figures = time_beside_copy(way.work)
        print(f"{peer}: {way.row} by {way.how}: {figures['x_copy']:.2f}", flush=True)
        results.append({"row": way.row, "how": way.how, **figures})
    record = {"peer": peer, "version": version, "results": results}
    Path(sys.argv[1]).write_text(json.dumps(record, indent=1))
