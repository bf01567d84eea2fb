"""Times the formulas under torch.compile."""

import torch
from timing import formula_ways, race
from torch_support import TORCH, compiled

race("torch.compile", torch.__version__, formula_ways(TORCH, torch.from_numpy, compiled))
