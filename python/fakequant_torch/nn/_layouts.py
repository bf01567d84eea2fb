"""The kinds of weight that can be quantized, and how to lay each out as a `Linear`'s.

A quantizer sees the outputs along the first axis, and the inputs after it.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

from torch import Tensor, nn


class Layout(NamedTuple):
    to_rows: Callable[[nn.Module, Tensor], Tensor]
    from_rows: Callable[[nn.Module, Tensor, Tensor], Tensor]  # takes the rows, then the weight


def _swap_channels(layer: nn.Module, weight: Tensor, *_: Tensor) -> Tensor:
    """A transposed convolution has inputs and outputs the other way round, within each group."""
    return weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)


LAYOUTS = {
    "plain": Layout(lambda _, weight: weight, lambda _, rows, weight: rows),
    "transposed": Layout(lambda _, weight: weight.T, lambda _, rows, weight: rows.T),
    "transposed convolution": Layout(_swap_channels, _swap_channels),
    "experts": Layout(
        lambda _, weight: weight.flatten(0, 1), lambda _, rows, weight: rows.view_as(weight)
    ),
    "transposed experts": Layout(
        lambda _, weight: weight.mT.flatten(0, 1),
        lambda _, rows, weight: rows.unflatten(0, (len(weight), -1)).mT,
    ),
}

# The name of a class, which may be a base of the layer's; its weights; and their layout. The last
# three classes are of transformers, which need not be installed.
_KINDS = [
    *((name, ("weight",), "plain") for name in ("Linear", "Embedding", "EmbeddingBag")),
    *((f"Conv{n}d", ("weight",), "plain") for n in (1, 2, 3)),
    *((f"ConvTranspose{n}d", ("weight",), "transposed convolution") for n in (1, 2, 3)),
    ("MultiheadAttention", tuple(f"{x}_proj_weight" for x in ("in", "q", "k", "v")), "plain"),
    ("Conv1D", ("weight",), "transposed"),
    ("JetMoeParallelExperts", ("weight",), "experts"),
    ("Llama4TextExperts", ("gate_up_proj", "down_proj"), "transposed experts"),
]


def layout_of(layer: nn.Module, attribute: str, weight: Tensor) -> str | None:
    classes = {each.__name__ for each in type(layer).__mro__}
    for name, attributes, layout in _KINDS:
        if name in classes and attribute in attributes:
            return layout
    # transformers gives this attribute to its other fused experts.
    if weight.dim() == 3 and hasattr(layer, "is_transposed"):
        return "transposed experts" if layer.is_transposed else "experts"
    return None
