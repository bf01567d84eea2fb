"""Records PyTorch's stateless ops: affine and learnable fake quantization, and quantization."""

from __future__ import annotations

import numpy as np
import torch
from common import Recorder, gradients, hard_inputs
from torch_support import (
    CHANNEL_LAYOUTS,
    GRIDS,
    array,
    channel_inputs,
    leaf,
    name_of,
    recorder,
    scales,
)

# Each element type, and the NumPy type in which ties get their neighbours.
ELEMENT_TYPES = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.float16: np.float16,
    torch.bfloat16: np.float32,
}


def add_masked(r: Recorder, op: str, x: torch.Tensor, result: tuple, **arguments: object) -> None:
    y, mask = result
    dy = torch.tensor(gradients(r.rng, array(x))).to(x.dtype)
    (dx,) = torch.autograd.grad(y, x, dy)
    tensors = {"x": x, "y": y, "mask": mask, "dy": dy, "dx": dx}
    r.add(op, dtype=name_of(x.dtype), **{k: array(v) for k, v in tensors.items()}, **arguments)


def per_tensor(r: Recorder, dtype: torch.dtype) -> None:
    for (low, high, zero), scale in zip(GRIDS, scales(r.rng, len(GRIDS))):
        x = leaf(
            hard_inputs(r.rng, scale, low - zero, high - zero, 67, ELEMENT_TYPES[dtype]), dtype
        )
        arguments = {"scale": float(scale), "zero_point": zero, "quant_min": low, "quant_max": high}
        result = torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(x, **arguments)
        add_masked(r, "per_tensor_affine", x, result, **arguments)


def per_channel(r: Recorder, dtype: torch.dtype, zero_type: type) -> None:
    for (low, high, zero), layout in zip(GRIDS[::2], CHANNEL_LAYOUTS):
        scale = scales(r.rng, 3)
        if zero_type is np.int32:
            op, others = "per_channel_affine", r.rng.integers(low, high + 1, 2)
        else:
            op, others = "per_channel_affine_float", [r.rng.uniform(low, high), low - 2.25]
        zeros = np.array([zero, *others], zero_type)
        values = channel_inputs(
            r.rng, layout, scale, low - zeros, high - zeros, ELEMENT_TYPES[dtype]
        )
        x = leaf(values, dtype)
        arguments = {"axis": layout[1], "quant_min": low, "quant_max": high}
        result = torch.ops.aten.fake_quantize_per_channel_affine_cachemask(
            x, torch.tensor(scale), torch.tensor(zeros), **arguments
        )
        add_masked(r, op, x, result, scale=scale, zero_point=zeros, **arguments)


def learnable_gradients(
    rng: np.random.Generator,
    x: np.ndarray,
    scale: np.ndarray,
    raw_zero: np.ndarray,
    axis: int,
    limits: tuple[int, int],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Upstream gradients, and the summed magnitudes of each parameter gradient's terms.

    PyTorch's backward adds the zero point before it rounds, and its forward after. Where that
    changes the level the backward contradicts the forward, and the upstream gradient is 0.
    """
    others = tuple(i for i in range(x.ndim) if i != axis)
    step = np.expand_dims(scale, others)
    zero = np.expand_dims(np.clip(np.rint(raw_zero), *limits), others)
    level = np.rint(x * (1 / step)) + zero
    agreed = level == np.rint((x.astype(np.float64) * (1 / step) + zero).astype(np.float32))
    agreed &= level == np.rint(x * (1 / step) + zero)
    dy = gradients(rng, x) * agreed
    clamped = np.clip(level, *limits)
    slope = clamped - zero - np.where(level == clamped, x / step.astype(np.float64), 0)
    return dy, {
        "scale_terms": np.abs(dy * slope).sum(others),
        "zero_point_terms": np.abs(dy * step * (level != clamped)).sum(others),
    }


def learnable(
    r: Recorder,
    op: str,
    layout: tuple[tuple[int, ...], int],
    scale: np.ndarray,
    raw_zero: np.ndarray,
    limits: tuple[int, int],
) -> None:
    axis, (low, high) = layout[1], limits
    zero = np.clip(np.rint(raw_zero), low, high)
    values = channel_inputs(r.rng, layout, scale, low - zero, high - zero)
    dy, terms = learnable_gradients(r.rng, values, scale, raw_zero, axis, limits)
    factor = float(r.rng.choice([1.0, (values.size * high) ** -0.5]))
    inputs = leaf(values), leaf(scale), leaf(raw_zero)
    y = differentiated = torch._fake_quantize_learnable_per_channel_affine(
        *inputs, axis, low, high, factor
    )
    if op == "learnable_per_tensor":
        y = torch._fake_quantize_learnable_per_tensor_affine(*inputs, low, high, factor)
        # Elsewhere this op's backward takes another zero point than its forward, and the
        # gradients are those of the per-channel op with one channel.
        if np.trunc(np.clip(raw_zero + 0.5, low, high)) == zero:
            differentiated = y
    dx, dscale, dzero = torch.autograd.grad(differentiated, inputs, torch.tensor(dy))
    _, mask = torch.ops.aten.fake_quantize_per_channel_affine_cachemask(
        inputs[0], torch.tensor(scale), torch.tensor(zero).int(), axis, low, high
    )
    results = {"y": y, "mask": mask, "dx": dx, "dscale": dscale, "dzero_point": dzero}
    r.add(
        op,
        x=values,
        dy=dy,
        scale=scale,
        zero_point=raw_zero,
        axis=axis,
        quant_min=low,
        quant_max=high,
        grad_factor=factor,
        **{name: array(tensor) for name, tensor in results.items()},
        **{name: magnitude * factor for name, magnitude in terms.items()},
    )


def learnable_pair(r: Recorder) -> None:
    grids = [*GRIDS, (0, 15, 2.5), (0, 15, 2.7), (0, 15, 19.0), (0, 15, -4.0)]
    for (low, high, zero), scale in zip(grids, scales(r.rng, len(grids))):
        parameters = np.array([scale]), np.array([zero], np.float32)
        learnable(r, "learnable_per_tensor", ((1, 67), 0), *parameters, (low, high))
    for (low, high, zero), layout in zip(GRIDS, CHANNEL_LAYOUTS * 2):
        zeros = np.array([zero, *r.rng.uniform(low - 2, high + 2, 2)], np.float32)
        learnable(r, "learnable_per_channel", layout, scales(r.rng, 3), zeros, (low, high))


def quantization(r: Recorder) -> None:
    def add(op: str, x: np.ndarray, q: torch.Tensor, **arguments: object) -> None:
        codes, y = array(q.int_repr()), array(q.dequantize())
        r.add(op, dtype=name_of(q.dtype), x=x, codes=codes, y=y, **arguments)

    grids = [(torch.quint8, 0, 255, 37), (torch.qint8, -128, 127, -37)]
    for dtype, low, high, zero in [*grids, (torch.qint32, -70000, 70000, 0)]:
        for scale in scales(r.rng, 2):
            x = hard_inputs(r.rng, scale, low - zero, high - zero)
            q = torch.quantize_per_tensor(torch.tensor(x), float(scale), zero, dtype)
            add("quantize_per_tensor", x, q, scale=scale, zero_point=zero)
    for (dtype, low, high, zero), layout in zip(grids, CHANNEL_LAYOUTS):
        scale, zeros = scales(r.rng, 3), np.array([zero, *r.rng.integers(low, high + 1, 2)])
        x = channel_inputs(r.rng, layout, scale, low - zeros, high - zeros)
        q = torch.quantize_per_channel(*map(torch.tensor, (x, scale, zeros)), layout[1], dtype)
        add("quantize_per_channel", x, q, scale=scale, zero_point=zeros, axis=layout[1])


def main() -> None:
    r = recorder("pytorch")
    for dtype in ELEMENT_TYPES:
        per_tensor(r, dtype)
        per_channel(r, dtype, np.int32)
        per_channel(r, dtype, np.float32)
    learnable_pair(r)
    quantization(r)
    r.save()


if __name__ == "__main__":
    main()
