"""GPTQ on one weight, along its columns and along its rows.

An error E in a weight adds about trace(E' G E H) / 2 to the KL divergence, where H has the moments
of the layer's inputs, and G those of the gradients of its outputs. Given their Cholesky factors,
each span of columns, and each band of rows, can make up for the errors of those that are done.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

import torch
from torch import Tensor

from ..functional import QParams
from ..nn._fallback import block_size
from ..nn._quantizers import settled
from ..ops import ops
from ..ops._algorithms import search_qparams
from ..scheme import Scheme
from ._moments import Moments

_BANDS = 12  # more gain little, and each takes a pass over the spans
_LEAST_BANDS = 4  # so that the rows of a small weight make up for each other too
_BAND_STEP = 48  # the rows that the CPU's kernel takes at a time
_PLAIN_BAND = 16384  # with no G, bands only save memory
_GIVEN_SPAN = 128  # the width of a span whose scales are known before its turn
_WIDEST_SPAN = 1024  # that the library takes
_LEAST_IMPORTANCE = 0.01  # over the mean, so that a column that was idle here still counts
# Gradients are noisier than inputs, and so are the errors that a correction is fitted to.
NOISY = 2


class Rounded(NamedTuple):
    scheme: Scheme
    rows: Tensor
    qparams: QParams


class Part(NamedTuple):
    """Some rows of a weight, such as an expert's, with their H and their G."""

    rows: slice
    inputs: Moments
    outputs: Moments | None


def has_own_rows(scheme: Scheme, weight: Tensor) -> bool:
    """Whether no two rows share a scale."""
    return scheme.granularity.grid_shape(weight.shape)[0] == len(weight)


def spread(values: Tensor, scheme: Scheme, shape: torch.Size) -> Tensor:
    """From one for each group to one for each weight."""
    for axis, size in enumerate(scheme.granularity.block, scheme.granularity.axis):
        length = shape[axis]
        values = values.repeat_interleave(min(size, length), axis).narrow(axis, 0, length)
    return values.expand(shape)


def searched(rows: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Rounded:
    scheme = settled(scheme, rows)
    return Rounded(scheme, rows, search_qparams(rows, scheme, importance))


class _Span(NamedTuple):
    places: slice
    factor: Tensor  # its square on the diagonal
    feedback: Tensor  # from the errors of the places after it, to its own moves


def _spans(factor: Tensor, width: int) -> Iterator[_Span]:
    """In the order of rounding, which is from the last to the first."""
    for first in reversed(range(0, len(factor), width)):
        own = slice(first, first + width)
        square, below = factor[own, own].contiguous(), factor[own.stop :, own]
        moves = torch.linalg.solve_triangular(square, below, upper=False, left=False)
        yield _Span(own, square, moves.contiguous())


class _Columns:
    """Rounds any rows against one H. If it can, it searches for each span's scales in its turn.

    The largest inputs are rounded first, while most others can still make up for them. But such a
    span stays together, so the spans have an `order`, and then the columns within each.
    """

    def __init__(self, scheme: Scheme, inputs: Moments) -> None:
        self.scheme, self.code, squares = scheme, scheme.encode(), inputs.squares
        width, count = block_size(scheme), len(squares)
        self.searches = 1 < width <= _WIDEST_SPAN and count % width == 0
        columns = torch.arange(count, device=squares.device).view(-1, width if self.searches else 1)
        columns = columns[squares[columns].sum(1).argsort(stable=True)]
        within = squares[columns].argsort(dim=1, stable=True)
        self.order, self.undo = columns.flatten(), columns.flatten().argsort()
        by_place = columns.take_along_dim(within, 1).flatten()
        factor, places = inputs.factor(by_place), by_place.argsort()[self.order]
        self.importance = factor.diagonal().square()[places]  # once the rest make up for an error
        self.spans = []
        for own, square, feedback in _spans(factor, width if self.searches else _GIVEN_SPAN):
            mine, later = places[own] - own.start, places[own.stop :] - own.stop
            self.spans.append((own, mine.argsort(), square, feedback[later][:, mine].contiguous()))

    def round(self, rows: Tensor, given: QParams | None) -> tuple[Tensor, ...]:
        """The rounded rows, and their parameters unless those are given for each weight."""
        found: tuple[Tensor, ...] = ()
        if given is None and not self.searches:
            found = search_qparams(rows, self.scheme, self.importance[self.undo])
            given = QParams(*(spread(each, self.scheme, rows.shape) for each in found))
        w = rows.index_select(1, self.order)
        y, errors, by_span = torch.empty_like(w), torch.empty_like(w), []
        for own, columns, factor, feedback in self.spans:
            moved = torch.addmm(w[:, own], errors[:, own.stop :], feedback)
            if given is None:
                importance, size = self.importance[own], self.scheme.granularity.block[0]
                by_span.append(qparams := w.new_empty(2, len(w), len(factor) // size).unbind())
            else:
                importance = None
                qparams = tuple(each.index_select(1, self.order[own]) for each in given)
            rounded = ops._round_span(moved, columns, factor, importance, *qparams, self.code)
            y[:, own], errors[:, own] = rounded, w[:, own] - rounded
        if by_span:
            groups = self.undo[::size] // size
            found = tuple(torch.cat(each[::-1], 1)[:, groups] for each in zip(*by_span))
        return y.index_select(1, self.undo), *found


def _in_bands(rows: Tensor, columns: _Columns, outputs: Moments | None) -> tuple[Tensor, ...]:
    if outputs is None:
        bands = [columns.round(band, None) for band in rows.split(_PLAIN_BAND)]
        return tuple(map(torch.cat, zip(*bands)))
    order = outputs.squares.argsort(stable=True)
    w, bands = rows[order], []
    errors, height = torch.empty_like(w), -(-len(w) // (_BANDS * _BAND_STEP)) * _BAND_STEP
    height = min(height, -(-len(w) // _LEAST_BANDS))
    for own, _, feedback in _spans(outputs.factor(order, NOISY), height):
        bands.append(columns.round(torch.addmm(w[own], feedback.T, errors[own.stop :]), None))
        errors[own] = w[own] - bands[-1][0]
    return tuple(torch.cat(each[::-1])[order.argsort()] for each in zip(*bands))


def round_weight(rows: Tensor, scheme: Scheme, parts: list[Part]) -> Rounded:
    """The parts are all of the rows, in their order."""
    scheme = settled(scheme, rows)
    if has_own_rows(scheme, rows):
        done = [_in_bands(rows[own], _Columns(scheme, h), g) for own, h, g in parts]
        y, *found = map(torch.cat, zip(*done))
        return Rounded(scheme, y, QParams(*found))
    squares = torch.stack([each.inputs.squares / each.inputs.unit for each in parts]).mean(0)
    qparams = search_qparams(rows, scheme, squares + _LEAST_IMPORTANCE)
    scale, zero_point = (spread(each, scheme, rows.shape) for each in qparams)
    given = (
        _Columns(scheme, h).round(rows[own], QParams(scale[own], zero_point[own]))[0]
        for own, h, _ in parts
    )
    return Rounded(scheme, torch.cat(list(given)), qparams)
