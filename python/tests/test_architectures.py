"""GGUF through llama.cpp's converter, on tiny models of real architectures.

A few run by default, and all with FAKEQUANT_ARCHITECTURES=all.
"""

import copy
import io
import json
import os
import re
import shutil
from argparse import Namespace
from pathlib import Path

import fakequant_torch as fq
import gguf
import pytest
import sentencepiece
import tiny_llama
import torch
import transformers as hf
from fakequant_torch import cli
from fakequant_torch.deploy._gguf.llama_cpp import LlamaCpp
from fakequant_torch.deploy._gguf.markers import Markers
from fakequant_torch.deploy.gguf import Gguf, logit_error
from fakequant_torch.nn._layers import layers_of
from test_gguf import needs_llama_cpp

needs_converter = pytest.mark.skipif(
    "LLAMA_CPP_CONVERTER" not in os.environ, reason="llama.cpp's converter is not there"
)
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
ROPE.update(high_freq_factor=4.0, original_max_position_embeddings=64)
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}
FAMILIES = {
    "llama": {**DECODER, "rope_parameters": ROPE, "tie_word_embeddings": True},
    "qwen2": DECODER,
    "qwen3": DECODER,
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 256, "norm_topk_prob": True},
    "gemma3_text": {
        **DECODER,
        "num_hidden_layers": 6,
        "sliding_window": 64,
        "query_pre_attn_scalar": 64,
    },
    "mistral": {**DECODER, "sliding_window": None},
    "mixtral": EXPERTS,
    "phi3": {**DECODER, "original_max_position_embeddings": 512},
    "gpt2": SIZES,
    "granitemoe": EXPERTS,
    "qwen3_5_text": {**DECODER, **LINEAR},
}
ONLY_BYTES = "gpt2", "qwen3_moe", "qwen3_5_text"  # the converter has no other for them
QUICK = [("gpt2", "bytes"), ("mixtral", "pieces")]
ALL = [(family, "bytes") for family in FAMILIES]
ALL += [(family, "pieces") for family in FAMILIES if family not in ONLY_BYTES]
CASES = ALL if os.environ.get("FAKEQUANT_ARCHITECTURES") == "all" else QUICK
SAMPLE = " ".join(re.findall(r"[A-Za-z]+[,.]?", tiny_llama.TEXT)[:1500])


def save_pieces(folder):
    """It returns what SentencePiece itself makes of a text."""
    settings = {"model_type": "bpe", "vocab_size": 640, "byte_fallback": True, "minloglevel": 2}
    settings.update(normalization_rule_name="identity", remove_extra_whitespaces=False)
    settings.update(add_dummy_prefix="gemma" not in str(folder))
    lines = iter(tiny_llama.TEXT.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(file := io.BytesIO()), **settings
    )
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", **special})
    )
    return 640, sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode


def save_bytes(folder):
    """The converter takes only a byte-level tokenizer that it knows."""
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    return len(tokenizer), lambda text: tokenizer.encode(text, add_special_tokens=False)


def save(folder, family, tokenizer, dtype=torch.bfloat16):
    (folder := folder / family).mkdir()
    size, encode = (save_bytes if tokenizer == "bytes" else save_pieces)(folder)
    usual = {"vocab_size": size, "max_position_embeddings": 512, "initializer_range": 0.05}
    usual.update(bos_token_id=1, eos_token_id=2, pad_token_id=None)
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **{**usual, **FAMILIES[family]})
    hf.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return folder, encode


def sorted_values(tensors):
    """Sorted, they can be compared with no knowledge of where the converter puts them."""
    return torch.cat([each.flatten() for each in tensors]).sort().values


@needs_converter
@needs_llama_cpp
@pytest.mark.parametrize(("family", "tokenizer"), CASES)
def test_llama_cpp_runs_what_was_trained(tmp_path, family, tokenizer):
    folder, encode = save(tmp_path, family, tokenizer)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    report = fq.prepare(model, "q4_k", Gguf())
    assert report.quantized > 0.98 * report.weights
    Gguf().export(tiny_llama.train(model).eval(), path := tmp_path / "model.gguf")

    fq.unprepare(plain := copy.deepcopy(model), quantized=True)
    wanted = {
        id(each.weight): each.weight.detach()
        for each in layers_of(plain)
        if report[each.name].scheme
    }
    tensors = [each for each in gguf.GGUFReader(path).tensors if each.tensor_type.name[0] == "Q"]
    stored = [torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in tensors]
    assert torch.equal(sorted_values(stored), sorted_values(wanted.values()))

    (text := tmp_path / "text").write_text(SAMPLE)
    llama = LlamaCpp(os.environ.get("LLAMA_CPP"), "tokenize")
    assert llama.tokens(path, text) == encode(SAMPLE)
    tokens, theirs = llama.predictions(path, text, 256)
    with torch.no_grad():
        error = logit_error(theirs, plain(tokens[None]).logits[0, 128:-1])
    assert error < 0.03
    assert {each.name for each in tmp_path.iterdir()} == {
        family,
        "model.gguf",
        "text",
        "text.logits",
    }


@needs_converter
def test_a_weight_whose_columns_are_reordered_falls_back_or_is_kept_in_floats(tmp_path):
    folder, _ = save(tmp_path, "qwen3_5_text", "bytes")
    model, name = (
        hf.AutoModelForCausalLM.from_pretrained(folder),
        "model.layers.0.linear_attn.out_proj",
    )
    outcome = fq.prepare(copy.deepcopy(model), {"*_proj": "gguf:q4_k"}, Gguf())[name]
    assert outcome == (fq.parse_scheme("gguf:q5_0"), 5.5, "llama.cpp reorders its columns")
    fq.prepare(model, {"*_proj": "gguf:q4_k"})
    with pytest.warns(UserWarning, match=f"{name}.weight, so their trained values"):
        Gguf().export(model, tmp_path / "model.gguf")


@needs_converter
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "flags"), [("mixtral", "--finetune --steps 2"), ("gemma3_text", "--windows 4")]
)
def test_the_command_takes_a_model_of_16_bits(tmp_path, capsys, family, flags):
    folder, _ = save(tmp_path, family, "pieces")
    (text := tmp_path / "text").write_text(tiny_llama.TEXT)
    cli.main(
        [
            str(folder),
            str(tmp_path / "out.gguf"),
            "--text",
            str(text),
            "--context",
            "256",
            *flags.split(),
        ]
    )
    assert tiny_llama.types_in(tmp_path / "out.gguf") == {"Q4_0", "Q8_0", "F32"}
    printed = capsys.readouterr().out
    if "finetune" in flags:
        ours, theirs = map(float, re.findall(r" (\d+\.\d{4})\n", printed))
        assert theirs == pytest.approx(ours, rel=0.01)
    else:
        assert "no better" not in printed


def test_a_missing_converter_a_failing_one_and_a_full_disk_are_found_by_prepare(
    tmp_path, monkeypatch
):
    model = hf.AutoModelForCausalLM.from_pretrained(save(tmp_path, "qwen3", "pieces")[0])
    with pytest.raises(ValueError, match="Qwen3ForCausalLM, so it needs.*not at.*git clone"):
        fq.prepare(model, "q4_0", Gguf(converter=tmp_path))
    Path(tmp_path, "convert_hf_to_gguf.py").write_text("raise SystemExit('not supported')")
    with pytest.raises(ValueError, match="converter failed, after this:\nnot supported"):
        fq.prepare(model, "q4_0", Gguf(converter=tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Namespace(free=1000))
    with pytest.raises(OSError, match="has no room for the 3 MB"):
        fq.prepare(model, "q4_0", Gguf(converter=tmp_path))
    assert not any(isinstance(module, fq.Quantizer) for module in model.modules())


def test_markers_show_what_a_conversion_did():
    layers = {each.key: each for each in layers_of(torch.nn.Sequential(torch.nn.Linear(512, 64)))}
    markers = Markers(layers)
    weight = markers.weight("0.weight")
    run, (part,) = markers.find(torch.cat([weight.flip(0), weight[:2] * 0]).float())
    assert run == 512 and part.runs.tolist() == list(range(64))[::-1]
    assert [markers.find(weight.roll(by, 1))[0] for by in (256, 128)] == [256, 32]
    for changed in (
        weight * 2,
        -weight,
        weight.T.contiguous(),
        weight.roll(16, 1),
        torch.randn(4, 32),
    ):
        assert markers.find(changed) is None
