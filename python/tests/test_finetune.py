"""The language-model script, on a tiny GPT-2 that needs no download."""

import re

import finetune
import pytest
import round_gpt2
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

TEXT = "Déjà vu: the quick brown fox\njumps over the lazy dog.\n"


def tiny_model(positions=32):
    sizes = dict(vocab_size=257, n_positions=positions, n_embd=64, n_layer=2, n_head=2)
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)).eval()


@pytest.fixture
def run(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    vocabulary = {token: i for i, token in enumerate(sorted(ByteLevel.alphabet()))}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)

    def on(data, *flags):
        (tmp_path / "text").write_bytes(data)
        finetune.main([str(tmp_path / "text"), "--model", str(tmp_path), "--context=32", *flags])

    return on


def test_training_tracks_torchao_and_lowers_perplexity(run, capsys):
    run(TEXT.encode() * 50, "--steps=40", "--learning-rate=3e-3")
    output = capsys.readouterr().out
    _, in_float, ours, theirs = output.splitlines()[1].split()
    assert ours == theirs != in_float
    before, *after = map(float, re.findall(r"^  \S.* (\d+\.\d\d)$", output, re.MULTILINE))
    assert len(after) == 4 and max(after) < before / 2


@pytest.mark.usefixtures("run")
def test_the_rounding_script_scores_each_method(tmp_path, capsys):
    tiny_model(positions=512).save_pretrained(tmp_path)
    arguments = [str(tmp_path / "text"), "--model", str(tmp_path), "--scheme", "int2 channel"]
    (tmp_path / "text").write_text(TEXT * 200, "utf-8")
    round_gpt2.main(arguments)
    nearest, gptq = map(float, capsys.readouterr().out.split()[1::2])
    assert gptq < nearest / 2
    (tmp_path / "text").write_text(TEXT, "utf-8")
    with pytest.raises(SystemExit, match="needs 8192"):
        round_gpt2.main(arguments)


def test_perplexity_is_that_of_the_original_model():
    model, windows = tiny_model(), torch.randint(256, (11, 16))
    expected = model(windows, labels=windows).loss.exp().item()
    assert finetune.perplexity(finetune.prepared(model), windows) == pytest.approx(expected, 1e-5)


def test_held_out_text_is_the_last_tenth():
    windows, held_out = finetune.split(list(range(103)), context=4)
    assert windows.flatten().tolist() == list(range(90))
    assert held_out.flatten().tolist() == list(range(90, 100))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert finetune.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"", [], "it has 0 tokens"),
        (TEXT.encode("latin-1"), [], "byte 1 is not utf-8"),
        (b"a\0b\0", [], "NUL"),
        (b"a" * (finetune.MAX_TEXT_BYTES + 1), [], "limit of 16 MiB"),
        (b"a" * 1000, ["--context=33"], "at most 32"),
    ],
    ids=["empty", "latin-1", "binary", "large", "context"],
)
def test_bad_input_is_refused(run, data, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(data, *flags)
