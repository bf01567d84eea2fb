"""Values and gradients, against PyTorch, torchao and the papers' formulas under autograd."""

from dataclasses import replace

import fakequant_torch as fq
import pytest
import torch
from torch.testing import assert_close
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
LIKE_PYTORCH = fq.Scheme(
    fq.quint4, fq.per_channel(1), fq.Symmetry.affine, convention=fq.Convention.pytorch
)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def with_gradients(function, dy, *inputs):
    leaves = [value.detach().requires_grad_() for value in inputs]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def straight_through(soft, hard):
    return soft + (hard - soft).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("zero_type", [torch.int32, torch.int64, torch.float32], ids=str)
def test_affine_equals_pytorch(dtype, zero_type):
    x, dy = torch.randn(2, 4, 6, 9, 7, dtype=dtype)
    scale, zero = torch.rand(6) / 4 + 0.05, torch.randint(16, (6,), dtype=torch.int32)
    ours = with_gradients(
        lambda x: fq.fake_quant(x, LIKE_PYTORCH, scale, zero.to(zero_type)), dy, x
    )
    theirs = with_gradients(
        lambda x: torch.fake_quantize_per_channel_affine(x, scale, zero, 1, 0, 15), dy, x
    )
    assert_same(ours, theirs)
    assert 0 < ours[1].count_nonzero() < x.numel()


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        (fq.Rounding.half_even, [-2, -1, 0, 1, 2]),
        (fq.Rounding.half_away, [-2, -1, 1, 1, 2]),
        (fq.Rounding.half_up, [-1, -1, 1, 1, 2]),
        (fq.Rounding.floor, [-2, -1, 0, 1, 1]),
        (fq.Rounding.ceil, [-1, 0, 1, 2, 2]),
        (fq.Rounding.toward_zero, [-1, 0, 0, 1, 1]),
    ],
)
def test_roundings(rounding, expected):
    x = torch.tensor([-1.5, -0.75, 0.5, 1.25, 1.75])
    assert (
        fq.fake_quant(x, fq.Scheme(fq.qint4, rounding=rounding), torch.ones(1)).tolist() == expected
    )


def test_dynamic_groups_equal_torchao():
    x, dy = torch.randn(2, 48, 256)
    scheme = fq.Scheme(
        fq.qint4,
        fq.per_group(-1, 32),
        scale_rule=fq.ScaleRule.half_range,
        convention=fq.Convention.pytorch,
    )
    y, dx = with_gradients(lambda x: fq.dynamic_fake_quant(x, scheme, ste=fq.Ste.clipped), dy, x)
    peer = IntxFakeQuantizer(IntxFakeQuantizeConfig(torch.int4, group_size=32))
    peer_y, peer_dx = with_gradients(peer, dy, x)
    assert_same(y, peer_y)

    def pytorch(x):
        scale, zero = peer.scale.flatten(), peer.zero_point.flatten()
        return torch.fake_quantize_per_channel_affine(x.view(-1, 32), scale, zero, 0, -8, 7)

    assert_same(dx, with_gradients(pytorch, dy.view(-1, 32), x)[1])
    # torchao 0.18 differentiates through torch.clamp, which gives the two end levels no gradient.
    # Elsewhere it multiplies dy by s and then by 1 / s.
    level = (y / peer.scale.repeat_interleave(32, -1)).round()
    inner = (level > -8) & (level < 7)
    assert_close(dx[inner], peer_dx[inner], rtol=3e-7, atol=0)


@each_dtype
@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("element", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_mx_equals_torchao(dtype, rule, element):
    x = (torch.randn(32, 128) * torch.logspace(-4, 4, 32)[:, None]).to(dtype)
    stored = torch.float4_e2m1fn_x2 if element == "float4_e2m1fn" else getattr(torch, element)
    peer = MXTensor.to_mx(x, stored, 32, ScaleCalculationMode[rule.upper()])
    scheme = fq.mx(getattr(fq, element), fq.ScaleRule[f"mx_{rule}"])
    assert_same(fq.dynamic_fake_quant(x, scheme), peer.dequantize(dtype))


def test_nvfp4_equals_torchao():
    x = torch.randn(32, 128)
    peer = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    assert_same(fq.dynamic_fake_quant(x, fq.nvfp4()), peer.dequantize(torch.float32))


@each_dtype
@pytest.mark.parametrize(
    "scheme",
    [
        fq.Scheme(fq.qint8),
        fq.Scheme(fq.qint4, fq.per_channel(-2)),
        fq.Scheme(fq.quint8, fq.per_token(), fq.Symmetry.affine),
        fq.Scheme(fq.quint4, fq.per_group(1, 4), fq.Symmetry.affine),
        fq.Scheme(fq.float8_e4m3fn, fq.per_block((4, 16))),
        fq.mx(fq.float4_e2m1fn),
    ],
)
def test_dynamic_is_fake_quant_with_dynamic_qparams(dtype, scheme):
    x, dy = torch.randn(2, 3, 10, 70, dtype=dtype)
    q = fq.dynamic_qparams(x, scheme)
    assert list(q.scale.shape) == scheme.granularity.grid_shape(x.shape)
    assert_same(
        with_gradients(lambda x: fq.dynamic_fake_quant(x, scheme, ste=fq.Ste.clipped), dy, x),
        with_gradients(lambda x: fq.fake_quant(x, scheme, *q), dy, x),
    )


@each_dtype
@pytest.mark.parametrize("gradient_scale", [None, 0.25])
def test_lsq_equals_pytorch(dtype, gradient_scale):
    x, dy = torch.randn(2, 4, 6, 9, 7, dtype=dtype)
    parameters = torch.rand(6) / 4 + 0.05, torch.randint(16, (6,)).float()
    factor = gradient_scale or (4 * 9 * 7 * 15) ** -0.5

    def peer(x, scale, zero):
        op = torch._fake_quantize_learnable_per_channel_affine
        return op(x.float(), scale, zero, 1, 0, 15, factor).to(dtype)

    ours = with_gradients(
        lambda x, *q: fq.lsq(x, LIKE_PYTORCH, *q, gradient_scale), dy, x, *parameters
    )
    theirs = with_gradients(peer, dy, x, *parameters)
    assert_same(ours[:2], theirs[:2])
    assert_close(ours[2:], theirs[2:], rtol=1e-5, atol=1e-5)


def test_lsq_learns_a_better_step_held_in_bfloat16():
    x, scheme = torch.randn(4096, dtype=torch.bfloat16), fq.Scheme(fq.qint4)
    scale = torch.tensor(0.1, dtype=torch.bfloat16, requires_grad=True)
    optimizer = torch.optim.Adam([scale], 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        (fq.lsq(x, scheme, scale) - x).square().mean().backward()
        optimizer.step()
    # Max (1960): the best step of 16 uniform levels for a unit Gaussian.
    assert scale.item() == pytest.approx(0.335, abs=0.04)


@each_dtype
def test_dsq_follows_the_soft_curve(dtype):
    x, dy = torch.randn(2, 3, 500, dtype=dtype)
    # The range is on the grid, and no x is exactly on a level, where cells meet.
    step = torch.tensor([[0.125], [0.25], [0.5]])
    x = torch.where(x / step % 0.5 == 0, 0.01, x)
    parameters = torch.tensor([[0.1], [0.2], [0.6]]), 10 * step, -5 * step

    def paper(x, alpha, upper, lower):
        step = (upper - lower) / 15
        position = ((x - lower) / step).clamp(0, 15)
        middle = position.detach().floor() + 0.5
        curve = torch.tanh(torch.log(2 / alpha - 1) * (position - middle)) / (1 - alpha)
        level = straight_through(middle + curve / 2, position.round())
        return torch.where(x > upper, upper, torch.where(x < lower, lower, lower + level * step))

    scheme = fq.Scheme(fq.quint4, fq.per_channel(0), fq.Symmetry.affine)
    ours = with_gradients(lambda x, *p: fq.dsq(x, scheme, *p), dy, x, *parameters)
    exact = with_gradients(paper, *(t.double() for t in (dy, x, *parameters)))
    assert_close(ours[:2], [t.to(dtype) for t in exact[:2]])
    assert_close(ours[2:], [t.float() for t in exact[2:]], rtol=1e-4, atol=1e-4)


def test_straight_through_has_a_second_derivative():
    x = torch.tensor([0.4, 2.6, 100.0], requires_grad=True)
    y = fq.fake_quant(x, replace(LIKE_PYTORCH, granularity=fq.per_tensor()), torch.ones(1))
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert dx.tolist() == [0, 6, 0]
    assert torch.autograd.grad(dx.sum(), x)[0].tolist() == [2, 2, 0]
