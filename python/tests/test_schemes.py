"""Schemes as text, and the settings that only text or the newer fields reach."""

import pickle
from dataclasses import replace

import fakequant_torch as fq
import pytest
import torch


def test_text_names_the_schemes_that_the_classes_make():
    assert fq.parse_scheme("uint4 block:2x8") == fq.Scheme(
        fq.quint4, fq.per_block((2, 8)), fq.Symmetry.affine
    )
    assert fq.parse_scheme("nvfp4") == fq.nvfp4()
    assert fq.parse_scheme("codebook[2]{-1,0.5}") == fq.Scheme(fq.Codebook((-1, 0.5)))
    assert fq.parse_scheme("e3m2finite bias -2") == fq.Scheme(fq.FloatFormat(3, 2, bias=-2))
    assert fq.parse_scheme("GGUF:Q4_K") == fq.Scheme(
        fq.quint4,
        fq.per_group(-1, 32),
        fq.Symmetry.offset,
        fq.ScaleRule.search,
        scale_type=fq.ScaleType.half,
        signed_scales=True,
        nested=fq.NestedScales(8, fq.IntFormat(0, 63)),
    )
    with pytest.raises(ValueError, match="the nearest are gguf:q4_k"):
        fq.parse_scheme("gguf:q4_km")


@pytest.mark.parametrize(
    "kind", [fq.Symmetry, fq.ScaleRule, fq.Rounding, fq.Convention, fq.ScaleType]
)
def test_each_enumeration_is_the_librarys(kind):
    name = "".join(f"_{c.lower()}" if c.isupper() else c for c in kind.__name__)[1:]
    for value in kind:
        assert value.name in fq.to_string(fq.Scheme(fq.qint8, **{name: value})).split()
    past_the_end = type("Value", (), {"value": len(kind)})
    assert "unknown" in fq.to_string(fq.Scheme(fq.qint8, **{name: past_the_end}))


@pytest.mark.parametrize(
    "text", ["gguf:iq4_xs", "nf4 stochastic", "nvfp4:transformer_engine tensor_scale 0.1"]
)
def test_text_survives_python(text):
    scheme = fq.parse_scheme(text)
    assert fq.parse_scheme(fq.to_string(scheme)) == scheme


def test_q4_0_is_its_definition():
    x = torch.randn(40, 32)
    scale = (x.gather(1, x.abs().argmax(1, keepdim=True)) / -8).half().float()
    scheme = fq.parse_scheme("gguf:q4_0")
    assert torch.equal(fq.dynamic_fake_quant(x, scheme), (x / scale).round().clamp(-8, 7) * scale)
    assert fq.bits_per_weight(scheme, x.shape) == 4.5


def test_shards_share_a_tensor_scale():
    x = torch.randn(8, 32) * torch.arange(1, 9)[:, None]
    shared = fq.with_tensor_scale(fq.nvfp4(), *x.split(2))
    parts = [fq.fake_quant(part, shared, *fq.dynamic_qparams(part, shared)) for part in x.split(2)]
    assert torch.equal(torch.cat(parts), fq.dynamic_fake_quant(x, fq.nvfp4()))


def test_stochastic_rounding_is_unbiased_and_its_backward_has_the_same_noise():
    scheme = replace(fq.Scheme(fq.qint4), rounding=fq.Rounding.stochastic)
    one = torch.tensor(1.0)
    x = torch.full((20000,), 0.25)
    assert fq.fake_quant(x, scheme, one).mean().item() == pytest.approx(0.25, abs=0.015)
    assert not torch.equal(fq.fake_quant(x, scheme, one), fq.fake_quant(x, scheme, one))

    x = torch.full((1000,), 7.5, requires_grad=True)
    torch.manual_seed(1)
    fq.fake_quant(x, scheme, one).sum().backward()
    torch.manual_seed(1)
    unclamped = fq.fake_quant(x, replace(scheme, format=fq.qint8), one)
    assert torch.equal(x.grad, (unclamped == 7).float())


def test_tqt_and_pact_have_their_papers_gradients():
    x = torch.tensor([-0.3, 0.7, 5.0], requires_grad=True)
    upper = torch.tensor([3.0], requires_grad=True)
    y = fq.pact(x, fq.parse_scheme("uint2"), upper)
    y.backward(torch.tensor([1.0, 2.0, 4.0]))
    assert (y.tolist(), x.grad.tolist(), upper.grad.tolist()) == ([0, 1, 3], [0, 2, 0], [4])

    threshold = torch.tensor([1.5], requires_grad=True)
    y = fq.tqt(x, fq.parse_scheme("int3"), threshold)
    y.sum().backward()
    assert y.tolist() == [0, 1, 3]
    assert threshold.grad.item() == pytest.approx((0.3 + 0.3 + 3) * 0.693147, rel=1e-5)


def test_a_scheme_can_be_made_inside_a_compiled_function():
    def quantized(x):
        return fq.dynamic_fake_quant(x, fq.Scheme(fq.qint4, fq.per_group(-1, 8)))

    x = torch.randn(3, 16)
    assert torch.equal(torch.compile(quantized, fullgraph=True, backend="eager")(x), quantized(x))


@pytest.mark.parametrize("wrong", ["int4", fq.qint4])
def test_an_op_says_how_to_make_a_scheme(wrong):
    x, one = torch.randn(4, 32), torch.ones(1)
    for call in (
        lambda: fq.dynamic_fake_quant(x, wrong),
        lambda: fq.lsq(x, wrong, one),
        lambda: fq.learned_round(x, wrong, x, one, method=fq.LearnedRounding.auto_round),
        lambda: fq.with_tensor_scale(wrong, x),
        lambda: fq.search_qparams(x, wrong),
        lambda: fq.DynamicQuantizer(fq.qint4),
    ):
        with pytest.raises(TypeError, match="call parse_scheme"):
            call()


def test_a_pickled_scheme_does_not_depend_on_its_list_of_numbers():
    stale = fq.parse_scheme("gguf:q4_k")
    vars(stale)["_code"] = (0, -8, 7)
    assert fq.to_string(pickle.loads(pickle.dumps(stale))) == fq.to_string(
        fq.parse_scheme("gguf:q4_k")
    )
