"""Which quantizer each weight and each activation is to get. A target may amend that."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Iterator, Tuple, Union

import torch
from torch import Tensor, nn

from ..scheme import GranularityKind, ScaleRule, Scheme
from ._fallback import block_size, scheme_for_rows
from ._layers import Layer
from ._methods import LEARNED, MakeQuantizer, method_of
from ._observing import FakeQuantize
from ._quantizers import DynamicQuantizer, FixedQuantizer, Quantizer, TensorScaled, as_scheme
from ._sites import Recipe, Site, Unstarted

Rule = Union[Scheme, str, Tuple[Union[Scheme, str], Union[MakeQuantizer, str]], None]
# A class alone would go by the first batch of an activation.
_METHODS = {kind: name for name, kind in LEARNED.items()}
_METHODS.update({DynamicQuantizer: "dynamic", FakeQuantize: "moving_average"})
_METHODS[FixedQuantizer] = "percentile(100)"


def split_rule(rule: Rule) -> tuple[Scheme, MakeQuantizer] | None:
    """Its scheme, and what makes its quantizer; or None, for float."""
    if rule is None:
        return None
    scheme, make = rule if isinstance(rule, tuple) and len(rule) == 2 else (rule, DynamicQuantizer)
    if not isinstance(scheme, (Scheme, str)) or not (isinstance(make, str) or callable(make)):
        raise ValueError(
            'a rule must be like "int4", ("int4", "lsq"), ("int4", LsqQuantizer) or None, '
            f"got {rule!r}"
        )
    maker = method_of(make) if isinstance(make, str) else make
    return None if maker is None else (as_scheme(scheme), maker)


@contextmanager
def naming(name: str, pattern: str | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        source = "the default" if pattern is None else f"the rule {pattern!r}"
        raise ValueError(f"{name}, by {source}: {error}") from None


def unknown_layout(tied: list[Layer]) -> Layer | None:
    return next(
        (each for each in tied if each.layout is None or each.layout != tied[0].layout), None
    )


def made(make: MakeQuantizer, scheme: Scheme, rows: Tensor) -> Quantizer:
    """On the meta device, one with state gets its shapes now, and its values from `_start`."""
    if not rows.is_meta:
        return make(scheme, rows)
    quantizer = make(scheme, torch.ones((), device="cpu").expand(rows.shape)).to("meta")
    if quantizer.state_dict():
        quantizer._start = partial(make, scheme)
    return quantizer


@dataclass
class Choice:
    """The quantizer of a weight that these layers share, and what there is to say about it."""

    tied: list[Layer]
    pattern: str | None
    rule: tuple[Scheme, MakeQuantizer] | None
    quantizer: Quantizer | None = None
    note: str = ""

    def choose(self, run: int | None = None, reason: str = "") -> None:
        """`run` is how many neighbours in a row stay together, if that is not all of them."""
        self.quantizer, first = None, self.tied[0]
        if self.rule is None:
            is_unmatched = self.pattern is None
            self.note = "no rule matches" if is_unmatched else f"by the rule {self.pattern!r}"
            return
        if (odd := unknown_layout(self.tied)) is not None:
            self.note = f"its layout in a {type(odd.module).__name__} is unknown"
            return
        (wanted, make), rows = self.rule, first.rows()
        with naming(first.name, self.pattern):
            if rows.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise ValueError(f"a weight must be float32, bfloat16 or float16, got {rows.dtype}")
            scheme = scheme_for_rows(wanted, run or rows.shape[-1])
            if scheme is not None:
                self.quantizer = made(make, scheme, rows).train(first.module.training)
        reason = reason or f"{block_size(wanted)} does not divide rows of {rows.shape[-1]}"
        self.note = "" if scheme == wanted else reason

    @property
    def layers(self) -> list[Layer]:
        return [layer._replace(quantizer=self.quantizer) for layer in self.tied]


def for_activation(site: Site, scheme: Scheme, make: MakeQuantizer, group: str) -> Site:
    """The site with its quantizer, or with a stand-in for one that needs a tensor."""
    make = method_of(_METHODS[make]) or make if make in _METHODS else make
    name, sample = getattr(make, "name", ""), torch.ones(1, 1, 1, 256, device="cpu")
    if name == "dynamic" and scheme.scale_rule is ScaleRule.nvfp4 and scheme.tensor_scale is None:
        make = TensorScaled
    quantizer = make(scheme, sample)
    if name == "fixed_range":
        quantizer._flatten()
        quantizer.to(next(site.module.parameters(), sample).device)
    elif quantizer.state_dict():
        groups = scheme.granularity
        is_steady = groups.kind is GranularityKind.tensor or (
            groups.kind is GranularityKind.channel and groups.axis != 0
        )
        if not is_steady and make is not TensorScaled:
            raise ValueError(
                "these groups change with the batch, so their method must be dynamic; for a scale "
                "that stays, use tensor, column or per_channel(-1)"
            )
        quantizer = Unstarted(Recipe(scheme, make, group))
    return site._replace(quantizer=quantizer.train(site.module.training))


@dataclass
class Plan:
    model: nn.Module
    choices: list[Choice]
    sites: list[Site]
    undo: ExitStack = field(default_factory=ExitStack)  # of what a target has done to the model

    @property
    def layers(self) -> list[Layer]:
        return [layer for choice in self.choices for layer in choice.layers]
