"""Rounding a whole model with no fine-tuning, and the command that does so."""

import copy
import json
import math
import re

import fakequant_torch as fq
import gguf
import pytest
import tiny_llama
import torch
import transformers as hf
from fakequant_torch import cli
from fakequant_torch.calibration import (
    _pipeline,
    _precision,
    _sampling,
    distil,
    mean_divergence,
    round_weights,
    sample_windows,
)
from fakequant_torch.calibration._store import Store
from fakequant_torch.cli import _post_training
from fakequant_torch.nn._layers import quantized_layers
from test_gguf import needs_llama_cpp
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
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


@pytest.mark.parametrize("kind", [hf.LlamaForCausalLM, hf.GraniteMoeForCausalLM, GPT2LMHeadModel])
def test_a_cpu_without_bfloat16_multiplies_in_float32_as_it_writes(kind, monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, run, types, args=(), kwargs=None):
            if run.overloadpacket.__name__ in ("mm", "addmm", "_grouped_mm"):
                seen.add(args[1].dtype)
            return run(*args, **(kwargs or {}))

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64, **SMALL}
    model, seen = kind(kind.config_class(eos_token_id=0, **sizes)).bfloat16().eval(), set()
    monkeypatch.setattr(_sampling, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(_precision, "_PIECE", 1000)
    with Products():
        written = sample_windows(model, 64, 2)
    assert seen == {torch.float32}
    assert (written == sample_windows(model.float(), 64, 2))[:, 1].float().mean() > 0.8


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


DECODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
DECODER.update(intermediate_size=96, num_key_value_heads=2, vocab_size=256, initializer_range=0.1)
DECODER.update(bos_token_id=0, eos_token_id=1, pad_token_id=None)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
PER_LAYER = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 32}
FAMILIES = {
    **{name: {} for name in ("qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "phi")},
    "granitemoe": {**EXPERTS, "residual_multiplier": 0.22},
    "gpt_oss": EXPERTS,
    "gemma4_text": {**PER_LAYER, "global_head_dim": 16},
}


def tiny(family, **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **{**DECODER, **FAMILIES.get(family, {}), **settings})
    return AutoModelForCausalLM.from_config(config).eval()


def rounded(teacher, *arguments, scheme="gguf:q4_0", **settings):
    fq.prepare(model := copy.deepcopy(teacher), {"*.layers.*": scheme})
    return model, round_weights(model, *arguments, **settings)


def assert_same_state(model, other):
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gains_and_the_result_says_what_did_not_apply(family):
    windows = sample_windows(teacher := tiny(family), 72, 64)
    model, result = rounded(teacher, windows[:64])
    fq.prepare(nearest := copy.deepcopy(teacher), {"*.layers.*": "gguf:q4_0"})
    ours, theirs = (mean_divergence(each, teacher, windows[64:]) for each in (model, nearest))
    assert ours < 0.8 * theirs
    # A GELU with no gate, a clamp and a norm of the values do not commute with a scale.
    odd = {"phi": "fc2", "gpt_oss": "experts.down_proj", "gemma4_text": "o_proj"}.get(family)
    assert f"{odd}" in str(result) if odd else result.notes == {}
    assert all("was not balanced" in note for note in result.notes)


def test_padding_counts_for_nothing(teacher, windows):
    lengths = torch.tensor([64, 40, 40, 9, 0, 64])[:, None]
    right, left = torch.arange(64) < lengths, torch.arange(64).flip(0) < lengths
    shifted = torch.full_like(windows[:6], 7).masked_scatter(left, windows[:6][right])
    model, result = rounded(teacher, windows[:6], right)
    assert result.rounded < result.nearest
    assert_same_state(model, rounded(teacher, shifted, left.long())[0])


def test_one_repeated_token_is_no_worse_than_the_nearest_levels(teacher, windows):
    model = prepared(teacher)
    nearest = mean_divergence(model, teacher, windows)
    round_weights(model, torch.full((16, 64), 5))
    assert mean_divergence(model, teacher, windows) <= nearest


@pytest.mark.parametrize(("method", "steps"), [("gptq", None), ("auto_round", 8)])
def test_experts_that_get_few_tokens_or_none_are_rounded(method, steps):
    teacher = tiny("mixtral", num_local_experts=32, num_experts_per_tok=1, num_hidden_layers=1)
    model, _ = rounded(teacher, sample_windows(teacher, 2, 4), method=method, steps=steps)
    got, wanted = (each.model.layers[0].mlp.experts.down_proj for each in (model, teacher))
    assert ((got - wanted).flatten(1).norm(dim=1) < 0.25 * wanted.flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k", "q8_0"])
def test_a_model_of_16_bits_keeps_the_levels_that_were_chosen(monkeypatch, name):
    def watch(part, done, *notes):
        chosen.update(
            {
                key: fq.fake_quant(each.rows, each.scheme, *each.qparams)
                for key, each in done.items()
            }
        )
        return real(part, done, *notes)

    chosen, real = {}, _pipeline.to_tensors
    monkeypatch.setattr(_pipeline, "to_tensors", watch)
    teacher = tiny(
        "llama", hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1
    ).bfloat16()
    model, _ = rounded(teacher, sample_windows(teacher, 32, 64), scheme=f"gguf:{name}")
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16} and len(chosen) == 7
    for layer in quantized_layers(model.model.layers[0]):
        assert torch.equal(layer.evaluated(layer.weight.float()), chosen[layer.key])


def stop_at(patch, is_last):
    """Ends the run as it saves a file, and leaves a part of that."""

    def save(store, name, tensors):
        saved.append(name)
        if is_last(name, len(saved)):
            (store.folder / "unfinished").write_text("half")
            raise KeyboardInterrupt
        real(store, name, tensors)

    saved, real = [], Store.save
    patch.setattr(Store, "save", save)


@pytest.mark.parametrize("last", range(1, 15))
def test_a_run_that_stops_leaves_the_model_and_goes_on_to_the_same_bits(
    tmp_path, monkeypatch, last
):
    windows = sample_windows(teacher := tiny("granitemoe"), 16, 32)
    fq.prepare(model := copy.deepcopy(teacher), {"*.layers.*": "gguf:q4_0"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, lambda _, count: count == last)
        round_weights(model, windows, checkpoint=tmp_path)
    assert_same_state(model, teacher)
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("block-*")}
    round_weights(model, windows, checkpoint=tmp_path)
    assert done == {path: path.stat().st_mtime_ns for path in done} and len(done) == (last > 11)
    assert_same_state(model, rounded(teacher, windows)[0])


def test_a_folder_of_other_settings_is_refused(teacher, windows, tmp_path):
    rounded(teacher, windows[:2], checkpoint=(folder := tmp_path / "new/folder"))
    with pytest.raises(ValueError, match="differs from this run in its rules, windows;"):
        rounded(teacher, windows[:3], checkpoint=folder, scheme="gguf:q5_0")
    (other := copy.deepcopy(teacher)).model.norm.weight.data[3] = 2
    with pytest.raises(ValueError, match="in its weights;"):
        rounded(other, windows[:2], checkpoint=folder)
    with pytest.raises(ValueError, match="is not empty, and is no checkpoint"):
        rounded(teacher, windows[:2], checkpoint=tmp_path)
    (folder / "block-0.safetensors").write_text("?")
    with pytest.raises(ValueError, match="is damaged"):
        rounded(teacher, windows[:2], checkpoint=folder)
    settings = json.loads((folder / "settings.json").read_text())
    (folder / "settings.json").write_text(json.dumps({**settings, "version": 2}))
    with pytest.raises(ValueError, match="in its version;"):
        rounded(teacher, windows[:2], checkpoint=folder)


def test_the_ranges_of_activations_still_hold_after_rounding(teacher, windows):
    model = copy.deepcopy(teacher)
    fq.prepare(model, {"*_proj": "int4 channel", "*_proj.input": ("uint8", "min_max")})
    assert len(round_weights(model, windows).notes) == 7
    norms = [each.model.layers[0].input_layernorm.weight for each in (model, teacher)]
    assert torch.equal(*norms)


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


def test_distilling_that_keeps_its_start_moves_no_nested_scale():
    teacher = tiny("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    model, _ = rounded(teacher, windows := sample_windows(teacher, 8, 32), scheme="gguf:q4_k")
    before = copy.deepcopy(model)
    distil(model, teacher, windows, windows, learning_rate=1)
    assert_same_state(model, before)


def test_bad_input_is_refused_and_changes_nothing(teacher, windows):
    model = prepared(teacher)
    state = copy.deepcopy(model.state_dict())
    for message, *arguments in (
        ("int64 tokens", model, windows[0]),
        ("int64 tokens", model, windows[:0]),
        ("from 0 to 607", model, windows + 600),
        ("context is at most 512", model, windows.view(1, -1)),
        ("call prepare first", teacher, windows),
        ("attention mask must", model, windows, windows),
        ("attention mask must", model, windows, torch.zeros_like(windows)),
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


@needs_llama_cpp
def test_a_size_is_scored_beside_the_next_of_llama_cpps_mixtures(tmp_path, capsys):
    source = tiny_llama.save(tmp_path / "in", "llama-bpe", intermediate_size=256)
    (text := tmp_path / "text.txt").write_text(tiny_llama.TEXT[:4000], encoding="utf-8")
    flags = "--windows", "8", "--context", "256", "--bits", "4", "--score", str(text)
    cli.main([source, str(tmp_path / "out.gguf"), *flags])
    rows = re.findall(r" (\d\.\d{4}) +([\d.]+) MB\n", printed := capsys.readouterr().out)
    (_, their_size), (_, our_size) = rows
    assert re.search(r"\n  I?Q[34]_\w+ with llama-imatrix", printed)
    assert float(our_size) <= float(their_size)


@pytest.mark.parametrize("factor", [-30, math.nan])
def test_the_command_drops_a_result_that_is_worse(folder, tmp_path, monkeypatch, capsys, factor):
    def spoil(part, *others):
        if isinstance(part.original, hf.LlamaForCausalLM):
            part.module.model.norm.weight.mul_(factor)
        return real(part, *others)

    real = _pipeline.to_tensors
    monkeypatch.setattr(_pipeline, "to_tensors", spoil)
    cli.main([folder, str(tmp_path / "out.gguf"), "--windows", "2", "--context", "256"])
    assert "nearest level instead" in capsys.readouterr().out
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    fq.prepare(plain, {"*.embed_tokens": "gguf:q8_0", "lm_head": "gguf:q8_0", "*": "gguf:q4_0"})
    assert tiny_llama.differences(plain, tmp_path / "out.gguf") == 0


def test_the_command_resumes_and_fits_a_size(tmp_path, monkeypatch, capsys):
    source = tiny_llama.save(tmp_path / "in", intermediate_size=256, num_hidden_layers=3)
    flags = "--windows", "4", "--context", "256", "--bits", "3.5"
    whole, resumed = tmp_path / "whole.gguf", tmp_path / "resumed.gguf"
    cli.main([source, str(whole), *flags])
    tensors = gguf.GGUFReader(whole).tensors
    assert 3.4 < 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors) <= 3.5
    report = fq.prepare(tiny_llama.load(source), tmp_path / "whole.rules.json")
    names = {
        fq.to_string(fq.parse_scheme(f"gguf:{name}"))
        for name in tiny_llama.types_in(whole) - {"F32"}
    }
    assert len(names) > 1 and {fq.to_string(each.scheme) for each in report.values()} == names

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, lambda name, _: name == "block-1")
        cli.main([source, str(resumed), *flags])
    with pytest.raises(SystemExit, match="differs from this run in its bits"):
        cli.main([source, str(resumed), *flags[:-1], "4"])
    for name in ("continued", "choose_rules"):
        monkeypatch.delattr(_post_training, name)
    cli.main([source, str(resumed), *flags])
    assert resumed.read_bytes() == whole.read_bytes() and not list(tmp_path.glob("*.checkpoint"))
    with pytest.raises(SystemExit, match="--bits must be at least 2.6"):
        cli.main([source, str(tmp_path / "small.gguf"), "--bits", "2"])


def test_the_command_refuses_bad_input_before_any_work(folder, tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main([folder, *map(str, arguments)])
        return f"{stop.value} {capsys.readouterr().err}"

    monkeypatch.delattr(_post_training, "continued")
    new, short = tmp_path / "new.gguf", tmp_path / "short.txt"
    short.write_text("A few words.")
    assert "must be a new file" in refusal(short)
    assert "--finetune needs --text" in refusal(new, "--finetune")
    assert "--steps needs --finetune" in refusal(new, "--text", short, "--steps", 3)
    assert "unrecognized arguments" in refusal(short, new)
    tuning = "--text", short, "--finetune"
    assert "--windows cannot go with --finetune" in refusal(new, *tuning, "--windows", 3)
    assert "cannot go with --type" in refusal(new, "--bits", 4, "--type", "q5_0")
    assert "'gpu' cannot be used" in refusal(new, "--device", "gpu")
    assert "at most 1024" in refusal(new, "--windows", 1025)
    assert "short.txt is too short" in refusal(new, "--text", short)
    assert "is not in" in refusal(new, "--llama-cpp", tmp_path, "--score", short)
    assert list(tmp_path.iterdir()) == [short]
