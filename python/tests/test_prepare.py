"""Rules by layer name."""

import copy

import fakequant_torch as fq
import pytest
import torch
from fakequant_torch.deploy.gguf import Gguf
from torch import nn


def tied_model():
    model = nn.Sequential()
    model.embed = nn.Embedding(10, 96)
    model.up = nn.Linear(96, 256)
    model.down = nn.Linear(256, 96)
    model.head = nn.Linear(96, 10, bias=False)
    model.head.weight = model.embed.weight
    return model


def test_the_first_rule_counts_and_the_report_tells_each_layer():
    model = tied_model()
    weight = model.down.weight
    report = fq.prepare(model, {"head": "gguf:q8_0", "*": "gguf:q4_k"})
    assert str(report).splitlines() == [
        "embed   8.50 bits  Q8_0",
        "head    8.50 bits  Q8_0 (tied to embed)",
        "up      5.50 bits  Q5_0 (256 does not divide rows of 96)",
        "down    4.50 bits  Q4_K",
        "100.0% of these 50,112 weights are quantized, which leaves 5.07 bits for each.",
    ]
    x, quantized = torch.randn(3, 256), fq.dynamic_fake_quant(weight, report["down"].scheme)
    assert torch.equal(model.down(x), nn.functional.linear(x, quantized, model.down.bias))
    assert (
        str(fq.prepare(tied_model(), {"up": None})).count("32.00 bits  float (no rule matches)")
        == 2
    )


def test_a_pattern_matches_the_name_of_a_layer_or_of_its_weight():
    by_layer = fq.prepare(tied_model(), {"head": "int8", "u?": "int4"})
    assert fq.prepare(tied_model(), {"head.weight": "int8", "u?.weight": "int4"}) == by_layer
    report = fq.prepare(tied_model(), {"up.weight": None, "*.weight": "int8"})
    assert report["up"].scheme is None and report["down"].scheme == fq.parse_scheme("int8")


def test_tied_weights_stay_tied_through_training_and_copying():
    model = tied_model()
    fq.prepare(model, {"embed": ("int4 channel", fq.LsqQuantizer)})
    assert len(list(model.parameters())) == len(list(tied_model().parameters())) + 1
    before = model.head.weight.detach().clone()
    for each in (copy.deepcopy(model), model):
        each(torch.arange(10)).square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
        assert each.head.weight is each.embed.weight
        assert each.head.weight_quantizer is each.embed.weight_quantizer
        assert not torch.equal(each.head.weight, before)


@pytest.mark.parametrize(
    ("wanted", "length", "used"),
    [
        ("gguf:q2_k", 96, "gguf:q4_0"),
        ("gguf:q3_k", 96, "gguf:q4_0"),
        ("gguf:tq2_0", 96, "gguf:q4_0"),
        ("gguf:iq4_xs", 96, "gguf:iq4_nl"),
        ("gguf:q5_k floor", 96, "gguf:q5_1 floor"),
        ("gguf:q6_k", 96, "gguf:q8_0"),
        ("gguf:q6_k", 48, None),
        ("compressed_tensors:int4", 576, "compressed_tensors:int4 group:64"),
        ("int4 group:128", 24, None),
        ("mxint8", 48, None),
    ],
)
def test_rows_that_a_block_does_not_divide_get_no_fewer_bits(wanted, length, used):
    scheme, bits, _ = fq.prepare(nn.Sequential(nn.Linear(length, 2)), {"0": wanted})["0"]
    assert scheme == (used and fq.parse_scheme(used))
    assert bits >= fq.bits_per_weight(fq.parse_scheme(wanted), (2, 256))


def test_a_16_bit_forward_is_the_decoded_value_narrowed_once():
    model = nn.Sequential(nn.Linear(64, 8, bias=False))
    decoded = fq.dynamic_fake_quant(model[0].weight, fq.parse_scheme("gguf:q4_1"))
    fq.prepare(model, {"0": "gguf:q4_1"})
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(torch.eye(64)).T, decoded.bfloat16())


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"up": "int4", "dwon": "int4"}, "'dwon' matches no layer"),
        ({"up": "int4", "down": "q4_0"}, "down, by the rule 'down'.*nearest are gguf:q4_0"),
        ({"up": "int4", "down": ("gguf:q4_0", fq.PactQuantizer)}, "negative or zero"),
        ({"*p": "int4", "up": "int8"}, "'up' never counts.*'.p' does up"),
        ({"head": "int8", "embed": None}, "'embed' never counts"),
        ({"up": "int4 per_channel(2)"}, "names an axis"),
        ({"up": "int4", "down": fq.LsqQuantizer}, "down, by the rule 'down': a rule must be like"),
        ({"up": fq.qint4}, "a rule must be like"),
        ({"up": (fq.LsqQuantizer, "int4")}, "a rule must be like"),
        ({"up": ("int4",)}, "a rule must be like"),
        ({"up": ("int4", "msa")}, "msa"),
        ("int4", "must be a dict such as"),
        (fq.Scheme(fq.qint4), "must be a dict such as"),
    ],
)
def test_a_bad_rule_leaves_the_model_as_it_was(rules, message):
    model = tied_model()
    with pytest.raises(ValueError, match=message):
        fq.prepare(model, rules)
    assert model.state_dict().keys() == tied_model().state_dict().keys()


def test_a_second_call_is_refused():
    model = tied_model()
    fq.prepare(model, {"up": "int4"})
    with pytest.raises(ValueError, match="up has a quantizer already"):
        fq.prepare(model, {"down": "int4"})


def test_a_pair_may_name_its_method():
    model = tied_model()
    rules = {"up": ("int4", "lsq"), "down": ("int8", "moving_average(0.5)"), "*": ("int4", "float")}
    assert fq.prepare(model, rules)["head"].scheme is None
    assert type(model.up.weight_quantizer) is fq.LsqQuantizer
    assert model.down.weight_quantizer.decay == 0.5


@pytest.mark.parametrize("target", ["gguf", Gguf])
def test_a_target_must_be_an_object(target):
    with pytest.raises(ValueError, match=r"such as .*Gguf\(\)"):
        fq.prepare(tied_model(), {"up": "gguf:q4_0"}, target)


@pytest.mark.parametrize(
    "method", ["dynamic", "moving_average", "lsq", "tqt", "pact", "dsq", "pareto"]
)
def test_every_method_works_by_its_name(method):
    model = nn.Linear(32, 4, bias=False)
    fq.prepare(model, {"weight": ("int2", method)})
    assert 2 <= model(torch.eye(32)).unique().numel() <= 4


@pytest.mark.parametrize("kind", [fq.DynamicQuantizer, fq.FixedQuantizer])
def test_nvfp4_takes_a_weight_of_zeros(kind):
    zeros = torch.zeros(4, 32)
    scheme, qparams = kind("nvfp4", zeros).deployed(zeros)
    assert torch.equal(fq.fake_quant(zeros, scheme, *qparams), zeros)
