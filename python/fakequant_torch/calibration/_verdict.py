"""Whether the rounded model beats the nearest levels, on text that it was not fitted to."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ..functional import dynamic_fake_quant
from ._chain import Call, Chain
from ._precision import fast_products
from ._results import Copy, load_into_copy, notes_in
from ._sampling import sample_windows
from ._store import Store

_WINDOWS, _LENGTH = 8, 64
_SEED = 2**31  # so that it is not the text of a user's own call


class Result(NamedTuple):
    """The mean KL divergence on held-out text, and in how many blocks each thing did not apply."""

    nearest: float
    rounded: float
    notes: dict[str, int]

    def __str__(self) -> str:
        lines = [
            f"In {count} of the transformer blocks, {note}." for note, count in self.notes.items()
        ]
        lines.append(
            f"Mean KL divergence from the float model, on text that it wrote: {self.nearest:.4f} "
            f"at the nearest levels, and {self.rounded:.4f} after rounding."
        )
        if not self.rounded < self.nearest:
            lines.append("That is no better, so each weight has its nearest level instead.")
        return "\n".join(lines)


def held_out_text(model: Any, device: torch.device) -> Tensor:
    """The model writes it, since the user's windows may be unlike any other text."""
    length = min(_LENGTH, getattr(model.config, "max_position_embeddings", _LENGTH))
    return sample_windows(model, _WINDOWS, length, seed=_SEED, device=device)


def _predictions(chain: Chain, tokens: Tensor, change: Callable[[str, Copy], None]) -> Tensor:
    """`change` gets each part as it is in float, with the name of its result."""

    def run(place: int, hidden: Tensor, call: Call) -> Any:
        block: nn.Module = chain.block(place)
        change(f"block-{place}", Copy.of(chain.blocks[place], block))
        return call.run(block, hidden)

    for key, parameter in chain.ends.named_parameters():
        parameter.copy_(chain.model.get_parameter(key))
    change("ends", Copy.of(chain.model, chain.ends))
    return chain.logits(tokens, run).flatten(0, 1).log_softmax(-1)


def judge(chain: Chain, store: Store, tokens: Tensor) -> Result:
    notes: Counter[str] = Counter()

    def to_nearest(_: str, copy: Copy) -> None:
        for key, scheme in copy.schemes.items():
            copy.layers[key].assign(dynamic_fake_quant(copy.layers[key].rows(), scheme))

    def to_rounded(name: str, copy: Copy) -> None:
        load_into_copy(copy, tensors := store.load(name))
        notes.update(notes_in(tensors))

    def divergence(change: Callable[[str, Copy], None]) -> float:
        gaps = _predictions(chain, tokens, change).neg_().add_(wanted)
        return float(gaps.masked_fill_(wanted.isneginf(), 0).mul_(wanted.exp()).sum() / len(gaps))

    with fast_products():
        wanted = _predictions(chain, tokens, lambda *_: None)
        return Result(divergence(to_nearest), divergence(to_rounded), dict(notes))
