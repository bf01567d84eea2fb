"""Text that a language model writes itself, to calibrate it on."""

from __future__ import annotations

from contextlib import nullcontext
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from ..nn._layers import device_of, unwrapped
from ._chain import blocks_in, plain_copy, with_stand_ins
from ._experts import Unfused, can_unfuse
from ._precision import WideProducts, fast_products, has_bfloat16
from ._windows import check_length

# The keys and values of a batch take at most so much, or a quarter of what the weights take.
_CACHE_BYTES = 2**29
_MOST_ROWS = 256  # more would gain no speed, and their logits would be large
_UNWRITTEN = -1
_ROOM = 1.5  # what writing takes of a GPU's memory, over the weights


class _Layer(DynamicLayer):
    """Has room for the whole window from the start, so that no step copies its keys and values."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.room: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.room:
            self.lazy_initialization(keys, values)
            self.room = [x.new_empty(*x.shape[:2], self.length, x.shape[3]) for x in (keys, values)]
        start = self.get_seq_length()
        end = start + keys.shape[2]
        for room, new in zip(self.room, (keys, values)):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self.room)
        return self.keys, self.values


def _cache(config: Any, length: int) -> Cache:
    """Layers of other kinds, such as recurrent ones, keep their own."""
    cache = DynamicCache(config=config)
    cache.layers = [_Layer(length) if type(each) is DynamicLayer else each for each in cache.layers]
    return cache


def _writer(model: Any, device: torch.device, size: int) -> Any:
    """The float model on the device. If it does not fit, each block goes there in its turn."""
    is_there = device_of(model) == torch.empty(0, device=device).device
    if is_there or device.type != "cuda" or _ROOM * size < torch.cuda.mem_get_info(device)[0]:
        return plain_copy(model, device, None)
    blocks = blocks_in(model)[1]
    return with_stand_ins(
        model, device, None, lambda i, /, *a, **k: plain_copy(blocks[i], device, None)(*a, **k)
    )


def _bytes_for_a_token(config: Any, itemsize: int) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    kept = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * kept * head * itemsize)


def _next_tokens(logits: Tensor, draws: Tensor, ends: Any) -> Tensor:
    logits[:, [] if ends is None else ends] = -torch.inf
    sums = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    if sums[:, -1].isnan().any():
        raise ValueError("the model's output is not finite")
    found = torch.searchsorted(sums, draws.to(sums.device) * sums[:, -1:], right=True)
    return found[:, 0].clamp(max=sums.shape[1] - 1).cpu()


def sample_windows(
    model: Any,
    count: int,
    length: int,
    *,
    seed: int = 0,
    bos_token_id: int | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Windows of tokens that the float model writes at temperature 1, each from one random token,
    with the end token barred.

    `bos_token_id` is the token that the model's texts begin with, if it has one.
    """
    if count < 0 or length < 2:
        raise ValueError(f"cannot write {count} windows of {length} tokens")
    return continued(model, [[]] * count, length, seed, bos_token_id, device)


@torch.no_grad()
def continued(
    model: Any,
    openings: list[list[int]],
    length: int,
    seed: int,
    start: int | None,
    device: torch.device | str | None,
) -> Tensor:
    """A window for each opening. An empty one stands for a random token."""
    check_length(model := unwrapped(model), length)
    config, place = model.config.get_text_config(), torch.device(device or device_of(model))
    generator, count = torch.Generator().manual_seed(seed), len(openings)
    randoms = torch.randint(config.vocab_size, (count, 1), generator=generator).tolist()
    draws = torch.rand(count, length, generator=generator)
    windows = torch.full((count, length), _UNWRITTEN)
    for window, opening, random in zip(windows, openings, randoms):
        given = ([] if start is None else [start]) + (opening or random)
        window[: len(given)] = torch.tensor(given[:length])
    # transformers has renamed it, and ignores a keyword that it does not know.
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    size = sum(each.nbytes for each in model.parameters())
    writer = _writer(model, place, size)
    is_native = model.dtype == torch.float32 or (
        model.dtype == torch.bfloat16 and has_bfloat16(place)
    )
    widens = place.type == "cpu" and not is_native
    for experts in filter(can_unfuse, writer.modules()) if widens else ():
        Unfused(experts)
    row = length * _bytes_for_a_token(config, model.dtype.itemsize)
    batches = -(-count // min(max(max(_CACHE_BYTES, size // 4) // row, 1), _MOST_ROWS))
    bar = tqdm(total=count * (length - 1), desc="Writing text", unit="token")
    with bar, fast_products(), WideProducts() if widens else nullcontext():
        for rows in torch.arange(count).tensor_split(batches) if count else ():
            cache = {keyword: _cache(config, length)}
            for i in range(1, length):
                logits = writer(windows[rows, i - 1 : i].to(place), use_cache=True, **cache).logits
                found = _next_tokens(logits[:, 0], draws[rows, i : i + 1], config.eos_token_id)
                windows[rows, i] = found.where(windows[rows, i] == _UNWRITTEN, windows[rows, i])
                bar.update(len(rows))
    return windows
