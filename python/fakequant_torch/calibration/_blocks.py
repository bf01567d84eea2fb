"""A language model as a chain of blocks that run alone, and its quantizers as parts to swap."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..functional import QParams
from ..nn._layers import Layer, device_of, quantized_layers, quantizer_of, set_quantizer
from ..nn._quantizers import FixedQuantizer, settled
from ..nn._scope import cache_weights
from ..ops._algorithms import search_qparams
from ..scheme import Scheme


class Block(NamedTuple):
    """A block, with the arguments after the first that it gets for any window of one length."""

    module: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden_of(self.module(hidden, *self.arguments, **self.keywords))


def hidden_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def logits_of(model: nn.Module, window: Tensor) -> Tensor:
    return model(window[None].to(device_of(model)), use_cache=False).logits[0]


@torch.no_grad()
def blocks_of(model: nn.Module, window: Tensor) -> list[Block]:
    """The modules of the model's largest list. Each must take what the one before it gave."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    chain = max(lists, key=lambda each: len(list(each.parameters())), default=nn.ModuleList())
    calls = []
    with ExitStack() as hooks:
        for module in chain:
            hooks.enter_context(
                module.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
            )
        if not logits_of(model, window).isfinite().all():
            raise ValueError("the model's output is not finite")
    inputs = [arguments[0] if arguments else None for _, arguments, _, _ in calls]
    outputs = [hidden_of(output) for *_, output in calls]
    is_chain = all(x is y for x, y in zip(inputs[1:], outputs))
    if not (calls and len(calls) == len(chain) and inputs[0] is not None and is_chain):
        raise ValueError("the model has no list of blocks that each take the last one's output")
    return [Block(module, arguments[1:], keywords) for module, arguments, keywords, _ in calls]


@torch.no_grad()
def first_inputs(model: nn.Module, blocks: list[Block], windows: Tensor) -> Tensor:
    """What the first block gets. The rest of the model is not run."""
    inputs = []

    def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.append(arguments[0])
        raise StopIteration

    with blocks[0].module.register_forward_pre_hook(stop), cache_weights():
        for window in windows:
            with suppress(StopIteration):
                logits_of(model, window)
    return torch.cat(inputs)


def scheme_of(layer: Layer) -> Scheme:
    assert layer.quantizer is not None
    return settled(layer.quantizer.scheme, layer.rows())


def fix(model: nn.Module, layer: Layer, scheme: Scheme, y: Tensor, qparams: QParams) -> None:
    """Rounds y under the parameters, and gives both to each layer that shares this weight."""
    fixed = FixedQuantizer(scheme, y, qparams).train(layer.module.training)
    layer.assign(fixed(y.detach()))
    for each in quantized_layers(model):
        if each.weight is layer.weight:
            set_quantizer(each, fixed)


def search_the_rest(model: nn.Module, but: Iterable[Block] = ()) -> None:
    """Rounds each weight that is not rounded yet under searched scales, but for those of blocks."""
    skipped = {id(weight) for block in but for weight in block.module.parameters()}
    for layer in quantized_layers(model):
        if id(layer.weight) not in skipped and not isinstance(layer.quantizer, FixedQuantizer):
            skipped.add(id(layer.weight))
            scheme = scheme_of(layer)
            fix(model, layer, scheme, layer.rows(), search_qparams(layer.rows(), scheme))


@contextmanager
def swapped(layers: Iterable[Layer], stand_ins: dict[int, nn.Module]) -> Iterator[None]:
    """For a while each layer has the module under the `id` of its weight, or else stays float."""
    with ExitStack() as undo:
        for layer in layers:
            undo.callback(set_quantizer, layer, quantizer_of(layer.module, layer.attribute))
            set_quantizer(layer, stand_ins.get(id(layer.weight), nn.Identity()))
        yield


def check_windows(model: Any, windows: Tensor, what: str = "the windows") -> None:
    if windows.dim() != 2 or not windows.numel() or windows.dtype != torch.int64:
        raise ValueError(
            f"{what} must be int64 tokens with one window or more as their rows, got "
            f"{windows.dtype} of shape {tuple(windows.shape)}"
        )
    if windows.min() < 0 or windows.max() >= (size := model.config.get_text_config().vocab_size):
        raise ValueError(f"{what} must hold tokens from 0 to {size - 1}")
    check_length(model, windows.shape[1])


def check_length(model: Any, length: int) -> None:
    if length > getattr(model.config, "max_position_embeddings", length):
        raise ValueError(f"the model's context is at most {model.config.max_position_embeddings}")
