"""The file of rules, on the same cases as the C++ reader."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import fakequant_torch as fq
import pytest
import torch
from torch import nn

DATA = Path(__file__).parents[2] / "tests/io/data"
CASES = json.loads((DATA / "rules_cases.json").read_text(encoding="utf-8"))


def model_of(names):
    model = nn.Module()
    for name in names:
        *parents, last = name.split(".")[:-1]
        owner = model
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = getattr(owner, parent)
        owner.add_module(last, nn.Linear(32, 4))
    return model


def prepare_with(tmp_path, text, **options):
    (tmp_path / "rules.json").write_text(text, encoding="utf-8")
    return fq.prepare(model_of(["up.weight"]), tmp_path / "rules.json", **options)


def test_each_layer_gets_the_quantizer_that_it_gets_in_cpp():
    model = model_of(name for name, *_ in CASES["layers"])
    fq.prepare(model, str(DATA / "rules.json"), default="int8")
    for name, scheme, method, start in CASES["layers"]:
        layer = model.get_submodule(name.removesuffix(".weight"))
        if method == "float":
            assert not hasattr(layer, "weight_quantizer")
            continue
        quantizer, weight = layer.weight_quantizer, layer.weight
        assert quantizer.scheme == fq.parse_scheme(scheme)
        if method == "dynamic":
            assert type(quantizer) is fq.DynamicQuantizer
        elif method == "moving_average(0.5)":
            assert quantizer.decay == 0.5
        elif (method, start) == ("lsq", "min_max"):
            assert torch.equal(quantizer.scale, weight.abs().amax(1, keepdim=True) / 7)
        else:
            assert (method, start) == ("dsq(0.25)", "percentile(90)")
            assert quantizer.alpha == 0.25
            assert (weight.abs() <= quantizer.upper).sum() in range(113, 118)  # 90% of 128


def test_the_patterns_that_cpp_is_tested_on_are_those_of_fnmatch():
    assert [[p, name, fnmatchcase(name, p)] for p, name, _ in CASES["patterns"]] == CASES[
        "patterns"
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *CASES["refused"],
        pytest.param("[" * 100_000, "got a list", id="deep"),
        pytest.param('{"rules": []}'.ljust(2**20 + 1), "over the limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match="rules.json: ") as error:
        prepare_with(tmp_path, text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("rule", "default", "message"),
    [
        ({"match": "up"}, None, "'up' matches no layer; the first are up.weight"),
        ({"match": "u?"}, None, r"Did you mean 'u\?.weight'"),
        ({"match": "*", "method": "lsq"}, None, r"up, by the rule '\*': the layer has no scheme"),
        ({"match": "*", "start": "mse"}, "int8", "'dynamic' learns nothing"),
    ],
)
def test_a_rule_that_does_not_fit_the_model_is_named(tmp_path, rule, default, message):
    with pytest.raises(ValueError, match=message):
        prepare_with(tmp_path, json.dumps({"rules": [rule]}), default=default)
