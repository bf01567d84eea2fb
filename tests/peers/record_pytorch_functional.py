"""Records PyTorch's FloatFunctional, FXFloatFunctional and QFunctional."""

from __future__ import annotations

import numpy as np
import torch
from common import Recorder, gradients
from torch.ao.nn.quantized import FloatFunctional, FXFloatFunctional, QFunctional
from torch.ao.quantization import default_fake_quant
from torch_support import array, drifting_batches, leaf, name_of, recorder, stacked

STEPS = 3

# Operand shapes: equal, one broadcast, and both broadcast.
BINARY_SHAPES = [((5, 15), (5, 15)), ((2, 3, 7), (3, 1)), ((4, 1), (1, 9))]
CAT_SHAPES = [((2, 21), (3, 21), 0), ((2, 3, 5), (2, 4, 5), 1), ((3, 5), (3, 8), -1)]

# The codes to draw for each type. Their products must fit 32 bits.
CODES = {
    torch.quint8: (np.uint8, 0, 255),
    torch.qint8: (np.int8, -128, 127),
    torch.qint32: (np.int32, -30000, 30000),
}


def call(module: torch.nn.Module, op: str, operands: list, arguments: dict) -> torch.Tensor:
    if op == "cat":
        return module.cat(operands, **arguments)
    return getattr(module, op)(*operands, *arguments.values())


def summed_magnitudes(op: str, operands: list, dy: torch.Tensor) -> dict[str, torch.Tensor]:
    """Those of the terms of each broadcast operand's gradient, before any is masked."""
    a, b = operands
    return {
        name: (dy * other if op == "mul" else dy).abs().sum_to_size(own.shape)
        for name, own, other in [("da_terms", a, b), ("db_terms", b, a)]
        if own.shape != dy.shape
    }


def float_op(r: Recorder, op: str, shapes: tuple, **arguments: float) -> None:
    observed = FloatFunctional()
    observed.activation_post_process = default_fake_quant()
    for prefix, module in ("float", observed), ("fx", FXFloatFunctional()):
        inputs, steps = [drifting_batches(r.rng, STEPS, shape) for shape in shapes], []
        for step in range(STEPS):
            operands = [leaf(x[step]) for x in inputs]
            y = call(module, op, operands, arguments)
            dy = torch.tensor(gradients(r.rng, array(y)))
            fields = {"y": y, "dy": dy}
            fields.update(zip("ab", operands))
            fields.update(zip(["da", "db"], torch.autograd.grad(y, operands, dy)))
            if op != "cat" and len(set(shapes)) > 1:
                fields.update(summed_magnitudes(op, operands, dy))
            steps.append(fields)
        about = dict(arguments)
        if module is observed and "scalar" not in op:
            converted = QFunctional.from_float(observed)
            about.update(scale=converted.scale, zero_point=converted.zero_point)
        r.add(f"{prefix}_{op}", **stacked(steps), **about)


def random_zero_point(rng: np.random.Generator, dtype: torch.dtype) -> int:
    _, low, high = CODES[dtype]
    return 0 if dtype == torch.qint32 else int(rng.integers(low + 64, high - 64))


def quantized_op(
    r: Recorder, op: str, dtype: torch.dtype, shapes: tuple, scales: np.ndarray, **arguments: float
) -> None:
    storage, low, high = CODES[dtype]
    module = QFunctional()
    module.scale, module.zero_point = float(scales[2]), random_zero_point(r.rng, dtype)
    operands = [
        torch._make_per_tensor_quantized_tensor(
            torch.tensor(r.rng.integers(low, high + 1, shape).astype(storage)),
            float(scale),
            random_zero_point(r.rng, dtype),
        )
        for shape, scale in zip(shapes, scales)
    ]
    fields = {}
    for name, q in [*zip("ab", operands), ("y", call(module, op, operands, arguments))]:
        fields[name] = array(q.int_repr())
        fields[f"{name}_scale"], fields[f"{name}_zero_point"] = q.q_scale(), q.q_zero_point()
    r.add(f"quantized_{op}", dtype=name_of(dtype), **fields, **arguments)


def quantized_ops(r: Recorder, dtype: torch.dtype) -> None:
    # The ratios of the first scales put half of all sums next to a tie.
    for drawn in [0.1, 0.3, 0.2], r.rng.uniform(0.02, 0.2, 3) * [1, 1, 2]:
        scales = np.array(drawn, np.float32)
        for shapes in BINARY_SHAPES:
            quantized_op(r, "add", dtype, shapes, scales)
            quantized_op(r, "add_relu", dtype, shapes, scales)
            quantized_op(r, "mul", dtype, shapes, scales * np.float32([1, 1, 3]))
        for *shapes, dim in CAT_SHAPES:
            quantized_op(r, "cat", dtype, tuple(shapes), scales, dim=dim)
        if dtype != torch.qint32:
            for steps in (
                2.5,
                r.rng.uniform(-20, 20),
                *(r.rng.uniform(200, 900) * np.array([1, -1])),
            ):
                quantized_op(
                    r, "add_scalar", dtype, ((67,),), scales, other=steps * float(scales[0])
                )
            for other in r.rng.uniform(0.1, 3), 0.0, -r.rng.uniform(0.1, 3):
                quantized_op(r, "mul_scalar", dtype, ((67,),), scales, other=other)


def main() -> None:
    r = recorder("pytorch_functional")
    for op in "add", "add_relu", "mul":
        for shapes in [((3, 7), (3, 7)), *BINARY_SHAPES[1:]]:
            float_op(r, op, shapes)
    for *shapes, dim in CAT_SHAPES[1:]:
        float_op(r, "cat", tuple(shapes), dim=dim)
    for op in "add_scalar", "mul_scalar":
        float_op(r, op, ((3, 7),), other=r.rng.uniform(-3, 3))
    for dtype in CODES:
        quantized_ops(r, dtype)
    r.save()


if __name__ == "__main__":
    main()
