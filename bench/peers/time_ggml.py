"""Times each GGUF type beside a copy and beside ggml's quantizer, in turn and on the same input."""

from __future__ import annotations

import ctypes as c
import mmap
import sys
from contextlib import ExitStack
from functools import partial
from typing import Callable

from library import Library
from processor import processor
from timing import SIZES, SLOW_SECONDS, best_call, ratio

REPEATS = 15
PREFIX = "4MiB/gguf/dynamic/"


def type_numbers(ggml: c.CDLL) -> dict[str, int]:
    ggml.ggml_type_name.restype = c.c_char_p
    return {ggml.ggml_type_name(number).decode().lower(): number for number in range(40)}


def timed(works: dict[str, Callable[[], object]]) -> dict[str, tuple[float, ...]]:
    """The seconds of each in each repeat. Slow ones get fewer repeats."""
    repeats: list[list[float]] = []
    while len(repeats) < (3 if repeats and max(repeats[0]) > SLOW_SECONDS else REPEATS):
        repeats.append([best_call(work) for work in works.values()])
    return dict(zip(works, zip(*repeats)))


def seconds_at(
    size: str, name: str, library: Library, ggml: c.CDLL, addresses: list[int]
) -> dict[str, tuple[float, ...]]:
    """At 4 MiB it also times a copy, and the forward with given scales."""
    case, x, y = f"{size}/gguf/dynamic/{name}", c.c_void_p(addresses[0]), c.c_void_p(addresses[2])
    library.fill(case, addresses)
    arguments = type_numbers(ggml)[name], x, y, *map(c.c_int64, (0, *SIZES[size])), None
    with ExitStack() as jobs:
        works: dict[str, Callable[[], object]] = {
            "ours": jobs.enter_context(library.job(case, addresses)),
            "ggml": partial(ggml.ggml_quantize_chunk, *arguments),
        }
        if size == "4MiB":
            works["given"] = jobs.enter_context(library.job(f"4MiB/gguf/forward/{name}", addresses))
            works["copy"] = partial(c.memmove, y, x, library.bytes(case))
        return timed(works)


def row(name: str, library: Library, ggml: c.CDLL, addresses: list[int]) -> list[str]:
    sizes = {size: seconds_at(size, name, library, ggml, addresses) for size in SIZES}
    usual = sizes["4MiB"]
    in_copies = [ratio(usual[side], usual["copy"]) for side in ("given", "ours", "ggml")]
    leads = [ratio(seconds["ggml"], seconds["ours"]) for seconds in sizes.values()]
    return [name.upper(), *(f"{each.median:.1f}" for each in in_copies + leads)]


def main() -> None:
    library, ggml = Library(sys.argv[1]), c.CDLL(sys.argv[2])
    most = 4 * max(rows * columns for rows, columns in SIZES.values())
    buffers = [mmap.mmap(-1, most, mmap.MAP_PRIVATE) for _ in range(4)]
    addresses = [c.addressof(c.c_char.from_buffer(buffer)) for buffer in buffers]
    print(f"{processor()}, {library.instruction_set}, in copies of 4 MiB\n")
    heads = ["Type", "Forward, scales given", "Scales and forward", "ggml's quantizer"]
    heads += [f"Lead at {size}" for size in SIZES]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for case in library.cases:
        if case.startswith(PREFIX):
            cells = row(case[len(PREFIX) :], library, ggml, addresses)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
