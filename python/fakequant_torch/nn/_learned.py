"""The quantizers that learn their scales."""

from __future__ import annotations

import sys
from functools import cache, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import functional
from ..functional import QParams
from ..ops import on_cpu, ops
from ..scheme import Scheme, _decode_scheme, qint8
from ._quantizers import Quantizer, Stateful

LEAST_REACH = 2.0**-14  # kLeastReach in C++
HAS_GROWTH = ord("\n")  # the last byte of the scheme's padding


@cache
def exempt_from_weight_decay() -> None:
    """transformers' Trainer decays every parameter but those of a few fixed names and types. It
    finds them with a function that calls itself for each child, and offers no other way in."""
    from transformers import trainer_pt_utils as finder

    find = finder.get_parameter_names

    @wraps(find)
    def outside_quantizers(model: nn.Module, *arguments: Any, **keywords: Any) -> list[str]:
        return [] if isinstance(model, Quantizer) else find(model, *arguments, **keywords)

    finder.get_parameter_names = outside_quantizers


class Learned(Stateful):
    """`_names` are the op's learned arguments. The last is None if the scheme has no use for it.

    A group that starts as zeros widens by as much as its largest magnitude grows. If there is one,
    the buffer `growth` has that magnitude for each such group, and then its first values. The
    widening is added in the forward, since FSDP would drop a write to a parameter.
    """

    _estimator: ClassVar[str]
    _names: ClassVar[tuple[str, ...]]
    growth: Tensor | None
    settings: tuple[float, ...] = ()  # the op's last arguments

    def __init__(
        self,
        scheme: Scheme | str,
        x: Tensor,
        *,
        start: str = "default",
        _from: QParams | None = None,
    ) -> None:
        """`start` may be "paper", or a method that observes, such as "min_max"."""
        super().__init__(scheme)
        self.start = start
        self._groups = Scheme(qint8, self.scheme.granularity).encode()  # to measure ranges in
        rows = on_cpu(
            ops._first_parameters, x, self._estimator, start, self.scheme.encode(), *(_from or ())
        )
        rows = rows.reshape(-1, *self.scheme.granularity.grid_shape(x.shape))
        reach, *first = rows
        for i, name in enumerate(self._names):
            self.register_parameter(
                name, nn.Parameter(first[i].clone()) if i < len(first) else None
            )
        self.register_buffer("growth", rows.movedim(0, -1).contiguous() if reach.any() else None)
        if "transformers" in sys.modules:
            exempt_from_weight_decay()

    def _grown(self, name: str, first: Tensor, times: Tensor) -> Tensor | float:
        """What a parameter gains when its levels come to reach so many times as far."""
        return first * (times - 1)

    def _learned(self) -> list[Any]:
        values = [getattr(self, name) for name in self._names]
        if self.growth is not None:
            reach, *firsts = self.growth.unbind(-1)
            times = (reach / LEAST_REACH).clamp(min=1)
            for i, first in enumerate(firsts):
                values[i] = values[i] + self._grown(self._names[i], first, times)
        return values

    @torch.no_grad()
    def _follow(self, x: Tensor, reach: Tensor) -> None:
        ranges = ops._ranges(x, self._groups)
        peak = torch.maximum(-ranges[:, 0], ranges[:, 1]).float().reshape(reach.shape)
        reach.copy_(torch.where(reach > 0, torch.maximum(reach, peak), 0))

    def _flatten(self) -> None:
        growth, self.growth = self.growth, None
        super()._flatten()
        self.growth = None if growth is None else growth.flatten(0, -2)

    def get_extra_state(self) -> Tensor:
        state = super().get_extra_state()
        if self.growth is not None:
            state[-1] = HAS_GROWTH
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Whether there is a `growth` depends on the first tensor, and so on the state."""
        if isinstance(text := state.get(f"{prefix}_extra_state"), Tensor) and len(text):
            lead, count = next(self.parameters()), 1 + len(list(self.parameters()))
            blank = torch.zeros(*lead.shape, count, dtype=torch.float32, device=lead.device)
            self.growth = blank if text[-1] == HAS_GROWTH else None
            if self.growth is not None and f"{prefix}growth" not in state:
                others[-1].append(f"{prefix}growth is missing; call start_quantizers, then load")
        super()._load_from_state_dict(state, prefix, *others)

    @torch.no_grad()
    def _resized(self, x: Tensor) -> Quantizer:
        new = self._anew(x).train(self.training)
        for name, kept in zip(self._names, self._learned()):
            if kept is not None:
                values = getattr(new, name).requires_grad_(getattr(self, name).requires_grad)
                rows = slice(min(len(kept), len(values))) if kept.dim() else ...
                values[rows] = kept[rows]
        if new.growth is not None:
            new.growth[rows] = 0
        return new

    def _anew(self, x: Tensor) -> Learned:
        new = type(self).__new__(type(self))
        Learned.__init__(new, self.scheme, x, start=self.start)
        new.settings = self.settings
        return new

    def _deployed_scheme(self, sample: Tensor) -> Scheme:
        return self._anew(sample).deployed(sample)[0]

    def forward(self, x: Tensor) -> Tensor:
        if self.growth is not None and self.training and not self.frozen and x.numel():
            self._follow(x, self.growth[..., 0])
        return getattr(functional, self._estimator)(
            x, self.scheme, *self._learned(), *self.settings
        )

    def deployed(self, x: Tensor) -> tuple[Scheme, QParams]:
        arrays = [*self._learned(), None, None][:3]
        scale, zero_point, code = on_cpu(
            ops._learned_qparams, *arrays, self._estimator, self.scheme.encode()
        )
        return _decode_scheme(code), QParams(scale, zero_point)


class LsqQuantizer(Learned):
    """Learns `scale`; and `zero_point` too, under a scheme with zero points or offsets."""

    _estimator = "lsq"
    _names = ("scale", "zero_point")

    def _grown(self, name: str, first: Tensor, times: Tensor) -> Tensor | float:
        return super()._grown(name, first, times) if name == "scale" else 0


class TqtQuantizer(Learned):
    """Learns `log2_threshold`."""

    _estimator = "tqt"
    _names = ("log2_threshold",)

    def _grown(self, name: str, first: Tensor, times: Tensor) -> Tensor | float:
        return times.log2()


class PactQuantizer(Learned):
    """Learns `upper`; and `lower` too, under an affine scheme."""

    _estimator = "pact"
    _names = ("upper", "lower")


class DsqQuantizer(Learned):
    """Learns `alpha` and `upper`; and `lower` too, under an affine scheme."""

    _estimator = "dsq"
    _names = ("alpha", "upper", "lower")

    def _grown(self, name: str, first: Tensor, times: Tensor) -> Tensor | float:
        return 0 if name == "alpha" else super()._grown(name, first, times)


class ParetoQuantizer(Learned):
    """Learns `alpha`."""

    _estimator = "pareto"
    _names = ("alpha",)
