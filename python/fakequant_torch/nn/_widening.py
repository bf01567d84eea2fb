"""Computing in float32 with a model whose matrices stay in 16 bits."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Iterable, Iterator

import torch
from torch import Tensor, nn

from ._classes import attach, detach
from ._layers import layers_of, quantized_layers


def _narrow(tensor: Tensor, dtype: torch.dtype) -> None:
    tensor.data = tensor.data.to(dtype)


@contextmanager
def widened(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For a while these are float32. They keep what is written to them, rounded."""
    with ExitStack() as undo:
        for tensor in tensors:
            if tensor.dtype in (torch.bfloat16, torch.float16):
                undo.callback(_narrow, tensor, tensor.dtype)
                tensor.data = tensor.data.float()
        yield


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Each matrix is widened as it is read, and so a quantized one has its exact values. Most CPUs
    also multiply 16-bit matrices far more slowly."""
    with ExitStack() as undo:
        if not quantized_layers(model) and any(p.itemsize == 2 for p in model.parameters()):
            known = [
                each._replace(quantizer=nn.Identity()) for each in layers_of(model) if each.layout
            ]
            undo.callback(detach, model)
            attach(model, known, [], recomputes=False)
        layers = quantized_layers(model)
        for module in {each.module for each in layers if "_widens" not in vars(each.module)}:
            undo.callback(delattr, module, "_widens")
            module._widens = True
        narrow = {id(layer.weight) for layer in layers}
        tensors = *model.parameters(), *model.buffers()
        undo.enter_context(widened(each for each in tensors if id(each) not in narrow))
        yield
