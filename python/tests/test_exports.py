"""The folder for transformers and the file for ONNX Runtime, each on that runtime."""

import fakequant_torch as fq
import onnx
import onnxruntime
import pytest
import tiny_llama
import torch
from fakequant_torch.deploy.compressed_tensors import CompressedTensors
from fakequant_torch.deploy.onnxruntime import OnnxRuntime
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = torch.arange(21).reshape(3, 7) * 23


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("dtype", "storage"), [(torch.float32, ""), (torch.bfloat16, " scale_type bfloat16")]
)
def test_transformers_loads_the_trained_weights(folder, tmp_path, dtype, storage):
    model = tiny_llama.load(folder, dtype=dtype)
    rules = {
        "*0.self_attn.*": "compressed_tensors:uint4" + storage,
        "*.o_proj": None,
        "*.self_attn.*": ("int8 channel" + storage, fq.LsqQuantizer),
        "*_proj": "compressed_tensors:int4" + storage,
    }
    fq.prepare(model, rules, CompressedTensors())
    CompressedTensors().export(tiny_llama.train(model), tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loaded.dtype == dtype and loaded.model.layers[0].mlp.down_proj.weight_packed.shape == (
        256,
        36,
    )
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny_llama.TEMPLATE
    with pytest.raises(FileExistsError):
        CompressedTensors().export(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("dtype", "rules", "message"),
    [
        (torch.float32, {"lm_head": "int8 channel"}, "not tied"),
        (
            torch.float32,
            {"*_proj": "gguf:q4_1"},
            "nearest scheme that it can is compressed_tensors:uint4",
        ),
        (torch.bfloat16, {"*_proj": "int8 channel"}, "scale_type bfloat16"),
    ],
)
def test_what_transformers_would_change_is_refused(folder, dtype, rules, message):
    with pytest.raises(ValueError, match=message):
        fq.prepare(tiny_llama.load(folder, dtype=dtype), rules, CompressedTensors())


def test_onnx_runtime_gives_the_trained_logits(folder, tmp_path):
    model = tiny_llama.load(folder)
    fq.prepare(
        model,
        {"*q_proj": "onnxruntime:uint2", "lm_head": "onnxruntime:int8", "*_proj": "gguf:q4_0"},
    )
    path = tmp_path / "model.onnx"
    OnnxRuntime().export(tiny_llama.train(model), path)
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMulNBits") == 15
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], {"input_ids": TOKENS.numpy()})
    assert_close(torch.from_numpy(logits), model(TOKENS).logits, rtol=0, atol=1e-4)


def test_onnx_runtime_has_every_weight_of_any_module(tmp_path):
    model, target = nn.Sequential(nn.Linear(96, 5)), OnnxRuntime(torch.ones(2, 96))
    with pytest.raises(ValueError, match="a code has at most 16 bits"):
        fq.prepare(model, {"0": "int20"}, target)
    fq.prepare(model, {"0": ("onnxruntime:uint4", fq.LsqQuantizer)}, target)
    target.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: torch.eye(96).numpy()})
    assert torch.equal(torch.from_numpy(y), model(torch.eye(96)))
