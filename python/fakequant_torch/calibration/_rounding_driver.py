"""AutoRound and AdaRound over a model. Each block gets the quantized model's inputs, and learns to
give the float model's outputs."""

from __future__ import annotations

import copy
import math
from typing import Callable, Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..functional import ada_round_penalty
from ..nn._layers import Layer, quantized_layers
from ..nn._quantizers import Quantizer
from ..nn._rounding import AdaRoundQuantizer, AutoRoundQuantizer
from ..ops._algorithms import search_qparams
from ._blocks import Block, first_inputs, fix, scheme_of, search_the_rest, swapped


def _auto_round(quantizers: nn.ModuleList, losses: Iterator[Tensor], steps: int) -> None:
    """Signed gradient descent, whose steps add up to half a level."""
    for step, loss in enumerate(losses):
        named = dict(quantizers.named_parameters())
        gradients = torch.autograd.grad(loss, list(named.values()))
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


def _make(method: str, layer: Layer) -> Quantizer:
    weight, scheme = layer.rows(), scheme_of(layer)
    if method == "auto_round":
        return AutoRoundQuantizer(scheme, weight)
    return AdaRoundQuantizer(scheme, weight, search_qparams(weight, scheme))


# How each method learns, and its usual steps for a block.
METHODS: dict[str, tuple[Callable[[nn.ModuleList, Iterator[Tensor], int], None], int]] = {
    "auto_round": (_auto_round, 200),
    "ada_round": (_ada_round, 1000),
}
_CHECKS = 4


def _learn(
    block: Block,
    quantizers: nn.ModuleList,
    pairs: list[tuple[Tensor, Tensor]],
    method: str,
    steps: int,
) -> None:
    """Leaves the quantizers at the best of their start and a few checks, on all the windows."""

    def error(x: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(block(x), target)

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
            yield error(*pairs[step % len(pairs)]) / (first or 1)
            if step * _CHECKS // steps > (step - 1) * _CHECKS // steps:
                best = min(best, checked(), key=lambda each: each[0])

    METHODS[method][0](quantizers, losses(), steps)
    quantizers.eval().load_state_dict(best[1])


def learn_rounding(
    model: nn.Module, blocks: list[Block], windows: Tensor, method: str, steps: int
) -> None:
    """Rounds the layers of the blocks."""
    with swapped(quantized_layers(model), {}):
        targets = list(first_inputs(model, blocks, windows).split(1))
    search_the_rest(model, but=blocks)
    inputs = list(first_inputs(model, blocks, windows).split(1))
    for block in tqdm(blocks, desc=method, unit="block"):
        layers = quantized_layers(block.module)
        with swapped(layers, {}), torch.no_grad():
            targets = [block(x) for x in targets]
        learners = {id(layer.weight): _make(method, layer) for layer in layers}
        with swapped(layers, {**learners}):
            if layers:
                pairs = list(zip(inputs, targets))
                _learn(block, nn.ModuleList(learners.values()), pairs, method, steps)
            with torch.no_grad():
                inputs = [block(x) for x in inputs]
        for layer in layers:
            learner, weight = learners[id(layer.weight)], layer.rows()
            scheme, qparams = learner.deployed(weight)
            fix(model, layer, scheme, learner._to_encode(weight), qparams)
