"""Times PyTorch's CUDA ops on the tensors of main.cu, and by the same measure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

SIDE = 8192
REPEATS = 100
INT4 = (-8, 7)


def seconds_of(call: Callable[[], object]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(REPEATS):
        call()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e-3 / REPEATS


def rows(x: torch.Tensor) -> Iterator[tuple[str, int, Callable[[], object]]]:
    """Each op's name, the tensors that it has to read or write, and a call of it."""
    dy = x.clone()
    aten = torch.ops.aten
    scale = torch.full((1,), 0.25, device=x.device)
    zero = torch.zeros_like(scale)
    forward = partial(torch.fake_quantize_per_tensor_affine, x, 0.25, 0, *INT4)
    learned = aten._fake_quantize_learnable_per_tensor_affine_backward
    yield "forward/per_tensor()", 2, forward
    yield "lsq_backward/per_tensor()", 3, partial(learned, dy, x, scale, zero, *INT4)
    yield "min_max/per_tensor()", 1, partial(torch.aminmax, x)

    scale, zero = scale.repeat(SIDE), zero.repeat(SIDE)
    learned = aten._fake_quantize_learnable_per_channel_affine_backward
    for axis in (0, 1):
        tail = f"/per_channel({axis})"
        forward = partial(torch.fake_quantize_per_channel_affine, x, scale, zero.int(), axis, *INT4)
        yield "forward" + tail, 2, forward
        yield "lsq_backward" + tail, 3, partial(learned, dy, x, scale, zero, axis, *INT4)
        yield "min_max" + tail, 1, partial(torch.aminmax, x, dim=1 - axis)


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: this PyTorch cannot use CUDA.")
        return
    print(f"PyTorch {torch.__version__}, float, on {torch.cuda.get_device_name()}")
    x = torch.randn(SIDE, SIDE, device="cuda")
    copy = partial(torch.empty_like(x).copy_, x)
    for name, tensors, call in rows(x):
        seconds = seconds_of(call)
        share = seconds_of(copy) / seconds * tensors / 2
        print(f"{name:32}{seconds * 1e6:10.0f} us   of_copy={share:.2f}")


if __name__ == "__main__":
    main()
