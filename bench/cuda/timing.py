"""What the two benchmarks of the PyTorch package share."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import torch


def device_to_use(description: str | None) -> torch.device:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at a tiny size")
    if parser.parse_args().rehearse:
        print("This is a rehearsal on the CPU, and its figures mean nothing.")
        return torch.device("cpu")
    print(f"PyTorch {torch.__version__}, on {torch.cuda.get_device_name()}")
    return torch.device("cuda")


def seconds_of(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The mean of so many calls, after two that are not timed."""
    for count in (2, repeats):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / repeats


def cell(measure: Callable[[], str]) -> str:
    """One failure, such as a peer that is not installed, does not end the table."""
    try:
        return measure()
    except (ImportError, RuntimeError) as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0][:100]}"
