"""The parts of calibration, each against its definition."""

import copy
import itertools

import fakequant_torch as fq
import pytest
import torch
from fakequant_torch.calibration import choose_rules, mean_divergence, round_weights, sample_windows
from fakequant_torch.calibration._block import Block, Linear
from fakequant_torch.calibration._budget import Option, cheapest
from fakequant_torch.calibration._chain import Chain
from fakequant_torch.calibration._gptq import Part, round_weight
from fakequant_torch.calibration._gradients import Signs, fisher_probe
from fakequant_torch.calibration._moments import Moments
from fakequant_torch.calibration._sequential import _Correction
from fakequant_torch.calibration._statistics import Readers
from fakequant_torch.calibration._wiring import Wiring
from test_algorithms import correlated, moments_of
from test_calibration import FAMILIES, tiny
from torch.testing import assert_close

CPU = torch.device("cpu")


def moments(x):
    (found := Moments(x.shape[1], CPU)).add(x)
    return found


def test_the_probe_has_the_curvature_of_the_divergence():
    logits = torch.tensor([2.0, 0, -1, 1])
    probes = fisher_probe(logits.expand(50_000, 4), Signs(CPU))
    hessian = torch.autograd.functional.hessian(lambda x: x.logsumexp(0), logits)
    assert_close(probes.T @ probes / len(probes), hessian, atol=3e-3, rtol=0)


def test_a_span_is_rounded_as_the_paper_rounds_it():
    w, x, scheme = (
        torch.randn(50, 100),
        correlated(500, 100).double(),
        fq.parse_scheme("int4 token"),
    )
    hessian = x.T @ x / 500 + 0.1 * torch.eye(100)
    scale, zero_point = fq.dynamic_qparams(w, scheme)
    order = torch.randperm(100)
    factor = torch.linalg.cholesky(hessian[order][:, order]).float().contiguous()
    got = torch.ops.fakequant._round_span(
        w, order, factor, None, scale, zero_point, scheme.encode()
    )
    moved, inverse = w.double(), hessian.inverse()
    for j in order.flip(0):
        y = (moved[:, j] / scale[:, 0]).round().clamp(-8, 7) * scale[:, 0]
        moved -= (moved[:, j] - y).outer(inverse[j] / inverse[j, j])
        inverse = inverse - inverse[j].outer(inverse[j]) / inverse[j, j]
    assert ((got - moved).abs() < 1e-4).all(1).sum() >= 48  # a tie may go the other way


@pytest.mark.parametrize(
    "text",
    ["gguf:q4_0", "gguf:q4_k", "gguf:iq4_xs", "uint3 channel", "int3 block:8x32", "int3 group:48"],
)
def test_a_weight_is_rounded_as_well_as_by_the_cpp_reference(text):
    weight, scheme, x = torch.randn(96, 768), fq.parse_scheme(text), correlated(20_000, 768)
    _, y, qparams = round_weight(weight, scheme, [Part(slice(None), moments(x), None)])
    assert torch.equal(fq.fake_quant(y, scheme, *qparams), y)
    reference = fq.gptq(weight, scheme, moments_of(x), shrinkage=0.33)[0]
    ours, theirs = ((x @ (each - weight).T).square().sum() for each in (y, reference))
    assert ours < 1.03 * theirs


@pytest.mark.parametrize("text", ["gguf:q4_0", "uint3 channel"])
def test_later_rows_make_up_for_earlier_ones(text):
    weight, scheme = torch.randn(60, 64), fq.parse_scheme(text)
    x, dy = torch.randn(500, 64), torch.randn(500, 4) @ torch.randn(4, 60)
    both, alone = (
        round_weight(weight, scheme, [Part(slice(None), moments(x), outputs)]).rows
        for outputs in (moments(dy), None)
    )
    assert (dy @ (both - weight)).square().sum() < 0.6 * (dy @ (alone - weight)).square().sum()


def test_with_fewer_tokens_the_result_comes_nearer_to_the_search():
    weight, scheme, x = torch.randn(64, 64), fq.parse_scheme("int3 group:32"), correlated(4096)
    searched = fq.fake_quant(weight, scheme, *fq.search_qparams(weight, scheme))
    parts = ([Part(slice(None), moments(x[:count]), None)] for count in (0, 2, 32, 4096))
    gaps = [float((round_weight(weight, scheme, each).rows - searched).norm()) for each in parts]
    assert gaps == sorted(gaps) and gaps[0] < 1e-4


class Owing:
    def __init__(self, owed):
        self.error_at = lambda *_: owed


def change_of(weight, x, dy, new, owed, divisors=1):
    group = Readers([linear := Linear("w", slice(None), None, weight.clone())])
    group.add(0, x, [dy])
    group.divisors *= divisors
    (correction := _Correction(group, {"w": Owing(owed)})).add(0, new)
    correction.apply()
    return linear.weight - weight


def test_a_correction_is_the_ridge_fit_to_the_old_outputs():
    weight, x, owed = torch.randn(3, 8), torch.randn(4000, 8), torch.randn(4000, 3)
    dy, divisors = torch.randn(4000, 3), torch.rand(8) + 0.5
    old, counts = x / divisors, (dy.norm(dim=1) / x.norm(dim=1))[:, None]
    new = old + 0.1 * old.roll(1, 1)
    sums = new.T @ (new * counts)
    raised = (sums.diagonal() + (0.01 + 2 / 4000) * sums.diagonal().mean()) * (1.2 + 96 / 4000)
    ridged = sums + (raised - sums.diagonal()).diag()
    change = ((old - new) @ weight.T + owed).T @ (new * counts) @ ridged.inverse()
    assert (change_of(weight, x, dy, new, owed, divisors) - change).norm() < 0.01 * change.norm()


@pytest.mark.parametrize("strays", ["input", "stream"])
def test_one_token_that_goes_its_own_way_does_not_ruin_a_weight(strays):
    weight, x, dy = torch.randn(32, 256), torch.randn(8000, 256), torch.randn(8000, 32)
    new, owed = x.clone(), torch.zeros(8000, 32)
    if strays == "input":
        dy[7] *= 2000
        new[7] = torch.randn(256)
    else:
        owed[7] = 1e5
    assert change_of(weight, x, dy, new, owed).norm() < 0.01 * weight.norm()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_scalings_that_are_found_change_the_weights_and_not_the_output(family):
    model, tokens = tiny(family), torch.randint(256, (3, 20))
    for each in model.parameters():
        each += 0.3 * torch.randn_like(each) * (each.dim() == 1)
    chain = Chain(model, [tokens[:1], tokens[1:]], CPU)
    block, hidden = Block(chain, 1), torch.randn(2, 20, 64)
    wanted = chain.calls[1][1].run(block.module, hidden)
    wiring = Wiring(block, block.unfuse())
    gains = sorted(each.gain for each in wiring.residuals().values())
    assert gains == pytest.approx(
        [FAMILIES[family].get("residual_multiplier", 1)] * len(gains), rel=1e-3
    )
    assert len(gains) == (1 if family == "phi" else 2)  # its two branches are parallel
    found = [scaling for _, scaling in wiring.scalings() if scaling]
    for scaling in found:
        scaling.apply(torch.randn(int(scaling.channels.max()) + 1).div(2).exp())
    assert len(found) >= 2
    assert_close(chain.calls[1][1].run(block.module, hidden), wanted, atol=2e-4, rtol=0)


@torch.no_grad()
def test_each_window_has_its_own_arguments():
    model, batches = tiny("gemma4_text"), list(torch.randint(256, (2, 1, 20)))
    chain = Chain(model, batches, CPU)
    hidden = chain.first_input(batches[1])
    for place, calls in enumerate(chain.calls):
        hidden = calls[1].run(chain.block(place), hidden)
    assert_close(chain.logits_from(batches[1], hidden), model(batches[1]).logits)


def test_the_choice_is_near_the_best_of_all():
    costs, sizes = torch.rand(6).mul(5).exp().tolist(), torch.randint(1, 4, (6,)).tolist()
    sets = [
        [Option(n * bits, cost / 4**bits, bits) for bits in (2, 3, 4, 6)]
        for cost, n in zip(costs, sizes)
    ]
    for bits in (2, 2.7, 3.5, 5, 9):
        fitting = (
            each
            for each in itertools.product(*sets)
            if sum(o.bits for o in each) <= bits * sum(sizes)
        )
        best, chosen = (
            min(sum(o.divergence for o in each) for each in fitting),
            cheapest(sets, bits * sum(sizes)),
        )
        assert sum(each.bits for each in chosen) <= bits * sum(sizes)
        assert sum(each.divergence for each in chosen) < 1.1 * best


def test_chosen_rules_beat_one_scheme_and_keep_fused_layers_together():
    teacher = tiny("mixtral", num_local_experts=4, num_experts_per_tok=2, num_hidden_layers=3)
    teacher.model.layers[1].mlp.experts.down_proj.data *= 0.01  # so that these matter little
    windows, schemes = (
        sample_windows(teacher, 40, 64),
        [f"int{n} group:32" for n in (2, 3, 4, 5, 6)],
    )
    bits = fq.bits_per_weight(fq.parse_scheme(schemes[2]), (64, 64))
    rules = choose_rules(teacher, windows[:32], schemes, bits)
    assert rules["model.layers.1.mlp.experts.gate_up_proj"] == schemes[0]
    for i in range(3):
        assert len({rules[f"model.layers.{i}.self_attn.{x}_proj.weight"] for x in "qkv"}) == 1
        assert (
            len({rules[f"model.layers.{i}.mlp.experts.{x}_proj"] for x in ("gate_up", "down")}) == 1
        )
    found = []
    for each in rules, dict.fromkeys(rules, schemes[2]):
        report = fq.prepare(model := copy.deepcopy(teacher), each)
        round_weights(model, windows[:32])
        found.append((report.bits, mean_divergence(model, teacher, windows[32:])))
    assert found[0][0] <= found[1][0] and found[0][1] < 0.7 * found[1][1]
    with pytest.raises(ValueError, match="need at least 3.0 bits, got 2"):
        choose_rules(teacher, windows, schemes, 2)
