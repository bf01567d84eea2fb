"""The methods that a name such as "lsq" or "percentile(99.9)" chooses, as in C++."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import torch
from torch import Tensor

from ..functional import QParams, dynamic_qparams
from ..ops import on_cpu, ops
from ..scheme import Scheme
from . import _learned
from ._observing import Extremes, FakeQuantize
from ._quantizers import DynamicQuantizer, FixedQuantizer, Quantizer, settled

MakeQuantizer = Callable[[Scheme, Tensor], Quantizer]
LEARNED = {each._estimator: each for each in _learned.Learned.__subclasses__()}
HISTOGRAMS = ("percentile", "mse", "entropy")


def observed(buffers: Tensor, method: str, scheme: Scheme, like: Tensor) -> QParams:
    """The parameters of the C++ observer that has seen all that these buffers have."""
    found = ops._observed_qparams(buffers.cpu(), method, scheme.encode())
    return QParams(*(each.to(like.device) for each in found))


def observe(x: Tensor, buffer: Tensor | None, method: str, scheme: Scheme) -> Tensor:
    before = torch.empty(0, dtype=torch.int64, device="cpu") if buffer is None else buffer
    return on_cpu(ops._observe_more, x, before, method, scheme.encode())


@dataclass(frozen=True)
class Method:
    """It makes the quantizer, from a first tensor or from calibrated parameters."""

    text: str
    name: str
    numbers: tuple[float, ...]
    start: str

    def __call__(self, scheme: Scheme, x: Tensor, given: QParams | None = None) -> Quantizer:
        name, numbers = self.name, self.numbers
        if name == "dynamic":
            return DynamicQuantizer(scheme, x)
        if name == "moving_average":
            return FakeQuantize(scheme, x, **dict(zip(["decay"], numbers)))
        if name in ("min_max", "abs_max", "sliding_window"):
            return Extremes(scheme, x, name, *map(int, numbers))
        if name == "fixed_range":
            ends = torch.tensor(numbers, dtype=torch.float32, device="cpu")
            observe(x, None, self.text, scheme)  # refuses a scheme of several groups
            return _Clipping(scheme, x, dynamic_qparams(ends, scheme))
        if name in HISTOGRAMS:
            scheme = settled(scheme, x)
            given = given or observed(observe(x, None, self.text, scheme), self.text, scheme, x)
            return FixedQuantizer(scheme, x, given)
        quantizer = LEARNED[name](scheme, x, start=self.start, _from=given)
        if numbers and name == "dsq":
            quantizer.get_parameter("alpha").detach().fill_(numbers[0])
        if numbers and name == "lsq":
            quantizer.settings = numbers
        return quantizer

    @property
    def observer(self) -> str | None:
        """The C++ observer that calibrates an activation for it, if it needs one."""
        if self.name in LEARNED:
            return {"": "mse", "default": "mse", "paper": None}.get(self.start, self.start)
        return self.text if self.name in HISTOGRAMS else None


class _Clipping(FixedQuantizer):
    """The range is the user's own, and so holds for infinities too."""

    def forward(self, x: Tensor) -> Tensor:
        largest = torch.finfo(x.dtype).max
        return super().forward(x.clamp(-largest, largest))


def method_of(text: str, start: str = "") -> Method | None:
    """None is the method "float"."""
    ops._check_method(text, start)
    name, _, numbers = "".join(text.lower().split()).rstrip(")").partition("(")
    given = tuple(map(float, numbers.split(","))) if numbers else ()
    return None if name == "float" else Method(text, name, given, start)
