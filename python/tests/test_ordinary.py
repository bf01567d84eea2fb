"""A prepared model does all that the float one does, and its forward always quantizes."""

import copy
import io
import threading
import weakref
from functools import partial

import fakequant_torch as fq
import pytest
import tiny_llama
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from fakequant_torch.calibration import round_weights
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

assert_same = partial(assert_close, rtol=0, atol=0)
TOKENS = torch.arange(12).reshape(2, 6) * 7
LEARNED = {"*.embed_tokens": ("int8 channel", "lsq"), "*_proj": ("int4 group:32", "lsq")}
ROWS = fq.parse_scheme("int3 channel")


class Calls(TorchDispatchMode):
    """Counts the ops whose names have this text, and keeps their first results weakly."""

    def __init__(self, text="fakequant"):
        super().__init__()
        self.text, self.results = text, []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **(keywords or {}))
        if self.text in str(op):
            first = result[0] if isinstance(result, tuple) else result
            self.results.append(weakref.ref(first.untyped_storage()))
        return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), hidden_size=64, intermediate_size=96)


def llama(folder, rules=LEARNED, **settings):
    model = tiny_llama.load(folder)
    fq.prepare(model, rules, **settings)
    return model


def test_parameters_keep_their_names_and_saving_gives_the_float_weights(folder, tmp_path):
    model, plain = tiny_llama.train(llama(folder)), tiny_llama.load(folder)
    names = [name for name, _ in model.named_parameters() if "_quantizer." not in name]
    assert names == [name for name, _ in plain.named_parameters()]
    model.save_pretrained(tmp_path)
    loaded = tiny_llama.load(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    fq.unprepare(model)
    assert_same(loaded.state_dict(), model.state_dict())
    assert [type(part) for part in model.modules()] == [type(part) for part in plain.modules()]


def test_copies_and_pickles_quantize_on_their_own(folder):
    model, file = llama(folder), io.BytesIO()
    wanted = model(TOKENS).logits
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(model.lm_head.weight)
    assert not model(TOKENS).logits.any()
    for each in copies:
        assert_same(each(TOKENS).logits, wanted)
        fq.unprepare(each, quantized=True)
        assert_same(each(TOKENS).logits, wanted)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [640, 320])
def test_resizing_keeps_the_quantizers_and_what_they_have_learned(tmp_path, tied, size):
    folder = tiny_llama.save(tmp_path, hidden_size=64, tie_word_embeddings=tied)
    model = tiny_llama.train(llama(folder, {"*": ("int4 channel", "lsq")}))
    before = model(TOKENS).logits.detach()
    model.resize_token_embeddings(size)
    after = model(TOKENS).logits
    assert after.shape[-1] == size
    assert_close(after[..., :320], before[..., :320])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    after.sum().backward()
    assert model.lm_head.weight_quantizer.scale.grad.shape == (size, 1)


def test_a_rounded_state_loads_whole(folder):
    rules = {"*.embed_tokens": "gguf:q8_0", "*_proj": "gguf:q4_0"}
    model, fresh = llama(folder, rules), llama(folder, rules)
    round_weights(model, torch.randint(600, (4, 32)))
    fresh.load_state_dict(model.state_dict())
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same(fresh(TOKENS).logits, model(TOKENS).logits)


def test_a_refused_state_changes_nothing(folder):
    other = tiny_llama.train(llama(folder, {"*1.mlp.up_proj": ("int3 group:32", "lsq"), **LEARNED}))
    model = llama(folder)
    with pytest.raises(RuntimeError, match="layers.1.mlp.up_proj.*another scheme"):
        nn.Sequential(model).load_state_dict(nn.Sequential(other).state_dict())
    assert_same(model.state_dict(), llama(folder).state_dict())


def test_a_released_state_of_tied_weights_loads():
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4, bias=False))
    model[1].weight = model[0].weight
    fq.prepare(model, {"*": ("int4", "lsq")})
    own = {
        "original": torch.ones(4, 8),
        "0.scale": torch.full_like(model[0].weight_quantizer.scale, 3),
    }
    own["0._extra_state"] = model[0].weight_quantizer.get_extra_state()
    model.load_state_dict({f"{i}.parametrizations.weight.{k}": own[k] for i in "01" for k in own})
    assert (model[1].weight == 1).all() and model[1].weight_quantizer.scale.item() == 3


def by_rows(weight):
    return fq.dynamic_fake_quant(weight, ROWS)


def each_output(weight):
    """Of a transposed convolution of two groups."""
    halves = weight.chunk(2)
    return torch.cat([torch.stack([by_rows(w[None])[0] for w in h.unbind(1)], 1) for h in halves])


@pytest.mark.parametrize(
    ("make", "shape", "quantize"),
    [
        (partial(Conv1D, 5, 8), (3, 8), lambda weight: by_rows(weight.T).T),
        (partial(nn.ConvTranspose2d, 4, 6, 3, groups=2), (1, 4, 5, 5), each_output),
        (partial(nn.TransformerEncoderLayer, 8, 2, 16, 0, batch_first=True), (2, 3, 8), by_rows),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_each_kind_of_layer_is_quantized_along_its_inputs(make, shape, quantize, training):
    model, x = make().train(training), torch.randn(shape)
    wanted = copy.deepcopy(model)
    for weight in (each for each in wanted.parameters() if each.dim() > 1):
        weight.data = quantize(weight.detach()).contiguous()
    assert str(fq.prepare(model, {"*": ROWS})).splitlines()[-1].startswith("100.0%")
    with torch.set_grad_enabled(training):
        assert_close(model(x), wanted(x))
        assert_close(model.forward(x), wanted(x))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_experts_are_quantized_once_in_a_forward(family):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    counts.update(num_local_experts=4, num_experts=4, num_experts_per_tok=2, vocab_size=96)
    config = transformers.AutoConfig.for_model(family, **sizes, **counts)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    wanted = copy.deepcopy(model)
    for weight in wanted.parameters():
        if weight.dim() == 3:
            turn = (lambda w: w.T) if family == "gpt_oss" else (lambda w: w)
            weight.data = torch.stack([turn(by_rows(turn(w))) for w in weight.detach()])
    report = fq.prepare(model, {"*.experts": ROWS})
    assert len(report) == sum(each.dim() > 1 for each in model.parameters())
    with Calls() as calls:
        logits = model(TOKENS).logits
    assert len(calls.results) == 2
    assert_close(logits, wanted(TOKENS).logits)


def test_a_weight_of_an_unknown_kind_is_reported_or_refused():
    model = nn.ModuleDict({"rnn": nn.LSTM(8, 8), "out": nn.Linear(8, 64)})
    with pytest.raises(ValueError, match="'rnn' matches only.*rnn.weight_ih_l0 of a LSTM"):
        fq.prepare(model, {"rnn": "int8", "out": "int8"})
    report = fq.prepare(model, {"*": "int8"})
    assert "LSTM is unknown" in report["rnn.weight_hh_l0"].note and "\n50.0% of" in str(report)


def test_generating_quantizes_each_weight_once_and_never_serves_a_stale_one(folder):
    model = llama(folder)
    generate = partial(model.generate, TOKENS, max_new_tokens=5, do_sample=False)
    for _ in range(2):
        with Calls() as calls:
            got = generate()
        baked = copy.deepcopy(model)
        fq.unprepare(baked, quantized=True)
        assert len(calls.results) == 15
        assert torch.equal(got, baked.generate(TOKENS, max_new_tokens=5, do_sample=False))
        model.lm_head.weight.data.normal_()
    with torch.no_grad(), fq.cache_weights():
        model(TOKENS)
        model.lm_head.weight.zero_()
        assert not model(TOKENS).logits.any()


class Reader(nn.Module):
    """It reads its child's weight itself, in a function that the backward runs again."""

    def __init__(self, pause=lambda: None):
        super().__init__()
        self.layer, self.pause = nn.Linear(8, 8), pause

    def forward(self, x):
        self.pause()
        return checkpoint(lambda x: linear(x, self.layer.weight), x, use_reentrant=False)


def test_any_read_within_a_forward_is_quantized_and_no_other():
    seen = []

    def look():
        thread = threading.Thread(target=lambda: seen.append(model.layer.weight))
        thread.start()
        thread.join()

    model, x = Reader(look), torch.eye(8, requires_grad=True)
    add_hook_to_module(model, ModelHook())
    fq.prepare(model, {"layer": ROWS})
    wanted = by_rows(model.layer.weight.detach())
    model(x).backward(torch.eye(8))
    assert torch.equal(x.grad, wanted) and seen[0] is model.layer.weight
    remove_hook_from_module(model)
    assert torch.equal(model(x), wanted.T)
    with pytest.raises(RuntimeError):
        model(torch.ones(3))
    assert isinstance(model.layer.weight, nn.Parameter)


@pytest.mark.parametrize("scheme", ["int4 group:32", "nvfp4 stochastic", ("uint4 channel", "lsq")])
@pytest.mark.parametrize("autocast", [False, True])
def test_recomputing_keeps_no_weight_and_repeats_no_product(folder, scheme, autocast):
    def step(recompute):
        model = llama(folder, {"*_proj": scheme}, recompute=recompute)
        torch.manual_seed(1)
        with Calls("aten.mm") as products:
            with torch.autocast("cpu", enabled=autocast), Calls() as calls:
                loss = model(TOKENS, labels=TOKENS).loss
            kept = sum(result() is not None for result in calls.results)
            loss.backward()
        return kept, len(products.results), [each.grad for each in model.parameters()]

    usual, lean = step(False), step(True)
    assert lean[0] == 0 and usual[0] == (0 if autocast else 14)
    assert_same(lean[1:], usual[1:])


@pytest.mark.parametrize("recompute", [False, True])
def test_blocks_that_are_compiled_one_by_one_are_traced_once(recompute):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    blocks = (nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)) for _ in range(10))
    model, x, graphs = nn.Sequential(*blocks), torch.randn(2, 32, requires_grad=True), []
    fq.prepare(model, {"*": "gguf:q4_0"}, recompute=recompute)
    wanted = model(x)
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), wanted)
    torch.compiler.reset()
    for i, block in enumerate(model):
        model[i] = torch.compile(block, fullgraph=True, backend=backend)
    assert_same(model(x), wanted)
    assert len(graphs) == 1


def test_a_fused_optimizer_empties_the_cache():
    model, x = nn.Linear(8, 8), torch.eye(8)
    fq.prepare(model, {"*": ROWS})
    model(x).square().sum().backward()
    with torch.no_grad():
        with fq.cache_weights():
            model(x)
            torch.optim.AdamW(model.parameters(), 1, fused=True).step()
            got = model(x)
        assert_same(got, model(x))


def test_what_would_turn_quantizing_off_or_fail_later_is_refused():
    model = nn.Linear(8, 8)
    fq.prepare(model, {"*": ROWS})
    with pytest.raises(ValueError, match="a parametrization has taken the place"):
        nn.utils.parametrizations.weight_norm(model)(torch.eye(8))
    for other, message in ((nn.LazyLinear(8), "is lazy"), (nn.Linear(8, 8).double(), "float64")):
        with pytest.raises(ValueError, match=message):
            fq.prepare(other, {"*": ROWS})
