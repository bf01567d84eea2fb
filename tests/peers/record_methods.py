"""Records the reference code of scale searches, GPTQ, learned rounding, rotation and ternary."""

from importlib.metadata import version
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
from auto_round.data_type import int as auto_round
from brevitas.core.function_wrapper.learned_round import LearnedRoundHardSigmoid
from brevitas_examples.common.learned_round import learned_round_method
from common import Recorder, gradients
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from fouroversix.quantize.pytorch.reference import quantize_to_fp4
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight
from llmcompressor.observers.grid_search import _grid_search_observer
from torch import Tensor
from torch_support import array, leaf
from torchao.prototype.moe_training.nvfp4_training.hadamard_utils import get_rht_matrix
from torchao.prototype.paretoq.models import utils_quant
from transformers.integrations.bitnet import ActQuant, WeightQuant

PEERS = "llmcompressor auto-round brevitas fouroversix compressed-tensors torchao transformers"
torch.set_num_threads(1)
record = Recorder("methods", {name: version(name) for name in PEERS.split()})
rng = record.rng


def weights(*shape: int) -> Tensor:
    """With heavier tails than a normal's, as trained ones have."""
    return torch.tensor(0.05 * rng.standard_t(6, shape), dtype=torch.float32)


def importances(count: int) -> Tensor:
    return torch.tensor(rng.lognormal(0, 1.5, count), dtype=torch.float32)


def upstream(y: Tensor) -> np.ndarray:
    """Runs the backward with random gradients, and returns those."""
    dy = gradients(rng, array(y))
    y.backward(torch.tensor(dy))
    return dy


def integers(bits: int, symmetric: bool, **more: object) -> tuple[QuantizationArgs, str]:
    """compressed-tensors' settings for groups of 32, and the same as a scheme."""
    settings = QuantizationArgs(
        num_bits=bits, symmetric=symmetric, strategy="group", group_size=32, **more
    )
    return settings, f"int{bits} group:32 {'half_range' if symmetric else 'affine'}"


def searches() -> None:
    w, importance = weights(16, 128), importances(128)
    groups, weight = w.view(1, 16, 4, 32), importance.view(1, 1, 4, 32)
    for bits, symmetric, weighted in ((4, True, False), (3, True, True), (4, False, True)):
        settings, scheme = integers(bits, symmetric)
        shrink, grid = (0.95, 20) if weighted else (0.2, 100)
        given = {"importance_weights": weight, "use_imatrix_error": True} if weighted else {}
        ends = _grid_search_observer(groups, settings, shrink, 1000, grid, 2.0, 0.0, **given)
        record.add(
            "search",
            scheme=scheme,
            x=array(w),
            importance=array(importance if weighted else torch.ones(128)),
            ratios=1 - np.arange(int(shrink * grid), dtype=np.float32) / grid,
            scale=array(calculate_qparams(*ends, settings)[0]),
        )
    # AutoRound puts the peak at 8 - 0.06 k steps.
    record.add(
        "search",
        scheme="int4 group:32 peak signed_scales",
        x=array(w),
        importance=array(importance),
        ratios=(8 / (8 - 0.06 * np.arange(-100, 101))).astype(np.float32),
        scale=array(auto_round.search_scales(groups[0], 4, weight[0])),
    )
    _, scale, largest = quantize_to_fp4(w, pack_values=False, use_blackwell_scale_layout=False)
    record.add(
        "search",
        scheme=f"nvfp4 least_scale 0 tensor_scale {np.float32(largest.item() / (6 * 256)):.9g}",
        x=array(w),
        importance=np.ones(128, np.float32),
        ratios=np.array([1, 1.5], np.float32),
        scale=array(scale.float()),
    )


def gptq() -> None:
    w = weights(12, 160)
    x = rng.standard_normal((100, 40)) @ rng.standard_normal((40, 160))
    x = (8 * (x + 3 * rng.standard_normal(x.shape)) * rng.lognormal(0, 0.5, 160)).astype(np.int16)
    record.add("gptq_data", w=array(w), inputs=x)
    inputs = torch.tensor(x).double()
    for (bits, symmetric), act_order in product(((4, True), (3, False)), (False, True)):
        settings, scheme = integers(bits, symmetric, actorder="weight" if act_order else None)
        groups = w.view(12, -1, 32)
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), settings)
        moments = (inputs.T @ inputs / len(x)).float()
        y, _, fell_back = quantize_weight(
            w[None].clone(), moments[None], scale[None], zero_point[None], None, settings
        )
        assert not fell_back.any()
        fields = {"scale": array(scale), "zero_point": array(zero_point), "y": array(y[0])}
        record.add("gptq", scheme=scheme, act_order=act_order, **fields)


def auto_rounding() -> None:
    for symmetric in (True, False):
        w, v = leaf(array(weights(8, 32))), leaf(rng.uniform(-0.5, 0.5, (8, 32)))
        low, high = (leaf(rng.uniform(0.7, 1, 8)) for _ in range(2))
        ends = {"tensor_min": w.detach().amin(-1), "tensor_max": w.detach().amax(-1)}
        quantize = auto_round.quant_tensor_sym if symmetric else auto_round.quant_tensor_asym
        y, scale, zero_point = quantize(w, 4, 32, v, low, high, scale_dtype=torch.float32, **ends)
        scale.retain_grad()
        # The oracle's clamp passes no gradient on the end levels, where ours does.
        level = (y / scale).round() + (8 if symmetric else zero_point)
        dy = gradients(rng, array(y)) * array((level > 0) & (level < 15))
        y.backward(torch.tensor(dy))
        record.add(
            "auto_round",
            scheme="int4 channel signed_scales" if symmetric else "uint4 channel",
            x=array(w),
            v=array(v),
            scale=array(scale),
            zero_point=np.zeros((8, 1), np.float32) if symmetric else array(zero_point),
            y=array(y),
            dy=dy,
            dx=array(w.grad),
            dv=array(v.grad),
            d_scale=array(scale.grad),
        )


def ada_rounding() -> None:
    w, scale = weights(8, 32), torch.full((8, 1), 0.021)
    layer = SimpleNamespace(weight=w, quant_weight=lambda: SimpleNamespace(scale=scale))
    first = learned_round_method.learned_round_value_init_non_linear(layer)
    share, v = LearnedRoundHardSigmoid(), leaf(rng.normal(0, 2, w.shape))
    y = share.round_forward(w / scale, share(v)).clamp(-128, 127) * scale
    fields = {"dy": upstream(y), "dv": array(v.grad), "y": array(y), "first": array(first)}

    # Its constructor needs a whole quantized layer.
    loss = object.__new__(learned_round_method.RoundRegularisationLoss)
    loss.iter, loss.loss_start, loss.weight, loss.temp_decay = 0, 0, 0.01, lambda _: 6.5
    loss.learned_round_module = SimpleNamespace(learned_round_impl=share, value=v)
    penalty = loss(y, y)
    (d_penalty,) = torch.autograd.grad(penalty, v)
    hard = share.eval().round_forward(w / scale, share(v)) * scale
    fields.update(hard=array(hard), penalty=penalty.item(), d_penalty=array(d_penalty))
    record.add("ada_round", x=array(w), v=array(v), scale=array(scale), beta=6.5, **fields)


def rotations() -> None:
    for size in (2, 16, 32, 128):
        x = weights(2, 256)
        matrix = deterministic_hadamard_matrix(size, torch.float64) / size**0.5
        y = (x.double().view(-1, size) @ matrix).view_as(x)
        record.add("hadamard", size=size, x=array(x), signs=np.ones(size, "i1"), y=array(y))
    signs = tuple(1 if sign == "+" else -1 for sign in "+++-+------+-+--")
    y = (x.double().view(-1, 16) @ get_rht_matrix(signs, "cpu", torch.float64, 16)).view_as(x)
    record.add("hadamard", size=16, x=array(x), signs=np.array(signs, "i1"), y=array(y))


def ternary() -> None:
    for size in (1, 1e-5):
        w = leaf(array(weights(6, 50)) * size)
        y = WeightQuant.apply(w)
        record.add("bitnet", x=array(w), y=array(y), dy=upstream(y), dx=array(w.grad))
    x = weights(6, 50)
    record.add("bitnet_inputs", x=array(x), y=array(ActQuant.apply(x)))
    for scheme, bits, function in (
        ("int2", 2, utils_quant.StretchedElasticQuant),
        ("int[-1,1]", 0, utils_quant.StretchedElasticQuant),
        ("codebook[2]{-1,1}", 1, utils_quant.LsqBinaryTernaryExtension),
    ):
        values = array(weights(6, 50))
        alphas = np.array([0.125, 1e-7, *rng.uniform(0.03, 0.2, 4)], np.float32)[:, None]
        if bits != 1:  # where the oracle's sign(0) is a third level
            values[0, :5] = 0.125 * np.array([0, 0.5, -0.5, 1, -1])
        w, alpha = leaf(values), leaf(alphas)
        y = function.apply(w, alpha, bits, False)
        fields = {"dy": upstream(y), "dx": array(w.grad), "d_alpha": array(alpha.grad)}
        record.add(
            "pareto", scheme=f"{scheme} channel", x=values, alpha=alphas, y=array(y), **fields
        )


with torch.compiler.set_stance("force_eager"):
    for part in (searches, gptq, auto_rounding, ada_rounding, rotations, ternary):
        part()
record.save()
