"""What an error in a layer's weight costs the whole model, and GPTQ against that cost.

The KL divergence that an error E adds is about trace(E' G E H) / 2, where H holds the moments of
the layer's inputs and G those of the gradients of its outputs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .algorithms import InputMoments, gptq
from .functional import QParams
from .scheme import Scheme

_SHRINKAGE = 0.4  # of G, as `gptq` shrinks H
_DAMPING = 0.01
_ROW_BLOCKS = 12


def fisher_probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random gradient of the logits, whose covariance is the curvature of the KL divergence.

    That of a sampled label has the same covariance, but far heavier tails.
    """
    shares = logits.detach().softmax(-1)
    signs = torch.empty_like(shares).random_(2, generator=generator).mul_(2).sub_(1)
    noise = signs.mul_(shares.sqrt())
    return noise.addcmul_(shares, noise.sum(-1, keepdim=True), value=-1)


def has_own_rows(scheme: Scheme, weight: Tensor) -> bool:
    """Whether no two rows share a scale."""
    return scheme.granularity.grid_shape(weight.shape)[0] == len(weight)


class Curvature:
    """H and G of one layer. A token counts as the root of its share of the cost, since a few tokens
    would otherwise outweigh all the rest."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = map(InputMoments, weight.shape)

    def accumulate(self, x: Tensor, dy: Tensor) -> None:
        x_size, dy_size = (each.norm(dim=-1, keepdim=True).clamp(min=1e-18) for each in (x, dy))
        ratio = (dy_size / x_size).sqrt()
        self.inputs.accumulate(x * ratio)
        self.outputs.accumulate(dy / ratio)

    def round(self, weight: Tensor, scheme: Scheme) -> tuple[Tensor, QParams]:
        """Runs GPTQ on blocks of rows in turn. The later rows make up for the earlier ones."""
        if not has_own_rows(scheme, weight):
            return gptq(weight, scheme, self.inputs)
        moments = self.outputs.sums + torch.diag(_raised(self.outputs.sums.diagonal()))
        order = moments.diagonal().argsort(stable=True)
        factor = torch.linalg.cholesky(moments[order][:, order])
        rest, size = weight[order].double(), -(-len(weight) // _ROW_BLOCKS)
        sums, parts = torch.zeros_like(rest), []
        for first in reversed(range(0, len(weight), size)):
            rows = slice(first, first + size)
            move = torch.linalg.solve_triangular(factor[rows, rows].T, sums[rows], upper=True)
            y, qparams = gptq((rest[rows] + move).float(), scheme, self.inputs)
            sums[:first] += factor[rows, :first].T @ (rest[rows] - y)
            parts.append((y, *qparams))
        y, *found = (torch.cat(each[::-1])[order.argsort()] for each in zip(*parts))
        return y, QParams(*found)


def _raised(squares: Tensor) -> Tensor:
    return _SHRINKAGE * squares + _DAMPING * squares.mean() + 1e-100
