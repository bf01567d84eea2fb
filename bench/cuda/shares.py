"""Times the package's ops beside their peers, on bfloat16, as shares of a copy's bandwidth."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import fakequant_torch as fq
import torch
from timing import cell, device_to_use, seconds_of
from torch import Tensor

Calls = dict[str, Callable[[], object]]
ops = torch.ops.fakequant


def given(x: Tensor, scale: Tensor) -> Tensor:
    return ((x / scale).round().clamp(-8, 7) * scale).to(x.dtype)


def int4(x: Tensor, size: int) -> Tensor:
    groups = x.unflatten(1, (-1, size))
    return given(groups, groups.abs().amax(-1, keepdim=True).float() / 7).flatten(1)


def fp8(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def nvfp4(x: Tensor) -> Tensor:
    groups = x.unflatten(1, (-1, 16)).float()
    stored = (groups.abs().amax(-1, keepdim=True) / 6 / 0.002).clamp(2**-6, 448)
    scale = stored.to(torch.float8_e4m3fn).float() * 0.002
    size = (groups / scale).abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step * scale).copysign(groups).to(x.dtype).flatten(1)


def lsq_backward(dy: Tensor, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    dy, steps = dy.unflatten(1, (-1, 32)), x.unflatten(1, (-1, 32)) / scale[..., None]
    level = steps.round().clamp(-8, 7)
    inside = level == steps.round()
    return dy * inside, (dy * (level - steps * inside)).sum(-1)


def torchao(x: Tensor, quantizers: list[Any]) -> Tensor:
    from torchao.quantization import qat

    if not quantizers:
        quantizers.append(
            qat.IntxFakeQuantizer(qat.IntxFakeQuantizeConfig(torch.int4, group_size=32))
        )
    return quantizers[0](x)


def compiled(function: Callable[..., Any], *arguments: Any) -> Calls:
    return {"torch.compile": partial(torch.compile(function, dynamic=False), *arguments)}


def rows(x: Tensor) -> Iterator[tuple[str, int, Callable[[], object], Calls]]:
    """Each row's name, the tensors that it has to read or write, our call, and those of peers."""
    by_row, by_group = fq.parse_scheme("int4 channel"), fq.parse_scheme("int4 group:32")
    scale, dy = fq.dynamic_qparams(x, by_row).scale, x.flip(0)
    own = x, scale.flatten(), torch.zeros_like(scale.flatten(), dtype=torch.int32), 0, -8, 7
    peers = {"PyTorch": partial(torch.fake_quantize_per_channel_affine, *own)}
    ours = partial(fq.fake_quant, x, by_row, scale)
    yield "forward, int4 channel", 2, ours, peers | compiled(given, x, scale)

    dynamic: dict[str, Calls] = {
        "int4 group:32": compiled(int4, x, 32) | {"torchao": partial(torchao, x, [])},
        "int4 channel": compiled(int4, x, x.shape[1]),
        "e4m3fn token": compiled(fp8, x),
        "nvfp4 tensor_scale 0.002": compiled(nvfp4, x),
    }
    for words in (
        *dynamic,
        "int4 group:32 half_away",
        "gguf:q4_0",
        "mxfp4",
        "nvfp4",
        "nf4 group:64",
    ):
        ours = partial(fq.dynamic_fake_quant, x, fq.parse_scheme(words))
        yield f"scale and forward, {words}", 2, ours, dynamic.get(words, {})

    scale = fq.dynamic_qparams(x, by_group).scale
    saved = dy, x, scale, None, by_group.encode()
    yield "straight-through backward, group:32", 3, partial(ops.fake_quant_backward, *saved), {}
    ours = partial(ops.lsq_backward, *saved, None)
    yield "LSQ's backward, group:32", 3, ours, compiled(lsq_backward, dy, x, scale)


def main() -> None:
    device = device_to_use(__doc__)
    side = 8192 if device.type == "cuda" else 64
    x = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    copy = partial(torch.empty_like(x).copy_, x)

    def share(call: Callable[[], object], tensors: int) -> str:
        return f"{seconds_of(copy, device, 100) / seconds_of(call, device, 100) * tensors / 2:.2f}"

    for name, tensors, ours, peers in rows(x):
        calls = {"fakequant": ours, **peers}
        cells = (f"{who} {cell(partial(share, call, tensors))}" for who, call in calls.items())
        print(f"{name:46}{'   '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
