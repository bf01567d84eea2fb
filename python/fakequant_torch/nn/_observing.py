"""The quantizer whose scales follow from the ranges that it has seen."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.utils.weak import WeakIdKeyDictionary

from .. import functional
from ..functional import QParams
from ..ops import ops
from ..scheme import Scheme
from ._quantizers import Quantizer, Stateful

# How many forwards are remembered for activation checkpointing. A quantizer of many groups keeps
# fewer, so that it takes no more than 32 MiB.
MOST_FORWARDS = 64
MOST_REMEMBERED_GROUPS = 2**20


class _Forward(NamedTuple):
    number: int  # of autograd's next node, at the time
    seen: Tensor  # the ranges of its input
    ends: Tensor  # those that it quantized with


_forwards = WeakIdKeyDictionary()  # by the quantizer's `ends`


def _ends_of_first_run(ends: Tensor, seen: Tensor) -> Tensor:
    """Finds the forward that checkpointing is repeating, by its input's ranges. Of several with the
    same, it is the last before the node that autograd has come to. The device is not waited for."""
    past, node = _forwards.get(ends), torch._C._current_autograd_node()
    if not past or node is None:
        return ends
    # A reentrant checkpoint makes its node before it runs its forward.
    last = node._sequence_nr() + ("Checkpoint" in node.name())
    earlier = [each for each in reversed(past) if each.number <= last]
    if not earlier and len(past) == past.maxlen:
        raise RuntimeError(f"FakeQuantize can repeat only its last {len(past)} forwards")
    likely = earlier + [each for each in past if each.number > last]
    matches = (torch.stack([each.seen for each in likely]) == seen).flatten(1).all(1)
    chosen = matches.byte().argmax(0, keepdim=True)
    return torch.stack([each.ends for each in likely]).index_select(0, chosen)[0]


def _ranges(x: Tensor, ends: Tensor, scheme: list[int]) -> Tensor:
    seen = ops._ranges(x, scheme) if x.numel() else torch.full_like(ends, torch.inf)
    if not x.numel():
        seen[:, 1].neg_()
    if seen.shape != ends.shape:
        raise ValueError(
            f"FakeQuantize holds {len(ends)} groups, which cannot become {len(seen)}; for "
            "groups that change from call to call, use DynamicQuantizer"
        )
    return seen


def _over_ranks(seen: Tensor, group: str) -> Tensor:
    both = torch.stack([seen[:, 0], -seen[:, 1]], 1)  # so that the least of the rows spans them all
    ranks = distributed.distributed_c10d._resolve_process_group(group)
    distributed.all_reduce(both, distributed.ReduceOp.MIN, ranks)
    both[:, 1].neg_()
    return both


def _union(rows: Tensor) -> Tensor:
    return torch.stack([rows[..., 0].amin(0), rows[..., 1].amax(0)], -1)


def _aim(kind: str, seen: Tensor, ends: Tensor, history: Tensor | None) -> Tensor:
    """The ranges that the ends move toward."""
    if history is not None:
        moved = torch.cat([history[1:], seen[None]])
        history.copy_(torch.where(seen.isfinite().any(), moved, history))
        return _union(history)
    if kind == "abs_max":
        seen = _union(torch.stack([seen, -seen.flip(1)]))
    return seen if kind == "moving_average" else _union(torch.stack([seen, ends]))


@torch.library.custom_op("fakequant::_observe", mutates_args=["ends", "history"])
def _observe(
    x: Tensor,
    ends: Tensor,
    history: Tensor | None,
    scheme: list[int],
    kind: str,
    decay: float,
    training: bool,
    moves: bool,
    group: str,
) -> tuple[Tensor, Tensor]:
    """Moves the ends toward those of x on the group's ranks, and returns their parameters."""
    if training and torch._C._current_graph_task_id() != -1:
        first = _ends_of_first_run(ends, _ranges(x, ends, scheme))
        return ops._average_ranges(first, None, scheme, decay)
    if not (training and moves):
        return ops._average_ranges(ends, None, scheme, decay)
    seen = _ranges(x, ends, scheme)
    aim = _aim(kind, _over_ranks(seen, group) if group else seen, ends, history)
    qparams = ops._average_ranges(ends, aim, scheme, decay)
    room = min(MOST_FORWARDS, max(2, MOST_REMEMBERED_GROUPS // len(ends)))
    past = _forwards.setdefault(ends, deque(maxlen=room))
    past.append(_Forward(torch.autograd._get_sequence_nr(), seen, ends.clone()))
    return qparams


@_observe.register_fake
def _(x: Tensor, ends: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    scale = ends.new_empty(len(ends), dtype=torch.float32)
    return scale, torch.empty_like(scale)


class FakeQuantize(Stateful):
    """Follows each group's range with a moving average, in training.

    With a `process_group`, each step takes the range over all of its ranks.
    """

    ends: Tensor
    history: Tensor | None
    kind = "moving_average"

    def __init__(
        self, scheme: Scheme | str, x: Tensor, *, decay: float = 0.9, process_group: Any = None
    ) -> None:
        super().__init__(scheme)
        self.decay = decay
        # A name can be copied, as a process group cannot.
        self._group = "" if process_group is None else process_group.group_name
        self.register_buffer("ends", ops._ranges(x.detach(), self.scheme.encode()))
        self.register_buffer("history", None)
        ops._average_ranges(self.ends.clone(), self.ends, self.scheme.encode(), decay)  # checks it
        if not self.ends.isfinite().any():
            raise RuntimeError("FakeQuantize: the first tensor has no finite value to start from")

    def _anew(self, x: Tensor) -> Quantizer:
        new = FakeQuantize(self.scheme, x, decay=self.decay)
        new._group = self._group
        return new

    def forward(self, x: Tensor, moves: bool = True) -> Tensor:
        qparams = self._qparams(x, self.training and self.observing and not self.frozen, moves)
        return functional.fake_quant(x, self.scheme, *qparams)

    def deployed(self, x: Tensor) -> tuple[Scheme, QParams]:
        return self.scheme, self._qparams(x, training=False)

    def _flatten(self) -> None:
        """Its ranges have no shape of a grid."""

    def _forget(self) -> None:
        for rows in self.buffers():
            rows[..., 0], rows[..., 1] = torch.inf, -torch.inf

    def _qparams(self, x: Tensor, training: bool, moves: bool = True) -> QParams:
        state = self.ends, self.history, self.scheme.encode(), self.kind, self.decay
        return QParams(*_observe(x.detach(), *state, training, moves, self._group))


class Extremes(FakeQuantize):
    """The methods min_max and abs_max; and sliding_window, whose `history` has its last steps."""

    def __init__(self, scheme: Scheme | str, x: Tensor, kind: str, window: int = 100) -> None:
        super().__init__(scheme, x, decay=0)
        self.kind, self.window = kind, window
        if kind == "sliding_window":
            self.history = self.ends.repeat(window, 1, 1)
        self._forget()
        self._qparams(x, training=True)

    def _anew(self, x: Tensor) -> Quantizer:
        return Extremes(self.scheme, x, self.kind, self.window)

    def _resized(self, x: Tensor) -> Quantizer:
        return super()._resized(x) if self.history is None else self._anew(x).train(self.training)
