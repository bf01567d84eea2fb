"""What a user gets with no setting at all must not be a trap."""

import copy
from functools import partial

import fakequant_torch as fq
import pytest
import tiny_llama
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainingArguments

assert_same = partial(assert_close, rtol=0, atol=0)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def sqnr(x, y):
    return 10 * (x.square().sum() / (x - y).square().sum()).log10()


@pytest.mark.parametrize("scheme", ["bitnet", "int4 group:32 half_range", "gguf:q4_0", "mxfp4"])
def test_every_weight_gets_its_gradient_under_fitted_scales(scheme):
    layer = nn.Embedding.from_pretrained(normal(16, 256), freeze=False)
    fq.prepare(layer, {"*": scheme})
    layer(torch.arange(16)).sum().backward()
    assert (layer.weight.grad == 1).all()


@pytest.mark.parametrize(
    "scheme", ["int8 channel", "int4 group:32", "int2 channel", "uint3 group:64", "e4m3fn", "nf4"]
)
def test_lsq_starts_no_worse_than_the_plain_fit(scheme):
    x = normal(64, 256)
    assert sqnr(x, fq.LsqQuantizer(scheme, x)(x)) > sqnr(x, fq.DynamicQuantizer(scheme)(x)) - 0.01


def test_the_papers_start_has_a_name():
    x = normal(64, 256)
    step = fq.LsqQuantizer("int8", x, start="paper").scale
    assert step.item() == pytest.approx(2 * x.abs().mean().item() / 127**0.5)


def fitted(rule, first, target, rate):
    layer = nn.Embedding.from_pretrained(first.clone(), freeze=False)
    fq.prepare(layer, {"*": rule})
    optimizer = torch.optim.Adam(layer.parameters(), rate)
    for _ in range(200):
        error = layer(torch.arange(len(target))) - target
        optimizer.zero_grad()
        error.square().sum().backward()
        optimizer.step()
    return layer, error.norm() / target.norm()


@pytest.mark.parametrize("size", [0.002, 0.5])
@pytest.mark.parametrize(
    "rule",
    [
        ("int4 channel", "tqt"),
        ("int4", "pact"),
        ("uint4 channel", "dsq"),
        ("int2 channel", "pareto"),
        ("uint4 channel", "lsq"),
        ("gguf:q4_0", "lsq"),
    ],
    ids=str,
)
def test_a_weight_of_zeros_learns_and_its_state_loads_anywhere(rule, size):
    target, rows = normal(16, 256) * size, torch.arange(16)
    layer, error = fitted(rule, torch.zeros_like(target), target, size / 20)
    other, least = fitted(rule, target, target, size / 20)
    assert error < 1.5 * least

    states = [copy.deepcopy(each.state_dict()) for each in (layer, other)]
    outputs = [each.eval()(rows) for each in (layer, other)]
    scheme, qparams = layer.weight_quantizer.deployed(layer.weight)
    assert_same(fq.fake_quant(layer.weight, scheme, *qparams), outputs[0])
    layer.load_state_dict(states[1])
    other.load_state_dict(states[0])
    assert_same([other(rows), layer(rows)], outputs)


def test_following_compiles():
    layer = fq.TqtQuantizer("int8 channel", torch.zeros(4, 32))
    wanted = copy.deepcopy(layer)(x := normal(4, 32))
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), wanted)
    assert sqnr(x, wanted) > 35


QUANTIZERS = [fq.FakeQuantize, fq.DynamicQuantizer, fq.LsqQuantizer, fq.PactQuantizer]


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_mask_still_masks(kind):
    mask = torch.full((8, 8), -torch.inf).triu(1)
    assert_same(kind("uint8", mask)(mask), mask)
    scores = normal(8, 8) + mask
    assert (kind("uint8", scores)(scores).softmax(-1).triu(1) == 0).all()


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_loss_scaler_skips_the_step_of_an_overflow(kind):
    model = nn.Sequential(nn.Linear(4, 4), kind("int8", normal(2, 4)), nn.Linear(4, 1))
    nn.init.ones_(model[0].weight)
    before, scaler = copy.deepcopy(model[2].weight), torch.amp.GradScaler("cpu", init_scale=2)
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.full((2, 4), 30000.0)).float().mean()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 1))
    assert_same(model[2].weight, before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", [None, (0, 1, 2, 3), (2, 0, 3, 1)], ids=str)
def test_checkpointed_forwards_have_their_own_ranges(reentrant, order):
    def gradients(call):
        torch.manual_seed(0)
        shared = fq.FakeQuantize("int4", normal(4, 8), decay=0.5)
        model = nn.Sequential(nn.Linear(8, 8), shared, nn.Linear(8, 8), shared, nn.Linear(8, 8))
        inputs = [(normal(4, 8) * size).requires_grad_() for size in (3, 9, 3, 0.5)]
        losses = [call(model, x).square().sum() for x in inputs]
        for loss in [sum(losses)] if order is None else [losses[i] for i in order]:
            loss.backward()
        return [each.grad for each in (*inputs, *model.parameters())], shared.ends

    wanted = gradients(lambda model, x: model(x))
    assert_close(gradients(partial(checkpoint, use_reentrant=reentrant)), wanted)


def test_a_forward_that_is_too_old_to_repeat_is_refused():
    layer, x = fq.FakeQuantize("int4", normal(4)), normal(4).requires_grad_()
    first = checkpoint(lambda y: layer(y).square(), x, use_reentrant=False)
    for _ in range(70):
        layer(x)
    with pytest.raises(RuntimeError, match="only its last 64 forwards"):
        first.sum().backward()


def test_the_trainer_decays_weights_and_no_scales(tmp_path):
    model = tiny_llama.load(tiny_llama.save(tmp_path, hidden_size=64, intermediate_size=96))
    fq.prepare(model, {"*_proj": ("int4 channel", "lsq")})
    settings = TrainingArguments(tmp_path, weight_decay=0.1, use_cpu=True, report_to=[])
    groups = Trainer(model, settings).create_optimizer().param_groups
    decay = {id(each): group["weight_decay"] for group in groups for each in group["params"]}
    layer = model.model.layers[0].mlp.up_proj
    assert (decay[id(layer.weight)], decay[id(layer.weight_quantizer.scale)]) == (0.1, 0)
