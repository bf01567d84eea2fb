"""Training a rounded model's scales and norms toward the float model's predictions."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..functional import QParams, bits_per_weight
from ..nn._layers import device_of, frozen, quantized_layers, quantizer_of, set_quantizer
from ..nn._quantizers import FixedQuantizer
from ..nn._rounding import as_stored, has_free_scales
from ..nn._widening import in_float32
from ..scheme import IntFormat, Symmetry
from ._gptq import spread
from ._windows import check_windows

_CHECKS = 2


class _Rescaled(nn.Module):
    """Keeps the levels of a weight that lies on them, and learns each scale's logarithm."""

    def __init__(self, fixed: FixedQuantizer) -> None:
        super().__init__()
        self.fixed = fixed
        self.logarithm = nn.Parameter(torch.zeros_like(fixed.scale))

    def qparams(self) -> QParams:
        """An offset moves so that the middle of the range stays where it is."""
        scheme, first, shift = self.fixed.scheme, self.fixed.scale, self.fixed.zero_point
        scale = first * self.logarithm.exp()
        if scheme.symmetry is Symmetry.offset and isinstance(scheme.format, IntFormat):
            shift = shift + (first - scale) * ((scheme.format.qmin + scheme.format.qmax) / 2)
        return as_stored(scheme, scale, shift)

    def forward(self, weight: Tensor) -> Tensor:
        fixed, (scale, shift) = self.fixed, self.qparams()
        growth = scale / fixed.scale.where(fixed.scale != 0, 1)
        scaled = weight * spread(growth, fixed.scheme, weight.shape)
        if fixed.scheme.symmetry is not Symmetry.offset:
            return scaled
        return scaled + spread(shift - fixed.zero_point * growth, fixed.scheme, weight.shape)

    @torch.no_grad()
    def commit(self, weight: Tensor) -> Tensor:
        moved = self(weight)
        self.fixed.scale, self.fixed.zero_point = self.qparams()
        return self.fixed(moved)


def logits_of(model: nn.Module, window: Tensor) -> Tensor:
    return model(window[None].to(device_of(model)), use_cache=False).logits[0]


def _divergence(model: nn.Module, teacher: nn.Module, window: Tensor) -> Tensor:
    with torch.no_grad():
        wanted = logits_of(teacher, window).log_softmax(-1)
    given = logits_of(model, window).log_softmax(-1)
    return nn.functional.kl_div(given, wanted, reduction="batchmean", log_target=True)


@torch.no_grad()
def mean_divergence(model: nn.Module, teacher: nn.Module, windows: Tensor) -> float:
    """The mean KL divergence of the model's predictions from the teacher's."""
    with in_float32(model), in_float32(teacher):
        return sum(_divergence(model, teacher, window).item() for window in windows) / len(windows)


def distil(
    model: Any,
    teacher: nn.Module,
    windows: Tensor,
    held_out: Tensor,
    *,
    learning_rate: float = 5e-4,
) -> tuple[float, float]:
    """Trains a rounded model's scales, norms and biases toward the teacher, a window a step.

    It keeps the state that is best on the held-out windows, which may be the first. It returns the
    mean KL divergence on those, before and after.
    """
    check_windows(model, windows)
    check_windows(model, held_out, "the held-out windows")
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        raise ValueError("the model must be float32, to hold small steps; call model.float()")
    if not 0 < learning_rate <= 1:
        raise ValueError(f"the learning rate must be above 0 and at most 1, got {learning_rate}")
    layers, learners = [], {}
    for layer in quantized_layers(model):
        fixed, weight = layer.quantizer, layer.rows()
        if type(fixed) is not FixedQuantizer or not torch.equal(fixed(weight), weight):
            raise ValueError(f"{layer.name} is not rounded yet; call round_weights first")
        # From 8 bits on there is nothing left to gain.
        if has_free_scales(fixed.scheme) and bits_per_weight(fixed.scheme, weight.shape) < 8:
            layers.append(layer)
            learners[id(layer.weight)] = _Rescaled(fixed)
    vectors = [each for each in model.parameters() if each.dim() == 1]
    groups = [{"params": [each.logarithm for each in learners.values()]}]
    groups += [
        {"params": [v], "lr": learning_rate * v.detach().abs().mean().item()} for v in vectors
    ]
    parameters = [each for group in groups for each in group["params"]]
    optimizer = torch.optim.Adam(groups, learning_rate, eps=1e-12)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(windows))

    with frozen(model), frozen(teacher), ExitStack() as undo:
        first = least = mean_divergence(model, teacher, held_out)
        for layer in quantized_layers(model):
            undo.callback(set_quantizer, layer, quantizer_of(layer.module, layer.attribute))
            set_quantizer(layer, learners.get(id(layer.weight), nn.Identity()))
        best = [each.detach().clone() for each in parameters]
        for each in parameters:
            each.requires_grad_()
        try:
            for step, window in enumerate(bar := tqdm(windows, desc="Distilling", unit="step"), 1):
                loss = _divergence(model, teacher, window)
                if not loss.isfinite():
                    break
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                if step * _CHECKS // len(windows) > (step - 1) * _CHECKS // len(windows):
                    now = mean_divergence(model, teacher, held_out)
                    bar.set_postfix(first=first, now=now)
                    if now < least:
                        least, best = now, [each.detach().clone() for each in parameters]
        finally:
            optimizer.zero_grad()
            for each, values in zip(parameters, best):
                each.detach().copy_(values)
            for key, layer in {id(each.weight): each for each in layers if least < first}.items():
                layer.assign(learners[key].commit(layer.rows()))
    return first, least
