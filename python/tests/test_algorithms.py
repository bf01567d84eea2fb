"""The search, GPTQ, learned rounding, rotation and ternary, as Python reaches them."""

import copy
from functools import partial

import fakequant_torch as fq
import pytest
import tiny_llama
import torch
from fakequant_torch.deploy.gguf import Gguf
from torch.testing import assert_close
from transformers.integrations.bitnet import WeightQuant


def correlated(tokens, columns=64, seed=0):
    mixing = torch.randn(8, columns, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(tokens, columns, generator=generator)
    return torch.randn(tokens, 8, generator=generator) @ mixing + 0.3 * noise


def moments_of(inputs):
    moments = fq.InputMoments(inputs.shape[-1])
    moments.accumulate(inputs)
    return moments


def test_a_search_takes_the_best_of_its_ratios_by_the_importances():
    x, importance, scheme = torch.randn(20, 32), torch.rand(32) ** 4, fq.parse_scheme("int3 token")
    ratios = [1.0, 0.75, 0.5]
    tried = x.abs().amax(1, keepdim=True) / 3 * torch.tensor(ratios)[:, None, None]
    errors = (((x / tried).round().clamp(-4, 3) * tried - x).square() * importance).sum(-1)
    found = fq.search_qparams(x, scheme, importance, ratios=ratios, refit=False)
    assert_close(found.scale, tried[errors.argmin(0), range(20)])
    assert len(errors.argmin(0).unique()) > 1


def test_moments_accumulate_merge_and_save():
    inputs = correlated(90)
    moments = moments_of(inputs[:60].view(2, 30, 64))
    moments.merge(moments_of(inputs[60:]))
    loaded = fq.InputMoments(64)
    loaded.load_state_dict(moments.state_dict())
    assert_close(loaded.sums, inputs.double().T @ inputs.double(), rtol=1e-5, atol=1e-3)
    assert_close(loaded.importance().float(), inputs.square().mean(0))
    with pytest.raises(RuntimeError, match="64 are NaN or infinite"):
        loaded.accumulate(torch.full((1, 64), torch.inf))
    with pytest.raises(ValueError, match="cannot merge 3 columns"):
        loaded.merge(fq.InputMoments(3))
    assert loaded.tokens == 90 and torch.equal(loaded.sums, moments.sums)


@pytest.mark.parametrize("text", ["gguf:q4_0", "uint3 group:32", "nf4 channel", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gptq_lowers_the_output_error_and_stays_on_its_levels(text, dtype):
    weight, unseen = torch.randn(24, 64).to(dtype), correlated(200, seed=1)
    scheme = fq.FixedQuantizer(text, weight).scheme
    y, qparams = fq.gptq(weight, scheme, moments_of(correlated(500)))

    def error(rounded):
        return (unseen @ (rounded.float() - weight.float()).T).square().sum()

    assert error(y) < 0.5 * error(fq.dynamic_fake_quant(weight, scheme))
    assert torch.equal(fq.fake_quant(y, scheme, *qparams), y)


def test_gptq_keeps_given_parameters_and_refuses_bad_moments():
    weight, scheme = torch.randn(8, 64), fq.parse_scheme("uint4 group:32")
    given, moments = fq.dynamic_qparams(weight, scheme), moments_of(correlated(100))
    assert_close(fq.gptq(weight, scheme, moments, given)[1], given, rtol=0, atol=0)
    moments.sums[3, 2] = torch.nan
    with pytest.raises(RuntimeError, match="must be finite"):
        fq.gptq(weight, scheme, moments)


def test_auto_round_has_the_gradients_of_its_formula():
    x, dy = torch.randn(2, 4, 32)
    module = fq.AutoRoundQuantizer("int4 channel", x)
    assert torch.equal(module(x), fq.dynamic_fake_quant(x, module.scheme))
    module.v.data.uniform_(-0.4, 0.4)
    module(x).backward(dy)
    v, upper = (p.detach().requires_grad_() for p in (module.v, module.upper_factor))
    scale = module.scale * upper
    steps = x / scale + v
    y = (steps + (steps.round() - steps).detach()) * scale
    assert_close(module(x), y)
    assert_close((module.v.grad, module.upper_factor.grad), torch.autograd.grad(y, (v, upper), dy))


@pytest.mark.parametrize("kind", [fq.AutoRoundQuantizer, fq.AdaRoundQuantizer])
@pytest.mark.parametrize("text", ["gguf:q4_0", "gguf:q4_1", "uint3 group:32", "gguf:q4_k", "mxfp4"])
def test_learned_rounding_deploys_the_levels_that_it_chose(kind, text):
    x = torch.randn(4, 256)
    module = kind(text, x)
    for parameter in module.parameters():
        parameter.data -= 0.3 * torch.rand_like(parameter)
    y = copy.deepcopy(module).eval()(x)
    scheme, qparams = module.deployed(x)
    assert torch.equal(fq.fake_quant(module._to_encode(x), scheme, *qparams), y)
    assert not torch.equal(fq.fake_quant(x, scheme, *qparams), y)


def test_ada_round_starts_at_the_weight_and_has_the_papers_penalty():
    x = torch.randn(4, 32)
    module = fq.AdaRoundQuantizer("int4 channel", x)
    assert_close(module(x), x)
    v = module.v.detach().requires_grad_()
    expected = (1 - (2 * (1.2 * v.sigmoid() - 0.1).clamp(0, 1) - 1).abs() ** 4).sum()
    penalty = fq.ada_round_penalty(v, 4)
    assert_close(penalty, expected)
    (ours,), (theirs,) = (torch.autograd.grad(3 * each, v) for each in (penalty, expected))
    inside = v.abs() < 2.3
    assert_close(ours[inside], theirs[inside], rtol=1e-4, atol=1e-5)


def test_a_rotation_and_its_gradient_are_products_with_the_matrix():
    x, signs = torch.randn(8, 3, requires_grad=True), torch.tensor([1.0, -1, 1, 1])
    pair = torch.tensor([[1.0, 1], [1, -1]])
    matrix = torch.block_diag(*[signs[:, None] * torch.kron(pair, pair) / 2] * 2)
    y, dy = fq.hadamard(x, 4, signs, axis=0), torch.randn(8, 3)
    assert_close(y, matrix.T @ x)
    assert_close(torch.autograd.grad(y, x, dy)[0], matrix @ dy)
    assert_close(fq.inverse_hadamard(y, 4, signs, axis=0), x)


def test_a_rotated_layer_trains_and_is_not_exported(tmp_path):
    x = torch.randn(16, 64).index_fill(1, torch.tensor([5]), 30)
    plain, rotated = fq.DynamicQuantizer("int4 token"), fq.RotatedQuantizer("int4 token", x)
    assert (rotated(x) - x).norm() < 0.5 * (plain(x) - x).norm()
    model = tiny_llama.load(tiny_llama.save(tmp_path))
    fq.prepare(model, {"*.up_proj": ("gguf:q4_0", fq.RotatedQuantizer)})
    with pytest.raises(ValueError, match="up_proj: it is rotated"):
        Gguf().export(tiny_llama.train(model), tmp_path / "model.gguf")


def test_bitnet_is_that_of_transformers():
    x, dy = torch.randn(8, 64, requires_grad=True), torch.randn(8, 64)
    y = fq.DynamicQuantizer("bitnet")(x)
    with torch.compiler.set_stance("force_eager"):
        assert_close(y, WeightQuant.apply(x))
    assert torch.equal(torch.autograd.grad(y, x, dy)[0], dy)
    assert not torch.autograd.grad(fq.DynamicQuantizer("bitnet", ste=fq.Ste.clipped)(x), x, dy)[
        0
    ].all()
    with pytest.raises(TypeError, match="Ste.identity, got 'clipped'"):
        fq.dynamic_fake_quant(x, fq.parse_scheme("bitnet"), ste="clipped")


def test_ternary_layers_train_and_are_written_as_tq2_0(tmp_path):
    model = tiny_llama.load(tiny_llama.save(tmp_path))
    pareto = "int[-1,1] channel scale_type half", fq.ParetoQuantizer
    bitnet = "bitnet:half", partial(fq.DynamicQuantizer, ste=fq.Ste.identity)
    rules = {"*.up_proj": bitnet, "*.gate_proj": pareto}
    fq.prepare(model, rules, Gguf())
    Gguf().export(tiny_llama.train(model), tmp_path / "model.gguf")
    assert tiny_llama.types_in(tmp_path / "model.gguf") == {"F32", "TQ2_0"}
    assert tiny_llama.differences(model, tmp_path / "model.gguf") == 0
