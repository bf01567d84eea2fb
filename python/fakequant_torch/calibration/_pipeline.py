"""Rounding a whole model: the gradients, the ends, one block after another, and a check.

Each step saves its result, and is skipped if that is there. The model itself changes only once all
are done, and only if they beat the nearest levels on other text.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..deploy._files import PathName, check_room
from ..functional import dynamic_fake_quant, to_string
from ..nn._layers import (
    Layer,
    check_merged,
    device_of,
    is_sharded,
    layers_of,
    quantized_layers,
    quantizer_of,
    set_quantizer,
    unwrapped,
)
from ..nn._quantizers import DynamicQuantizer, FixedQuantizer
from ..nn._sites import sites_of
from ..scheme import Rounding, Scheme
from ._block import Block
from ._chain import Call, Chain, blocks_in
from ._gptq import Part, round_weight, searched
from ._gradients import save_gradients
from ._learning import METHODS, learn_block
from ._precision import fast_products
from ._results import load_into_copy, load_into_model, to_tensors
from ._sampling import sample_windows
from ._sequential import gptq_block
from ._store import Store, fingerprint, store_in
from ._windows import BATCH_TOKENS, batches_of

# The model writes the text of the check itself, since the user's may be unlike any other.
_CHECK_WINDOWS, _CHECK_LENGTH, _CHECK_SEED = 8, 64, 2**31
_NEAREST = Rounding.half_even, Rounding.half_away, Rounding.half_up


class Result(NamedTuple):
    """The mean KL divergence on held-out text, and in how many blocks each thing did not apply."""

    nearest: float
    rounded: float
    notes: dict[str, int]

    def __str__(self) -> str:
        lines = [f"In {count} of the blocks, {note}." for note, count in self.notes.items()]
        lines.append(
            f"Mean KL divergence from the float model, on text that it wrote: {self.nearest:.4f} "
            f"at the nearest levels, and {self.rounded:.4f} after rounding."
        )
        if not self.rounded < self.nearest:
            lines.append("That is no better, so each weight has its nearest level instead.")
        return "\n".join(lines)


def schemes_in(part: nn.Module, copy: nn.Module) -> dict[str, Scheme]:
    """By the keys of the copy's quantized weights. A tied one has only its first."""
    keys = dict(copy.named_parameters())
    return {each.key: each.quantizer.scheme for each in quantized_layers(part) if each.key in keys}


def _by_key(copy: nn.Module) -> dict[str, Layer]:
    return {each.key: each for each in layers_of(copy)}


class _Run:
    def __init__(self, chain: Chain, store: Store, method: str, steps: int) -> None:
        self.chain, self.store, self.method, self.steps = chain, store, method, steps
        self.ends, self.end_schemes = _by_key(chain.ends), schemes_in(chain.model, chain.ends)

    def round_ends(self) -> None:
        """The output layer gets GPTQ, and so does an embedding that is tied to it."""
        chain, done = self.chain, {}
        head = chain.ends.get_output_embeddings()
        inputs = save_gradients(chain, self.store).inputs if self.method == "gptq" else None
        for key, scheme in self.end_schemes.items():
            rows = self.ends[key].rows()
            if inputs is not None and self.ends[key].weight is head.weight:
                with fast_products():
                    done[key] = round_weight(rows, scheme, [Part(slice(None), inputs, None)])
            else:
                done[key] = searched(rows, scheme)
        self.store.save_list("float-0", self._first_inputs())
        tensors = to_tensors(chain.model, chain.ends, self.ends, done)
        self.store.save_list("rounded-0", self._first_inputs())
        self.store.save("ends", tensors)

    def _first_inputs(self) -> list[Tensor]:
        return [self.chain.first_input(tokens).cpu() for tokens in self.chain.batches]

    def round_block(self, place: int) -> None:
        """The lists `float-N` and `rounded-N` have the inputs of block N, in the two models."""
        store, original, block = self.store, self.chain.blocks[place], Block(self.chain, place)
        schemes = schemes_in(original, block.module)
        in_float, inputs = (store.load_list(f"{name}-{place}") for name in ("float", "rounded"))
        if self.method == "gptq":
            gradients = store.load_list(f"gradient-{place + 1}")
            # Balancing would move the ranges of quantized activations.
            balances = not any(sites_of(original))
            done, notes = gptq_block(block, schemes, in_float, inputs, gradients, balances)
        else:
            done, notes = learn_block(block, schemes, in_float, inputs, self.method, self.steps), []
        for key in (each for each in schemes if each not in done):
            done[key] = searched(block.layers[key].rows(), schemes[key])
            notes.append(f"{key} has only searched scales")
        tensors = to_tensors(original, block.module, block.layers, done)
        load_into_copy(block.module, block.layers, schemes, tensors)
        with fast_products():
            block.advance(inputs)
        block.close()
        store.save_list(f"float-{place + 1}", in_float)
        store.save_list(f"rounded-{place + 1}", inputs)
        store.save(f"block-{place}", {**tensors, **{f"/{note}": torch.empty(0) for note in notes}})

    def forget(self, place: int) -> None:
        for name in ("float", "rounded", "gradient"):
            self.store.drop(f"{name}-{place}")

    def _predictions(self, tokens: Tensor, change: Callable[..., None]) -> Tensor:
        """`change(name, copy, layers, schemes)` gets each part as it is in float."""
        chain = self.chain

        def run(place: int, hidden: Tensor, call: Call) -> Any:
            copy = chain.block(place)
            change(f"block-{place}", copy, _by_key(copy), schemes_in(chain.blocks[place], copy))
            return call.run(copy, hidden)

        for key, parameter in chain.ends.named_parameters():
            parameter.copy_(chain.model.get_parameter(key))
        change("ends", chain.ends, self.ends, self.end_schemes)
        return chain.logits(tokens, run).flatten(0, 1).log_softmax(-1)

    def check(self) -> Result:
        chain, notes = self.chain, Counter[str]()
        length = min(
            _CHECK_LENGTH, getattr(chain.model.config, "max_position_embeddings", _CHECK_LENGTH)
        )
        tokens = sample_windows(
            chain.model, _CHECK_WINDOWS, length, seed=_CHECK_SEED, device=chain.device
        )

        def to_nearest(_: str, __: nn.Module, layers: Any, schemes: Mapping[str, Scheme]) -> None:
            for key, scheme in schemes.items():
                layers[key].assign(dynamic_fake_quant(layers[key].rows(), scheme))

        def to_rounded(name: str, copy: nn.Module, layers: Any, schemes: Any) -> None:
            load_into_copy(copy, layers, schemes, tensors := self.store.load(name))
            notes.update(key[1:] for key in tensors if key.startswith("/"))

        def divergence(change: Callable[..., None]) -> float:
            given = self._predictions(tokens, change)
            return float(given.neg_().add_(wanted).mul_(wanted.exp()).nansum() / len(given))

        with fast_products():
            wanted = self._predictions(tokens, lambda *_: None)
            return Result(divergence(to_nearest), divergence(to_rounded), dict(notes))

    def commit(self, users: Mapping[int, list[Layer]]) -> None:
        load_into_model(self.chain.model, users, self.store.load("ends"))
        for place, block in enumerate(self.chain.blocks):
            load_into_model(block, users, self.store.load(f"block-{place}"))


def _commit_nearest(users: Mapping[int, list[Layer]]) -> None:
    for first, *others in users.values():
        fixed = quantizer_of(first.module, first.attribute)
        if not isinstance(fixed, FixedQuantizer):
            fixed = FixedQuantizer(fixed.scheme, first.rows()).train(first.module.training)
        for layer in (first, *others):
            set_quantizer(layer, fixed)
        first.assign(fixed(first.rows()))


def _uninterrupted(commit: Callable[[], None]) -> None:
    """A model that is half changed would be lost, so Ctrl-C waits for the end."""
    try:
        commit()
    except KeyboardInterrupt:
        _uninterrupted(commit)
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
            raise ValueError(f"{name} has a {type(quantizer).__name__}, whose scales are its own")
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
    users: dict[int, list[Layer]] = {}
    for layer in layers:
        users.setdefault(id(layer.weight), []).append(layer)
    saving = store_in(checkpoint, lambda: _settings(model, batches, method, steps))
    with torch.inference_mode(False), torch.no_grad(), saving as store:
        chain = Chain(model, batches, torch.device(device or device_of(model)))
        run, count = _Run(chain, store, method, steps), len(chain.blocks)
        if not store.has("ends"):
            check_room(store.folder, bytes_on_disk(model, windows.numel()))
            run.round_ends()
        for place in tqdm(range(count), desc="Rounding", unit="block"):
            if not store.has(f"block-{place}"):
                run.round_block(place)
            run.forget(place)
        run.forget(count)
        result = run.check()
        is_better = result.rounded < result.nearest
        _uninterrupted(lambda: run.commit(users) if is_better else _commit_nearest(users))
    return result
