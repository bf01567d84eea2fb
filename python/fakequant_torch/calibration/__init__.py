"""Rounding a whole language model well, with no fine-tuning."""

from ._budget import choose_rules
from ._distillation import distil, mean_divergence
from ._pipeline import round_weights
from ._sampling import sample_windows

__all__ = ["choose_rules", "distil", "mean_divergence", "round_weights", "sample_windows"]
