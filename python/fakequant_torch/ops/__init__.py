"""Loads the C++ ops, and tells torch.compile their results' shapes and autograd their gradients."""

from __future__ import annotations

import math
from importlib.resources import files
from typing import Any, Callable

import torch
from torch import Tensor

from ..scheme import decode_granularity

torch.ops.load_library(str(files(__package__) / "_cpu.so"))
ops = torch.ops.fakequant


def refuse_cuda(*_: Any) -> None:
    raise RuntimeError(
        "fakequant_torch was built without its CUDA part. Put nvcc on the PATH, and install it "
        "again in this environment with `pip install --no-build-isolation --no-cache-dir .`; "
        "pip then names the version with +cuda."
    )


# The second library needs PyTorch's own for CUDA.
if (cuda_part := files(__package__) / "_cuda.so").is_file() and torch.version.cuda:
    torch.ops.load_library(str(cuda_part))
else:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("fakequant::") and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CPU"
        ):
            torch.library.impl(name, "CUDA", refuse_cuda)


def on_cpu(op: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    """Runs an op that only the CPU has, and returns its tensors on the device of the first."""

    def moved(value: Any, device: torch.device | str) -> Any:
        return value.detach().to(device) if isinstance(value, Tensor) else value

    result = op(*(moved(value, "cpu") for value in (first, *others)))
    if isinstance(result, tuple):
        return tuple(moved(value, first.device) for value in result)
    return moved(result, first.device)


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Every op takes its tensors, then the scheme (its only list), any settings, and the seed."""
    tensors = [type(value) for value in inputs].index(list)
    ctx.save_for_backward(*inputs[:tensors], inputs[-1])
    ctx.settings = inputs[tensors:-1]


def saved_inputs(ctx: Any) -> tuple[Any, ...]:
    *tensors, seed = ctx.saved_tensors
    return *tensors, *ctx.settings, seed


def only_needed(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    """One entry for each input, from the gradients of the first few."""
    padded = [*gradients, *[None] * len(ctx.needs_input_grad)]
    return tuple(g if needed else None for g, needed in zip(padded, ctx.needs_input_grad))


def register(
    op: Any,
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    save: Callable[..., None] | None = save_inputs,
) -> None:
    torch.library.register_fake(op.default, fake)
    torch.library.register_autograd(op.default, backward, setup_context=save)


def like_x(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def register_straight_through(forward_op: Any, backward_op: Any) -> None:
    """Only x gets a gradient. The backward masks dy, and so is its own derivative."""

    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return only_needed(ctx, backward_op(dy, *saved_inputs(ctx)))

    def double_backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
        return only_needed(ctx, backward_op(ddx, *saved_inputs(ctx)[1:]))

    register(forward_op, like_x, backward)
    register(backward_op, lambda dy, x, *_: torch.empty_like(x), double_backward)


def register_learned(forward_op: Any, backward_op: Any, parameters: int) -> None:
    """x and the parameters after it get gradients, all from one pass."""

    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return only_needed(ctx, *backward_op(dy, *saved_inputs(ctx)))

    def fake_gradients(dy: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        shapes = [(0,) if p is None else p.shape for p in rest[:parameters]]
        return torch.empty_like(x), *(x.new_empty(s, dtype=torch.float32) for s in shapes)

    def double_backward(*_: Any) -> None:
        raise NotImplementedError(f"{forward_op} has no second derivative")

    register(forward_op, like_x, backward)
    register(backward_op, fake_gradients, double_backward)


register_straight_through(ops.fake_quant, ops.fake_quant_backward)
register_straight_through(ops.dynamic_fake_quant, ops.dynamic_fake_quant_backward)
register_learned(ops.lsq, ops.lsq_backward, parameters=2)
register_learned(ops.dsq, ops.dsq_backward, parameters=3)
register_learned(ops.tqt, ops.tqt_backward, parameters=1)
register_learned(ops.pact, ops.pact_backward, parameters=2)
register_learned(ops.pareto, ops.pareto_backward, parameters=1)
register_learned(ops.learned_round, ops.learned_round_backward, parameters=3)


def rotate_back(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *rotation, inverse = ctx.settings
    return only_needed(ctx, ops.hadamard(dy, *ctx.saved_tensors, *rotation, not inverse))


def save_rotation(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.settings = inputs[2:]


def save_gradient(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1])


def like_x_with_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The mask has the size of `SteMask::bytes_for`."""
    return torch.empty_like(x), x.new_empty(16 + (x.numel() + 31) // 32 * 4, dtype=torch.uint8)


def mask_gradient(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return only_needed(ctx, ops._apply_mask(dy, *ctx.saved_tensors))


register(
    ops._fake_quant_with_mask,
    like_x_with_mask,
    mask_gradient,
    lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)
register(
    ops._apply_mask,
    like_x,
    mask_gradient,
    lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)
register(ops.hadamard, like_x, rotate_back, save_rotation)
register(ops._identity_ste_fake_quant, like_x, only_needed, None)
register(
    ops.ada_round_penalty,
    lambda v, _: (v.new_empty((), dtype=torch.float32), torch.empty_like(v)),
    lambda ctx, dy, _: only_needed(ctx, dy * ctx.saved_tensors[0]),
    save_gradient,
)


@torch.library.register_fake(ops.dynamic_qparams.default)
def fake_qparams(x: Tensor, scheme: list[int]) -> tuple[Tensor, Tensor]:
    scale = x.new_empty(decode_granularity(scheme).grid_shape(x.shape), dtype=torch.float32)
    return scale, torch.empty_like(scale)


@torch.library.register_fake(ops._stored.default)
def fake_stored(scale: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    stored = scale.new_empty(scale.shape, dtype=torch.float32)
    return stored, torch.empty_like(stored)


@torch.library.register_fake(ops._ranges.default)
def fake_ranges(x: Tensor, scheme: list[int]) -> Tensor:
    groups = math.prod(decode_granularity(scheme).grid_shape(x.shape))
    return x.new_empty((groups, 2), dtype=torch.float64)
