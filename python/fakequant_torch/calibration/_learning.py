"""AutoRound and AdaRound on a block. It gets the rounded model's inputs, and learns to give the
float model's outputs."""

from __future__ import annotations

import copy
import math
from typing import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..functional import ada_round_penalty
from ..nn._classes import attach, detach
from ..nn._quantizers import Quantizer
from ..nn._rounding import AdaRoundQuantizer, AutoRoundQuantizer
from ..scheme import Scheme
from ._block import Block
from ._gptq import Rounded, searched


def _auto_round(quantizers: nn.ModuleList, losses: Iterator[Tensor], steps: int) -> None:
    """Signed gradient descent, whose steps add up to half a level."""
    for step, loss in enumerate(losses):
        named = dict(quantizers.named_parameters())
        gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        for (name, parameter), gradient in zip(named.items(), gradients):
            parameter.detach().sub_(gradient.sign(), alpha=(1 - step / steps) / steps)
            if not name.endswith(".v"):
                parameter.detach().clamp_(0, 1)


def _ada_round(quantizers: nn.ModuleList, losses: Iterator[Tensor], steps: int) -> None:
    """Adam. From a fifth of the steps on, a penalty drives each weight to one of its two levels."""
    parameters = list(quantizers.parameters())
    optimizer = torch.optim.Adam(parameters, min(20 / steps, 0.5), eps=1e-15)
    weights = sum(v.numel() for v in parameters)
    for step, loss in enumerate(losses):
        progress = (step / steps - 0.2) / 0.8
        if progress >= 0:
            penalty = sum(ada_round_penalty(v, 20 - 18 * progress) for v in parameters)
            loss = loss + 4 * penalty / weights
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _make(method: str, rows: Tensor, scheme: Scheme) -> Quantizer:
    if method == "auto_round":
        return AutoRoundQuantizer(scheme, rows)
    start = searched(rows, scheme)
    return AdaRoundQuantizer(start.scheme, rows, start.qparams)


# How each method learns, and its usual steps for a block.
METHODS: dict[str, tuple[Callable[[nn.ModuleList, Iterator[Tensor], int], None], int]] = {
    "auto_round": (_auto_round, 200),
    "ada_round": (_ada_round, 1000),
}
_CHECKS = 4


def _learn(
    block: Block,
    quantizers: nn.ModuleList,
    pairs: list[tuple[int, Tensor, Tensor]],
    method: str,
    steps: int,
) -> None:
    """Leaves the quantizers at the best of their start and a few checks, on all the windows."""

    def error(batch: int, x: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(block(batch, x), target.to(block.device))

    @torch.no_grad()
    def checked() -> tuple[float, dict[str, Tensor]]:
        quantizers.eval()
        mean = sum(error(*pair).item() for pair in pairs) / len(pairs)
        return mean, copy.deepcopy(quantizers.state_dict())

    best = checked()
    first = best[0]
    if not math.isfinite(first):
        raise ValueError("the model's activations are not finite")

    def losses() -> Iterator[Tensor]:
        nonlocal best
        for step in range(1, steps + 1):
            quantizers.train()
            if (loss := error(*pairs[step % len(pairs)]) / (first or 1)).requires_grad:
                yield loss  # a window may reach no quantized expert
            if step * _CHECKS // steps > (step - 1) * _CHECKS // steps:
                best = min(best, checked(), key=lambda each: each[0])

    with torch.enable_grad():
        METHODS[method][0](quantizers, losses(), steps)
    quantizers.eval().load_state_dict(best[1])


def learn_block(
    block: Block,
    schemes: Mapping[str, Scheme],
    in_float: list[Tensor],
    inputs: list[Tensor],
    method: str,
    steps: int,
) -> dict[str, Rounded]:
    """It advances `in_float`, and returns the weights that it has rounded."""
    block.is_narrow = False  # the errors to learn from are small differences of outputs
    block.advance(in_float)
    layers = {key: block.layers[key] for key in schemes}
    learners = {key: _make(method, layers[key].rows(), schemes[key]) for key in schemes}
    if learners:
        attach(
            block.module,
            [layers[key]._replace(quantizer=each) for key, each in learners.items()],
            [],
            False,
        )
        pairs = list(zip(range(len(inputs)), inputs, in_float))
        _learn(block, nn.ModuleList(learners.values()), pairs, method, steps)
        detach(block.module)
    done = {}
    for key, learner in learners.items():
        scheme, qparams = learner.deployed(rows := layers[key].rows())
        done[key] = Rounded(scheme, learner._to_encode(rows), qparams)
    return done
