"""The GGUF export and its command, on the real llama.cpp."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fakequant_torch as fq
import gguf
import pytest
import tiny_llama
import torch
from fakequant_torch import cli
from fakequant_torch.cli import _finetuning, _shipping
from fakequant_torch.deploy._gguf.llama_cpp import LlamaCpp, perplexity, windows_of
from fakequant_torch.deploy.gguf import Gguf
from torch import nn

TYPES = "q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl iq4_xs q2_k q3_k q4_k q5_k q6_k tq2_0 mxfp4".split()
TOKENIZE = shutil.which("llama-tokenize", path=os.environ.get("LLAMA_CPP"))
needs_llama_cpp = pytest.mark.skipif(not TOKENIZE, reason="llama.cpp is not installed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(tiny_llama.TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@needs_llama_cpp
def test_every_type_runs_on_llama_cpp_as_it_was_trained(tmp_path, text):
    model = tiny_llama.load(
        tiny_llama.save(tmp_path / "in", intermediate_size=256, tie_word_embeddings=False)
    )
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    rules = {name: f"gguf:{kind}" for name, kind in zip(names, TYPES)}
    rules[names[0]] = "gguf:q4_0", fq.LsqQuantizer
    fq.prepare(model, {**rules, "lm_head": ("gguf:q4_k", fq.LsqQuantizer)}, Gguf())
    path = tmp_path / "model.gguf"
    Gguf().export(tiny_llama.train(model), path)

    reader = gguf.GGUFReader(path)
    assert {t.tensor_type.name.lower() for t in reader.tensors} == {*TYPES, "f32"}
    assert reader.fields["tokenizer.chat_template"].contents() == tiny_llama.TEMPLATE
    assert tiny_llama.differences(model, path) == 0
    windows = windows_of(tiny_llama.tokenizer("smollm").encode(tiny_llama.TEXT).ids, 256, None)[:4]
    theirs = LlamaCpp(os.environ.get("LLAMA_CPP")).perplexity(path, text, windows)
    assert theirs == pytest.approx(perplexity(model, windows), rel=1e-3)

    with torch.no_grad():
        model.model.norm.weight[3] += 1
    assert tiny_llama.differences(model, path) == 1


@pytest.mark.parametrize("splitter", ["gpt-2", "smollm", "llama-bpe"])
@needs_llama_cpp
def test_llama_cpp_has_the_same_tokens(tmp_path, text, splitter):
    model = tiny_llama.load(tiny_llama.save(tmp_path / "in", splitter))
    Gguf().export(model, tmp_path / "model.gguf")
    sample = tiny_llama.TEXT[:3000] + "It'S 12345 naïve 日本 \t\n\n<s>x"
    text.write_text(sample, encoding="utf-8")
    command = [TOKENIZE, "-m", tmp_path / "model.gguf", "-f", text, "--ids", "--no-escape"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed) == tiny_llama.tokenizer(splitter).encode(sample).ids


@pytest.mark.parametrize(
    ("settings", "scheme", "message"),
    [
        (
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
            "gguf:q4_0",
            "rope_type is 'linear', so it needs llama.cpp's converter. Run `git clone",
        ),
        ({"hidden_act": "gelu"}, "gguf:q4_0", "hidden_act is 'gelu'"),
        ({"attention_bias": True}, "gguf:q4_0", "attention_bias"),
        ({"splitter": "unknown"}, "gguf:q4_0", "splits text in none of the ways"),
        ({"vocab_size": 300}, "gguf:q4_0", "more tokens than the model's 300"),
        ({}, "int4 group:32", "q_proj.*nearest scheme that it can is gguf:q4_0"),
        ({}, "gguf:q4_0 stochastic", "no one result"),
    ],
)
def test_what_cannot_be_written_is_refused_before_training(
    tmp_path, monkeypatch, settings, scheme, message
):
    monkeypatch.delenv("LLAMA_CPP_CONVERTER", raising=False)
    model = tiny_llama.load(tiny_llama.save(tmp_path, **settings))
    with pytest.raises(ValueError, match=message):
        fq.prepare(model, {"*_proj": scheme}, Gguf())
    assert not any(isinstance(module, fq.Quantizer) for module in model.modules())


def test_other_architectures_and_tensors_are_refused(folder):
    with pytest.raises(ValueError, match="it is a Sequential"):
        fq.prepare(nn.Sequential(nn.Linear(32, 2)), {"0": "gguf:q4_0"}, Gguf(folder))
    model = tiny_llama.load(folder)
    model.adapter = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="no place for adapter"):
        fq.prepare(model, {"*_proj": "gguf:q4_0"}, Gguf())
    model.adapter = fq.DynamicQuantizer("int8 token")
    with pytest.raises(ValueError, match="adapter is not that of a weight"):
        fq.prepare(model, {"*_proj": "gguf:q4_0"}, Gguf())


def test_a_failed_export_leaves_the_old_file_and_nothing_else(folder, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    model, path = tiny_llama.load(folder), tmp_path / "model.gguf"
    fq.prepare(model, {"*_proj": "gguf:q4_0"})
    path.write_text("old")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(OSError, match="disk is full"):
        Gguf().export(model, path)
    monkeypatch.undo()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="layers.1.mlp.up_proj.*1 NaNs"):
        Gguf().export(model, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("splitter", ["smollm", "llama-bpe"])
@needs_llama_cpp
def test_the_command_trains_exports_and_scores(tmp_path, text, capsys, splitter):
    source = tiny_llama.save(tmp_path / "in", splitter)
    text.write_text(
        tiny_llama.TEXT + r"A backslash is text: \n <s>" * 20, encoding="utf-16", newline="\r\n"
    )
    flags = "--steps", "3", "--context", "256", "--type", "Q5_1", "--compare"
    cli.main([source, str(tmp_path / "out.gguf"), "--text", str(text), "--finetune", *flags])
    printed = capsys.readouterr().out
    assert printed.count("6.00 bits  Q5_1") == 14 and "is that of the forward" in printed
    ours, theirs, in_float, quantized = map(float, re.findall(r" (\d+\.\d{4})\n", printed))
    assert theirs == pytest.approx(ours, rel=1e-3)
    assert quantized != in_float and quantized == pytest.approx(in_float, rel=0.2)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "text.txt", "out.gguf"}


def test_a_log_that_lost_its_end_is_asked_for_again(tmp_path):
    for name in "llama-perplexity", "llama-quantize":
        (tmp_path / name).write_text(
            '#!/bin/sh\n[ -e "$0.ran" ] && echo "Final estimate: PPL = 2.5 +/- 1"\ntouch "$0.ran"\n'
        )
        (tmp_path / name).chmod(0o755)
    llama, windows = LlamaCpp(str(tmp_path)), torch.zeros(2, 8)
    assert llama.perplexity(tmp_path, tmp_path, windows) == 2.5
    with pytest.raises(ValueError, match="gave no result"):
        llama.divergence(tmp_path, tmp_path, windows, tmp_path)


@needs_llama_cpp
def test_the_command_refuses_bad_input_before_training(folder, tmp_path, text, monkeypatch, capsys):
    def refusal(given, output, *flags):
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, (folder, output, "--text", given, "--finetune", *flags))))
        return f"{stop.value} {capsys.readouterr().err}"

    monkeypatch.delattr(_finetuning, "train")
    new, short = tmp_path / "new.gguf", tmp_path / "short.txt"
    short.write_text("A few words.")
    assert "must be a new file" in refusal(text, text)
    assert "is not in" in refusal(text, new, "--llama-cpp", tmp_path)
    assert "pure Q4_K" in refusal(text, new, "--type", "q4_k", "--compare")
    assert "too short" in refusal(short, new)
    assert "context is at most 512" in refusal(text, new, "--context", 1024)
    assert {path.name for path in tmp_path.iterdir()} == {"text.txt", "short.txt"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("./nomodel new.gguf", "there is no folder ./nomodel"),
        ("old.gguf new.gguf", "old.gguf is a file; the model must be a folder"),
        ("mistyped new.gguf", "it is no local folder, and as a name on Hugging Face: offline"),
        (". missing/new.gguf", "missing must be a folder that exists"),
        (". new.gguf --finetune --text no.txt --llama-cpp .", "there is no text file no.txt"),
        (". new.gguf --score no.txt --llama-cpp .", "there is no text file no.txt"),
        (". new.gguf --type int4", "'int4' is not one of q4_0 q4_1"),
        (". new.gguf --embedding-type f16", "'f16' is not one of q4_0 q4_1"),
    ],
)
def test_the_command_names_a_wrong_path_or_type(tmp_path, monkeypatch, capsys, line, message):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(_shipping.AutoModelForCausalLM, "from_pretrained", offline)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.gguf").touch()
    with pytest.raises(SystemExit) as stop:
        cli.main(line.split())
    assert message in f"{stop.value} {capsys.readouterr().err}"
    assert os.listdir() == ["old.gguf"]


def test_help_lists_the_types_and_does_not_import_transformers():
    code = "import sys; sys.modules['transformers'] = None; "
    code += "from fakequant_torch.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)
    assert set(TYPES) <= set(printed.split())


def test_sigterm_leaves_no_scratch_folder(tmp_path, text, monkeypatch):
    def terminate(*_):
        assert callable(signal.getsignal(signal.SIGTERM))  # or the signal would end the tests
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(_finetuning, "run", terminate)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        cli.main([".", str(tmp_path / "new.gguf"), "--finetune", "--text", str(text)])
    assert list(tmp_path.iterdir()) == [text] and signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    ("flags", "needed"),
    [("--text a", False), ("--finetune", True), ("--score=a", True), ("--finetune -h", False)],
)
def test_the_script_installs_llama_cpp_only_where_it_is_needed(tmp_path, flags, needed):
    (tmp_path / "cmake").mkdir()
    steps = "apt_install", "torch_env", "llama_cpp", "llama_cpp_converter", "fakequant-gguf"
    (tmp_path / "cmake/packages.sh").write_text("".join(f"{s}() {{ echo {s}; }}\n" for s in steps))
    script = shutil.copy(Path(__file__).parents[2] / "run", tmp_path)
    ran = subprocess.check_output(["bash", script, "gguf", *flags.split()], text=True).split()
    assert ("llama_cpp" in ran) == needed and ran[-1] == "fakequant-gguf"
