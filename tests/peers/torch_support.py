"""What the recorders that run on PyTorch share."""

from __future__ import annotations

import numpy as np
import torch
from common import Recorder, hard_inputs, stack_channels

# Ranges with zero points that are zero, odd, negative and at either end.
GRIDS = [(0, 255, 37), (-128, 127, 0), (-128, 127, -37), (0, 15, 15), (-8, 7, -3), (0, 3, 0)]

# Shapes with 66 elements a channel, and their channel axis.
CHANNEL_LAYOUTS = [((3, 66), 0), ((6, 3, 11), 1), ((2, 33, 3), 2)]


def recorder(peer: str) -> Recorder:
    torch.set_num_threads(1)
    versions = {"torch": str(torch.__version__), "cpu": torch.backends.cpu.get_cpu_capability()}
    return Recorder(peer, versions)


def array(tensor: torch.Tensor) -> np.ndarray:
    """A copy of a tensor's values. NumPy has no bfloat16, which is widened exactly."""
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def leaf(values: np.ndarray, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.tensor(values).to(dtype).requires_grad_()


def name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def scales(rng: np.random.Generator, count: int) -> np.ndarray:
    """Random scales. The first is a power of two, so that its ties are exact."""
    values = np.exp(rng.uniform(-6, 1, count))
    values[0] = 2.0 ** rng.integers(-6, 2)
    return values.astype(np.float32)


def channel_inputs(
    rng: np.random.Generator,
    layout: tuple[tuple[int, ...], int],
    scale: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    dtype: type = np.float32,
) -> np.ndarray:
    """Hard inputs for each channel's levels, `low * scale` to `high * scale`."""
    shape, axis = layout
    count = int(np.prod(shape)) // shape[axis]
    channels = [hard_inputs(rng, *grid, count, dtype) for grid in zip(scale, low, high)]
    return stack_channels(channels, shape, axis)


def drifting_batches(rng: np.random.Generator, steps: int, shape: tuple[int, ...]) -> np.ndarray:
    """Batches whose spread and centre change from one to the next, so that an average clips."""
    per_step = (steps,) + (1,) * len(shape)
    spread, centre = rng.uniform(0.3, 4, per_step), rng.uniform(-1, 1, per_step)
    return (rng.standard_normal((steps, *shape)) * spread + centre).astype(np.float32)


def stacked(steps: list[dict[str, torch.Tensor]]) -> dict[str, np.ndarray]:
    """The fields of each step, joined along a new first axis."""
    return {name: np.stack([array(step[name]) for step in steps]) for name in steps[0]}
