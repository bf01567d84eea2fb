"""Whether a row's results, ours or a peer's, are those of its definition."""

from __future__ import annotations

from functools import partial
from typing import Callable

import numpy as np
from formulas import BINS, Array, Grid, forward, histogram, stochastic
from rows import NUMPY, Row

Check = Callable[[list], bool]


def agrees(got: Array, expected: Array, g: Grid, least_tolerance: float = 0) -> bool:
    """Loose enough for another order of summing and for ties, and far tighter than a step."""
    if got.size != expected.size:
        return False
    size = np.linalg.norm(expected) / np.sqrt(expected.size)
    tolerance = max((1e-3 if expected.size == g.x.size else 2e-2) * size, least_tolerance)
    close = np.abs(got.reshape(expected.shape) - expected) <= tolerance
    return bool(np.count_nonzero(close) > 0.999 * close.size)


def rounds_at_random(g: Grid, got: list[Array]) -> bool:
    """Each value goes to a neighbouring level, which is the farther one a quarter of the time."""
    (y,) = got
    moved = np.mean(np.abs(y - forward(NUMPY, g)[0]) > g.scale / 2)
    on_levels = agrees(y, forward(NUMPY, g._replace(x=y))[0], g)
    return bool(on_levels and np.all(np.abs(y - g.x) < 1.01 * g.scale) and 0.24 < moved < 0.26)


def counts_in_own_bins(g: Grid, got: list[Array]) -> bool:
    """fakequant's bins have an edge at zero, and over half of them span the values."""
    counts, (width, first_bin) = got
    bins = np.copysign(np.ceil(np.abs(g.x) / np.float32(width)), g.x).astype(np.int64).ravel()
    return bool(
        BINS // 2 < len(counts) <= BINS + 1
        and bins.min() == first_bin
        and np.array_equal(counts, np.bincount(bins - int(first_bin)))
    )


def definition(row: Row, g: Grid) -> Check:
    if stochastic in row.stages:
        return partial(rounds_at_random, g)
    expected = [result for stage in row.stages for result in stage(NUMPY, g)]
    # A value on the edge of a bin may be counted on either side.
    same = partial(agrees, g=g, least_tolerance=int(histogram in row.stages))
    return lambda got: len(got) == len(expected) and all(map(same, got, expected))


def plain_forward(g: Grid, got: list[Array]) -> bool:
    return agrees(got[0], forward(NUMPY, g)[0], g)
