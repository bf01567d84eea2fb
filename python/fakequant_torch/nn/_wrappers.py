"""What a prepared model does around some methods of transformers."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable

from torch import nn

from ._layers import layers_of, quantized_layers, set_quantizer
from ._scope import cache_weights
from ._sites import BETWEEN_EXPERTS, quantized_at


def _caching(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        with cache_weights():
            return method(*arguments, **keywords)

    return call


def _hiding(method: Callable[..., Any]) -> Callable[..., Any]:
    """transformers finds tied weights by how their names start, as their quantizers' do too."""

    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        with ExitStack() as undo:
            for layer in quantized_layers(self):
                undo.callback(set_quantizer, layer, layer.quantizer)
                set_quantizer(layer, nn.Identity())
            return method(self, *arguments, **keywords)

    return call


def _resumable(method: Callable[..., Any]) -> Callable[..., Any]:
    """Saved under their checkpoint's names, fused experts and their scales would not be resumed."""

    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if any("experts" in (layer.layout or "") for layer in layers_of(self)):
            keywords.setdefault("save_original_format", False)
        return method(self, *arguments, **keywords)

    return call


def _gating(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return quantized_at(self, BETWEEN_EXPERTS, method(self, *arguments, **keywords))

    return call


def gating_forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """The forward of fused experts that is sure to call `_apply_gate`, and only once."""
    from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

    is_batched = self.config._experts_implementation == "batched_mm"
    forward = batched_mm_experts_forward if is_batched else grouped_mm_experts_forward
    return forward(self, *arguments, **keywords)


WRAPPERS = {
    "save_pretrained": _resumable,
    "generate": _caching,
    "get_expanded_tied_weights_keys": _hiding,
    "_apply_gate": _gating,
}
