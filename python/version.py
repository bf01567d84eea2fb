"""The package's version. Its end chooses what is built, and pip prints it: 1.0.0+cuda or +cpu."""

from __future__ import annotations

import os
import shutil
from typing import Any

RELEASE = "1.0.0"


def builds_cuda() -> bool:
    import torch

    wanted = os.environ.get("FAKEQUANT_CUDA") != "0"
    return bool(wanted and torch.version.cuda and shutil.which(os.environ.get("CUDACXX", "nvcc")))


class Version:
    """The provider that pyproject.toml names."""

    def build_state(self, state: str) -> None:
        self.is_source = state == "sdist"

    def dynamic_metadata(self, settings: Any, project: Any) -> dict[str, str]:
        part = "" if self.is_source else "+cuda" if builds_cuda() else "+cpu"
        return {"version": RELEASE + part}
