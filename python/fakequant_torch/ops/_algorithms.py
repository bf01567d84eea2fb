"""Better parameters and codes for one weight, from what its layer's inputs are like."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..functional import QParams
from ..nn._quantizers import KeepsTypes
from ..scheme import Scheme, _encoded
from . import on_cpu, ops


def search_qparams(
    x: Tensor,
    scheme: Scheme,
    importance: Tensor | None = None,
    *,
    ratios: Sequence[float] = (),
    refit: bool = True,
) -> QParams:
    """The parameters with the least squared error among many, weighted for each column."""
    weights = None if importance is None else importance.detach().double()
    return QParams(*on_cpu(ops._search_qparams, x, weights, _encoded(scheme), list(ratios), refit))


class InputMoments(KeepsTypes):
    """The `sums` of the product of each two inputs of a layer, over so many `tokens`."""

    sums: Tensor
    tokens: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer(
            "sums", on_cpu(ops._input_sums, torch.empty(0, max(columns, 0)), columns)
        )
        self.register_buffer("tokens", torch.tensor(0))

    def accumulate(self, inputs: Tensor) -> None:
        """The last axis is the layer's inputs. A tensor that is not finite is refused."""
        self.sums += ops._input_sums(inputs.detach().cpu(), len(self.sums)).to(self.sums.device)
        self.tokens += inputs.numel() // len(self.sums)

    def merge(self, other: InputMoments) -> None:
        if other.sums.shape != self.sums.shape:
            raise ValueError(f"cannot merge {len(other.sums)} columns into {len(self.sums)}")
        self.sums += other.sums.to(self.sums.device)
        self.tokens += other.tokens.to(self.tokens.device)

    def importance(self) -> Tensor:
        """The mean square of each input."""
        return self.sums.diagonal() / self.tokens.clamp(min=1)


def gptq(
    weight: Tensor,
    scheme: Scheme,
    moments: InputMoments,
    qparams: QParams | None = None,
    *,
    act_order: bool = True,
    shrinkage: float | None = None,
    damping: float | None = None,
) -> tuple[Tensor, QParams]:
    """The rounded weight, and its parameters: those that are given, or else searched ones."""
    scale, zero_point = qparams or (None, None)
    settings = _encoded(scheme), act_order, shrinkage, damping
    y, *found = on_cpu(
        ops._gptq, weight, moments.sums, int(moments.tokens), scale, zero_point, *settings
    )
    return y, QParams(*found)
