"""What PyTorch asks of a custom op: opcheck, torch.compile, layouts, threads and errors."""

import os
import sys

import fakequant_torch as fq
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

ops = torch.ops.fakequant
SHAPE = (2, 8, 5, 40)
AFFINE = fq.Scheme(fq.quint4, fq.per_channel(1), fq.Symmetry.affine)
SYMMETRIC = fq.Scheme(fq.qint4, fq.per_channel(1))


def channels(start, end):
    return torch.linspace(start, end, SHAPE[1])


# The name of an op, its scheme, its parameters, and the settings after the scheme.
CASES = {
    "affine": ("fake_quant", AFFINE, [channels(0.1, 0.3), channels(4, 11).int()], []),
    "symmetric": ("fake_quant", SYMMETRIC, [channels(0.1, 0.3), None], []),
    "group": ("dynamic_fake_quant", fq.Scheme(fq.qint4, fq.per_group(-1, 16)), [], []),
    "mx": ("dynamic_fake_quant", fq.mx(fq.float4_e2m1fn), [], []),
    "lsq": ("lsq", SYMMETRIC, [channels(0.1, 0.3), None], [None]),
    "lsq_plus": ("lsq", AFFINE, [channels(0.1, 0.3), channels(4, 9)], [0.5]),
    "tqt": ("tqt", SYMMETRIC, [channels(-1, 2)], []),
    "pact": ("pact", AFFINE, [channels(1, 2), channels(-2, -1)], []),
    "dsq": ("dsq", AFFINE, [channels(0.1, 0.5), channels(1, 2), channels(-2, -1)], []),
    "pareto": ("pareto", fq.Scheme(fq.IntFormat(-1, 1), fq.per_channel(1)), [channels(1, 2)], []),
    "dsq_symmetric": ("dsq", SYMMETRIC, [torch.tensor(0.2), channels(1, 2), None], []),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
}
each_case = pytest.mark.parametrize("case", CASES)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
each_dense_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def leaves(case, x):
    name, _, parameters, _ = CASES[case]
    if name in ("lsq", "dsq", "tqt", "pact", "pareto"):
        parameters = [p if p is None else p.clone().requires_grad_() for p in parameters]
    return [x.detach().requires_grad_(), *parameters]


def forward(case, x, *parameters):
    name, scheme, _, settings = CASES[case]
    return getattr(fq, name)(x, scheme, *parameters, *settings)


def results(case, x, dy):
    inputs = leaves(case, x)
    y = forward(case, *inputs)
    return y, *torch.autograd.grad(y, [t for t in inputs if t is not None and t.requires_grad], dy)


@each_case
@each_dtype
@each_dense_layout
def test_opcheck(case, dtype, layout):
    name, scheme, parameters, settings = CASES[case]
    x, dy = map(LAYOUTS[layout], (torch.randn(SHAPE, dtype=dtype) for _ in range(2)))
    rest = scheme.encode(), *settings
    torch.library.opcheck(getattr(ops, name).default, (*leaves(case, x), *rest))
    torch.library.opcheck(getattr(ops, f"{name}_backward").default, (dy, x, *parameters, *rest))


@pytest.mark.parametrize(
    "groups",
    [fq.per_tensor(), fq.per_channel(1), fq.per_token(), fq.per_group(1, 3), fq.per_block((2, 16))],
)
def test_opcheck_of_dynamic_qparams(groups):
    arguments = torch.randn(SHAPE, dtype=torch.bfloat16), fq.Scheme(fq.qint4, groups).encode()
    torch.library.opcheck(ops.dynamic_qparams.default, arguments)


@each_dtype
@each_dense_layout
def test_opcheck_of_rounding_rotation_and_identity_ste_ops(dtype, layout):
    x = LAYOUTS[layout](torch.randn(SHAPE, dtype=dtype)).requires_grad_()
    v, scale, zero_point = (
        t.requires_grad_() for t in (torch.randn(SHAPE), channels(0.1, 0.3), channels(4, 4))
    )
    for op, *arguments in (
        (ops.learned_round, x, v, scale, zero_point, AFFINE.encode(), 1),
        (ops.ada_round_penalty, x, 3.0),
        (ops.hadamard, x, torch.tensor([1.0, -1, -1, 1]), 4, 1, False),
        (ops._identity_ste_fake_quant, x, SYMMETRIC.encode()),
        (ops._fake_quant_with_mask, x, SYMMETRIC.encode()),
        (ops._apply_mask, x, ops._fake_quant_with_mask(x, SYMMETRIC.encode())[1]),
    ):
        torch.library.opcheck(op.default, tuple(arguments))


@pytest.mark.parametrize("text", ["int4 group:32 half_range pytorch", "mxfp4", "gguf:q4_k"])
def test_a_dynamic_forward_saves_a_bit_for_each_element_and_not_x(text):
    scheme, saved = fq.parse_scheme(text), []
    x, dy = torch.randn(2, 64, 256)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fq.dynamic_fake_quant(x.requires_grad_(), scheme, ste=fq.Ste.clipped)
    assert sum(tensor.nbytes for tensor in saved) <= x.numel() // 8 + 16
    y.backward(dy)
    assert (x.grad == 0).any()
    assert torch.equal(x.grad, ops.dynamic_fake_quant_backward(dy, x, scheme.encode()))


@pytest.mark.parametrize(
    ("dtype", "layout", "dynamic"),
    [(torch.float32, "contiguous", False), (torch.bfloat16, "channels_last", True)],
    ids=str,
)
def test_compiled_equals_eager(dtype, layout, dynamic):
    def every_op(inputs):
        calibrated = fq.fake_quant(inputs[0][0], AFFINE, *fq.dynamic_qparams(inputs[0][0], AFFINE))
        return [forward(case, *each) for case, each in zip(CASES, inputs)], calibrated.detach()

    def run(function, x, dy):
        inputs = [leaves(case, x.clone()) for case in CASES]
        ys, calibrated = function(inputs)
        torch.autograd.backward(ys, [dy] * len(ys))
        return ys, calibrated, [t.grad for each in inputs for t in each if t is not None]

    torch.compiler.reset()
    compiled = torch.compile(every_op, fullgraph=True, dynamic=dynamic)
    for batch in (3, 7) if dynamic else (3,):
        x, dy = map(LAYOUTS[layout], torch.randn(2, batch, *SHAPE[1:], dtype=dtype))
        assert_close(run(compiled, x, dy), run(every_op, x, dy), rtol=0, atol=0)


@each_case
@pytest.mark.parametrize("layout", ["channels_last", "sliced", "expanded"])
def test_layout_does_not_change_results(case, layout):
    x, dy = map(LAYOUTS[layout], torch.randn(2, *SHAPE))
    expected = results(case, x.contiguous(), dy.contiguous())
    for actual in (results(case, x, dy), results(case, x, dy.contiguous())):
        assert_close(actual[:2], expected[:2], rtol=0, atol=0)
        assert_close(actual[2:], expected[2:], rtol=1e-5, atol=1e-4)


@each_case
@each_dtype
@each_dense_layout
def test_only_the_results_are_allocated(case, dtype, layout):
    name, scheme, parameters, settings = CASES[case]
    x, dy = map(LAYOUTS[layout], torch.randn(2, *SHAPE, dtype=dtype))
    arguments = x, *parameters, scheme.encode(), *settings
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        y = getattr(ops, name)(*arguments)
        gradients = getattr(ops, f"{name}_backward")(dy, *arguments)
    outputs = [y, *gradients] if isinstance(gradients, tuple) else [y, gradients]
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in recording.events())
    assert allocated == sum(output.nbytes for output in outputs)
    assert outputs[0].stride() == outputs[1].stride() == x.stride()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@each_case
def test_threads_do_not_change_results(case, set_threads):
    x, dy = torch.randn(2, 400, *SHAPE[1:])
    set_threads(1)
    serial = results(case, x, dy)
    set_threads(3)
    assert_close(results(case, x, dy), serial, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_work_goes_to_atens_threads(set_threads):
    def live_threads():
        return len(os.listdir("/proc/self/task"))

    x = torch.randn(1024, 1024)
    set_threads(live_threads() + 2)
    before = live_threads()  # ATen starts its workers when it is first given work for them
    fq.dynamic_fake_quant(x, fq.mx(fq.float8_e4m3fn))
    assert live_threads() > before


@each_case
def test_empty_batch(case):
    x = torch.empty(0, *SHAPE[1:])
    y, dx, *parameter_gradients = results(case, x, x)
    assert y.shape == dx.shape == x.shape
    assert not any(gradient.any() for gradient in parameter_gradients)


def test_scalar():
    assert fq.fake_quant(torch.tensor(1.3), fq.Scheme(fq.qint4), torch.tensor(0.5)).item() == 1.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fq.fake_quant(x, SYMMETRIC, torch.ones(3)), "needs 8 scales, got 3"),
        (lambda x: fq.fake_quant(x, SYMMETRIC, torch.zeros(8)), "must be positive"),
        (lambda x: fq.lsq(x, SYMMETRIC, torch.full((8,), torch.nan)), "must be finite"),
        (lambda x: fq.dynamic_fake_quant(x.double(), AFFINE), "float16, got Double"),
        (lambda x: fq.dynamic_fake_quant(x[0, 0, 0], AFFINE), "names an axis"),
        (lambda x: fq.dynamic_fake_quant(x[(None,) * 5], AFFINE), "at most 8 axes"),
        (lambda x: fq.dynamic_fake_quant(x, fq.Scheme(fq.IntFormat(3, 3))), "qmin < qmax"),
        (lambda x: fq.dynamic_qparams(x, fq.Scheme(fq.qint4, fq.per_group(0, 0))), "positive"),
        (lambda x: fq.dynamic_qparams(x, fq.nvfp4()), "tensor scale"),
        (lambda x: ops.dynamic_fake_quant(x, [0, -8, 7]), "Scheme.encode"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(torch.randn(SHAPE))


def test_learned_ops_refuse_a_second_derivative():
    inputs = leaves("lsq", torch.randn(SHAPE))
    (dx,) = torch.autograd.grad(forward("lsq", *inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()
