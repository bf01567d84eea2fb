"""The tools that people train with: transformers' Trainer, peft, DDP and FSDP2."""

import copy
from functools import partial

import fakequant_torch as fq
import onnxruntime
import peft
import pytest
import tiny_llama
import torch
from fakequant_torch.deploy.compressed_tensors import CompressedTensors
from fakequant_torch.deploy.gguf import Gguf
from fakequant_torch.deploy.onnxruntime import OnnxRuntime
from test_sequences import EXPERTS
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

assert_same = partial(assert_close, rtol=0, atol=0)
TOKENS = torch.randint(600, (8, 12), generator=torch.Generator().manual_seed(0))
PLAIN = {"*.embed_tokens": "gguf:q8_0", "*_proj": "gguf:q4_0"}
LEARNED = {
    "*.embed_tokens": ("gguf:q8_0", "lsq"),
    "*q_proj": ("gguf:q4_0", "lsq"),
    "*_proj": "gguf:q4_0",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), hidden_size=64, intermediate_size=96)


def llama(folder, rules, **settings):
    model = tiny_llama.load(folder, **settings)
    fq.prepare(model, rules, Gguf())
    return model


def with_lora(model, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", **settings)
    )
    fq.prepare_adapters(model)
    return model


def trained(model, output, resume=None):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
    settings.update(bf16=True, gradient_checkpointing=True, learning_rate=1e-3, report_to=[])
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    Trainer(model, TrainingArguments(output, **settings), train_dataset=rows).train(resume)
    return model


@pytest.mark.parametrize("adapts", [False, True])
def test_the_trainer_saves_resumes_to_the_same_bits_and_exports(folder, tmp_path, adapts):
    def make():
        return with_lora(llama(folder, PLAIN)) if adapts else llama(folder, LEARNED)

    model = trained(make(), tmp_path / "first")
    resumed = trained(make(), tmp_path / "second", str(tmp_path / "first/checkpoint-2"))
    assert_same(resumed.state_dict(), model.state_dict())
    model = model.merge_and_unload() if adapts else model
    Gguf().export(torch.compile(model), tmp_path / "model.gguf")
    assert tiny_llama.differences(model, tmp_path / "model.gguf") == 0
    assert tiny_llama.differences(llama(folder, PLAIN), tmp_path / "model.gguf") > 1000
    OnnxRuntime().export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"input_ids": TOKENS.numpy()})[0].dtype == "float32"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_merged_model_is_exactly_the_trained_one(folder, dtype, family):
    if family == "llama":
        model = with_lora(llama(folder, LEARNED, dtype=dtype))
    else:
        model = GPT2LMHeadModel(GPT2Config(vocab_size=600, n_embd=32, n_layer=1, n_head=2)).to(
            dtype
        )
        fq.prepare(model, {"*.c_*": "int4 group:16"}, recompute=True)
        model = with_lora(model, fan_in_fan_out=True)
    first = model.eval()(TOKENS).logits.detach()
    wanted = copy.deepcopy(tiny_llama.train(model, 8))(TOKENS).logits
    with model.disable_adapter():
        assert_same(model(TOKENS).logits, first)
    assert not torch.equal(wanted, first)
    with pytest.raises(ValueError, match="call merge_and_unload first"):
        Gguf(folder).export(model, "unused.gguf")
    assert_same(model.merge_and_unload()(TOKENS).logits, wanted)


@pytest.mark.parametrize("settings", [{"lora_dropout": 0.1}, {"use_dora": True}])
def test_an_adapter_that_is_no_sum_of_weights_is_refused(folder, settings):
    with pytest.raises(ValueError, match="q_proj: (dropout|the adapter must be plain)"):
        with_lora(llama(folder, PLAIN), **settings)


def losses_of(model, rows):
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []
    for _ in range(3):
        losses.append(model(rows, labels=rows).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def train_rank(rank, folder, out):
    distributed.init_process_group("gloo", f"file://{out}/store", rank=rank, world_size=2)
    rows = TOKENS.chunk(2)[rank]
    losses = [losses_of(nn.parallel.DistributedDataParallel(llama(folder, LEARNED)), rows)]

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    fq.prepare(model, LEARNED, Gguf())
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    model.to_empty(device="cpu")
    source = tiny_llama.load(folder)
    model.model.rotary_emb = source.model.rotary_emb
    options = StateDictOptions(full_state_dict=True, strict=False)
    set_model_state_dict(model, source.state_dict(), options=options)
    with pytest.raises(ValueError, match="call start_quantizers"):
        Gguf().export(model, out / "early.gguf")
    fq.start_quantizers(model)
    Gguf().export(model, out / "first.gguf")
    losses.append(losses_of(model, rows))
    with pytest.raises((FileNotFoundError, RuntimeError), match="there is no folder"):
        Gguf().export(model, out / "missing/model.gguf")
    with pytest.raises(ValueError, match="not tied"):
        CompressedTensors().export(model, out / "packed")
    torch.save(torch.stack(losses), out / f"{rank}.pt")
    distributed.destroy_process_group()


def test_ddp_and_fsdp_have_the_losses_of_one_process_and_export(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_rank, (folder, tmp_path), nprocs=2)
    model = llama(folder, LEARNED)
    assert tiny_llama.differences(model, tmp_path / "first.gguf") == 0
    mean = sum(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)) / 2
    assert_close(mean, losses_of(model, TOKENS).expand(2, -1), rtol=1e-5, atol=0)


def test_a_model_from_the_meta_device_starts_from_a_whole_state(folder):
    model, source = tiny_llama.load(folder).to("meta"), tiny_llama.train(llama(folder, LEARNED))
    model.tie_weights()
    fq.prepare(model, LEARNED)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = source.model.rotary_emb
    with pytest.raises(ValueError, match="prepared on the meta device"):
        model(TOKENS)
    with pytest.raises(RuntimeError, match="saved before start_quantizers"):
        source.load_state_dict(model.state_dict())
    model.load_state_dict(source.state_dict())
    assert_same(model(TOKENS).logits, source(TOKENS).logits)


def test_an_adapter_is_never_left_beside_a_quantized_weight(folder, tmp_path):
    model = with_lora(llama(folder, PLAIN))
    for call in (
        partial(OnnxRuntime().export, path=tmp_path / "out"),
        partial(fq.unprepare, quantized=True),
    ):
        with pytest.raises(ValueError, match="call merge_and_unload first"):
            call(model)
    tied = peft.get_peft_model(llama(folder, PLAIN), peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(ValueError, match="lm_head: its weight is tied"):
        fq.prepare_adapters(tied)


def test_the_trainer_resumes_experts_and_their_scales(tmp_path):
    def make():
        torch.manual_seed(0)
        config = AutoConfig.for_model("mixtral", **{**EXPERTS, "vocab_size": 600})
        model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        fq.prepare(model, {"*.experts": ("gguf:q4_0", "lsq")})
        return model

    model = trained(make(), tmp_path / "first")
    resumed = trained(make(), tmp_path / "second", str(tmp_path / "first/checkpoint-2"))
    assert_same(resumed.state_dict(), model.state_dict())
