"""The schemes that vLLM serves, in folders that transformers loads."""

import copy
import json

import fakequant_torch as fq
import pytest
import torch
import transformers as hf
from fakequant_torch.calibration import round_weights
from fakequant_torch.deploy import compressed_tensors
from fakequant_torch.deploy.compressed_tensors import CompressedTensors
from safetensors.torch import load_file
from tiny_llama import train
from torch.testing import assert_close

TOKENS = torch.arange(32).view(2, 16) * 17
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 600}
SIZES.update(num_attention_heads=2, num_key_value_heads=2, head_dim=64, initializer_range=0.05)
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
NAMES = (
    "w4a16 w8a16 w8a8 fp8a16 fp8_dynamic fp8_static fp8_block nvfp4a16 nvfp4 mxfp4a16 mxfp4".split()
)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tiny(family="qwen3", dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SIZES, **({} if family == "qwen3" else EXPERTS))
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype)


def exported(model, name, folder):
    fq.prepare(model, name, CompressedTensors())
    if name in ("fp8_static", "nvfp4"):
        fq.calibrate(model, [TOKENS])
    CompressedTensors().export(train(model).eval(), folder)
    fq.unprepare(plain := copy.deepcopy(model), quantized=True)
    return plain, load_file(folder / "model.safetensors")


def by_definition(tensors, name):
    """A layer's weight, as the format's own description decodes it."""
    scale = tensors[f"{name}.weight_scale"]
    if f"{name}.weight" in tensors:
        levels = tensors[f"{name}.weight"].float()
    elif (packed := tensors[f"{name}.weight_packed"]).dtype == torch.uint8:
        levels = E2M1[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()]
    else:
        levels = torch.stack([packed >> at & 15 for at in range(0, 32, 4)], -1).flatten(1) - 8
    scale = 2 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    scale = torch.atleast_2d(scale / tensors.get(f"{name}.weight_global_scale", 1))
    for axis in 0, 1:
        scale = scale.repeat_interleave(levels.shape[axis] // scale.shape[axis], axis)
    return (levels * scale).bfloat16()


@pytest.mark.parametrize("name", NAMES)
def test_transformers_loads_each_short_name_with_no_weight_changed(tmp_path, name):
    plain, _ = exported(model := tiny(), name, tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    logits = loaded(TOKENS).logits
    state = loaded.state_dict()
    assert all(torch.equal(state[key], values) for key, values in plain.state_dict().items())
    # It rounds activations in the arithmetic of bfloat16, where we and vLLM use float32.
    assert torch.equal(logits, model(TOKENS).logits) or not name.endswith("a16")
    assert torch.equal(logits, plain(TOKENS).logits) == name.endswith("a16")
    assert loaded.config.architectures == ["Qwen3ForCausalLM"]
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"] == [
        "lm_head"
    ]


@pytest.mark.parametrize(
    "rules",
    [
        "fp8_dynamic",
        "fp8_static",
        "fp8_block",
        {"*_proj": "int8 channel", "*_proj.input": "int8 token half_range"},
    ],
    ids=str,
)
def test_in_float32_transformers_has_the_trained_logits(tmp_path, rules):
    exported(model := tiny(dtype=torch.float32), rules, tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:This folder is for vLLM")
@pytest.mark.parametrize("name", [each for each in NAMES if each != "w8a16"])
@pytest.mark.parametrize(
    ("family", "path", "parts"),
    [
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_experts_are_written_one_by_one(tmp_path, name, family, path, parts):
    plain, tensors = exported(tiny(family), name, tmp_path)
    experts, prefix = plain.model.layers[1].mlp.experts, f"model.layers.1.{path}.experts"
    for i in range(3):
        gate, up, down = (by_definition(tensors, f"{prefix}.{i}.{part}") for part in parts)
        assert torch.equal(torch.cat([gate, up]), experts.gate_up_proj[i])
        assert torch.equal(down, experts.down_proj[i])
    for kind in {
        "fp8_static": ["weight_scale", "input_scale"],
        "nvfp4": ["weight_global_scale", "input_global_scale"],
    }.get(name, ()):
        for fused in (
            [f"{prefix}.{i}.{part}" for i in range(3) for part in parts[:2]],
            [f"model.layers.1.self_attn.{each}_proj" for each in "qkv"],
        ):
            assert len({tensors[f"{each}.{kind}"].item() for each in fused}) == 1


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"*q_proj": "int4 group:32", "*_proj": "int8 channel"}, "q_proj and .*k_proj as one"),
        ({"*up_proj": None, "*_proj": "int8 channel"}, "as one"),
        ({"*_proj": "e4m3fn channel", "*q_proj.input": "e4m3fn token"}, "as one"),
        ({"*_proj": "int8 channel", "*.experts.down_proj": None}, "never counts"),
        ({"*.experts.down_proj": "int4 group:32", "*_proj": "int8 channel"}, "as one"),
        ({"*_proj": "int4 group:32", "*_proj.input": "int8 token"}, "vLLM does not run"),
        ({"*_proj": "int8 channel", "*_proj.input": "uint8 token"}, "an input's scheme is one of"),
        (
            {"*_proj": "e4m3fn channel", "*o_proj.output": "e4m3fn token"},
            "only a quantized layer's input",
        ),
        ({"*_proj": ("e4m3fn", "lsq")}, "cannot learn one"),
        ({"*_proj": "uint4 group:32"}, "experts with zero points"),
        ({"*_proj": "e5m2 channel"}, "vLLM does not run"),
        ("nvfp4", "FP4 needs a model of bfloat16"),
        ("fp8", "none of the short names w4a16"),
    ],
    ids=str,
)
def test_what_vllm_would_run_wrongly_is_refused_by_prepare(rules, message):
    with pytest.raises(ValueError, match=message):
        fq.prepare(tiny("qwen3_moe", torch.float32), rules, CompressedTensors())


def test_an_export_refuses_scales_that_were_not_shared_or_not_calibrated(tmp_path):
    fq.prepare(model := tiny(), {"*_proj": "nvfp4"})
    with pytest.raises(ValueError, match="need the same tensor scale"):
        CompressedTensors().export(model, tmp_path / "out")
    fq.prepare(model := tiny(), "nvfp4", CompressedTensors())
    with pytest.raises(ValueError, match="call calibrate first"):
        CompressedTensors().export(model, tmp_path / "out")


@pytest.mark.parametrize("name", ["fp8_static", "nvfp4"])
def test_shared_scales_start_on_the_meta_device_and_are_saved(name):
    fq.prepare(model := tiny(), name, CompressedTensors())
    with torch.device("meta"):
        empty = tiny()
    fq.prepare(empty, name, CompressedTensors())
    empty.to_empty(device="cpu").load_state_dict(tiny().state_dict(), strict=False)
    fq.start_quantizers(empty)
    assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)

    fq.calibrate(model, [TOKENS])
    fq.prepare(fresh := tiny(), name, CompressedTensors())
    fresh.load_state_dict(train(model).state_dict())
    assert torch.equal(fresh(TOKENS).logits, model(TOKENS).logits)


def test_a_large_model_is_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(compressed_tensors, "SHARD_BYTES", 100_000)
    fq.prepare(model := tiny(), "w4a16", CompressedTensors())
    CompressedTensors().export(model, tmp_path)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert len({each.stat().st_mode for each in tmp_path.iterdir()}) == 1
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["fp8_static", "w8a16"])
def test_saved_experts_come_back_with_their_scales_and_export_the_same(tmp_path, name):
    tiny("mixtral").save_pretrained(tmp_path / "float")
    tokens, files = torch.randint(256, (8, 32)), []
    for source in "float", "saved":
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / source)
        with pytest.warns(UserWarning, match="no tokenizer to copy"):
            report = fq.prepare(model, name, CompressedTensors())
            assert ("saved with the model" in str(report)) == (source == "saved")
            if source == "float":
                fq.calibrate(model, [tokens]) if name == "fp8_static" else round_weights(
                    model, tokens
                )
                model.save_pretrained(tmp_path / "saved")
            CompressedTensors().export(model, tmp_path / f"{source}.out")
        files.append((tmp_path / f"{source}.out/model.safetensors").read_bytes())
    assert files[0] == files[1] and b"experts.2.w2.weight_scale" in files[0]

    other = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert not fq.prepare(
        copy.deepcopy(other), {"*q_proj": "int3", "*q_proj.input": "int8 token"}
    ).has_saved_scales
    other.model.norm.weight.data[0] = 3
    with pytest.warns(UserWarning):
        assert not fq.prepare(other, name, CompressedTensors()).has_saved_scales
    with pytest.raises(ValueError, match="nowhere has no tokenizer"):
        fq.prepare(tiny("llama"), "w8a16", CompressedTensors(tmp_path / "nowhere"))
