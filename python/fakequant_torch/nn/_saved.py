"""The scales that a prepared model has saved, which `from_pretrained` leaves in its folder."""

from __future__ import annotations

from pathlib import Path

from torch import nn


def load_saved_scales(model: nn.Module) -> bool:
    """It loads them if the model still has the folder's weights, and the same schemes."""
    folder = getattr(model, "name_or_path", "")
    paths = sorted(Path(folder).glob("model*.safetensors")) if folder else []
    if not paths:
        return False
    from safetensors import safe_open  # transformers brings it

    files = {key: file for file in (safe_open(path, "pt") for path in paths) for key in file.keys()}
    if not (state := {key: files[key].get_tensor(key) for key in files if "_quantizer." in key}):
        return False
    for key, own in model.named_parameters():
        if key in files and key not in state:
            if own.is_meta or not own.equal(files[key].get_tensor(key).to(own)):
                return False
    try:
        return len(model.load_state_dict(state, strict=False).unexpected_keys) < len(state)
    except RuntimeError:  # it has refused them before it changed any
        return False
