"""Times the formulas under torch.compile."""

from __future__ import annotations

import torch
from race import Task, Way, formula_way, race
from torch_support import TORCH, compiled, torch_peer


def ways(task: Task) -> list[Way]:
    return [formula_way(TORCH, task, compiled)]


race(torch_peer("torch.compile", torch.__version__, ways))
