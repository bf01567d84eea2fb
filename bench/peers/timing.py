"""The one timer, the sizes that it times, and how its repeats are summed up."""

from __future__ import annotations

from statistics import quantiles
from time import perf_counter
from typing import Callable, NamedTuple, Sequence

Shape = tuple[int, int]
SIZES = {"128KiB": (128, 256), "4MiB": (1024, 1024), "64MiB": (4096, 4096)}

BURST_SECONDS = 0.01
# A call that fills a burst is made twice, so that one of them is warm, unless it is this long.
LONG_CALL_SECONDS = 0.05
# A row in which the peer takes this long has only three repeats.
SLOW_SECONDS = 0.1


def best_call(work: Callable[[], object]) -> float:
    """The seconds of the fastest call in a burst."""
    calls: list[float] = []
    start = now = perf_counter()
    while now - start < (BURST_SECONDS if len(calls) > 1 else LONG_CALL_SECONDS):
        before = perf_counter()
        work()
        now = perf_counter()
        calls.append(now - before)
    return min(calls)


class Ratio(NamedTuple):
    """The quartiles of some repeats: the middle half of them lie from `low` to `high`."""

    low: float
    median: float
    high: float

    @property
    def spread(self) -> float:
        return (self.high - self.low) / self.median


def ratio(over: Sequence[float], under: Sequence[float]) -> Ratio:
    """Divides times repeat by repeat, so that a slow spell of the machine cancels."""
    return Ratio(*quantiles([a / b for a, b in zip(over, under)], method="inclusive"))
