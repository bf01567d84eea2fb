"""Activations, batch norms and every kind of weight, on ONNX Runtime."""

import copy
from collections import Counter

import fakequant_torch as fq
import onnx
import onnxruntime
import pytest
import torch
import transformers as hf
from fakequant_torch.deploy import onnxruntime as export
from fakequant_torch.deploy.onnxruntime import OnnxRuntime
from test_sequences import EXPERTS
from torch import nn
from torch.testing import assert_close


def run(path, *inputs):
    """The first output, and the operators that ONNX Runtime has chosen."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized", 3
    session = onnxruntime.InferenceSession(path, options)
    given = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs)}
    nodes = onnx.load(
        options.optimized_model_filepath, "protobuf", load_external_data=False
    ).graph.node
    return torch.tensor(session.run(None, given)[0]), Counter(node.op_type for node in nodes)


def resnet():
    torch.manual_seed(0)
    config = hf.ResNetConfig(
        embedding_size=32, hidden_sizes=[64, 128], depths=[1, 1], layer_type="basic", num_labels=10
    )
    model = hf.ResNetForImageClassification(config)
    for _ in range(20):
        model(torch.randn(4, 3, 32, 32) + 1)
    return model.eval()


def test_a_conv_net_runs_on_integer_kernels_with_its_norms_folded(tmp_path):
    model, x = resnet(), torch.randn(16, 3, 32, 32) + 1
    wanted, target = model(x).logits, OnnxRuntime(x[:2])
    target.export(model, tmp_path / "float.onnx")
    before = set(model.parameters())
    fq.prepare(model, "w8a8", target)
    assert set(model.parameters()) < before
    assert not any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
    fq.set_quantizing(model, False)
    assert_close(model(x).logits, wanted)
    fq.set_quantizing(model, True)
    fq.calibrate(model, x.split(4))
    model(x).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    target.export(model, path := tmp_path / "model.onnx")
    y, nodes = run(path, x)
    assert nodes["QLinearConv"] == 7 and not nodes["Conv"] and not nodes["FusedConv"]
    assert_close(y, model(x).logits, rtol=0, atol=0.02 * wanted.abs().max().item())
    assert b"site-packages" not in path.read_bytes()
    assert path.stat().st_size < 0.3 * (tmp_path / "float.onnx").stat().st_size


def test_an_encoder_runs_on_integer_kernels(tmp_path):
    torch.manual_seed(0)
    config = hf.DistilBertConfig(vocab_size=999, dim=64, n_layers=1, n_heads=2, hidden_dim=128)
    model, tokens = (
        hf.DistilBertForSequenceClassification(config).eval(),
        torch.randint(999, (8, 9)),
    )
    fq.prepare(model, "w8a8", OnnxRuntime())
    fq.calibrate(model, [tokens])
    OnnxRuntime().export(model, tmp_path / "model.onnx")
    y, nodes = run(tmp_path / "model.onnx", tokens, torch.ones_like(tokens))
    linears = sum(isinstance(each, nn.Linear) for each in model.modules())
    assert nodes["MatMulIntegerToFloat"] == linears
    assert_close(y, model(tokens).logits, rtol=0, atol=0.02 * y.abs().max().item())


@pytest.mark.parametrize("shape", [(8, 32), (8, 3, 32), (8, 2, 8, 8)], ids=str)
def test_a_head_with_biases_runs_on_integer_kernels(tmp_path, shape):
    torch.manual_seed(0)
    body = [nn.Conv2d(2, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()] if len(shape) == 4 else []
    model = nn.Sequential(*body, nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    target = OnnxRuntime(x := torch.randn(shape))
    fq.prepare(model, "w8a8", target)
    fq.calibrate(model, [x])
    target.export(model, path := tmp_path / "model.onnx")
    y, nodes = run(path, x)
    assert not nodes.keys() & {"Gemm", "FusedGemm", "MatMul"}
    assert_close(y, model(x), rtol=0, atol=0.02 * y.abs().max().item())


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Conv1d(4, 4, 1) for _ in range(2))
        self.after_a, self.after_b = (nn.BatchNorm1d(4) for _ in range(2))

    def forward(self, x):
        y = self.b(self.after_a(self.a(x)))
        return self.after_b(y) + y


def test_a_norm_whose_input_has_another_reader_stays_and_a_refusal_folds_none():
    model, x = Branch(), torch.randn(8, 4, 3) * 5
    model(x)
    before, rules = copy.deepcopy(model.state_dict()), {"*": "int8 channel", "a.input": "uint8"}

    class Refusing(OnnxRuntime):
        def _program(self, *_):
            raise ValueError("no")

    with pytest.raises(ValueError, match="no"):
        fq.prepare(model, rules, Refusing(x))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    fq.prepare(model, rules, OnnxRuntime(x))
    assert (type(model.after_a), type(model.after_b)) == (nn.Identity, nn.BatchNorm1d)


@pytest.mark.parametrize(
    "rule",
    [
        ("uint4", "min_max"),
        ("int8 per_channel(-1)", "lsq"),
        ("int12", "tqt"),
        ("e4m3fn", "mse"),
        "uint8",
        "int4 token",
        "uint8 token",
        "e4m3fn token",
    ],
    ids=str,
)
def test_each_activation_is_a_quantize_and_a_dequantize(tmp_path, rule):
    model, x = nn.Sequential(nn.Identity()), torch.randn(6, 5, 8)
    fq.prepare(model, {"0.input": rule}, OnnxRuntime(x))
    fq.calibrate(model, [x / 2])
    OnnxRuntime(x).export(model, path := tmp_path / "model.onnx")
    nodes = Counter(node.op_type for node in onnx.load(path).graph.node)
    assert nodes["QuantizeLinear"] == nodes["DequantizeLinear"] == 1
    assert torch.equal(run(path, x)[0], model.eval()(x))


def test_an_activation_that_onnx_cannot_hold_is_refused_by_prepare():
    with pytest.raises(ValueError, match="0.input cannot be.*for each token"):
        fq.prepare(
            nn.Sequential(nn.Linear(32, 2)),
            {"0.input": "int8 group:16"},
            OnnxRuntime(torch.ones(2, 32)),
        )


@pytest.mark.parametrize(
    ("make", "x", "scheme"),
    [
        (lambda: nn.Linear(128, 96), torch.randn(3, 128), "nf4 group:32"),
        (lambda: nn.Linear(256, 64), torch.randn(3, 256), "gguf:q4_k"),
        (lambda: nn.Linear(128, 96), torch.randn(3, 128), "nvfp4"),
        (lambda: nn.Linear(128, 96), torch.randn(3, 128), "uint8 block:16x24"),
        (lambda: nn.Embedding(128, 96), torch.arange(6).view(2, 3), "uint8 channel"),
        (lambda: nn.Embedding(128, 96), torch.arange(6).view(2, 3), "e4m3fn token"),
        (lambda: nn.ConvTranspose2d(64, 48, 3, groups=2), torch.randn(2, 64, 3, 3), "int8 channel"),
    ],
)
def test_every_weight_is_written_as_codes(tmp_path, make, x, scheme):
    fq.prepare(model := nn.Sequential(make()), {"0": scheme}, OnnxRuntime(x))
    OnnxRuntime(x).export(model, path := tmp_path / "model.onnx")
    assert (
        sum(each.ByteSize() for each in onnx.load(path).graph.initializer)
        < 1.3 * model[0].weight.numel()
    )
    assert_close(run(path, x)[0], model(x))


def test_experts_are_written_as_codes(tmp_path):
    model = hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model("mixtral", **EXPERTS)
    ).eval()
    fq.prepare(model, {"*.experts.*": "int8 channel"}, OnnxRuntime())
    OnnxRuntime().export(model, path := tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node].count("DequantizeLinear") == 2
    tokens = torch.arange(21).view(3, 7)
    assert_close(run(path, tokens)[0], model(tokens).logits)


def test_a_large_model_has_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_TENSOR_BYTES", 1000)
    fq.prepare(model := nn.Sequential(nn.Linear(128, 96)), {"0": "int8 channel"})
    OnnxRuntime(x := torch.randn(2, 128)).export(model, path := tmp_path / "model.onnx")
    assert {each.name: each.stat().st_size > 128 * 96 for each in tmp_path.iterdir()} == {
        "model.onnx": False,
        "model.onnx.data": True,
    }
    assert_close(run(path, x)[0], model(x))
