"""How the layers of a block are joined, as runs on a few tokens show. It names no architecture."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Hashable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ._block import Block, Linear
from ._chain import hidden_of

_MOST_SOURCES = 6  # q, k, v and their norms may all lie between a layer and its input's source
_TOLERANCE = 0.01  # a wrong guess is off by tens of percent


class _Event(NamedTuple):
    module: nn.Module
    x: Tensor
    y: Tensor
    is_plain: bool = True  # a router returns several tensors, of which the first may be integers


def _identity(x: Tensor) -> Hashable:
    """It is the same for a tensor and its reshaped views."""
    return id(x if x._base is None else x._base), x.storage_offset(), x.numel()


def _is_norm(module: nn.Module) -> bool:
    return isinstance(getattr(module, "weight", None), Tensor) and module.weight.dim() == 1


def _is_close(got: Tensor, wanted: Tensor, size: Tensor) -> bool:
    return bool((got - wanted).norm() <= _TOLERANCE * size.norm())


class Scaling(NamedTuple):
    """Factors may multiply the readers' columns, if they divide the source's rows."""

    readers: list[Linear]
    source: nn.Module  # a norm, or a linear layer whose last rows count
    rows: Tensor  # its weight, with an output along the first axis
    channels: Tensor  # for each column, which of those rows it comes from
    offset: float = 0  # that a norm adds to its weight

    def apply(self, factors: Tensor) -> None:
        for reader in self.readers:
            reader.weight.mul_(factors[self.channels])
        rows = self.rows[-len(factors) :]
        rows.add_(self.offset).div_(factors.view(-1, *[1] * (rows.dim() - 1))).sub_(self.offset)
        if (bias := getattr(self.source, "bias", None)) is not None:
            bias[-len(factors) :] /= factors


class Residual(NamedTuple):
    """A layer's output joins the residual stream, which `reader` has read just before."""

    reader: nn.Module
    gain: float
    norm: nn.Module | None  # that the output goes through first


class Wiring:
    """`readers` has the layers that read each tensor, in the order of the forward. `residuals` is
    by the key of a weight."""

    def __init__(self, block: Block, linears: list[Linear]) -> None:
        self.block, self.linears = block, {each.module: each for each in linears}
        self.events, self.output = self._trace()
        self._first = {event.module: place for place, event in list(enumerate(self.events))[::-1]}
        by_input: dict[Hashable, list[Linear]] = {}
        for module, place in sorted(self._first.items(), key=lambda pair: pair[1]):
            if (linear := self.linears.get(module)) is not None:
                key = _identity(self.events[place].x) if linear.experts is None else linear
                by_input.setdefault(key, []).append(linear)
        self.readers = list(by_input.values())

    def _trace(self) -> tuple[list[_Event], Tensor]:
        events = []

        def watch(module: nn.Module, arguments: Any, output: Any) -> None:
            if arguments and isinstance(arguments[0], Tensor):
                is_plain = isinstance(output, Tensor)
                y = output if is_plain else hidden_of(output).float()
                events.append(_Event(module, arguments[0], y, is_plain))

        norms = filter(_is_norm, self.block.module.modules())
        with ExitStack() as hooks:
            for module in (*self.linears, *norms, *(each.fused for each in self.block.experts)):
                hooks.enter_context(module.register_forward_hook(watch))
            return events, self.block.try_out()

    def _event(self, module: nn.Module) -> _Event:
        return self.events[self._first[module]]

    def is_plain(self, linear: Linear) -> bool:
        """Whether its output is just its product."""
        return self._event(linear.module).is_plain

    def scalings(self) -> Iterator[tuple[list[Linear], Scaling | None]]:
        """For the readers of each tensor, from the last to the first. The experts' first layers
        read the tensor that their module gets."""
        by_input: dict[Hashable, list[Linear]] = {}
        for readers in self.readers:
            (first, *_), key = readers, _identity(self._event(readers[0].module).x)
            if first.experts is not None:
                is_last = first.key.endswith("down_proj")
                key = first if is_last else _identity(self._event(first.experts.fused).x)
            by_input.setdefault(key, []).extend(readers)
        verdicts: dict[str, int | None] = {}  # one expert that has tokens speaks for all
        for readers in sorted(
            by_input.values(), key=lambda each: -len(self._event(each[0].module).x)
        ):
            if readers[0].key not in verdicts:
                works = (i for i, each in enumerate(self._guesses(readers)) if self._holds(each))
                verdicts[readers[0].key] = next(works, None)
        for readers in reversed(by_input.values()):
            chosen = verdicts[readers[0].key]
            yield readers, None if chosen is None else list(self._guesses(readers))[chosen]

    def _guesses(self, readers: list[Linear]) -> Iterator[Scaling]:
        first = readers[0]
        columns = torch.arange(first.weight.shape[1], device=first.weight.device)
        sources = [each.module for each in self.events[: self._first[first.module]]]
        if first.experts is not None and first.key.endswith("down_proj"):
            sources = [next(iter(first.experts.linears.values()))[first.number]]
        # Under grouped-query attention, several heads read each value.
        parent = self.block.module.get_submodule(".".join(first.key.split(".")[:-2]))
        repeats, head = getattr(parent, "num_key_value_groups", 1), getattr(parent, "head_dim", 1)
        for source in sources[: -_MOST_SOURCES - 1 : -1]:
            if _is_norm(source) and len(source.weight) == len(columns):
                yield from (Scaling(readers, source, source.weight, columns, one) for one in (0, 1))
            elif source in self.linears:
                rows = self.linears[source].weight
                if len(rows) >= len(columns):
                    yield Scaling(readers, source, rows, columns)
                if (
                    repeats > 1
                    and len(rows) * repeats >= len(columns)
                    and len(columns) % (repeats * head) == 0
                ):
                    channels = columns // (repeats * head) * head + columns % head
                    yield Scaling(readers, source, rows, channels)

    def _holds(self, scaling: Scaling) -> bool:
        tensors = [each.weight for each in scaling.readers] + list(scaling.source.parameters())
        saved = [each.clone() for each in tensors]
        count = int(scaling.channels.max()) + 1
        scaling.apply(2 ** torch.arange(count, device=self.block.device).sin())
        events, output = self._trace()
        for tensor, values in zip(tensors, saved):
            tensor.copy_(values)
        reader = self._event(scaling.readers[0].module)
        y = next(each.y for each in events if each.module is reader.module)
        is_same = y.shape == reader.y.shape and _is_close(y, reader.y, reader.y)
        return is_same and _is_close(output, self.output, self.output - self.block.trial[0])

    def residuals(self) -> dict[str, Residual]:
        """Between two reads of the stream, it must grow by a sum of outputs. The last of those can
        make up for the stream's error."""
        stream, reader = self.block.trial[0], self.block.module
        writers = {each.fused: f"{self._path(each.fused)}.down_proj" for each in self.block.experts}
        writers.update({module: own.key for module, own in self.linears.items() if not own.experts})
        found, terms = {}, {}
        for module, x, y, _ in (*self.events, _Event(nn.Identity(), self.output, self.output)):
            if module in writers:
                if y.shape[-1] == stream.shape[-1] and y.numel() == stream.numel():
                    terms[_identity(y)] = writers[module], y, None
            elif _identity(x) in terms and _is_norm(module):
                terms[_identity(x)] = terms[_identity(x)][0], y, module
            elif module not in self.linears and x.shape == stream.shape and x is not stream:
                last = _last_term([each[1] for each in terms.values()], x - stream)
                if last is not None:
                    key, _, norm = list(terms.values())[last[0]]
                    found[key] = Residual(reader, last[1], norm)
                stream, reader, terms = x, module, {}
        return found

    def _path(self, module: nn.Module) -> str:
        return next(name for name, each in self.block.module.named_modules() if each is module)


def _last_term(terms: list[Tensor], total: Tensor) -> tuple[int, float] | None:
    """If the total is a weighted sum of the terms, the place and the weight of the last in it."""
    if not terms:
        return None
    columns = torch.stack([each.flatten() for each in terms], 1).cpu().double()
    wanted = total.flatten().cpu().double()
    weights = columns.pinverse() @ wanted
    counting = (weights.abs() * columns.norm(dim=0) > _TOLERANCE * wanted.norm()).nonzero()
    if not len(counting) or not _is_close(columns @ weights, wanted, wanted):
        return None
    return int(counting[-1]), float(weights[counting[-1]])
