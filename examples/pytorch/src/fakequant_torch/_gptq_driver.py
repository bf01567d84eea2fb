"""GPTQ over a model: one pass forward, and then block by block from the last to the first."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ._balance import balance
from ._blocks import Block, fix, hidden_of, logits_of, quantized_layers, scheme_of, swapped
from ._curvature import Curvature, fisher_probe
from ._prepare import Layer
from .algorithms import InputMoments, gptq

_TOKENS_AT_ONCE = 4096


def _run_forward(
    model: Any, blocks: list[Block], windows: Tensor, head: InputMoments | None
) -> tuple[list[list[Tensor]], list[Tensor]]:
    """For each window, each block's input and a gradient of the last block's output."""
    inputs: list[list[Tensor]] = [[] for _ in blocks]
    outputs, gradients, generator = [], [], torch.Generator().manual_seed(0)
    with ExitStack() as hooks:
        for block, kept in zip(blocks, inputs):
            hook = block.module.register_forward_pre_hook(
                lambda _, x, to=kept: to.append(x[0].bfloat16())
            )
            hooks.enter_context(hook)
        hook = blocks[-1].module.register_forward_hook(
            lambda *call: outputs.append(hidden_of(call[2]).requires_grad_())
        )
        hooks.enter_context(hook)
        if head is not None:
            layer = model.get_output_embeddings()
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: head.accumulate(x[0])))
        for window in tqdm(windows, desc="Running the float model", unit="window"):
            logits = logits_of(model, window)
            gradients += torch.autograd.grad(logits, outputs.pop(), fisher_probe(logits, generator))
            if not gradients[-1].isfinite().all():
                raise ValueError("the float model's output is not finite")
    return inputs, gradients


def _measure(
    block: Block, layers: list[Layer], inputs: list[Tensor], gradients: list[Tensor]
) -> dict[str, Curvature]:
    """It also replaces each gradient of the block's output with that of its input."""
    curvatures = {layer.name: Curvature(layer.weight) for layer in layers}
    seen: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in curvatures}
    with ExitStack() as hooks:
        for layer in layers:

            def watch(_: nn.Module, x: Any, y: Tensor, to: Any = seen[layer.name]) -> None:
                y.register_hook(
                    lambda dy: to.append((x[0].detach().flatten(0, -2), dy.flatten(0, -2)))
                )

            hooks.enter_context(layer.module.register_forward_hook(watch))
        for i, narrow in enumerate(inputs):
            hidden = narrow.float().requires_grad_()
            (gradients[i],) = torch.autograd.grad(block(hidden), hidden, gradients[i])
            for name, pairs in seen.items():
                if pairs and (
                    i + 1 == len(inputs) or sum(len(x) for x, _ in pairs) >= _TOKENS_AT_ONCE
                ):
                    curvatures[name].accumulate(*map(torch.cat, zip(*pairs)))
                    pairs.clear()
    return curvatures


def run_gptq(model: Any, blocks: list[Block], windows: Tensor) -> None:
    """Rounds the linear layers of the blocks, and the output layer."""
    layers = quantized_layers(model)
    head = next((each for each in layers if each.module is model.get_output_embeddings()), None)
    head_moments = None if head is None else InputMoments(head.weight.shape[1])
    with swapped(layers, {}):
        inputs, gradients = _run_forward(model, blocks, windows, head_moments)
    for block in tqdm(blocks[::-1], desc="GPTQ", unit="block"):
        own = quantized_layers(block.module)
        linear = [each for each in own if isinstance(each.module, nn.Linear)]
        with swapped(own, {}):
            curvatures = _measure(block, linear, inputs.pop(), gradients)
        balance(block.module, linear, curvatures)
        for layer in linear:
            scheme = scheme_of(layer)
            rounded = curvatures.pop(layer.name).round(layer.weight, scheme)
            fix(model, layer, scheme, *rounded)
    if head is not None and head_moments is not None:
        scheme = scheme_of(head)
        fix(model, head, scheme, *gptq(head.weight, scheme, head_moments))
