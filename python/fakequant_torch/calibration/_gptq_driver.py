"""GPTQ over a model: one pass forward and back, and then one block after another."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..nn._layers import Layer, quantized_layers
from ..nn._widening import widened
from ..ops._algorithms import InputMoments, gptq
from ._balance import balance
from ._blocks import (
    Block,
    first_inputs,
    fix,
    hidden_of,
    logits_of,
    scheme_of,
    search_the_rest,
    swapped,
)
from ._curvature import Curvature, fisher_probe
from ._llama import STREAM_BEFORE, is_llama_block

_TOKENS_AT_ONCE = 4096


def _gradients(model: nn.Module, blocks: list[Block], windows: Tensor) -> list[list[Tensor]]:
    """For each block and window, a gradient of its output."""
    gradients: list[list[Tensor]] = [[] for _ in blocks]
    outputs: list[Tensor] = []
    generator = torch.Generator().manual_seed(0)

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        outputs.append(hidden_of(output).requires_grad_())

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.module.register_forward_hook(keep))
        for window in tqdm(windows, desc="Running the float model", unit="window"):
            logits = logits_of(model, window)
            found = torch.autograd.grad(logits, outputs, fisher_probe(logits, generator))
            outputs.clear()
            if not found[0].isfinite().all():
                raise ValueError("the model's output is not finite")
            for kept, gradient in zip(gradients, found):
                kept.append(gradient.bfloat16())
    return gradients


def _measure(
    block: Block, layers: list[Layer], hidden: Tensor, gradients: list[Tensor]
) -> tuple[dict[str, Curvature], dict[str, Tensor]]:
    """Advances `hidden` through the float block. It also gives the stream that each layer joins."""
    curvatures = {layer.name: Curvature(layer.weight) for layer in layers}
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in curvatures}
    streams: dict[str, list[Tensor]] = {}

    def watch(name: str, _: nn.Module, x: tuple[Tensor], y: Tensor) -> None:
        inputs = x[0].detach().flatten(0, -2)
        y.register_hook(lambda dy: pairs[name].append((inputs, dy.flatten(0, -2))))

    with ExitStack() as hooks:
        _watch_streams(block, hooks, streams)
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_hook(partial(watch, layer.name)))
        for i, gradient in enumerate(gradients):
            x = hidden[i : i + 1].clone().requires_grad_()
            y = block(x)
            y.backward(gradient.float())
            hidden[i] = y[0].detach()
            for name, waiting in pairs.items():
                tokens = sum(len(inputs) for inputs, _ in waiting)
                if tokens >= (1 if i + 1 == len(hidden) else _TOKENS_AT_ONCE):
                    curvatures[name].accumulate(*map(torch.cat, zip(*waiting)))
                    waiting.clear()
    return curvatures, {name: torch.cat(parts) for name, parts in streams.items()}


def _watch_streams(block: Block, hooks: ExitStack, streams: dict[str, list[Tensor]]) -> None:
    def watch(name: str, _: nn.Module, x: tuple[Tensor]) -> None:
        streams.setdefault(name, []).append(x[0].detach().flatten(0, -2))

    for name, reader in STREAM_BEFORE.items() if is_llama_block(block.module) else ():
        module = block.module.get_submodule(reader)
        hooks.enter_context(module.register_forward_pre_hook(partial(watch, name)))


@torch.no_grad()
def _round_on_the_way(
    model: nn.Module,
    block: Block,
    layers: list[Layer],
    hidden: Tensor,
    curvatures: dict[str, Curvature],
    float_streams: dict[str, Tensor],
) -> Tensor:
    """Runs all the windows through the block at once. Each layer is rounded as they reach it, and
    so can make up for the errors of all that came before."""
    streams: dict[str, list[Tensor]] = {}

    def reach(layer: Layer, _: nn.Module, x: tuple[Tensor]) -> None:
        if (curvature := curvatures.pop(layer.name, None)) is None:
            return
        owed = float_streams[layer.name] - streams[layer.name][0] if layer.name in streams else None
        inputs, scheme = x[0].flatten(0, -2), scheme_of(layer)
        curvature.measure_inputs(inputs)
        weight = curvature.corrected(layer.weight, inputs, owed)
        fix(model, layer, scheme, *curvature.round(weight, scheme))

    with ExitStack() as hooks:
        _watch_streams(block, hooks, streams)
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_pre_hook(partial(reach, layer)))
        return block(hidden)


def run_gptq(model: Any, blocks: list[Block], windows: Tensor) -> None:
    """Rounds the output layer, and the linear layers of the blocks."""
    layers = quantized_layers(model)
    head = next((each for each in layers if each.module is model.get_output_embeddings()), None)
    with swapped(layers, {}), ExitStack() as hooks:
        in_float = first_inputs(model, blocks, windows)
        if head is not None:
            moments = InputMoments(head.weight.shape[1])
            hook = head.module.register_forward_pre_hook(lambda _, x: moments.accumulate(x[0]))
            hooks.enter_context(hook)
        gradients = _gradients(model, blocks, windows)
    if head is not None:
        fix(model, head, scheme_of(head), *gptq(head.weight.float(), scheme_of(head), moments))
    search_the_rest(model, but=blocks)
    hidden = first_inputs(model, blocks, windows)
    for block in tqdm(blocks, desc="GPTQ", unit="block"):
        own = quantized_layers(block.module)
        linear = [each for each in own if isinstance(each.module, nn.Linear)]
        with widened(block.module.parameters()):
            with swapped(own, {}):
                curvatures, streams = _measure(block, linear, in_float, gradients.pop(0))
            balance(block.module, linear, curvatures)
            hidden = _round_on_the_way(model, block, linear, hidden, curvatures, streams)
