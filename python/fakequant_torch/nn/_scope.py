"""When reading a weight gives its quantized values, and how long quantized tensors are kept."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook


class _Scope(threading.local):
    def __init__(self) -> None:
        self.is_in_forward = False
        self.kept: dict[Any, tuple[Any, list[tuple[int, int]], Tensor]] | None = None
        self.keeps_graphs = False
        self.last_input: tuple[Any, Tensor, Tensor, set[Any]] | None = None


_scope = _Scope()


def is_in_forward() -> bool:
    """Activation checkpointing repeats any part of a forward in the backward, with gradients on."""
    if _scope.is_in_forward or torch.compiler.is_compiling():
        return _scope.is_in_forward
    return torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1


def as_forward(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if _scope.is_in_forward:
        return function(*arguments, **keywords)
    _scope.is_in_forward = True
    try:
        return function(*arguments, **keywords)
    finally:
        _scope.is_in_forward = False
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() == -1:
            _scope.last_input = None


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def last_input(reader: Any, key: Any, x: Tensor) -> Tensor | None:
    """What the quantizer of this key has just made of x for another layer. A layer that reads it
    again is in a new step, or is repeated by checkpointing, and must do what it did at first."""
    if _scope.last_input is None:
        return None
    made_by, source, y, readers = _scope.last_input
    wanted = key, _version(x), _version(y), torch.is_grad_enabled()
    if source is not x or reader in readers or made_by != wanted:
        return None
    readers.add(reader)
    return y


def remember_input(reader: Any, key: Any, x: Tensor, y: Tensor) -> Tensor:
    _scope.last_input = (key, _version(x), _version(y), torch.is_grad_enabled()), x, y, {reader}
    return y


@contextmanager
def _keeping(graphs: bool) -> Iterator[None]:
    before = _scope.kept, _scope.keeps_graphs
    if graphs or _scope.kept is None:
        _scope.kept, _scope.keeps_graphs = {}, graphs
    try:
        yield
    finally:
        _scope.kept, _scope.keeps_graphs = before


@contextmanager
def cache_weights() -> Iterator[None]:
    """A block in which the forwards that need no gradient quantize each weight only once."""
    with _keeping(graphs=False):
        kept = _scope.kept
        assert kept is not None
        # A fused optimizer writes without a trace.
        with register_optimizer_step_post_hook(lambda *_: kept.clear()):
            yield


def reading_once(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """For the forward of fused experts, which may read its weights again for each expert."""
    if torch.compiler.is_compiling():
        return function(*arguments, **keywords)
    with _keeping(graphs=torch.is_grad_enabled()):
        return function(*arguments, **keywords)


def kept_or_made(sources: Sequence[Tensor], key: Any, make: Callable[[], Tensor]) -> Tensor:
    """An entry holds its sources, so that no other tensor can get one of their ids."""
    if torch.compiler.is_compiling() or _scope.kept is None:
        return make()
    if torch.is_grad_enabled() != _scope.keeps_graphs:
        return make()
    versions = [(id(each), _version(each)) for each in sources]
    entry = _scope.kept.get(key)
    if entry is None or entry[1] != versions:
        entry = _scope.kept[key] = sources, versions, make()
    return entry[2]
