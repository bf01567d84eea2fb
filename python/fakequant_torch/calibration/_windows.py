"""Windows of tokens, checked and put in batches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# Enough for each expert to get a few hundred tokens, and so a product that is worth its call.
BATCH_TOKENS = 2048


def check_length(model: Any, length: int) -> None:
    if length > getattr(model.config, "max_position_embeddings", length):
        raise ValueError(f"the model's context is at most {model.config.max_position_embeddings}")


def check_windows(model: Any, windows: Tensor, what: str = "the windows") -> None:
    is_tensor = isinstance(windows, Tensor)
    if not is_tensor or windows.dim() != 2 or not windows.numel() or windows.dtype != torch.int64:
        got = f"{windows.dtype} of shape {tuple(windows.shape)}" if is_tensor else type(windows)
        raise ValueError(
            f"{what} must be int64 tokens with one window or more as their rows, got {got}"
        )
    if windows.min() < 0 or windows.max() >= (size := model.config.get_text_config().vocab_size):
        raise ValueError(f"{what} must hold tokens from 0 to {size - 1}")
    check_length(model, windows.shape[1])


def batches_of(
    model: Any, windows: Tensor, attention_mask: Tensor | None, tokens: int = BATCH_TOKENS
) -> list[Tensor]:
    """The padding is cut out, and each batch has windows of one length."""
    if attention_mask is not None and not isinstance(attention_mask, Tensor):
        raise TypeError(
            f"the positional argument {attention_mask!r} is no attention mask; name it, as with "
            "method= or checkpoint="
        )
    check_windows(model, windows)
    mask = torch.ones_like(windows) if attention_mask is None else attention_mask
    if mask.shape != windows.shape or not mask.any() or (mask != mask.bool()).any():
        raise ValueError(
            "the attention mask must have the windows' shape, with 1 for a token and 0 for "
            "padding, and keep a token"
        )
    by_length: dict[int, list[Tensor]] = {}
    for window, is_token in zip(windows.cpu(), mask.cpu().bool()):
        by_length.setdefault(int(is_token.sum()), []).append(window[is_token])
    by_length.pop(0, None)
    return [
        batch
        for length, rows in by_length.items()
        for batch in torch.stack(rows).split(max(1, tokens // length))
    ]
