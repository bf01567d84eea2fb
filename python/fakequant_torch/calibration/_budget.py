"""Choosing a scheme for each weight, to get the least KL divergence from so many bits."""

from __future__ import annotations

import heapq
import math
from contextlib import ExitStack, closing
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ..deploy._compressed.fusing import scheme_set
from ..deploy._files import PathName
from ..functional import bits_per_weight, fake_quant, to_string
from ..nn._fallback import block_size
from ..nn._layers import Layer, device_of, layers_of, quantized_layers, unwrapped
from ..nn._quantizers import as_scheme
from ..scheme import Scheme
from ._block import Block
from ._chain import Chain
from ._gptq import NOISY, searched
from ._gradients import Head, save_gradients
from ._moments import Moments
from ._precision import fast_products
from ._sequential import readers_in
from ._statistics import measure
from ._store import Store, store_in
from ._windows import batches_of
from ._wiring import Wiring

_SAMPLED = 2**15  # weights of each layer or expert, which give a mean error to about 1%


class Sensitivity(NamedTuple):
    """The KL divergence that some rows add is their mean squared error in each column, times its
    cost."""

    weight: Tensor  # the model's own parameter
    sample: Tensor  # of the rows
    costs: Tensor

    def divergence(self, scheme: Scheme) -> float:
        scheme, rows, qparams = searched(self.sample, scheme, self.costs)
        return float((fake_quant(rows, scheme, *qparams) - rows).square().mean(0) @ self.costs)


def _sensitivity(weight: Tensor, rows: Tensor, costs: Tensor) -> Sensitivity:
    return Sensitivity(weight, rows[:: max(1, rows.numel() // _SAMPLED)].cpu(), costs.cpu())


def _pivots(moments: Moments, caution: float = 1) -> Tensor:
    """What each squared error costs once GPTQ has made up for it."""
    order = moments.squares.argsort(stable=True)
    pivots = moments.factor(order, caution).diagonal().square()[order.argsort()]
    return pivots * moments.unit / (1 + caution * moments.shrinkage())


def _of_blocks(chain: Chain, store: Store) -> Iterator[Sensitivity]:
    stream = chain.first_inputs()
    for place, original in enumerate(tqdm(chain.blocks, desc="Weighing", unit="block")):
        block = Block(chain, place)
        keys = {key for key, layer in block.layers.items() if layer.layout}
        groups = readers_in(Wiring(block, block.unfuse()), keys)
        measure(block, groups, stream, store.load_list(f"gradient-{place + 1}"))
        block.close()
        while groups:
            group = groups.pop()
            for x, roots in filter(None, map(group.take, range(len(stream)))):
                group.inputs.add(x * roots)
            columns = _pivots(group.inputs) / max(group.inputs.tokens, 1)
            for linear, outputs in group.outputs.items():
                costs = columns * _pivots(outputs, NOISY).sum()
                yield _sensitivity(original.get_parameter(linear.key), linear.weight, costs)


def _of_ends(chain: Chain, store: Store, head: Head) -> Iterator[Sensitivity]:
    model, ends = chain.model, chain.ends
    if head.inputs is not None:
        costs = _pivots(head.inputs) * head.squares / head.inputs.tokens
        yield _sensitivity(
            model.get_output_embeddings().weight, ends.get_output_embeddings().weight, costs
        )
    embedding, rows, squares = ends.get_input_embeddings(), [], []

    def watch(module: Any, arguments: Any, output: Tensor) -> Tensor:
        rows.append(module.weight[arguments[0]].requires_grad_())
        gain = output.norm() / rows[-1].detach().norm()  # some embeddings scale their rows
        return output + gain * (rows[-1] - rows[-1].detach())

    with embedding.register_forward_hook(watch), torch.enable_grad():
        for tokens, gradient in zip(chain.batches, store.load_list("gradient-0")):
            hidden = chain.first_input(tokens)
            (found,) = torch.autograd.grad(hidden, rows.pop(), gradient.to(hidden))
            squares.append(found.flatten(0, -2).square().sum(0))
    yield _sensitivity(
        model.get_input_embeddings().weight, embedding.weight, torch.stack(squares).sum(0)
    )


class Option(NamedTuple):
    bits: float  # in all
    divergence: float
    scheme: Scheme


def cheapest(sets: Sequence[Sequence[Option]], bits: float) -> list[Option]:
    """One option of each set. From the smallest, it takes the step that gains most for each bit,
    again and again, as long as any fits."""
    chosen = [min(options, key=lambda each: each[:2]) for options in sets]
    left = bits - sum(each.bits for each in chosen)

    def best_step(place: int) -> list[tuple[float, int, int]]:
        now = chosen[place]
        steps = [
            ((each.divergence - now.divergence) / (each.bits - now.bits), place, i)
            for i, each in enumerate(sets[place])
            if now.bits < each.bits <= now.bits + left and each.divergence < now.divergence
        ]
        return sorted(steps)[:1]

    waiting = sorted(step for place in range(len(sets)) for step in best_step(place))
    while waiting:
        _, place, i = heapq.heappop(waiting)
        if (more := sets[place][i].bits - chosen[place].bits) <= left:
            chosen[place], left = sets[place][i], left - more
        for step in best_step(place):
            heapq.heappush(waiting, step)
    return chosen


def _sets(model: Any) -> list[list[Layer]]:
    """The weights to choose for, with those that a runtime fuses together."""
    layers = quantized_layers(model) or [each for each in layers_of(model) if each.layout]
    sets: dict[str, list[Layer]] = {}
    for layer in {id(each.weight): each for each in layers[::-1]}.values():
        sets.setdefault(scheme_set(layer), []).insert(0, layer)
    return list(sets.values())[::-1]


def _fitting(layers: list[Layer], schemes: list[Scheme]) -> dict[Scheme, float]:
    """The bits that each scheme would take, if its blocks divide the rows."""
    shapes = [each.rows().shape for each in layers]
    found = {
        scheme: sum(bits_per_weight(scheme, shape) * shape.numel() for shape in shapes)
        for scheme in schemes
        if all(shape[-1] % block_size(scheme) == 0 for shape in shapes)
    }
    if not found:
        raise ValueError(f"none of the schemes has blocks that divide the rows of {layers[0].name}")
    return found


def bit_range(model: Any, schemes: Iterable[Scheme | str]) -> tuple[int, float]:
    """How many weights `choose_rules` chooses for, and the least bits that they can take in all."""
    sets, own = _sets(model), list(map(as_scheme, schemes))
    count = sum(layer.weight.numel() for layers in sets for layer in layers)
    return count, sum(min(_fitting(layers, own).values()) for layers in sets)


def choose_rules(
    model: Any,
    windows: Tensor,
    schemes: Iterable[Scheme | str],
    bits: float,
    attention_mask: Tensor | None = None,
    *,
    scratch: PathName | None = None,
    device: torch.device | str | None = None,
) -> dict[str, str]:
    """Rules for `prepare` that give each weight one of the schemes, so that they take at most
    `bits` on average, with the least KL divergence that the moments predict after GPTQ.

    Of a prepared model, it chooses only for the quantized weights. It changes nothing.
    """
    if isinstance(schemes, (str, Scheme)) or not isinstance(bits, (int, float)):
        raise TypeError(f"it takes a list of schemes and a number, got {schemes!r} and {bits!r}")
    texts = {
        as_scheme(each): each if isinstance(each, str) else to_string(each) for each in schemes
    }
    sets, (count, least) = _sets(model := unwrapped(model)), bit_range(model, texts)
    if not least <= bits * count < math.inf:
        raise ValueError(
            f"these schemes need at least {math.ceil(least / count * 100) / 100} bits, got {bits}"
        )
    batches = batches_of(model, windows, attention_mask)
    sizes = [_fitting(layers, list(texts)) for layers in sets]
    places = {id(layer.weight): place for place, layers in enumerate(sets) for layer in layers}
    predicted: list[dict[Scheme, float]] = [{} for _ in sets]
    with torch.inference_mode(False), torch.no_grad(), fast_products(), ExitStack() as stack:
        store = stack.enter_context(store_in(None, dict, scratch))
        worker = torch.device(device or device_of(model))
        chain = stack.enter_context(closing(Chain(model, batches, worker)))
        head = save_gradients(chain, store)
        for part in (_of_ends(chain, store, head), _of_blocks(chain, store)):
            for each in (each for each in part if id(each.weight) in places):
                place = places[id(each.weight)]
                sums = predicted[place]
                for scheme in sizes[place]:
                    sums[scheme] = sums.get(scheme, 0) + each.divergence(scheme)
    # A weight that the text does not reach gets more bits only if some are left over.
    options = [
        [Option(size, sums.get(scheme, 1e-30 / size), scheme) for scheme, size in own.items()]
        for own, sums in zip(sizes, predicted)
    ]
    chosen = cheapest(options, bits * count)
    return {layer.key: texts[one.scheme] for layers, one in zip(sets, chosen) for layer in layers}
