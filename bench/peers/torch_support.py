"""What the three PyTorch peers share."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from formulas import BINS, operations
from race import Peer, Task, Way

torch.set_num_threads(1)
torch._dynamo.config.recompile_limit = 256  # the rows and sizes share functions

TORCH = operations(
    torch,
    through_fp8=lambda x: x.to(torch.float8_e4m3fn).float(),
    uniform=torch.rand,
    histogram=lambda x: torch.histc(x, BINS),
)


def torch_peer(name: str, version: str, ways: Callable[[Task], Iterable[Way]]) -> Peer:
    return Peer(name, version, ways, torch.from_numpy, torch.Tensor.data_ptr)


def compiled(work: Any) -> Any:
    return torch.compile(work, fullgraph=True, dynamic=False)
