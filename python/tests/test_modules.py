"""The quantizers as modules, under what a training loop does to a module."""

import copy
from functools import partial

import fakequant_torch as fq
import pytest
import torch
from safetensors.torch import load, save
from torch import distributed, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

KINDS = {
    "dynamic": (fq.DynamicQuantizer, "gguf:iq4_nl"),
    "stochastic": (fq.DynamicQuantizer, "int4 stochastic"),
    "observed": (fq.FakeQuantize, "uint4 column scale_type half"),
    "lsq": (fq.LsqQuantizer, "gguf:q4_1"),
    "tqt": (fq.TqtQuantizer, "int4"),
    "pact": (fq.PactQuantizer, "int4 column"),
    "dsq": (fq.DsqQuantizer, "uint4"),
    "pareto": (fq.ParetoQuantizer, "int2 channel"),
    "bitnet": (partial(fq.DynamicQuantizer, ste=fq.Ste.clipped), "bitnet"),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def batch(seed):
    return torch.randn(4, 32, generator=torch.Generator().manual_seed(seed)) * (1 + seed)


def make(kind, seed=0):
    quantizer, scheme = KINDS[kind]
    return quantizer(scheme, batch(seed))


def network(*kinds):
    torch.manual_seed(0)
    return nn.Sequential(*(m for kind in kinds for m in (nn.Linear(32, 32), make(kind))))


def train(model, forward=None, seeds=(1, 2, 3)):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for seed in seeds:
        torch.manual_seed(seed)
        (forward or model)(batch(seed)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def result(model, x):
    torch.manual_seed(0)
    return model.eval()(x)


@each_kind
def test_state_dict_and_deepcopy_carry_what_was_learned(kind):
    trained = train(network(kind))[1]
    fresh = make(kind, seed=5)
    if trained.state_dict():
        assert any(
            not torch.equal(a, b)
            for a, b in zip(trained.state_dict().values(), make(kind).state_dict().values())
        )
    fresh.load_state_dict(trained.state_dict())
    for other in (fresh, copy.deepcopy(trained)):
        assert torch.equal(result(other, batch(4)), result(trained, batch(4)))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", [fq.LsqQuantizer, fq.FakeQuantize, fq.FixedQuantizer])
def test_a_state_of_another_scheme_is_refused(kind, strict):
    saved, other = (
        nn.Sequential(kind(f"{name} channel", batch(i))) for i, name in enumerate(["int4", "nf4"])
    )
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(RuntimeError, match="0: the state was saved under another scheme") as error:
        other.load_state_dict(load(save(saved.state_dict())), strict=strict)
    assert all(fq.to_string(each[0].scheme) in str(error.value) for each in (saved, other))
    assert_close(other.state_dict(), before, rtol=0, atol=0)


def test_a_scheme_is_saved_as_text_and_compared_by_its_meaning():
    scheme = fq.Scheme(fq.Codebook((-1, 0.1, 1)))  # 0.1 is no float32
    module = fq.FixedQuantizer(scheme, batch(0))
    state = module.state_dict()
    assert bytes(state["_extra_state"].tolist()).decode().rstrip() == fq.to_string(scheme)
    module.load_state_dict(state)
    state["_extra_state"] = torch.tensor(list(b"codebook[3]{-1,0.1,1}"), dtype=torch.uint8)
    module.load_state_dict(state)


def test_the_tensor_scale_of_nvfp4_comes_from_the_state():
    saved, fresh = (fq.FixedQuantizer("nvfp4", batch(seed)) for seed in (0, 5))
    assert fresh.scheme != saved.scheme
    assert fresh.get_extra_state().shape == saved.get_extra_state().shape
    fresh.load_state_dict(saved.state_dict())
    assert fresh.scheme == saved.scheme and torch.equal(fresh(batch(1)), saved(batch(1)))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "stochastic"])
def test_deployed_parameters_give_the_forward(kind):
    module = train(network(kind))[1].eval()
    scheme, qparams = module.deployed(batch(4))
    assert torch.equal(fq.fake_quant(batch(4), scheme, *qparams), module(batch(4)))


@each_kind
def test_bfloat16_narrows_the_result_and_not_the_parameters(kind):
    wide, narrow = make(kind), make(kind).to(torch.bfloat16)
    assert_close(narrow.state_dict(), wide.state_dict(), rtol=0, atol=0)
    x = batch(1).bfloat16().requires_grad_()
    y = result(narrow, x)
    assert torch.equal(y, result(wide, x.float()).bfloat16())
    y.sum().backward()
    assert x.grad.any() and all(p.grad.dtype == torch.float32 for p in narrow.parameters())


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(kind, reentrant):
    model = network(kind)
    train(model, lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))
    assert_close(model.state_dict(), train(network(kind)).state_dict(), rtol=0, atol=0)


def test_compiled_training_equals_eager():
    model = network(*KINDS)
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True):
        train(model, torch.compile(model, fullgraph=True))
    assert_close(model.state_dict(), train(network(*KINDS)).state_dict(), rtol=1e-5, atol=1e-6)


def test_an_observed_range_is_a_moving_average_of_finite_values():
    module = fq.FakeQuantize("uint8", torch.tensor([-1.0, 2.0]), decay=0.75)
    module(torch.tensor([-5.0, 10.0, torch.inf]))
    module(torch.empty(0))
    module.eval()(torch.tensor([100.0]))
    assert module.ends.tolist() == [[-2, 4]]
    with pytest.raises(TypeError, match="positional"):
        fq.FakeQuantize("uint8", batch(0), 0.75)
    with pytest.raises(ValueError, match="holds 4 groups, which cannot become 2"):
        fq.FakeQuantize("int8 token", batch(0))(batch(0)[:2])
    with pytest.raises(RuntimeError, match="negative or zero"):
        fq.FakeQuantize("gguf:q4_0", batch(0))


def train_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    shared = fq.FakeQuantize(
        KINDS["observed"][1], batch(rank), process_group=distributed.group.WORLD
    )
    if rank == 0:
        make("observed")(batch(9))  # one with no group waits for nobody
    model = nn.Sequential(shared, network(*KINDS))
    fq.prepare(model, {"1.0": ("gguf:q4_0", fq.LsqQuantizer), "1.2": "gguf:q8_0"})
    train(model, nn.parallel.DistributedDataParallel(model), seeds=(1 + rank, 3 + rank))
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_agree_and_observe_each_others_data(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    (own,) = (key for key in first if key.startswith("1.") and key.endswith(".ends"))
    assert not torch.equal(first.pop(own), second.pop(own))
    assert_close(first, second, rtol=0, atol=0)
    alone = make("observed")
    for seed in (1, 3):
        alone(torch.cat([batch(seed), batch(seed + 1)]))
    assert torch.equal(first["0.ends"], alone.ends)
