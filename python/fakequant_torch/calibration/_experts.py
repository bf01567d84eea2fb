"""The fused experts of transformers, run as linear layers of their own that can be watched."""

from __future__ import annotations

from typing import Any, Hashable

import torch
from torch import Tensor, nn


def can_unfuse(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def _as_multiplied(x: Tensor) -> Tensor:
    """Narrowed first, the copies for the experts take half the time and memory."""
    is_on = x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
    return x.bfloat16() if is_on else x


def _linears(fused: Any, name: str) -> list[nn.Linear]:
    """They share the fused weight's memory."""
    linears = []
    for expert, weight in enumerate(getattr(fused, name)):
        linear = nn.Linear(1, 1, bias=False, device="meta")
        linear.weight = nn.Parameter(weight.T if fused.is_transposed else weight, False)
        if fused.has_bias:
            linear.bias = nn.Parameter(getattr(fused, f"{name}_bias")[expert], False)
        linears.append(linear)
    return linears


class Unfused:
    """It takes the place of a module's forward. While it has a `batch`, each token goes to the
    experts that it went to at that batch's first run, so that two runs can be compared."""

    def __init__(self, fused: Any) -> None:
        first = "gate_up_proj" if fused.has_gate else "up_proj"
        self.fused = fused
        self.linears = {name: _linears(fused, name) for name in (first, "down_proj")}
        self.batch: Hashable = None
        self.routes: dict[Hashable, Tensor] = {}
        fused.forward = self

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.batch is not None:
            top_k_index = self.routes.setdefault(self.batch, top_k_index)
        ups, downs = self.linears.values()
        experts = top_k_index.flatten()
        order = experts.argsort(stable=True)
        counts = experts.cpu().bincount(minlength=len(ups)).tolist()
        tokens = order // top_k_index.shape[1]
        self.tokens, self.total_gates = tokens.split(counts), top_k_weights.detach().sum(1, True)
        activate = self.fused._apply_gate if self.fused.has_gate else self.fused.act_fn
        inputs = _as_multiplied(hidden_states).index_select(0, tokens).split(counts)
        inner = [activate(up(x)) for up, x in zip(ups, inputs)]
        outputs = torch.cat([down(x) for down, x in zip(downs, inner)])
        # A gather and a product, since a GPU's scattered sums have no fixed order.
        by_token = outputs.index_select(0, order.argsort()).unflatten(0, top_k_index.shape)
        return (by_token * top_k_weights[..., None].to(by_token.dtype)).sum(1)
