"""What the three PyTorch peers share."""

from __future__ import annotations

from typing import Any

import torch
from formulas import BINS, Grid, operations
from rows import ROWS

torch.set_num_threads(1)
torch._dynamo.config.recompile_limit = 64  # the rows share functions

TORCH = operations(
    torch,
    through_fp8=lambda x: x.to(torch.float8_e4m3fn).float(),
    uniform=torch.rand,
    histogram=lambda x: torch.histc(x, BINS),
)


def tensors(row: str) -> Grid:
    return ROWS[row].grid.converted(torch.from_numpy)


def compiled(work: Any) -> Any:
    return torch.compile(work, fullgraph=True, dynamic=False)
