"""GPTQ on a block. Each layer is rounded once those before it are, on the inputs that they give it,
and is first corrected to give the float model's outputs from those."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ..scheme import Scheme
from ._balance import balance
from ._block import Block, Linear
from ._chain import Stop
from ._gptq import NOISY, Part, Rounded, has_own_rows, round_weight
from ._precision import fast_products, narrowed
from ._statistics import Readers, lengths, measure
from ._wiring import Residual, Wiring

# No token's error counts as more than so many medians. The cost of so large an error is not its
# square, and no small change of a weight can mend it.
_MOST_MEDIANS = 16
_LEAST_GAIN = 0.1  # of a norm's usual one: a channel that it shrinks more cannot mend the stream


def readers_in(wiring: Wiring, keys: Any) -> list[Readers]:
    chosen = (
        [each for each in readers if each.key in keys and wiring.is_plain(each)]
        for readers in wiring.readers
    )
    return [Readers(linears) for linears in chosen if linears]


class _Stream:
    """The residual stream where a layer joins it: the float model's, and our error."""

    def __init__(self, residual: Residual, block: Block, hooks: ExitStack) -> None:
        self.residual, self.block = residual, block
        self.in_float: dict[int, Tensor] = {}
        self._error: Any = None
        hooks.enter_context(residual.reader.register_forward_pre_hook(self._watch))

    def _watch(self, _: nn.Module, arguments: Any) -> None:
        self.now = arguments[0].detach().flatten(0, -2)
        self._error = None
        if self.block.batch not in self.in_float:
            self.in_float[self.block.batch] = self.now.bfloat16().cpu()

    def error_at(self, linear: Linear, x: Tensor) -> Tensor:
        """What the layer should add to its outputs."""
        _, gain, norm = self.residual
        if self._error is None:
            self._error = (self.in_float[self.block.batch].to(x.device) - self.now) / gain
            if linear.experts is not None:
                self._error /= linear.experts.total_gates
        error = self._error
        if linear.experts is not None:
            error = error[linear.experts.tokens[linear.number]]
        if norm is None:
            return error
        signs = 1 - 2 * (torch.arange(error.shape[1], device=x.device) % 2).float()[None]
        gains = (norm(signs) - norm(0 * signs)) * signs
        sizes = lengths(narrowed(x) @ narrowed(linear.weight).T) / error.shape[1] ** 0.5
        return error * sizes * (gains / (gains.square() + _LEAST_GAIN**2 * gains.square().mean()))


class _Correction:
    """The ridge regression of the errors in some layers' outputs on the inputs that they get."""

    def __init__(self, group: Readers, streams: Mapping[str, _Stream]) -> None:
        self.group, self.streams = group, streams
        self.sums = {each: torch.zeros_like(each.weight) for each in group.linears}

    def add(self, batch: int, x: Tensor) -> None:
        if (taken := self.group.take(batch)) is None:
            return
        in_float, roots = taken
        if len(x) != len(in_float):  # experts that are not fused have got other tokens
            return self.group.inputs.add(in_float * roots)
        self.group.inputs.add(weighted := narrowed(x * roots))
        drift = narrowed(in_float - x)
        for linear, sums in self.sums.items():
            errors = drift @ narrowed(linear.weight).T
            if linear.key in self.streams:
                errors += self.streams[linear.key].error_at(linear, in_float)
            sizes = lengths(errors) * roots
            kept = (_MOST_MEDIANS * sizes.median() / sizes).nan_to_num(1).clamp(max=1)
            sums += errors.mul_(narrowed(kept * roots)).T @ weighted

    def apply(self) -> None:
        factor = self.group.inputs.factor(caution=NOISY)
        for linear, sums in self.sums.items():
            linear.weight += torch.cholesky_solve(sums.T / self.group.inputs.unit, factor).T


def _correct(block: Block, stage: list[Readers], streams: Any, inputs: list[Tensor]) -> None:
    """Runs each batch as far as these layers, of which none reads another's output."""
    corrections = [_Correction(group, streams) for group in stage]

    def watch(own: _Correction, _: nn.Module, arguments: Any) -> Tensor:
        own.add(block.batch, arguments[0].flatten(0, -2))
        if own is corrections[-1]:
            raise Stop
        return arguments[0][:0]  # an expert's output is not needed

    with ExitStack() as hooks:
        for own in corrections:
            hooks.enter_context(
                own.group.linears[0].module.register_forward_pre_hook(partial(watch, own))
            )
        for batch, hidden in enumerate(inputs):
            with suppress(Stop):
                block(batch, hidden, keeps_routes=True)
    for own in corrections:
        own.apply()


def _round(block: Block, stage: list[Readers], schemes: Mapping[str, Scheme]) -> dict[str, Rounded]:
    parts: dict[str, list[Part]] = {}
    for group in stage:
        for linear, outputs in group.outputs.items():
            parts.setdefault(linear.key, []).append(Part(linear.rows, group.inputs, outputs))
    done = {}
    for key, own in parts.items():
        done[key] = round_weight(block.layers[key].rows(), schemes[key], own)
        block.layers[key].assign(done[key].rows)
        done[key] = done[key]._replace(rows=block.layers[key].rows())
    return done


def _balance_all(
    block: Block,
    wiring: Wiring,
    scalings: Any,
    groups: list[Readers],
    schemes: Mapping[str, Scheme],
) -> list[str]:
    """Returns the keys of the weights that it could not balance."""
    by_linear = {linear: group for group in groups for linear in group.linears}
    left = []
    for readers, scaling in scalings:
        source = None if scaling is None else wiring.linears.get(scaling.source)
        touched = [each.key for each in (*readers, source) if each in by_linear]
        if scaling and all(has_own_rows(schemes[key], block.layers[key].rows()) for key in touched):
            balance(scaling, by_linear, source)
        else:
            left += [each.key for each in readers if each in by_linear]
    return left


def gptq_block(
    block: Block,
    schemes: Mapping[str, Scheme],
    in_float: list[Tensor],
    inputs: list[Tensor],
    gradients: list[Tensor],
    balances: bool,
) -> tuple[dict[str, Rounded], list[str]]:
    """It advances `in_float`. It returns the rounded weights, and what did not apply."""
    wiring = Wiring(block, block.unfuse())
    scalings = list(wiring.scalings()) if balances else [(each, None) for each in wiring.readers]
    residuals = wiring.residuals()
    groups, done = readers_in(wiring, schemes), {}
    with ExitStack() as hooks, fast_products():
        streams = {
            key: _Stream(each, block, hooks) for key, each in residuals.items() if key in schemes
        }
        measure(block, groups, in_float, gradients)
        left = _balance_all(block, wiring, scalings, groups, schemes)
        # All the experts of a layer are one stage.
        stages = [list(own) for _, own in groupby(groups, lambda each: each.linears[0].key)]
        groups.clear()
        while stages:
            _correct(block, stage := stages.pop(0), streams, inputs)
            done.update(_round(block, stage, schemes))
            block.keep_outputs(done, schemes)
    notes = [f"{key} was not balanced" for key in dict.fromkeys(left)]
    return done, notes + ["the residual stream was not corrected"] * (bool(done) and not streams)
