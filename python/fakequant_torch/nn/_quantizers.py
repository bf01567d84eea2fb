"""The base of the quantizers, and the simplest. Each is made from a scheme and a first tensor."""

from __future__ import annotations

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .. import functional
from ..functional import QParams, Ste, parse_scheme, to_string
from ..scheme import ScaleRule, Scheme, _checked


def as_scheme(scheme: Scheme | str) -> Scheme:
    return parse_scheme(scheme) if isinstance(scheme, str) else _checked(scheme)


def settled(scheme: Scheme, x: Tensor) -> Scheme:
    """The scheme, with x's tensor scale if it needs one and has none."""
    lacks = scheme.scale_rule is ScaleRule.nvfp4 and scheme.tensor_scale is None
    return functional.with_tensor_scale(scheme, x) if lacks else scheme


def power_of_two_above(scale: float) -> float:
    """As a tensor scale it costs no precision, and a runtime that keeps its inverse loses none."""
    return 2.0 ** math.ceil(math.log2(scale))


def scheme_text(state: object) -> str:
    """It is blank for a quantizer that has yet to start, and for a distributed load's stand-in."""
    return bytes(state.byte().tolist()).decode().rstrip() if isinstance(state, Tensor) else ""


def scheme_in(state: Tensor, own: Scheme) -> Scheme:
    """The scheme that a state was saved under, which must be this one but for its tensor scale."""
    text, wanted = scheme_text(state), to_string(own)
    saved = parse_scheme(text or wanted)
    if saved != replace(parse_scheme(wanted), tensor_scale=saved.tensor_scale):
        raise ValueError(
            f"the state was saved under another scheme than {wanted!r}, namely {text!r}"
        )
    return replace(own, tensor_scale=saved.tensor_scale)


_OFF = -1  # the number of the hook below, which no other has


def _pass_input(_: nn.Module, inputs: tuple[Tensor], __: Tensor) -> Tensor:
    return inputs[0]


class KeepsTypes(nn.Module):
    """Its parameters and buffers keep their precision in a 16-bit model."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_type(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keeping_type, recurse)


class Quantizer(KeepsTypes):
    """The base of the others."""

    quantizing = observing = True
    frozen = False

    def __init__(self, scheme: Scheme | str) -> None:
        super().__init__()
        self.scheme = as_scheme(scheme)

    def deployed(self, x: Tensor) -> tuple[Scheme, QParams]:
        """The arguments with which `fake_quant` gives this module's result for x, in evaluation."""
        raise NotImplementedError

    def _deployed_scheme(self, sample: Tensor) -> Scheme:
        """The scheme of `deployed`, found from a few rows on the CPU."""
        return self.scheme

    def _to_encode(self, x: Tensor) -> Tensor:
        """What an export quantizes with those arguments, for a module that chooses the rounding."""
        return x

    def _set_quantizing(self, on: bool) -> None:
        """A hook does it, so that a quantizer that is on pays nothing."""
        self.quantizing = on
        if on:
            self._forward_hooks.pop(_OFF, None)
        else:
            self._forward_hooks[_OFF] = _pass_input

    def _take_switches(self, other: Quantizer) -> None:
        self._set_quantizing(other.quantizing)
        self.train(other.training).observing = other.observing

    def _flatten(self) -> None:
        """Makes the parameters of one axis of groups fit a tensor of any rank."""
        for values in (*self.parameters(recurse=False), *self.buffers(recurse=False)):
            if values.numel() == max(values.shape, default=1):
                values.data = values.data.flatten()

    def _anew(self, x: Tensor) -> Quantizer:
        """One with the same settings, that starts from x."""
        return type(self)(self.scheme, x)  # type: ignore[call-arg]

    @torch.no_grad()
    def _resized(self, x: Tensor) -> Quantizer:
        """One for a tensor of more or fewer rows. The groups that stay keep their state."""
        if not self.state_dict():
            return self
        new = self._anew(x).train(self.training)
        for name, values in [*new.named_parameters(), *new.named_buffers()]:
            old = attrgetter(name)(self)
            kept = slice(min(len(old), len(values))) if old.dim() else ...
            values[kept] = old[kept]
            values.requires_grad_(old.requires_grad)
        return new

    def extra_repr(self) -> str:
        return to_string(self.scheme)


class Stateful(Quantizer):
    """Saves its scheme's text as bytes, since its state means nothing under another scheme."""

    def get_extra_state(self) -> Tensor:
        # Padded, since distributed checkpoints need one size whatever the tensor scale's digits.
        text = ("" if "_start" in vars(self) else to_string(self.scheme)).ljust(256)
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """NVFP4's tensor scale was fitted as the other scales were, and is loaded with them."""
        self.scheme = scheme_in(state, self.scheme)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Checks the scheme first, where PyTorch would do so after it had copied the scales."""
        *_, errors = others
        try:
            if (saved := state.get(f"{prefix}_extra_state")) is not None:
                self.set_extra_state(saved)
        except ValueError as error:
            errors.append(f"{prefix[:-1] or type(self).__name__}: {error}")
        else:
            super()._load_from_state_dict(state, prefix, *others)


class DynamicQuantizer(Quantizer):
    """Fits its scales to each tensor that it is given, and so has no state."""

    def __init__(
        self, scheme: Scheme | str, x: Tensor | None = None, *, ste: Ste = Ste.identity
    ) -> None:
        super().__init__(scheme)
        self.ste = ste
        if x is not None:
            functional.bits_per_weight(self.scheme, x.shape)  # refuses what x cannot take

    def forward(self, x: Tensor) -> Tensor:
        return functional.dynamic_fake_quant(x, self.scheme, ste=self.ste)

    def deployed(self, x: Tensor) -> tuple[Scheme, QParams]:
        scheme = settled(self.scheme, x)
        return scheme, functional.dynamic_qparams(x, scheme)


class TensorScaled(Stateful, DynamicQuantizer):
    """NVFP4 whose blocks follow each tensor, under a tensor scale that stays."""

    def __init__(self, scheme: Scheme | str, x: Tensor) -> None:
        super().__init__(settled(as_scheme(scheme), x))


class FixedQuantizer(Stateful):
    """Keeps the buffers `scale` and `zero_point`: the given ones, or else those that fit x."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, scheme: Scheme | str, x: Tensor, qparams: QParams | None = None) -> None:
        super().__init__(settled(as_scheme(scheme), x))
        grid = self.scheme.granularity.grid_shape(x.shape)
        given = qparams or functional.dynamic_qparams(x, self.scheme)
        if qparams is not None:  # only the CPU can refuse a value that does not fit
            zeros = torch.zeros((), device="cpu").expand(x.shape)
            functional.fake_quant(zeros, self.scheme, *(values.cpu() for values in given))
        for name, values in zip(QParams._fields, given):
            self.register_buffer(
                name, values.detach().to(x.device, torch.float32, copy=True).reshape(grid)
            )

    def forward(self, x: Tensor) -> Tensor:
        return functional.fake_quant(x, self.scheme, self.scale, self.zero_point)

    def deployed(self, x: Tensor) -> tuple[Scheme, QParams]:
        return self.scheme, QParams(self.scale, self.zero_point)


class RotatedQuantizer(Quantizer):
    """Rotates runs along the last axis, quantizes them with `inner`, and rotates them back."""

    signs: Tensor | None

    def __init__(
        self,
        scheme: Scheme | str,
        x: Tensor,
        *,
        size: int = 32,
        signs: Tensor | None = None,
        inner: Callable[[Scheme, Tensor], Quantizer] = DynamicQuantizer,
    ) -> None:
        super().__init__(scheme)
        self.size = size
        self.register_buffer("signs", None if signs is None else signs.to(x.device))
        self.inner = inner(self.scheme, functional.hadamard(x.detach(), size, self.signs))

    def _anew(self, x: Tensor) -> Quantizer:
        settings: dict[str, Any] = {"size": self.size, "signs": self.signs}
        return RotatedQuantizer(self.scheme, x, inner=lambda _, y: self.inner._anew(y), **settings)

    def forward(self, x: Tensor) -> Tensor:
        rotated = functional.hadamard(x, self.size, self.signs)
        return functional.inverse_hadamard(self.inner(rotated), self.size, self.signs)

    def deployed(self, x: Tensor) -> tuple[Scheme, QParams]:
        raise ValueError("it is rotated, and a plain file would not rotate its inputs")

    def _deployed_scheme(self, sample: Tensor) -> Scheme:
        return self.deployed(sample)[0]
