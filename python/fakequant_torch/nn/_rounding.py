"""The quantizers that learn which way each weight is rounded."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .. import functional
from ..functional import LearnedRounding, QParams
from ..ops import ops
from ..scheme import IntFormat, ScaleRule, Scheme, Symmetry
from ._quantizers import FixedQuantizer


def has_free_scales(scheme: Scheme) -> bool:
    rule = scheme.scale_rule
    return rule not in (ScaleRule.power_of_two, ScaleRule.nvfp4) and rule.name[:3] != "mx_"


def as_stored(scheme: Scheme, scale: Tensor, zero_point: Tensor) -> QParams:
    """Rounds both as the scheme stores them, and passes their gradients straight through."""
    shift = None if scheme.symmetry is Symmetry.symmetric else zero_point.detach()
    stored = ops._stored(scale.detach(), shift, scheme.encode())
    return QParams(*(s + (raw - raw.detach()) for s, raw in zip(stored, (scale, zero_point))))


class AutoRoundQuantizer(FixedQuantizer):
    """Learns an offset `v` for each weight, and a factor for each end of each group's range.

    A symmetric scheme has only `upper_factor`, and one whose scales are not free has neither.
    """

    def __init__(self, scheme: Scheme | str, x: Tensor, qparams: QParams | None = None) -> None:
        super().__init__(scheme, x, qparams)
        self.v = nn.Parameter(x.new_zeros(x.shape, dtype=torch.float32))
        free, shifts = has_free_scales(self.scheme), self.scheme.symmetry is not Symmetry.symmetric
        self.upper_factor = nn.Parameter(torch.ones_like(self.scale)) if free else None
        self.lower_factor = nn.Parameter(torch.ones_like(self.scale)) if free and shifts else None
        self._to_encode(x)  # refuses a scheme that it cannot take

    def forward(self, x: Tensor) -> Tensor:
        method = LearnedRounding.auto_round
        return functional.learned_round(x, self.scheme, self.v, *self._qparams(), method=method)

    def deployed(self, x: Tensor) -> tuple[Scheme, QParams]:
        return self.scheme, QParams(*(values.detach() for values in self._qparams()))

    def _to_encode(self, x: Tensor) -> Tensor:
        return self.forward(x.float()).detach()

    def _qparams(self) -> QParams:
        scheme, scale, shift = self.scheme, self.scale, self.zero_point
        if self.upper_factor is None:
            return QParams(scale, shift)
        if self.lower_factor is None:
            return as_stored(scheme, scale * self.upper_factor, shift)
        assert isinstance(scheme.format, IntFormat)
        qmin, qmax = scheme.format.qmin, scheme.format.qmax
        is_offset = scheme.symmetry is Symmetry.offset
        low, high = (q * scale + shift if is_offset else (q - shift) * scale for q in (qmin, qmax))
        # As changes, so that factors of 1 give exactly the first parameters.
        rise = low * (self.lower_factor - 1)
        growth = (high * (self.upper_factor - 1) - rise) / (qmax - qmin)
        if is_offset:
            return as_stored(scheme, scale + growth, shift + rise - qmin * growth)
        steps = (low + rise) / (scale + growth).clamp(min=torch.finfo().tiny)
        return as_stored(scheme, scale + growth, qmin - steps)


class AdaRoundQuantizer(FixedQuantizer):
    """Learns `v` for each weight. It lies between two levels in training, and else on one."""

    def __init__(self, scheme: Scheme | str, x: Tensor, qparams: QParams | None = None) -> None:
        super().__init__(scheme, x, qparams)
        given = self.scale, self.zero_point, self.scheme.encode()
        self.v = nn.Parameter(ops._ada_round_initialize(x.detach(), *given))

    def forward(self, x: Tensor) -> Tensor:
        return self._round(x, soft=self.training)

    def _to_encode(self, x: Tensor) -> Tensor:
        return self._round(x.float(), soft=False).detach()

    def _round(self, x: Tensor, soft: bool) -> Tensor:
        method = LearnedRounding.ada_round if soft else LearnedRounding.hard_ada_round
        return functional.learned_round(
            x, self.scheme, self.v, self.scale, self.zero_point, method=method
        )
