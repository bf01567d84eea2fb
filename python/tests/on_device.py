"""The package on a GPU, or else on a pretended one, against the CPU's bits.

Pretending changes PyTorch for good, so test_device.py runs this file in a process of its own.
"""

import copy
from contextlib import contextmanager
from functools import partial

import fakequant_torch as fq
import pytest
import torch
from test_integration import CASES, LAYOUTS, SHAPE, forward
from test_modules import KINDS
from torch import nn
from torch.testing import assert_close

IS_REAL = torch.cuda.is_available()
if IS_REAL:
    DEVICE = torch.device("cuda")
else:
    import pretend_gpu

    DEVICE = pretend_gpu.device

needs_gpu = pytest.mark.skipif(not IS_REAL, reason="it needs a real GPU")
assert_same = partial(assert_close, rtol=0, atol=0, equal_nan=True)
RULES = {
    "0": "gguf:q4_k",
    "1": "nvfp4 stochastic",
    "2": ("uint4 group:32", "lsq"),
    "3": ("int8 channel", "moving_average"),
    "4": ("uint4 group:32", fq.AutoRoundQuantizer),
    "5": "nf4 group:64",
}


@contextmanager
def never_waiting():
    if IS_REAL:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        pretend_gpu.waits.clear()
        yield
        assert not pretend_gpu.waits


def there(tensor):
    """A copy with the same strides."""
    if tensor is None:
        return None
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(DEVICE)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def check(function, x, *others, dy=None):
    """The result and x's gradient have the CPU's bits. Sums have another order."""

    def results(move):
        inputs = [move(t) for t in (x, *others)]
        learned = [t.requires_grad_() for t in inputs if t is not None and t.is_floating_point()]
        gradient = move(dy)
        with never_waiting():
            y = function(*inputs)
            found = torch.autograd.grad(y, learned, gradient, allow_unused=True)
        return [t.detach().cpu() for t in (y, *found) if t is not None]

    got, wanted = results(there), results(lambda t: t if t is None else t.detach())
    assert_same(got[:2], wanted[:2])
    assert_close(got[2:], wanted[2:], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_op_has_the_bits_of_the_cpu(case, layout, dtype):
    x, dy = torch.randn(2, *SHAPE, dtype=dtype)
    check(partial(forward, case), LAYOUTS[layout](x), *CASES[case][2], dy=dy)


@pytest.mark.parametrize("name", torch.ops.fakequant._gguf_types().split())
@pytest.mark.parametrize("gradient", ["dense", "transposed", "expanded"])
def test_every_gguf_type_trains(name, gradient):
    x, scheme = torch.randn(3, 512), fq.parse_scheme(f"gguf:{name}")
    dy = {"dense": x, "transposed": torch.randn(512, 3).T, "expanded": x[0, 0].expand(3, 512)}
    check(lambda x: fq.dynamic_fake_quant(x, scheme), x, dy=dy[gradient])
    assert_same(
        [t.cpu() for t in fq.dynamic_qparams(there(x), scheme)], [*fq.dynamic_qparams(x, scheme)]
    )


def test_the_other_functions():
    x, v, dy = torch.randn(3, 4, 65)[..., 1:]
    scheme = fq.parse_scheme("uint4 group:32")
    for method in fq.LearnedRounding:
        rounded = partial(fq.learned_round, method=method)
        check(
            lambda x, *rest, f=rounded: f(x, scheme, *rest),
            x,
            v,
            *fq.dynamic_qparams(x, scheme),
            dy=dy,
        )
    check(lambda x, signs: fq.hadamard(x, 64, signs), x, v[0].sign(), dy=dy)
    check(lambda x: fq.inverse_hadamard(x, 4, axis=0), x, dy=dy)
    check(lambda x: fq.dynamic_fake_quant(x, scheme, ste=fq.Ste.identity), x, dy=dy)
    check(lambda x: fq.dynamic_fake_quant(x, fq.nvfp4()), x, dy=dy)
    assert_close(fq.ada_round_penalty(there(v), 3).cpu(), fq.ada_round_penalty(v, 3))
    assert fq.with_tensor_scale(fq.nvfp4(), there(x)) == fq.with_tensor_scale(fq.nvfp4(), x)

    moments = fq.InputMoments(64).to(DEVICE)
    moments.accumulate(there(v))
    y, _ = fq.gptq(
        there(x), scheme, moments, fq.search_qparams(there(x), scheme, moments.importance())
    )
    moments = moments.cpu()
    assert_same(
        y.cpu(), fq.gptq(x, scheme, moments, fq.search_qparams(x, scheme, moments.importance()))[0]
    )


def test_noise_is_that_of_the_seed_and_new_at_each_call():
    x, seed = torch.randn(4, 64), torch.tensor(7)
    scheme, op = fq.parse_scheme("int4 group:32 stochastic"), torch.ops.fakequant.dynamic_fake_quant
    assert_same(op(there(x), scheme.encode(), there(seed)).cpu(), op(x, scheme.encode(), seed))
    assert not torch.equal(*(fq.dynamic_fake_quant(there(x), scheme).cpu() for _ in range(2)))


def test_bad_arguments_do_not_pass_unseen():
    x, scheme, scale = torch.ones(2, 8), fq.parse_scheme("int8 channel"), torch.tensor([1.0, -1])
    assert fq.fake_quant(there(x), scheme, there(scale)).isnan().sum(1).tolist() == [0, 8]
    with pytest.raises(RuntimeError, match="positive"):
        fq.FixedQuantizer(scheme, there(x), fq.QParams(there(scale), there(torch.zeros(2))))
    for mixed in ((there(x), scheme, scale), (x, scheme, there(scale))):
        with pytest.raises(RuntimeError, match="one device|on the CPU"):
            fq.fake_quant(*mixed)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "stochastic"])
@pytest.mark.parametrize("moved", [False, True])
def test_each_module_starts_trains_and_deploys_as_on_the_cpu(kind, moved):
    (make, scheme), (first, x) = KINDS[kind], torch.randn(2, 4, 256)
    wanted = make(scheme, first)
    got = copy.deepcopy(wanted).to(DEVICE) if moved else make(scheme, there(first))
    check(lambda x: (wanted if x.is_cpu else got)(x), x, dy=first)
    assert_same({k: t.cpu() for k, t in got.state_dict().items()}, dict(wanted.state_dict()))
    if not isinstance(got, fq.RotatedQuantizer):
        assert_same([t.cpu() for t in got.deployed(there(x))[1]], [*wanted.deployed(x)[1]])


def network(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in RULES)).to(DEVICE)
    fq.prepare(model, RULES, **settings)
    return model, torch.randn(8, 256).to(DEVICE)


def gradients(model, x, call=None):
    torch.manual_seed(1)
    model.zero_grad()
    (call or model)(x).float().square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_step_never_waits():
    model, x = network()
    with never_waiting():
        assert all(each is not None for each in gradients(model, x))
        torch.optim.SGD(model.parameters(), 0.1, foreach=False).step()


@pytest.mark.parametrize(
    "rule",
    [
        "e4m3fn token",
        "nvfp4",
        *(("uint8", each) for each in ("min_max", "moving_average", "mse", "lsq")),
    ],
    ids=str,
)
def test_an_activation_never_waits_and_has_the_bits_of_the_cpu(rule):
    x, dy = torch.randn(2, 8, 32)
    models = [nn.Sequential(nn.PReLU()), nn.Sequential(nn.PReLU()).to(DEVICE)]
    for model in models:
        fq.prepare(model, {"0.input": rule})
        fq.calibrate(model, [x / 2])
    check(lambda x: models[not x.is_cpu](x), x, dy=dy)


def test_a_llama_trains_with_the_weights_of_the_cpu_and_exports(tmp_path):
    pytest.importorskip("gguf")
    import tiny_llama
    from fakequant_torch.deploy.gguf import Gguf

    folder = tiny_llama.save(tmp_path / "in", hidden_size=64, intermediate_size=96)
    model, twin = (tiny_llama.load(folder, attn_implementation="eager") for _ in range(2))
    model.to(DEVICE).tie_weights()
    for each in (model, twin):
        fq.prepare(each, {"*.embed_tokens": "gguf:q8_0", "*_proj": "gguf:q4_0"}, Gguf())
    twin.load_state_dict({k: t.cpu() for k, t in tiny_llama.train(model).state_dict().items()})
    for place, each in (("got", model), ("wanted", twin)):
        (tmp_path / place).mkdir()
        Gguf().export(each, tmp_path / place / "model.gguf")
        fq.unprepare(each, quantized=True)
    assert (tmp_path / "got/model.gguf").read_bytes() == (
        tmp_path / "wanted/model.gguf"
    ).read_bytes()
    assert_same({k: t.cpu() for k, t in model.state_dict().items()}, dict(twin.state_dict()))


@pytest.mark.parametrize("name", ["onnxruntime", "compressed_tensors"])
def test_the_other_exports_take_a_model_on_the_device(tmp_path, name):
    pytest.importorskip(name)
    import tiny_llama
    from fakequant_torch.deploy.compressed_tensors import CompressedTensors
    from fakequant_torch.deploy.onnxruntime import OnnxRuntime

    target = OnnxRuntime() if name == "onnxruntime" else CompressedTensors()
    model = tiny_llama.load(tiny_llama.save(tmp_path / "in", num_hidden_layers=1))
    model.to(DEVICE).tie_weights()
    fq.prepare(model, {"*_proj": ("int4 group:32", "lsq")})
    target.export(model, tmp_path / "out")
    assert (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["gptq", "auto_round", "ada_round"])
def test_a_model_is_calibrated_where_it_lies(tmp_path, method):
    pytest.importorskip("gguf")
    import tiny_llama
    from fakequant_torch.calibration import distil, mean_divergence, round_weights, sample_windows

    folder = tiny_llama.save(tmp_path, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    model, teacher = (tiny_llama.load(folder, attn_implementation="eager") for _ in range(2))
    for each in (model, teacher):
        each.to(DEVICE).tie_weights()
    fq.prepare(model, {"*_proj": "int3 channel"})
    windows = sample_windows(teacher, 4, 32)
    nearest = mean_divergence(model, teacher, windows)
    round_weights(model, windows, method=method, steps=None if method == "gptq" else 8)
    assert distil(model, teacher, windows, windows)[1] < nearest


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_model_that_stays_on_the_host_is_calibrated_on_the_device(family):
    pytest.importorskip("gguf")
    from fakequant_torch.calibration import choose_rules, round_weights, sample_windows
    from test_calibration import tiny

    model = tiny(family, num_hidden_layers=1)
    model.set_attn_implementation("eager")
    if family == "granitemoe":
        model.set_experts_implementation("batched_mm")
    windows, schemes = sample_windows(model, 32, 32, device=DEVICE), ["gguf:q4_0", "gguf:q5_1"]
    fq.prepare(model, choose_rules(model, windows[:4], schemes, 5, device=DEVICE))
    result = round_weights(model, windows, device=DEVICE)
    assert result.rounded < 0.9 * result.nearest and not result.notes
    assert all(each.is_cpu for each in model.state_dict().values())


@needs_gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_autocast_compiling_and_a_stream_change_nothing(recompute):
    with torch.autocast("cuda", torch.bfloat16):
        wanted = gradients(*network())
        model, x = network(recompute=recompute)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            got = gradients(model, x)
        stream.synchronize()
        assert_same(got, wanted)
    wanted, (model, x) = gradients(*network()), network(recompute=recompute)
    with torch._inductor.config.patch(fallback_random=True):
        assert_close(gradients(model, x, torch.compile(model, fullgraph=True)), wanted)


@needs_gpu
def test_a_cuda_graph_replays_a_step_with_new_noise():
    model, x = network()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        eager = gradients(model, x)[0].clone()
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        model(x).square().mean().backward()
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append(model[0].weight.grad.clone())
    assert not torch.equal(*replays)
    assert all((each - eager).norm() < eager.norm() / 2 for each in replays)
