"""What the recorders share: the record file, the command line and hard inputs.

A record is one safetensors file. Its metadata entry "record" is JSON with the peer's versions,
the seed and the list of cases; array `name` of case `i` is the tensor "i/name".
tests/support/records.hpp reads it back. Some peers need Python 3.8, so this file runs there.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file


class Recorder:
    """Collects the cases of one peer, under the `--seed` and `--out` of the command line."""

    def __init__(self, peer: str, versions: dict[str, str]) -> None:
        parser = argparse.ArgumentParser(description=f"Record what {peer} computes.")
        parser.add_argument("--seed", type=int, default=0, help="seed of the random inputs")
        parser.add_argument(
            "--out", type=Path, default=Path(__file__).parent / "records", help="output folder"
        )
        arguments = parser.parse_args()
        self.rng = np.random.default_rng(arguments.seed)
        self.is_live: bool = arguments.seed != 0
        self._path: Path = arguments.out / f"{peer}.safetensors"
        self._about = {"versions": versions, "seed": arguments.seed}
        self._cases: list[dict[str, Any]] = []
        self._arrays: dict[str, np.ndarray] = {}

    def add(self, op: str, **fields: Any) -> None:
        """Adds a case of `op`: NumPy arrays, and numbers, booleans or strings as attributes."""
        attributes = {}
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                dtype = np.uint8 if value.dtype == np.bool_ else value.dtype
                self._arrays[f"{len(self._cases)}/{name}"] = np.array(value, dtype, order="C")
            else:
                attributes[name] = value.item() if isinstance(value, np.generic) else value
        self._cases.append({"op": op, "attributes": attributes})

    def save(self) -> None:
        record = {**self._about, "cases": self._cases}
        text = json.dumps(record, separators=(",", ":"), allow_nan=False)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        save_file(self._arrays, str(self._path), metadata={"record": text})
        print(f"{self._path}: {len(self._cases)} cases, {self._path.stat().st_size} bytes")


def with_neighbours(values: Any, dtype: Any = np.float32) -> np.ndarray:
    """The values, and the next number of `dtype` on either side of each."""
    middle = np.asarray(values, dtype).ravel()
    far = np.full_like(middle, np.inf)
    return np.concatenate([np.nextafter(middle, -far), middle, np.nextafter(middle, far)])


def ties(rng: np.random.Generator, step: float, low: float, high: float, count: int) -> np.ndarray:
    """Points midway between the levels `low * step` to `high * step`, in float64.

    They are exact ties if `step` is a power of two.
    """
    return (low + rng.integers(0, round(high - low), count) + 0.5) * float(step)


def edges(step: float, low: float, high: float) -> np.ndarray:
    """The end levels, and the points half a step inside and outside them, in float64."""
    return np.array([low - 0.5, low, low + 0.5, high - 0.5, high, high + 0.5]) * float(step)


def hard_inputs(
    rng: np.random.Generator,
    step: float,
    low: float,
    high: float,
    count: int = 67,
    dtype: Any = np.float32,
) -> np.ndarray:
    """`count` shuffled inputs for the levels `low * step` to `high * step`.

    `low` is qmin - zero_point and `high` is qmax - zero_point. The inputs are the edges and some
    ties, each with its neighbours, both zeros, and random values that overshoot the range.
    """
    fixed = np.concatenate(
        [with_neighbours(edges(step, low, high), dtype), np.array([0.0, -0.0], dtype)]
    )
    spare = count - fixed.size
    if spare < 0:
        raise ValueError(f"count must be at least {fixed.size}, got {count}")
    near_ties = with_neighbours(ties(rng, step, low, high, spare // 4), dtype)
    margin = 1 + (high - low) / 4
    anywhere = rng.uniform(low - margin, high + margin, spare - near_ties.size) * float(step)
    return rng.permutation(np.concatenate([fixed, near_ties, anywhere.astype(dtype)]))


def stack_channels(channels: Sequence[np.ndarray], shape: Sequence[int], axis: int) -> np.ndarray:
    """An array of `shape` whose slice `i` along `axis` holds the elements of `channels[i]`."""
    others = [*shape[:axis], *shape[axis:][1:]]
    return np.ascontiguousarray(np.stack([c.reshape(others) for c in channels], axis))


def gradients(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """Random upstream gradients of both signs, with the shape and type of `like`."""
    return rng.standard_normal(like.shape).astype(like.dtype)
