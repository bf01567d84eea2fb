"""Whether a model is just what its class and config say, as a runtime will build it."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..nn._classes import has_own_forward
from ._source import Source

# The hooks of these packages move, gather or record tensors, and change no value.
_HARMLESS = ("torch.distributed.", "transformers.", "accelerate.", "peft.")


def class_of(module: nn.Module) -> Any:
    """Its class, under any that `prepare` and FSDP have put on top."""
    ours = getattr(module, "_kind", None)
    kind = type(module) if ours is None else ours.base
    return kind.__bases__[1] if kind.__bases__[0].__name__ == "FSDPModule" else kind


def rebuilt(model: Any) -> Any:
    """The model as its config describes it, with no values."""
    with torch.device("meta"):
        return class_of(model)(copy.deepcopy(model.config))


def _check_module(name: str, module: nn.Module, plain: nn.Module | None) -> None:
    if hasattr(module, "base_layer"):
        raise ValueError(f"{name} has an adapter; call merge_and_unload first")
    if plain is None:
        raise ValueError(f"its config has no place for {name}")
    if class_of(module) is not type(plain):
        kinds = f"{class_of(module).__name__}, where its config has a {type(plain).__name__}"
        raise ValueError(f"{name} is a {kinds}")
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    if any(not getattr(hook, "func", hook).__module__.startswith(_HARMLESS) for hook in hooks):
        raise ValueError(f"{name} has a forward hook, which the file would not run; remove it")
    if has_own_forward(module):
        raise ValueError(f"{name} has a forward of its own, which the file would not run")


def check_is_pretrained(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        advice = "; call merge_and_unload first" if hasattr(model, "merge_and_unload") else ""
        raise ValueError(f"it is a {type(model).__name__}, and no model of transformers{advice}")


def check_structure(source: Source) -> Any:
    """Returns the rebuilt model."""
    check_is_pretrained(model := source.model)
    if not class_of(model).forward.__module__.startswith(
        ("transformers.", "transformers_modules.")
    ):
        raise ValueError(f"{type(model).__name__} has a forward of its own, which no runtime has")
    plain = rebuilt(model)
    modules = dict(plain.named_modules(remove_duplicate=False))
    for path, module in source.other_modules():
        _check_module(path or "the model", module, modules.get(path))
    own = {**source.floats, **{key: layer.weight for key, layer in source.layers.items()}}
    wanted = plain.state_dict()
    for name in sorted(own.keys() | wanted.keys()):
        shapes = [tuple(each[name].shape) if name in each else "none" for each in (own, wanted)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} has the shape {shapes[0]}, where its config has {shapes[1]}")
    return plain
