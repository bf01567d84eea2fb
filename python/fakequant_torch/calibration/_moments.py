"""The second moments of a layer's inputs, or of the gradients of its outputs."""

from __future__ import annotations

import torch
from torch import Tensor

from ._precision import narrowed

_TILE = 512  # only the tiles on and below the diagonal are multiplied
# Correlations hold less well on other text than on this one, and less still after few tokens.
_SHRINKAGE = 0.1
_SHRINKAGE_PER_COLUMN = 6  # over the number of tokens; 2 gave 5% more divergence
# This share of the mean square is added to each, so that a column that was idle here is kept.
_DAMPING = 0.01
_DAMPING_AT_ONE_TOKEN = 2


class Moments:
    def __init__(self, size: int, device: torch.device) -> None:
        self._lower = torch.zeros(size, size, device=device)
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        x = narrowed(x.flatten(0, -2))
        self.tokens += len(x)
        for first in range(0, x.shape[1], _TILE):
            end = first + _TILE
            self._lower[first:end, :end] += x[:, first:end].T @ x[:, :end]

    def scale(self, factors: Tensor) -> None:
        """As if each column had been multiplied by its factor."""
        self._lower.mul_(factors).mul_(factors[:, None])

    @property
    def squares(self) -> Tensor:
        return self._lower.diagonal()

    @property
    def unit(self) -> Tensor:
        return self.squares.mean().clamp(min=1e-30)

    def shrinkage(self) -> float:
        return _SHRINKAGE + _SHRINKAGE_PER_COLUMN * len(self._lower) / max(self.tokens, 1)

    def damping(self) -> float:
        return _DAMPING + _DAMPING_AT_ONE_TOKEN / max(self.tokens, 1)

    def factor(self, order: Tensor | None = None, caution: float = 1) -> Tensor:
        """Cholesky's lower factor of the Hessian: the moments in that order, over `unit`, with a
        larger diagonal. With no tokens, it is a multiple of the identity."""
        hessian = self._lower.tril().div_(self.unit)
        hessian += hessian.tril(-1).T
        if order is not None:
            hessian = hessian.index_select(0, order).index_select(1, order)
        shrinkage, diagonal = caution * self.shrinkage(), hessian.diagonal()
        diagonal.add_(self.damping()).mul_(1 + shrinkage)
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return factor
        if not hessian.isfinite().all():
            raise ValueError("the model's activations or their gradients are not finite")
        return self.factor(order, 2 * caution)  # the noise of the products outweighed the shrinkage
