"""Random sequences of what users do, on tiny models of many architectures.

After each step the model still quantizes what it did. At the end, the export is the model, or it is
refused and changes nothing. $FAKEQUANT_SEQUENCES sets how many each architecture gets.
"""

import copy
import io
import os
import random
from functools import partial

import fakequant_torch as fq
import onnxruntime
import peft
import pytest
import torch
import transformers as hf
from fakequant_torch.deploy.compressed_tensors import CompressedTensors
from fakequant_torch.deploy.onnxruntime import OnnxRuntime
from fakequant_torch.nn._layers import quantized_layers
from torch.testing import assert_close

assert_same = partial(assert_close, rtol=0, atol=0)
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
DECODER = {
    **SIZES,
    "intermediate_size": 64,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": 0,
}
EXPERTS = {**DECODER, "num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2}
CAUSAL = hf.AutoModelForCausalLM
FAMILIES = {
    "llama": (CAUSAL, {**DECODER, "tie_word_embeddings": True}),
    "qwen2": (CAUSAL, DECODER),
    "gemma2": (CAUSAL, DECODER),
    "phi3": (CAUSAL, DECODER),
    "gpt2": (CAUSAL, SIZES),
    "gpt_neox": (CAUSAL, {**SIZES, "intermediate_size": 64}),
    "falcon": (CAUSAL, SIZES),
    "mixtral": (CAUSAL, EXPERTS),
    "qwen3_moe": (CAUSAL, {**EXPERTS, "moe_intermediate_size": 32}),
    "bert": (hf.AutoModelForMaskedLM, {**SIZES, "intermediate_size": 64}),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 96},
    ),
    "vit": (
        hf.AutoModelForImageClassification,
        {**SIZES, "intermediate_size": 64, "image_size": 8, "patch_size": 4},
    ),
}
RULES = [
    "int4 group:16",
    "uint8 channel",
    ("int4 group:32", "lsq"),
    ("int8 channel", fq.FixedQuantizer),
]


class Story:
    def __init__(self, family, dice, folder):
        self.dice, self.folder, (self.auto, sizes) = dice, folder, FAMILIES[family]
        self.model = self.auto.from_config(hf.AutoConfig.for_model(family, **sizes)).eval()
        tokens = torch.randint(1, 64, (2, 6))
        self.inputs = (
            {"pixel_values": torch.randn(2, 3, 8, 8)} if family == "vit" else {"input_ids": tokens}
        )
        if family == "t5":
            self.inputs["decoder_input_ids"] = tokens
        inner = [
            name
            for name, part in self.model.named_modules()
            if isinstance(part, torch.nn.Linear) and ".0." in name
        ]
        self.rules = dict.fromkeys(
            inner if inner and dice.random() < 0.7 else ["*"], dice.choice(RULES)
        )
        self.recompute = dice.random() < 0.3
        self.prepare(self.model)

    def prepare(self, model):
        fq.prepare(model, self.rules, recompute=self.recompute)
        return model

    def output(self, model=None):
        return (model or self.model)(**self.inputs).logits

    def train(self, model=None):
        model = model or self.model
        self.output(model).float().square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
        model.zero_grad()

    def replace(self, model):
        assert_same(self.output(model), self.output())
        self.model = model

    def save(self):
        self.model.save_pretrained(self.folder / "saved")
        loaded = self.auto.from_pretrained(self.folder / "saved")
        assert_same(
            loaded.state_dict(), {key: self.model.state_dict()[key] for key in loaded.state_dict()}
        )
        self.prepare(loaded).load_state_dict(self.model.state_dict())
        self.replace(loaded)

    def copy(self):
        self.replace(copy.deepcopy(self.model))

    def pickle(self):
        torch.save(self.model, file := io.BytesIO())
        self.replace(torch.load(io.BytesIO(file.getvalue()), weights_only=False))

    def cast(self):
        buffers = {name: each.clone() for name, each in self.model.named_buffers()}
        self.model.bfloat16().float()
        for name, each in self.model.named_buffers():  # no checkpoint holds a narrowed one
            each.copy_(buffers[name])

    def resize(self):
        if "input_ids" in self.inputs:
            self.model.resize_token_embeddings(self.dice.choice([64, 128]), mean_resizing=False)

    def merge(self):
        names = [
            each.path
            for each in quantized_layers(self.model)
            if ".0." in each.path and type(each.module).__name__ in ("Linear", "Conv1D")
        ]
        if names:
            adapted = peft.get_peft_model(self.model, peft.LoraConfig(r=2, target_modules=names))
            fq.prepare_adapters(adapted)
            self.train(adapted.eval())
            wanted = self.output(adapted)
            self.model = adapted.merge_and_unload()
            assert_same(self.output(), wanted)
            self.model.requires_grad_()

    def export(self):
        state, wanted, path = (
            copy.deepcopy(self.model.state_dict()),
            self.output(),
            self.folder / "out",
        )
        packs = self.dice.random() < 0.7
        target = CompressedTensors() if packs else OnnxRuntime(**self.inputs)
        try:
            target.export(self.model, path)
        except ValueError as error:
            assert "cannot hold this model" in str(error) and not path.exists()
            print(error)
        else:
            if packs:
                assert_close(self.output(self.auto.from_pretrained(path)), wanted)
            else:
                given = {name: each.numpy() for name, each in self.inputs.items()}
                (logits,) = onnxruntime.InferenceSession(path).run(["logits"], given)
                assert_close(torch.tensor(logits), wanted, rtol=1e-4, atol=1e-4)
        assert_same(self.model.state_dict(), state)


@pytest.mark.parametrize("number", range(int(os.environ.get("FAKEQUANT_SEQUENCES", "2"))))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sequence_loses_nothing(family, number, tmp_path):
    story = Story(family, random.Random(f"{family} {number}"), tmp_path)
    quantized = [layer.key for layer in quantized_layers(story.model)]
    for step in story.dice.sample(
        ["train", "save", "copy", "pickle", "cast", "resize", "merge"], 5
    ):
        print(step)
        getattr(story, step)()
        assert [layer.key for layer in quantized_layers(story.model)] == quantized
        baked = copy.deepcopy(story.model)
        fq.unprepare(baked, quantized=True)
        assert_close(story.output(baked), story.output())
    story.export()
