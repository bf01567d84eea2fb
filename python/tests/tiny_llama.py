"""A small Llama with random weights, and a tokenizer that is trained on this project's manual."""

import copy
from pathlib import Path

import fakequant_torch as fq
import gguf
import torch
from fakequant_torch.deploy._gguf.vocabulary import LLAMA_3_WORDS
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEXT = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8") * 2
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }} é</s>{% endfor %}"


def tokenizer(splitter):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitter != "llama-bpe")
    before = {
        "gpt-2": [],
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "llama-bpe": [pre_tokenizers.Split(Regex(LLAMA_3_WORDS), "isolated")],
        "unknown": [pre_tokenizers.Punctuation()],
    }[splitter]
    result = Tokenizer(models.BPE())
    result.pre_tokenizer = pre_tokenizers.Sequence([*before, as_bytes])
    result.decoder = decoders.ByteLevel()
    settings = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": as_bytes.alphabet()}
    result.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=600, show_progress=False, **settings)
    )
    if splitter == "llama-bpe":
        result.model.ignore_merges = True
        result.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return result


def save(folder, splitter="smollm", **settings):
    """The weights are large enough that attention depends on the order of a head's rows."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 608,
        "hidden_size": 256,
        "intermediate_size": 288,
        "num_hidden_layers": 2,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    usual = {
        "tie_word_embeddings": True,
        "initializer_range": 0.08,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    LlamaForCausalLM(LlamaConfig(**{**sizes, **heads, **usual, **settings})).save_pretrained(folder)
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer(splitter), **special).save_pretrained(folder)
    return str(folder)


def load(folder, **settings):
    return LlamaForCausalLM.from_pretrained(folder, **settings)


def types_in(path):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def differences(model, path):
    """How many of the file's weights, as `gguf` decodes them, differ from those of the forward."""
    plain, count = copy.deepcopy(model), 0
    fq.unprepare(plain, quantized=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, weight in plain.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2)
        count += int((values.reshape(weight.shape).to(weight) != weight).sum())
    return count


def train(model, steps=2):
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, foreach=False)
    for _ in range(steps):
        tokens = torch.randint(600, (1, 16)).to(model.device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
