"""What an error in a layer's weight costs the whole model, and GPTQ against that cost.

The KL divergence that an error E adds is about trace(E' G E H) / 2, where H holds the moments of
the layer's inputs and G those of the gradients of its outputs.
"""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor

from ..functional import QParams
from ..ops._algorithms import InputMoments, gptq
from ..scheme import Scheme

_ROW_BLOCKS = 12
_MOST_MEDIANS = 16


def fisher_probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random gradient of the logits, whose covariance is the curvature of the KL divergence.

    That of a sampled label has the same covariance, but far heavier tails.
    """
    shares = logits.detach().softmax(-1)
    signs = torch.empty_like(shares, device="cpu").random_(2, generator=generator)
    signs = signs.to(shares.device).mul_(2).sub_(1)
    noise = signs.mul_(shares.sqrt())
    return noise.addcmul_(shares, noise.sum(-1, keepdim=True), value=-1)


def has_own_rows(scheme: Scheme, weight: Tensor) -> bool:
    """Whether no two rows share a scale."""
    return scheme.granularity.grid_shape(weight.shape)[0] == len(weight)


def _sizes(rows: Tensor) -> Tensor:
    """Their lengths, kept well away from zero."""
    lengths = rows.norm(dim=-1, keepdim=True)
    return lengths.clamp(min=1e-4 * lengths.mean().item() + 1e-18)


def _tamed(errors: Tensor, counts: Tensor) -> Tensor:
    """Shortens the few rows that are far longer than most. The cost of so large an error is not its
    square, and no small change of a weight can mend it."""
    lengths = errors.norm(dim=-1, keepdim=True) * counts.sqrt()
    return errors * (_MOST_MEDIANS * lengths.median() / lengths).nan_to_num(1).clamp(max=1)


class Curvature:
    """G of one layer, from the float model, and then H, from the inputs that the layer really gets.
    A token counts as the root of its share of the cost, since a few tokens would otherwise outweigh
    all the rest."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = (InputMoments(n).to(weight.device) for n in weight.shape)
        self.squares = weight.new_zeros(weight.shape[1], dtype=torch.float64)  # of the float inputs
        self._batches: list[tuple[Tensor, Tensor]] = []  # those inputs, and what each token counts
        self._divisors = weight.new_ones(weight.shape[1])

    def accumulate(self, x: Tensor, dy: Tensor) -> None:
        counts = _sizes(dy) / _sizes(x)
        self.squares += counts[:, 0] @ x.square()
        self.outputs.accumulate(dy / counts.sqrt())
        self._batches.append((x.bfloat16(), counts))

    def divide_inputs(self, divisors: Tensor) -> None:
        self._divisors *= divisors

    def divide_outputs(self, divisors: Tensor) -> None:
        self.outputs.sums *= divisors.double().outer(divisors)

    def measure_inputs(self, x: Tensor) -> None:
        """Takes H from the inputs x, or from the float ones if x has other tokens. `corrected` and
        `round` need it."""
        for tokens, old, counts in self._float_inputs():
            self.inputs.accumulate((x[tokens] if self._is_paired(x) else old) * counts.sqrt())

    def corrected(self, weight: Tensor, x: Tensor, owed: Tensor | None = None) -> Tensor:
        """The weight that best gives the old outputs from the inputs x, plus what is `owed`."""
        assert self.inputs.tokens == self.outputs.tokens, "call measure_inputs once first"
        sums = torch.zeros_like(weight)
        for tokens, old, counts in self._float_inputs() if self._is_paired(x) else ():
            errors = old.sub_(x[tokens]) @ weight.T + (0 if owed is None else owed[tokens])
            sums.addmm_((_tamed(errors, counts) * counts).T, x[tokens])
        move = torch.cholesky_solve(sums.T.double(), self._factor(self.inputs.sums))
        return weight + move.T.float()

    def round(self, weight: Tensor, scheme: Scheme) -> tuple[Tensor, QParams]:
        """Runs GPTQ on blocks of rows in turn. The later rows make up for the earlier ones."""
        assert self.inputs.tokens == self.outputs.tokens, "call measure_inputs once first"
        if not has_own_rows(scheme, weight):
            return gptq(weight, scheme, self.inputs, shrinkage=self._shrinkage())
        order = self.outputs.importance().argsort(stable=True)
        factor = self._factor(self.outputs.sums[order][:, order])
        rest, size = weight[order].double(), -(-len(weight) // _ROW_BLOCKS)
        sums, parts = torch.zeros_like(rest), []
        for first in reversed(range(0, len(weight), size)):
            rows = slice(first, first + size)
            move = torch.linalg.solve_triangular(factor[rows, rows].T, sums[rows], upper=True)
            moved = (rest[rows] + move).float()
            y, qparams = gptq(moved, scheme, self.inputs, shrinkage=self._shrinkage())
            sums[:first] += factor[rows, :first].T @ (rest[rows] - y)
            parts.append((y, *qparams))
        y, *found = (torch.cat(each[::-1])[order.argsort()] for each in zip(*parts))
        return y, QParams(*found)

    def _is_paired(self, x: Tensor) -> bool:
        return len(x) == int(self.outputs.tokens)

    def _float_inputs(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each batch's place among the tokens, a copy of its inputs, and what its tokens count."""
        first = 0
        for stored, counts in self._batches:
            yield slice(first, first := first + len(stored)), stored / self._divisors, counts

    def _shrinkage(self) -> float:
        return 0.1 + 2000 / max(int(self.inputs.tokens), 2000)

    def _factor(self, sums: Tensor) -> Tensor:
        """Cholesky's. Gradients and drifts are noisier than inputs, and get twice the shrinkage."""
        squares = sums.diagonal()
        added = 2 * self._shrinkage() * squares + 0.01 * squares.mean() + 1e-100
        return torch.linalg.cholesky(sums + added.diag())
