"""Times each GGUF type beside a copy and beside ggml's quantizer, in turn and on the same input."""

from __future__ import annotations

import ctypes as c
import mmap
import sys
from functools import partial
from typing import Callable

from library import Library
from processor import processor
from timing import best_call, ratio

SIDE = 1024
REPEATS = 15
PREFIX = "4MiB/gguf/dynamic/"


def type_numbers(ggml: c.CDLL) -> dict[str, int]:
    ggml.ggml_type_name.restype = c.c_char_p
    return {ggml.ggml_type_name(number).decode().lower(): number for number in range(40)}


def row(name: str, library: Library, ggml: c.CDLL, addresses: list[int]) -> str:
    library.fill(PREFIX + name, addresses)
    x, y = c.c_void_p(addresses[0]), c.c_void_p(addresses[2])
    extents = [c.c_int64(extent) for extent in (0, SIDE, SIDE)]
    given = library.job(f"4MiB/gguf/forward/{name}", addresses)
    with given as forward, library.job(PREFIX + name, addresses) as dynamic:
        works: list[Callable[[], object]] = [
            partial(c.memmove, y, x, 4 * SIDE * SIDE),
            forward,
            dynamic,
            partial(ggml.ggml_quantize_chunk, type_numbers(ggml)[name], x, y, *extents, None),
        ]
        copy, *others = zip(*([best_call(work) for work in works] for _ in range(REPEATS)))
    return " | ".join([name.upper(), *(f"{ratio(times, copy).median:.1f}" for times in others)])


def main() -> None:
    library, ggml = Library(sys.argv[1]), c.CDLL(sys.argv[2])
    buffers = [mmap.mmap(-1, 4 * SIDE * SIDE, mmap.MAP_PRIVATE) for _ in range(4)]
    addresses = [c.addressof(c.c_char.from_buffer(buffer)) for buffer in buffers]
    print(f"{processor()}, {library.instruction_set}, in copies of 4 MiB\n")
    print("| Type | Forward, scales given | Scales and forward | ggml's quantizer |")
    print("|---|---|---|---|")
    for case in library.cases:
        if case.startswith(PREFIX):
            print(f"| {row(case[len(PREFIX) :], library, ggml, addresses)} |", flush=True)


if __name__ == "__main__":
    main()
