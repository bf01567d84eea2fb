"""Rounding a whole model with no fine-tuning, and the command that does so."""

import copy
import math
import re

import fakequant_torch as fq
import pytest
import tiny_llama
import torch
from fakequant_torch import cli
from fakequant_torch.calibration import distil, round_weights, sample_windows
from fakequant_torch.calibration._balance import balance
from fakequant_torch.calibration._blocks import swapped
from fakequant_torch.calibration._curvature import Curvature, fisher_probe
from fakequant_torch.calibration._distillation import mean_divergence
from fakequant_torch.cli import _post_training
from fakequant_torch.nn._layers import quantized_layers
from test_gguf import needs_llama_cpp
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

SMALL = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), **SMALL)


@pytest.fixture(scope="module")
def teacher(folder):
    return tiny_llama.load(folder)


@pytest.fixture(scope="module")
def windows(teacher):
    return sample_windows(teacher, 40, 64)


def prepared(teacher, scheme="gguf:q4_0"):
    model = copy.deepcopy(teacher)
    fq.prepare(model, {"*.embed_tokens": "gguf:q8_0", "*_proj": scheme})
    return model


def test_windows_are_drawn_from_the_models_own_predictions(teacher, windows):
    assert torch.equal(sample_windows(teacher, 40, 64), windows)
    assert not (windows[:, 1:] == teacher.config.eos_token_id).any()
    with torch.no_grad():
        logs = teacher(windows).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -logs.gather(2, windows[:, 1:, None]), -(logs.exp() * logs).sum(-1)
    assert surprise.mean() == pytest.approx(entropy.mean().item(), abs=0.06)
    assert entropy.mean() < math.log(608) - 0.25
    assert sample_windows(teacher, 2, 4, seed=1, bos_token_id=0)[:, 0].tolist() == [0, 0]


def test_the_probe_has_the_curvature_of_the_divergence():
    logits = torch.tensor([2.0, 0, -1, 1])
    probes = fisher_probe(logits.expand(50_000, 4), torch.Generator().manual_seed(0))
    hessian = torch.autograd.functional.hessian(lambda x: x.logsumexp(0), logits)
    assert_close(probes.T @ probes / len(probes), hessian, atol=3e-3, rtol=0)


@pytest.mark.parametrize("text", ["gguf:q4_0", "uint3 channel"])
def test_later_rows_make_up_for_earlier_ones(text):
    weight, scheme = torch.randn(60, 64), fq.parse_scheme(text)
    x, dy = torch.randn(500, 64), torch.randn(500, 4) @ torch.randn(4, 60)
    curvature = Curvature(weight)
    curvature.accumulate(x, dy)
    curvature.measure_inputs(x)
    y, qparams = curvature.round(curvature.corrected(weight, x), scheme)
    assert torch.equal(fq.fake_quant(y, scheme, *qparams), y)
    alone = fq.gptq(weight, scheme, curvature.inputs)[0]
    assert (dy @ (y - weight)).square().sum() < 0.6 * (dy @ (alone - weight)).square().sum()


def test_a_correction_is_the_ridge_fit_to_the_old_outputs():
    weight, x, owed = torch.randn(3, 8), torch.randn(4000, 8), torch.randn(4000, 3)
    dy, divisors = torch.randn(4000, 3), torch.rand(8) + 0.5
    curvature = Curvature(weight)
    for part in zip(x.split(1500), dy.split(1500)):
        curvature.accumulate(*part)
    curvature.divide_inputs(divisors)
    old, counts = x / divisors, (dy.norm(dim=1) / x.norm(dim=1))[:, None]
    new = old + 0.1 * old.roll(1, 1)
    moments = new.T @ (new * counts)
    ridge = torch.diag(1.2 * moments.diagonal() + 0.01 * moments.diagonal().mean())
    change = ((old - new) @ weight.T + owed).T @ (new * counts) @ (moments + ridge).inverse()
    curvature.measure_inputs(new)
    assert_close(curvature.corrected(weight, new, owed) - weight, change, atol=2e-4, rtol=0)


@pytest.mark.parametrize("strays", ["input", "stream"])
def test_one_token_that_goes_its_own_way_does_not_ruin_a_weight(strays):
    weight, x, dy = torch.randn(32, 256), torch.randn(8000, 256), torch.randn(8000, 32)
    new, owed = x.clone(), torch.zeros(8000, 32)
    if strays == "input":
        dy[7] *= 2000
        new[7] = torch.randn(256)
    else:
        owed[7] = 1e5
    curvature = Curvature(weight)
    curvature.accumulate(x, dy)
    curvature.measure_inputs(new)
    assert (curvature.corrected(weight, new, owed) - weight).norm() < 0.01 * weight.norm()


def test_balancing_changes_the_weights_and_not_the_output(teacher, windows):
    model = prepared(teacher)
    block = model.model.layers[0]
    layers = quantized_layers(block)
    curvatures = {layer.name: Curvature(layer.weight) for layer in layers}
    for curvature in curvatures.values():
        sizes = len(curvature.inputs.sums), len(curvature.outputs.sums)
        curvature.accumulate(*(torch.randn(50, n) * torch.randn(n).exp() for n in sizes))
    before = [parameter.clone() for parameter in block.parameters()]
    balance(block, layers, curvatures)
    assert all((a - b).norm() > 0.1 * a.norm() for a, b in zip(before, block.parameters()))
    with swapped(quantized_layers(model), {}):
        assert_close(model(windows[:2]).logits, teacher(windows[:2]).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("method", "steps", "scheme"),
    [
        ("gptq", None, "gguf:q4_0"),
        ("gptq", None, "int4 tensor"),
        ("gptq", None, "nvfp4"),
        ("auto_round", 200, "uint3 group:32"),
        ("ada_round", 300, "int3 channel"),
    ],
)
def test_each_method_beats_the_nearest_levels_on_other_text(
    teacher, windows, method, steps, scheme
):
    model = prepared(teacher, scheme).train()
    model.model.norm.requires_grad_(False)
    nearest = mean_divergence(model, teacher, windows[32:])
    round_weights(model, windows[:32], method=method, steps=steps)
    assert mean_divergence(model, teacher, windows[32:]) < 0.8 * nearest
    for _, module, _, weight, _, quantizer in quantized_layers(model):
        assert type(quantizer) is fq.FixedQuantizer and torch.equal(quantizer(weight), weight)
        assert module.training and weight.requires_grad and weight.grad is None
    assert not model.model.norm.weight.requires_grad
    assert model.lm_head.weight_quantizer is quantized_layers(model)[0].quantizer


def test_another_architecture_is_calibrated():
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    teacher = GPT2LMHeadModel(GPT2Config(vocab_size=608, initializer_range=0.1, **sizes)).eval()
    model = copy.deepcopy(teacher)
    fq.prepare(model, {"*": "int3 group:32"})
    windows = sample_windows(teacher, 40, 32)
    nearest = mean_divergence(model, teacher, windows[32:])
    round_weights(model, windows[:32])
    assert distil(model, teacher, windows[:32], windows[32:])[1] < 0.7 * nearest


@pytest.mark.parametrize("scheme", ["gguf:q4_0", "gguf:q4_1", "uint3 block:5x32", "mxfp4"])
def test_distilling_keeps_the_levels_and_only_a_better_result(teacher, windows, scheme):
    def levels():
        weight = quantized_layers(model)[1].weight
        return weight[0, :32].argsort(stable=True), weight[0, :32].unique().numel()

    model = prepared(teacher, scheme)
    round_weights(model, windows[:2])
    state, first_levels = copy.deepcopy(model.state_dict()), levels()
    before, after = distil(model, teacher, windows[:8], windows[32:], learning_rate=1)
    assert before == after
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    before, after = distil(model, teacher, windows[:32], windows[32:], learning_rate=3e-3)
    assert mean_divergence(model, teacher, windows[32:]) == pytest.approx(after, rel=1e-4)
    assert after < 0.99 * before
    assert_close(levels(), first_levels)


def test_bad_input_is_refused_and_changes_nothing(teacher, windows):
    model = prepared(teacher)
    state = copy.deepcopy(model.state_dict())
    for message, *arguments in (
        ("int64 tokens", model, windows[0]),
        ("int64 tokens", model, windows[:0]),
        ("from 0 to 607", model, windows + 600),
        ("context is at most 512", model, windows.view(1, -1)),
        ("call prepare first", teacher, windows),
        ("must round to the nearest", prepared(teacher, "int4 floor"), windows),
        ("has a LsqQuantizer", prepared(teacher, ("int4", fq.LsqQuantizer)), windows),
    ):
        with pytest.raises(ValueError, match=message):
            round_weights(*arguments)
    with pytest.raises(ValueError, match="must be gptq, auto_round or ada_round"):
        round_weights(model, windows, method="awq")
    with pytest.raises(TypeError, match="positional"):
        round_weights(model, windows, "gptq")
    with pytest.raises(ValueError, match="gptq cannot take 5 steps"):
        round_weights(model, windows, steps=5)
    with pytest.raises(ValueError, match="call round_weights first"):
        distil(model, teacher, windows, windows)
    model.model.layers[1].input_layernorm.weight.data[0] = torch.inf
    for method in ("gptq", "auto_round"):
        with pytest.raises(ValueError, match="not finite"):
            round_weights(model, windows, method=method)
    model.model.layers[1].input_layernorm.weight.data[0] = 1
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_the_command_needs_only_the_model(folder, tmp_path, capsys):
    flags = "--windows", "2", "--context", "256", "--llama-cpp", str(tmp_path)
    cli.main([folder, *flags, str(tmp_path / "out.gguf"), "--type", "iq4_nl"])
    assert "is that of the forward" in capsys.readouterr().out
    assert tiny_llama.types_in(tmp_path / "out.gguf") == {"F32", "Q8_0", "IQ4_NL"}
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


@needs_llama_cpp
def test_the_commands_file_beats_llama_imatrix_at_the_same_size(tmp_path, capsys):
    source = tiny_llama.save(tmp_path / "in", "llama-bpe", **SMALL)
    own, other = tmp_path / "own.txt", tmp_path / "other.txt"
    own.write_text(tiny_llama.TEXT[:4000], encoding="utf-16", newline="\r\n")
    other.write_text(tiny_llama.TEXT[4000:12000], encoding="utf-8")
    flags = "--text", str(own), "--windows", "16", "--context", "256", "--score", str(other)
    cli.main([source, str(tmp_path / "out.gguf"), *flags])
    rows = re.findall(r" (\d\.\d{4}) +([\d.]+) MB\n", capsys.readouterr().out)
    (nearest, weighted, ours), sizes = zip(*((float(kl), size) for kl, size in rows))
    assert ours < 0.8 * min(nearest, weighted) and len(set(sizes)) == 1


def test_the_command_drops_a_result_that_is_worse(folder, tmp_path, monkeypatch, capsys):
    def spoil(model, windows):
        round_weights(model, windows)
        model.model.norm.weight.detach().mul_(-30)

    monkeypatch.setattr(_post_training, "round_weights", spoil)
    cli.main([folder, str(tmp_path / "out.gguf"), "--windows", "2", "--context", "256"])
    assert "nearest level instead" in capsys.readouterr().out
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    fq.prepare(plain, {"*.embed_tokens": "gguf:q8_0", "lm_head": "gguf:q8_0", "*": "gguf:q4_0"})
    assert tiny_llama.differences(plain, tmp_path / "out.gguf") == 0


def test_the_command_refuses_bad_input_before_any_work(folder, tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main([folder, *map(str, arguments)])
        return f"{stop.value} {capsys.readouterr().err}"

    monkeypatch.delattr(_post_training, "sample_windows")
    new, short = tmp_path / "new.gguf", tmp_path / "short.txt"
    short.write_text("A few words.")
    assert "must be a new file" in refusal(short)
    assert "--finetune needs --text" in refusal(new, "--finetune")
    assert "--steps needs --finetune" in refusal(new, "--text", short, "--steps", 3)
    assert "unrecognized arguments" in refusal(short, new)
    tuning = "--text", short, "--finetune"
    assert "--windows cannot go with --finetune" in refusal(new, *tuning, "--windows", 3)
    assert "at most 1024" in refusal(new, "--windows", 1025)
    assert "short.txt is too short" in refusal(new, "--text", short)
    assert "is not in" in refusal(new, "--llama-cpp", tmp_path, "--score", short)
    assert list(tmp_path.iterdir()) == [short]
