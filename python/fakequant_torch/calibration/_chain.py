"""A language model as a chain of blocks between two ends: the embedding and the output layer.

Calibration never changes the model. It works on float32 copies, of the ends and of one block at a
time, which have no quantizers and lie on the device that computes.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..nn._classes import detach, drop_mixed_precision

_TRIAL_TOKENS = 16


class Stop(Exception):
    """Ends a forward whose rest is not needed."""


def plain_copy(
    module: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None = torch.float32,
    replaced: dict[int, nn.Module] | None = None,
) -> Any:
    """With no `dtype`, it shares the tensors that are on the device already. `replaced` has what
    stands in for some modules, by their ids."""
    shared: dict[int, Any] = dict(replaced or {})
    waiting = [module]
    for each in waiting:
        waiting += [child for child in each.children() if id(child) not in shared]
        if hasattr(each, "config"):
            shared[id(each.config)] = each.config
        for tensor in (*each.parameters(recurse=False), *each.buffers(recurse=False)):
            if id(tensor) not in shared:
                kind = dtype if tensor.is_floating_point() else None
                moved = tensor.detach().to(device, copy=dtype is not None).to(kind or tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                shared[id(tensor)] = nn.Parameter(moved, False) if is_parameter else moved
    plain = copy.deepcopy(module, shared)
    drop_mixed_precision(plain)
    detach(plain)
    return plain.eval()


def blocks_in(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The model's largest list, and its name."""
    lists = [pair for pair in model.named_modules() if isinstance(pair[1], nn.ModuleList)]
    if not lists:
        raise ValueError("the model has no list of blocks")
    return max(lists, key=lambda pair: sum(each.numel() for each in pair[1].parameters()))


class StandIn(nn.Module):
    """It has the attributes of a block, and runs a function in its place."""

    def __init__(self, block: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__.update(_block=block, forward=run)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_block"], name)


def with_stand_ins(model: Any, device: torch.device, dtype: Any, run: Callable[..., Any]) -> Any:
    """A copy of the ends, in which each block is `run(place, ...)`."""
    blocks = blocks_in(model)[1]
    stand_ins = nn.ModuleList(StandIn(block, partial(run, i)) for i, block in enumerate(blocks))
    return plain_copy(model, device, dtype, {id(blocks): stand_ins})


def hidden_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class Call(NamedTuple):
    """What a block gets for one batch, beside the hidden state."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self, block: nn.Module, hidden: Tensor) -> Any:
        return block(hidden, *self.arguments, **self.keywords)


class Chain:
    """`calls` has, for each block, a Call for each batch. `trials` has each block's input and Call
    for a few tokens."""

    def __init__(self, model: Any, batches: list[Tensor], device: torch.device) -> None:
        self.model, self.batches, self.device = model, batches, device
        self.name, self.blocks = blocks_in(model)
        self.ends = with_stand_ins(model, device, torch.float32, self._on_block)
        self.calls: list[list[Call]] = [[] for _ in self.blocks]
        self.trials: list[tuple[Tensor, Call]] = []
        self._extras: list[tuple[Any, ...] | None] = []  # what else each block returns
        self._check(max(batches, key=lambda each: each.shape[1])[:1, :_TRIAL_TOKENS])
        for batch in batches:
            self.first_input(batch, lambda place, call: self.calls[place].append(call))

    def close(self) -> None:
        """The ends refer back to it, and that cycle would keep their memory for long."""
        vars(self).clear()

    def block(self, place: int) -> nn.Module:
        return plain_copy(self.blocks[place], self.device)

    def logits(self, tokens: Tensor, run: Callable[[int, Tensor, Call], Any]) -> Tensor:
        """The model's, if each block is `run(place, hidden, call)`."""
        self._run = run
        return self.ends(tokens.to(self.device), use_cache=False).logits

    def first_input(self, tokens: Tensor, see: Callable[[int, Call], Any] | None = None) -> Tensor:
        found = []

        def skip(place: int, hidden: Tensor, call: Call) -> Any:
            found.append(hidden)
            if see is not None:
                see(place, call)
            if see is None or place + 1 == len(self.blocks):
                raise Stop
            return self._as_output(place, hidden)

        with suppress(Stop):
            self.logits(tokens, skip)
        return found[0]

    def first_inputs(self) -> list[Tensor]:
        """Those of all the batches, in the host's memory."""
        return [self.first_input(tokens).cpu() for tokens in self.batches]

    def logits_from(self, tokens: Tensor, last_output: Tensor) -> Tensor:
        return self.logits(tokens, lambda place, *_: self._as_output(place, last_output))

    def _as_output(self, place: int, hidden: Tensor) -> Any:
        extra = self._extras[place]
        return hidden if extra is None else (hidden, *extra)

    def _on_block(self, place: int, /, *arguments: Any, **keywords: Any) -> Any:
        if not arguments and "hidden_states" not in keywords:
            raise ValueError("the model's blocks take no hidden state")
        hidden = arguments[0] if arguments else keywords.pop("hidden_states")
        return self._run(place, hidden, Call(arguments[1:], keywords))

    def _check(self, tokens: Tensor) -> None:
        outputs: list[Any] = []

        def run(place: int, hidden: Tensor, call: Call) -> Any:
            passed = {id(each) for each in tree_leaves(self._extras[-1:]) if each is not None}
            follows = not outputs or hidden is hidden_of(outputs[-1])
            if place != len(outputs) or not follows or passed & set(map(id, tree_leaves(call))):
                raise ValueError("the model's blocks do not each take just the last one's output")
            self.trials.append((hidden, call))
            outputs.append(output := call.run(self.block(place), hidden))
            self._extras.append(output[1:] if isinstance(output, tuple) else None)
            return output

        if not self.logits(tokens, run).isfinite().all():
            raise ValueError("the model's output is not finite")
        if len(outputs) != len(self.blocks):
            raise ValueError(f"the model does not run all of {self.name}")
