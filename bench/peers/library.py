"""The cases of bench/kernels, called through the C interface of their shared library."""

from __future__ import annotations

import ctypes as c
from contextlib import contextmanager
from typing import Iterator

Buffers = c.c_void_p * 4  # the addresses of x, dy, y and dx
Size, Error = c.c_size_t, c.c_char_p
SIGNATURES: dict[str, tuple] = {
    "bench_instruction_set": (c.c_char_p,),
    "bench_cases": (Size,),
    "bench_name": (c.c_char_p, Size),
    "bench_bytes": (Size, Size),
    "bench_batch": (c.c_int, Size),
    "bench_fill": (None, Size, c.c_void_p),
    "bench_open": (Error, Size, c.c_void_p, c.POINTER(c.c_void_p)),
    "bench_run": (Error, c.c_void_p, c.c_int),
    "bench_gather": (Error, c.c_void_p, c.POINTER(Size)),
    "bench_result": (c.POINTER(c.c_double), c.c_void_p, Size, c.POINTER(Size)),
    "bench_close": (None, c.c_void_p),
}


def check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


class Job:
    """A case that is ready on some buffers. Calling it runs `batch` steps."""

    def __init__(self, functions: c.CDLL, handle: c.c_void_p, batch: int) -> None:
        self.functions, self.handle, self.batch = functions, handle, batch

    def __call__(self) -> None:
        check(self.functions.bench_run(self.handle, self.batch))

    def results(self) -> list[list[float]]:
        """What the steps so far have produced, besides y and dx."""
        count, size, arrays = Size(), Size(), []
        check(self.functions.bench_gather(self.handle, count))
        for index in range(count.value):
            values = self.functions.bench_result(self.handle, index, size)
            arrays.append(values[: size.value])
        return arrays


class Library:
    def __init__(self, path: str) -> None:
        self.functions = c.CDLL(path, c.RTLD_LOCAL)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(self.functions, name)
            function.restype, function.argtypes = result, arguments
        self.instruction_set = self.functions.bench_instruction_set().decode()
        indexes = range(self.functions.bench_cases())
        self.cases = {self.functions.bench_name(index).decode(): index for index in indexes}

    def bytes(self, case: str) -> int:
        """The size that each of the four buffers must have."""
        return int(self.functions.bench_bytes(self.cases[case]))

    def fill(self, case: str, addresses: list[int]) -> None:
        """Writes the kernel benchmark's own x and dy."""
        self.functions.bench_fill(self.cases[case], Buffers(*addresses))

    @contextmanager
    def job(self, case: str, addresses: list[int]) -> Iterator[Job]:
        index, handle = self.cases[case], c.c_void_p()
        check(self.functions.bench_open(index, Buffers(*addresses), handle))
        try:
            yield Job(self.functions, handle, self.functions.bench_batch(index))
        finally:
            self.functions.bench_close(handle)
