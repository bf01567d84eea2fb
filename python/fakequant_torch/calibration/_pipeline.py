"""Rounding a whole model: the gradients, the ends, one block after another, and a check.

Each step saves its result, and is skipped if that is there. The model itself changes only once all
are done, and only if they beat the nearest levels on other text.
"""

from __future__ import annotations

import hashlib
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..deploy._files import PathName, check_room
from ..functional import to_string
from ..nn._layers import (
    Layer,
    by_weight,
    check_merged,
    device_of,
    is_sharded,
    quantized_layers,
    unwrapped,
)
from ..nn._quantizers import DynamicQuantizer
from ..nn._sites import sites_of
from ..scheme import Rounding
from ._block import Block
from ._chain import Chain, blocks_in
from ._gptq import Part, round_weight, searched
from ._gradients import save_gradients
from ._learning import METHODS, learn_block
from ._precision import fast_products
from ._results import Copy, Users, load_into_copy, load_into_model, round_to_nearest, to_tensors
from ._sequential import gptq_block
from ._store import Store, fingerprint, store_in
from ._verdict import Result, held_out_text, judge
from ._windows import BATCH_TOKENS, batches_of

_NEAREST = Rounding.half_even, Rounding.half_away, Rounding.half_up


def _round_ends(chain: Chain, store: Store, method: str) -> None:
    """The output layer gets GPTQ, and so does an embedding that is tied to it."""
    ends, head, done = Copy.of(chain.model, chain.ends), chain.ends.get_output_embeddings(), {}
    inputs = save_gradients(chain, store).inputs if method == "gptq" else None
    for key, scheme in ends.schemes.items():
        rows = ends.layers[key].rows()
        if inputs is not None and ends.layers[key].weight is head.weight:
            with fast_products():
                done[key] = round_weight(rows, scheme, [Part(slice(None), inputs, None)])
        else:
            done[key] = searched(rows, scheme)
    store.save_list("float-0", chain.first_inputs())
    tensors = to_tensors(ends, done)
    store.save_list("rounded-0", chain.first_inputs())
    store.save("ends", tensors)


def _round_block(chain: Chain, store: Store, place: int, method: str, steps: int) -> None:
    """The lists `float-N` and `rounded-N` have the inputs of block N, in the two models."""
    in_float, inputs = (store.load_list(f"{name}-{place}") for name in ("float", "rounded"))
    with closing(Block(chain, place)) as block:
        copy = Copy.of(chain.blocks[place], block.module)
        if method == "gptq":
            gradients = store.load_list(f"gradient-{place + 1}")
            # Balancing would move the ranges of quantized activations.
            balances = not any(sites_of(copy.original))
            done, notes = gptq_block(block, copy.schemes, in_float, inputs, gradients, balances)
        else:
            done, notes = learn_block(block, copy.schemes, in_float, inputs, method, steps), []
        for key in (each for each in copy.schemes if each not in done):
            done[key] = searched(block.layers[key].rows(), copy.schemes[key])
            notes.append(f"{key} has only searched scales")
        load_into_copy(copy, tensors := to_tensors(copy, done, notes))
        with fast_products():
            block.advance(inputs)
    store.save_list(f"float-{place + 1}", in_float)
    store.save_list(f"rounded-{place + 1}", inputs)
    store.save(f"block-{place}", tensors)


def _commit(chain: Chain, store: Store, users: Users, result: Result) -> None:
    """A model that is half changed would be lost, so Ctrl-C waits for the end."""
    try:
        if not result.rounded < result.nearest:
            return round_to_nearest(users)
        load_into_model(chain.model, users, store.load("ends"))
        for place, block in enumerate(chain.blocks):
            load_into_model(block, users, store.load(f"block-{place}"))
    except KeyboardInterrupt:
        _commit(chain, store, users, result)
        raise


def _check(layers: list[Layer], method: str, steps: int | None) -> None:
    if method != "gptq" and method not in METHODS:
        raise ValueError(f"the method must be gptq, {' or '.join(METHODS)}, got {method!r}")
    if steps is not None and (method == "gptq" or steps < 1):
        raise ValueError(f"{method} cannot take {steps} steps")
    if not layers:
        raise ValueError("no weight has a quantizer; call prepare first")
    check_merged(layers)
    for layer in layers:
        name, weight, quantizer = layer.name, layer.weight, layer.quantizer
        if not isinstance(quantizer, DynamicQuantizer):
            raise ValueError(
                f"{name} has a {type(quantizer).__name__}, whose scales are its own; to round "
                "again, prepare the float model with plain schemes"
            )
        if quantizer.scheme.rounding not in _NEAREST:
            raise ValueError(f"{name} must round to the nearest level")
        if is_sharded(weight) or weight.is_meta:
            raise ValueError(f"{name} must be whole, and in the memory of the host or of a GPU")
        if not all(end.isfinite() for end in weight.aminmax()):
            raise ValueError(f"the weight of {name} is not finite")


def _settings(model: Any, batches: list[Tensor], method: str, steps: int) -> dict[str, Any]:
    config = {k: v for k, v in model.config.to_diff_dict().items() if k != "transformers_version"}
    rules = [(each.key, to_string(each.quantizer.scheme)) for each in quantized_layers(model)]
    return {
        "method": [method, steps],
        "config": hashlib.sha256(repr(config).encode()).hexdigest(),
        "rules": hashlib.sha256(repr(rules).encode()).hexdigest(),
        "weights": fingerprint(model.parameters()),
        "windows": fingerprint(batches),
    }


def bytes_on_disk(model: Any, tokens: int) -> int:
    """The weights with their scales; and for each token, 2 bytes of each block and 4 streams."""
    blocks = len(blocks_in(model)[1])
    weights = sum(each.nbytes + each.numel() // 2 for each in model.parameters())
    return int(weights + tokens * model.config.get_text_config().hidden_size * (2 * blocks + 20))


def round_weights(
    model: Any,
    windows: Tensor,
    attention_mask: Tensor | None = None,
    checkpoint: PathName | None = None,
    *,
    method: str = "gptq",
    steps: int | None = None,
    device: torch.device | str | None = None,
) -> Result:
    """Chooses the scales and levels of a prepared model's weights, one block at a time.

    Each row of `windows` is a text's tokens. The method is "gptq", or "auto_round" or "ada_round"
    with so many `steps` for each block. The float weights are replaced by the rounded ones.
    The same call goes on from what it has saved in the folder `checkpoint`. It computes on the
    `device`, by default the model's.
    """
    layers = quantized_layers(model := unwrapped(model))
    _check(layers, method, steps)
    steps = 0 if method == "gptq" else steps or METHODS[method][1]
    batches = batches_of(model, windows, attention_mask, 1 if steps else BATCH_TOKENS)
    saving = store_in(checkpoint, lambda: _settings(model, batches, method, steps))
    with torch.inference_mode(False), torch.no_grad(), saving as store, ExitStack() as stack:
        worker = torch.device(device or device_of(model))
        held_out = held_out_text(model, worker)
        chain = stack.enter_context(closing(Chain(model, batches, worker)))
        if not store.has("ends"):
            check_room(store.folder, bytes_on_disk(model, windows.numel()))
            _round_ends(chain, store, method)
        for place in tqdm(range(len(chain.blocks)), desc="Rounding", unit="block"):
            if not store.has(f"block-{place}"):
                _round_block(chain, store, place, method, steps)
            for name in ("float", "rounded", "gradient"):
                store.drop(f"{name}-{place}")
        _commit(chain, store, by_weight(layers), result := judge(chain, store, held_out))
    return result
