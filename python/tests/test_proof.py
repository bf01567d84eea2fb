"""An export is the model that was trained, or else it is refused and changes nothing."""

import os
import resource
import shutil
import signal
from argparse import Namespace
from contextlib import contextmanager
from pathlib import Path

import fakequant_torch as fq
import gguf
import onnx
import onnxruntime
import pytest
import tiny_llama
import torch
import transformers
from fakequant_torch import cli
from fakequant_torch.cli import _shipping
from fakequant_torch.deploy.compressed_tensors import CompressedTensors
from fakequant_torch.deploy.gguf import Gguf
from fakequant_torch.deploy.onnxruntime import OnnxRuntime
from safetensors.torch import load_file, save_file
from test_gguf import needs_llama_cpp
from test_ordinary import Calls
from test_sequences import FAMILIES
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

TARGETS = {Gguf: "gguf:q4_0", CompressedTensors: "int4 group:32", OnnxRuntime: "int4 group:32"}
TOKENS = torch.arange(12).reshape(2, 6) * 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), **sizes)


def llama(folder, target=Gguf):
    model = tiny_llama.load(folder)
    fq.prepare(model, {"*_proj": TARGETS[target]})
    return model


class Quartered(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 0.25


class Lying(fq.DynamicQuantizer):
    def forward(self, x):
        return super().forward(x) * 1.001


CHANGES = {
    "hook": lambda mlp: mlp.register_forward_hook(lambda _, x, y: y * 2),
    "forward of its own": lambda mlp: setattr(mlp, "forward", lambda x: x),
    "is a Quartered": lambda mlp: setattr(mlp, "up_proj", Quartered(64, 96, bias=False)),
    "is a ReLU": lambda mlp: setattr(mlp, "act_fn", nn.ReLU()),
    "shape": lambda mlp: setattr(mlp.up_proj, "bias", nn.Parameter(torch.ones(96))),
}


@pytest.mark.parametrize("target", [Gguf, CompressedTensors])
@pytest.mark.parametrize("change", CHANGES)
def test_what_the_runtime_would_not_do_is_refused_by_prepare(folder, target, change):
    model = tiny_llama.load(folder)
    CHANGES[change](model.model.layers[0].mlp)
    with pytest.raises(ValueError, match=f"layers.0.mlp.*{change}"):
        fq.prepare(model, {"*_proj": TARGETS[target]}, target())


@pytest.mark.parametrize("target", TARGETS)
def test_a_value_that_is_not_finite_or_not_the_forwards_is_named(folder, tmp_path, target):
    model = llama(folder, target)
    model.model.layers[0].mlp.up_proj.weight_quantizer.__class__ = Lying
    with pytest.raises(ValueError, match=r"values of .*(ffn_up|up_proj).* are not those"):
        target().export(model, tmp_path / "out")
    model = llama(folder, target)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="norm.weight holds 1 NaNs"):
        target().export(model, tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_checking_a_target_encodes_no_weight(folder, target):
    sizes = []

    class Sizes(Calls):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            sizes.extend([len(arguments[0])] if "_encode" in str(op) else [])
            return op(*arguments, **(keywords or {}))

    model = llama(folder, target)
    with Sizes():
        fq.unprepare(model)
        fq.prepare(model, {"*_proj": TARGETS[target]}, target())
    assert set(sizes) == {2}


@contextmanager
def room_for(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("target", [Gguf, OnnxRuntime])
def test_a_disk_that_fills_at_the_very_end_leaves_the_old_file(folder, tmp_path, target):
    model, path = llama(folder, target), tmp_path / "out"
    path.touch(0o600)
    target().export(model, path)
    old = path.read_bytes()
    with pytest.raises((OSError, ValueError)), room_for(len(old) - 100):
        target().export(tiny_llama.train(model), path)
    assert path.read_bytes() == old and os.listdir(tmp_path) == ["out"]
    assert path.stat().st_mode & 0o777 == 0o600


def run_onnx(model, path, *inputs, **named):
    OnnxRuntime(*inputs, **named).export(model, path)
    return onnxruntime.InferenceSession(path), [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(
    ("make", "shape", "rule", "node", "count"),
    [
        (lambda: Quartered(32, 8), (3, 32), "int4 group:32", "MatMulNBits", 1),
        (lambda: nn.Linear(32, 8), (1, 2, 32), "uint4 channel", "DequantizeLinear", 1),
        (lambda: nn.Linear(32, 8), (3, 2, 32), "int8", "DequantizeLinear", 1),
        (lambda: transformers.Conv1D(8, 32), (3, 32), "uint4 group:16", "MatMulNBits", 1),
        (lambda: transformers.Conv1D(8, 32), (3, 32), "int8 channel", "DequantizeLinear", 1),
        (lambda: nn.Conv2d(3, 8, 3), (2, 3, 5, 5), "int8 channel", "DequantizeLinear", 1),
        (lambda: nn.Conv2d(3, 8, 3), (2, 3, 5, 5), "uint8", "DequantizeLinear", 1),
        (
            lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True),
            (2, 3, 32),
            "int4 group:32",
            "MatMulNBits",
            4,
        ),
    ],
)
def test_onnx_holds_the_codes_of_any_layer(tmp_path, make, shape, rule, node, count):
    model, x = nn.Sequential(make()).eval(), torch.randn(5, *shape[1:])
    fq.prepare(model, {"*": rule})
    session, nodes = run_onnx(model, tmp_path / "out", torch.randn(shape))
    assert nodes.count(node) == count
    assert_close(torch.tensor(session.run(None, {"input_0": x.numpy()})[0]), model(x))


def test_an_encoder_has_named_inputs_of_any_size_and_an_embedding_in_codes(tmp_path):
    config = transformers.DistilBertConfig(
        vocab_size=999, dim=32, n_layers=1, n_heads=2, hidden_dim=32
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    fq.prepare(model, {"*": "int4 group:32"}, OnnxRuntime())
    session, _ = run_onnx(model, tmp_path / "out")
    weights = onnx.load(tmp_path / "out").graph.initializer
    assert sum(each.ByteSize() for each in weights) < model.num_parameters()
    inputs = {
        "input_ids": torch.randint(999, (3, 9)),
        "attention_mask": torch.ones(3, 9).tril(4).long(),
    }
    (logits,) = session.run(["logits"], {name: each.numpy() for name, each in inputs.items()})
    assert_close(torch.tensor(logits), model(**inputs).logits)


def test_a_folder_has_an_untied_head_and_all_that_save_pretrained_writes(folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": "a", "tools": "b"}
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    model = llama(folder, CompressedTensors)
    model.lm_head.weight, model.config.architectures = nn.Parameter(torch.randn(608, 64)), ["Old"]
    CompressedTensors(tmp_path / "tokenizer").export(model, tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template


@pytest.mark.parametrize(("named", "ends"), [(5, [5]), ([7, 1], [1, 7])])
def test_gguf_stops_where_generate_does(folder, tmp_path, named, ends):
    model = llama(folder)
    model.generation_config.eos_token_id = named
    Gguf().export(model, tmp_path / "delphi-3b.gguf")
    fields = gguf.GGUFReader(tmp_path / "delphi-3b.gguf").fields
    keys = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
    assert [fields[key].contents() for key in keys if key in fields] == ends


def test_gguf_refuses_tokens_that_it_lacks_and_attention_that_looks_ahead(folder, tmp_path):
    model = llama(folder)
    model.resize_token_embeddings(640)
    with pytest.raises(ValueError, match="save the new tokenizer"):
        Gguf().export(model, tmp_path / "out")
    model.config.is_causal = False
    with pytest.raises(ValueError, match="is_causal"):
        Gguf().export(model, tmp_path / "out")


@needs_llama_cpp
def test_llama_cpp_finds_a_difference_that_no_weight_shows(tmp_path):
    model = llama(tiny_llama.save(tmp_path / "in", hidden_size=64, initializer_range=0.3))
    model.model.norm.variance_epsilon = 1e4
    with pytest.raises(ValueError, match="llama.cpp's logits are .*% away"):
        Gguf().export(model, tmp_path / "out")


def cut(path):
    path.write_bytes(path.read_bytes()[:-50])


def rename_a_tensor(path):
    tensors = load_file(path)
    tensors["other"] = tensors.pop("model.norm.weight")
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", rename_a_tensor, "missing, such as model.norm.weight"),
        ("model.safetensors", cut, "safetensors files cannot be loaded"),
        ("tokenizer.json", cut, "tokenizer.json is no tokenizer"),
    ],
)
def test_the_command_refuses_a_damaged_folder(folder, tmp_path, name, damage, message):
    damage(Path(shutil.copytree(folder, tmp_path / "in"), name))
    with pytest.raises(SystemExit, match=message):
        cli.main([str(tmp_path / "in"), str(tmp_path / "out.gguf")])


def test_the_command_keeps_a_file_that_has_appeared(folder, tmp_path):
    (tmp_path / "out.gguf").write_text("theirs")
    (tmp_path / "scratch").mkdir()
    arguments = Namespace(output=tmp_path / "out.gguf", llama_cpp=None, converter=None)
    _shipping.write(model := llama(folder), arguments, tmp_path / "scratch")
    assert (tmp_path / "out.gguf").read_text() == "theirs"
    assert tiny_llama.differences(model, tmp_path / "out.1.gguf") == 0


@pytest.mark.parametrize(("family", "pattern"), [("t5", "*.q"), ("falcon", "*.dense")])
def test_what_transformers_cannot_load_packed_is_refused_before_training(family, pattern):
    auto, sizes = FAMILIES[family]
    model = auto.from_config(transformers.AutoConfig.for_model(family, **sizes))
    with pytest.raises(ValueError, match="could not load a packed|only a Linear"):
        fq.prepare(model, {pattern: "int8 channel"}, CompressedTensors())


def test_a_subclass_with_its_own_forward_is_refused(folder):
    class Hotter(transformers.LlamaForCausalLM):
        def forward(self, *arguments, **keywords):
            return super().forward(*arguments, **keywords).logits * 2

    with pytest.raises(ValueError, match="Hotter has a forward of its own"):
        fq.prepare(Hotter.from_pretrained(folder), {"*_proj": "gguf:q4_0"}, Gguf())


def test_the_command_finds_a_full_disk_before_any_work(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Namespace(free=1000))
    monkeypatch.delattr("fakequant_torch.cli._post_training.continued")
    with pytest.raises(SystemExit, match="has no room"):
        cli.main([folder, str(tmp_path / "out.gguf")])
