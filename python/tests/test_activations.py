"""Rules for activations, their calibration, and the switches."""

import copy
import io
import json
from functools import partial

import fakequant_torch as fq
import peft
import pytest
import torch
import transformers
from test_ordinary import Calls
from test_sequences import DECODER, EXPERTS
from torch import distributed, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

assert_same = partial(assert_close, rtol=0, atol=0)
TOKENS = torch.arange(24).view(2, 12) * 3
METHODS = (
    "dynamic min_max abs_max moving_average(0.5) sliding_window(2) fixed_range(-1,2) "
    "percentile(99) mse entropy lsq lsq(0.1) tqt pact dsq(0.3)"
).split()


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.act, self.c = (
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            nn.ReLU(),
            nn.Linear(8, 4),
        )

    def forward(self, x):
        return self.c(self.act(self.a(x) + self.b(x)))


def batches(sizes=(1, 4, 2, 3)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(16, 8, generator=generator) * size for size in sizes]


def prepared(rule, **settings):
    model = Fork()
    fq.prepare(model, {"*": "int8 channel", "*.input": rule}, **settings)
    return model


def step_of(quantizer):
    return quantizer.deployed(torch.ones(1, 8))[1].scale.item()


def quantizations(model, x):
    names = []

    class Names(Calls):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            names.extend([op] if "fake_quant" in str(op) and arguments[0].shape == x.shape else [])
            return op(*arguments, **(keywords or {}))

    with Names():
        model(x)
    return len(names)


def test_inputs_and_outputs_are_quantized_where_the_rules_say(tmp_path):
    rules = {"a.input": "int4 token", "b.output": "e4m3fn", "act.output": "uint3"}
    entries = [{"match": pattern, "scheme": scheme} for pattern, scheme in rules.items()]
    (tmp_path / "rules.json").write_text(json.dumps({"rules": entries}))
    plain, x = Fork(), batches()[0]
    first, second, third = map(fq.DynamicQuantizer, rules.values())
    wanted = plain.c(third((plain.a(first(x)) + second(plain.b(x))).relu()))
    for given in rules, tmp_path / "rules.json":
        report = fq.prepare(model := Fork(), given)
        assert [name for name, outcome in report.items() if outcome.scheme] == list(rules)
        assert_same(model(x), wanted)
        fq.unprepare(model)
        assert_same(model(x), plain(x))


def test_a_pattern_for_layers_takes_no_other_module_and_no_weight_rule_takes_an_activation():
    names = [name for name in fq.prepare(Fork(), {"*": "int8", "*.input": "int8"})]
    assert names == ["a", "b", "c", "a.input", "b.input", "c.input"]
    with pytest.raises(ValueError, match="'d.input' matches no layer"):
        fq.prepare(Fork(), {"d.input": "int8"})
    with pytest.raises(ValueError, match="a.input.*change with the batch"):
        fq.prepare(Fork(), {"a.input": ("int8 token", "min_max")})


@pytest.mark.parametrize(
    ("method", "peak"),
    [
        ("min_max", lambda peaks: max(peaks)),
        ("abs_max", lambda peaks: max(peaks)),
        ("sliding_window(2)", lambda peaks: max(peaks[-2:])),
        ("moving_average(0.5)", lambda p: p[0] / 8 + p[1] / 8 + p[2] / 4 + p[3] / 2),
        ("percentile(100)", lambda peaks: max(peaks)),
        ("fixed_range(-1, 5)", lambda peaks: 5),
    ],
)
def test_calibration_follows_each_methods_definition(method, peak):
    model, given = prepared(("int8", method)), [x.abs() for x in batches()]
    fq.calibrate(model, [(x, "a label") for x in given])
    wanted = peak([x.max().item() for x in given]) / 127
    assert step_of(model.a.input_quantizer) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("scheme", ["int8", "uint4 per_channel(-1)"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_compiles_and_is_saved(method, scheme):
    scheme = scheme.split()[0] if method.startswith("fixed") else scheme
    model, x = prepared((scheme, method)), batches()[1]
    fq.calibrate(model, batches())
    model(x[None]).sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    torch.optim.SGD(model.parameters(), 1e-3).step()

    fresh = prepared((scheme, method))
    fresh.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    for x in batches((9, 1)):
        wanted = model(x)
        assert_same([fresh(x), pickled(x), compiled(x)], [wanted] * 3)


@pytest.mark.parametrize(
    "rule", ["int8 token", ("int8", "moving_average"), ("int8", "mse"), "nvfp4"]
)
def test_layers_that_read_one_tensor_quantize_it_once(rule):
    model = prepared(rule)
    fq.calibrate(model, batches())
    assert quantizations(model, batches()[0]) == 2


@pytest.mark.parametrize("rule", ["int4 token", ("int4", "moving_average"), ("int4", "lsq")])
def test_checkpointing_and_recomputing_change_no_gradient(rule):
    def gradients(call, **settings):
        model = prepared(rule, **settings)
        fq.calibrate(model, batches())
        sum(call(model, x.requires_grad_()).sum() for x in batches((9, 1))).backward()
        return [each.grad for each in model.parameters()]

    wanted = gradients(lambda model, x: model(x))
    assert_close(gradients(partial(checkpoint, use_reentrant=False)), wanted)
    assert_close(gradients(lambda model, x: model(x), recompute=True), wanted)


def test_the_switches():
    model, (small, large) = prepared(("int8", "min_max")), batches((1, 9))
    with pytest.raises(ValueError, match="call fakequant_torch.calibrate"):
        model.eval()(small)
    fq.set_quantizing(model.train(), False)
    assert_same(model(small), Fork()(small))
    fq.set_quantizing(model, True)
    assert not torch.equal(model(small), Fork()(small))
    for stop, go in (
        (partial(fq.set_observing, on=False), partial(fq.set_observing, on=True)),
        (fq.freeze, fq.unfreeze),
    ):
        before = step_of(model.a.input_quantizer)
        stop(model)
        model(large := large * 2)
        assert step_of(model.a.input_quantizer) == before
        go(model)
        model(large)
        assert step_of(model.a.input_quantizer) == pytest.approx(large.abs().max().item() / 127)

    learned = prepared(("int8", "lsq"))
    with pytest.raises(ValueError, match="before you train or make the optimizer"):
        learned(small)
    fq.calibrate(learned, [small])
    fq.freeze(learned.a)
    learned(small).sum().backward()
    assert learned.a.input_quantizer.scale.grad is None
    assert learned.c.input_quantizer.scale.grad is not None


def test_a_failed_calibration_changes_nothing():
    model = prepared(("int8", "min_max"))
    fq.calibrate(model, batches())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError):
        fq.calibrate(model, [torch.ones(2, 8), torch.ones(2, 5)])
    with pytest.raises(ValueError, match="a.input got no tensor"):
        fq.calibrate(model, [])
    assert_same(model.state_dict(), before)


def tiny(family, sizes, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **settings).eval()


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_both_inputs_of_fused_experts_are_quantized(implementation):
    model = tiny("mixtral", EXPERTS, experts_implementation=implementation)
    report = fq.prepare(model, {"*_proj.input": "int3 token"})
    assert "model.layers.0.mlp.experts.down_proj.input" in report
    experts, x = model.model.layers[0].mlp.experts, torch.randn(5, 32)
    rounded = fq.DynamicQuantizer("int3 token")
    gate, up = (rounded(x) @ experts.gate_up_proj[1].T).chunk(2, -1)
    wanted = rounded(nn.functional.silu(gate) * up) @ experts.down_proj[1].T
    assert_close(experts(x, torch.ones(5, 1).long(), torch.ones(5, 1)), wanted)


def test_an_adapter_trains_on_the_quantized_input():
    model = tiny("llama", DECODER)
    fq.prepare(model, {"*_proj": "int8 channel", "*_proj.input": ("int4", "mse")})
    fq.calibrate(model, [{"input_ids": TOKENS}])
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    fq.prepare_adapters(adapted := peft.get_peft_model(model, settings))
    wanted = adapted(TOKENS).logits
    assert_same(adapted.merge_and_unload()(TOKENS).logits, wanted)


def test_an_encoder_layer_quantizes_in_evaluation_too():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True), torch.randn(2, 3, 8)
    fq.prepare(layer, {"*.input": "int2"})
    wanted = layer(x)
    with torch.no_grad():
        assert_close(layer.eval()(x), wanted)


def on_a_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    alone = [distributed.new_group([each]) for each in range(2)][rank]
    for method in "moving_average", "mse", "lsq":
        whole, half = prepared(("int8", method), process_group=alone), prepared(("int8", method))
        fq.calibrate(whole, batches())
        fq.calibrate(half, [x.chunk(2)[rank] for x in batches()])
        whole(x := batches((7,))[0])
        half(x.chunk(2)[rank])
        assert step_of(half.a.input_quantizer) == step_of(whole.a.input_quantizer)
    if rank == 0:
        prepared(("int8", "moving_average"), process_group=alone)(x)
        half.eval()(x)
    distributed.destroy_process_group()


def test_two_ranks_have_the_ranges_of_one_process(tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (tmp_path,), nprocs=2)
