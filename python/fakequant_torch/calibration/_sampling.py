"""Text that a language model writes itself, to calibrate it on."""

from __future__ import annotations

from inspect import signature
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from ..nn._layers import device_of, frozen
from ..nn._scope import cache_weights
from ..nn._widening import in_float32
from ._blocks import check_length

_BATCH = 64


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


def sample_windows(
    model: Any, count: int, length: int, *, seed: int = 0, bos_token_id: int | None = None
) -> Tensor:
    """Windows of tokens at temperature 1, each from one random token, with the end token barred.

    `bos_token_id` is the token that the model's texts begin with, if it has one.
    """
    if count < 0 or length < 2:
        raise ValueError(f"cannot write {count} windows of {length} tokens")
    check_length(model, length)
    config = model.config.get_text_config()
    generator = torch.Generator().manual_seed(seed)
    windows = torch.randint(config.vocab_size, (count, length), generator=generator)
    given = 1 if bos_token_id is None else 2
    if bos_token_id is not None:
        windows[:, 0] = bos_token_id
    # transformers has renamed it, and ignores a keyword that it does not know.
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    ends = config.eos_token_id
    batches = windows.tensor_split(-(-count // _BATCH)) if count else ()
    bar = tqdm(total=count * (length - 1), desc="Writing text", unit="token")
    with bar, frozen(model), in_float32(model), torch.no_grad(), cache_weights():
        for batch in batches:
            cache = _cache(config, length)
            for i in range(1, length):
                last = batch[:, i - 1 : i].to(device_of(model))
                logits = model(last, use_cache=True, **{keyword: cache}).logits[:, 0].float().cpu()
                if logits.isnan().any():
                    raise ValueError("the model's output is not finite")
                logits[:, [] if ends is None else ends] = -torch.inf
                sums = logits.softmax(-1).cumsum(-1)
                draws = torch.rand(len(batch), 1, generator=generator) * sums[:, -1:]
                if i >= given:
                    batch[:, i] = torch.searchsorted(sums, draws, right=True)[:, 0].clamp(
                        max=sums.shape[1] - 1
                    )
                bar.update(len(batch))
    return windows
