"""Records small floats from ml_dtypes and gfloat, and MX and NVFP4 blocks from torchao."""

from importlib.metadata import version
from itertools import product

import gfloat
import ml_dtypes
import numpy as np
import torch
from common import Recorder, with_neighbours
from gfloat import formats
from torchao.prototype.mx_formats import constants, mx_tensor, nvfp4_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode

record = Recorder("formats", {n: version(n) for n in ("ml_dtypes", "gfloat", "torchao", "torch")})
rng = record.rng
NAMED = (
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float6_e3m2fn",
    "float6_e2m3fn",
    "float4_e2m1fn",
)
ROUNDINGS = {
    "half_even": gfloat.RoundMode.TiesToEven,
    "half_away": gfloat.RoundMode.TiesToAway,
    "floor": gfloat.RoundMode.TowardNegative,
    "ceil": gfloat.RoundMode.TowardPositive,
    "toward_zero": gfloat.RoundMode.TowardZero,
}
MX_ELEMENTS = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "float6_e3m2fn": constants.DTYPE_FP6_E3M2,
    "float6_e2m3fn": constants.DTYPE_FP6_E2M3,
    "float4_e2m1fn": torch.float4_e2m1fn_x2,
}


def value_of_each_code(name):
    dtype = getattr(ml_dtypes, name)
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype("f4")


def midpoints(values):
    finite = np.unique(values[np.isfinite(values)]).astype(np.float64)
    return (finite[1:] + finite[:-1]) / 2


def every_hard_input(values):
    """Every value, every midpoint, the neighbours of both, and inputs past both ends."""
    finite = values[np.isfinite(values)]
    beyond = np.outer([-1, 1], [1.01 * finite.max(), 1.5 * finite.max(), 1e38])
    return with_neighbours(np.concatenate([finite, midpoints(values), beyond.ravel()]))


def ml_dtypes_casts():
    for name in (*NAMED, "float8_e4m3", "float8_e3m4", "float8_e4m3b11fnuz"):
        values = value_of_each_code(name)
        x, dtype = every_hard_input(values), getattr(ml_dtypes, name)
        largest = float(ml_dtypes.finfo(dtype).max)
        # The casts of ml_dtypes overflow to NaN or infinity; ONNX's and ours saturate.
        codes = np.clip(x, -largest, largest).astype(dtype).view(np.uint8)
        record.add("ml_dtypes", format=name, values=values, x=x, codes=codes)


def finite_format(exponent_bits, mantissa_bits):
    return gfloat.FormatInfo(
        "finite",
        1 + exponent_bits + mantissa_bits,
        1 + mantissa_bits,
        bias=2 ** (exponent_bits - 1) - 1,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=True,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    )


def gfloat_roundings():
    jobs = [
        (formats.format_info_ocp_e4m3, {"format": "float8_e4m3fn"}),
        (formats.format_info_ocp_e5m2, {"format": "float8_e5m2"}),
    ]
    for e, m in ((2, 1), (2, 3), (3, 2), (1, 2), (2, 2), (3, 1), (3, 0), (4, 2), (2, 5)):
        jobs.append((finite_format(e, m), {"exponent_bits": e, "mantissa_bits": m}))
    for info, description in jobs:
        values = gfloat.decode_ndarray(info, np.arange(2**info.k)).astype(np.float32)
        x, codes = every_hard_input(values), {}
        for name, mode in ROUNDINGS.items():
            rounded = gfloat.round_ndarray(info, x.astype(np.float64), mode, sat=True)
            codes[name] = gfloat.encode_ndarray(info, rounded).astype(np.uint8)
        record.add("gfloat", values=values, x=x, **codes, **description)


def blocks(peaks, steps, middles, size):
    """A block for each peak: it, and ties of `middles * step` with neighbours, cut to the peak."""
    rows = []
    for peak, step in zip(peaks, steps):
        row = rng.permutation(with_neighbours(rng.choice(middles, size // 2) * float(step)))[:size]
        row = np.where(np.abs(row) < peak, row, rng.uniform(-peak, peak, size)).astype(np.float32)
        row[rng.integers(size)] = rng.choice([-peak, peak])
        rows.append(row)
    return np.stack(rows)


def as_bytes(tensor):
    return tensor.view(torch.uint8).numpy()


def mx_peaks(name, rule):
    """Block maxima at and beside the point where `rule` raises the exponent, and anywhere."""
    info = ml_dtypes.finfo(getattr(ml_dtypes, name))
    top = 2 * np.frexp(float(info.max))[0]
    switch = {"floor": 1, "ceil": 1, "rceil": top, "even": 2 - 2.0 ** -(info.nmant + 1)}[rule]
    near = with_neighbours(switch * np.exp2(rng.integers(-40, 40, 2)))
    if rule == "rceil":
        # torchao takes ceil(log2(.)) in float32, which overlooks the first steps past the switch.
        near[4:] *= np.float32(1 + 2**-16)
    return np.concatenate([near, np.exp2(rng.uniform(-100, 100, 5)), [0]]).astype(np.float32)


def torchao_mx():
    for (name, element), mode in product(MX_ELEMENTS.items(), ScaleCalculationMode):
        rule = mode.name.lower()
        peaks = mx_peaks(name, rule)
        trial = torch.from_numpy(np.repeat(peaks, 32).reshape(-1, 32))
        steps = mx_tensor.get_fp_scale(mx_tensor.to_mx(trial, element, 32, mode)[0]).flatten()
        x = blocks(peaks, steps, midpoints(value_of_each_code(name)), 32).reshape(4, 96)
        scale, codes = mx_tensor.to_mx(torch.from_numpy(x), element, 32, mode)
        y = mx_tensor.to_dtype(codes, scale, element, 32, torch.float32).numpy()
        arrays = {"x": x, "y": y, "scale_codes": as_bytes(scale), "codes": as_bytes(codes)}
        record.add("mx", format=name, rule=rule, **arrays)


def gfloat_mxint8():
    peaks = np.exp2(rng.integers(-30, 30, 8)) * [1, 1.1, 1.3, 1.5, 1.7, 1.9, 1.99, 1.9999]
    steps = np.exp2(np.floor(np.log2(peaks)) - 6)
    x = blocks(peaks.astype(np.float32), steps, np.arange(-128, 128) + 0.5, 32)
    # gfloat has the code -128, which a symmetric MXINT8 leaves out.
    x = np.where(x < -127 * steps[:, None], -x, x)
    info, rule = formats.format_info_mxint8, gfloat.compute_scale_amax
    y = [gfloat.quantize_block(info, row.astype(np.float64), rule) for row in x]
    record.add("mxint8", x=x, y=np.array(y, np.float32))


def to_nvfp4(x, two_level):
    data = torch.from_numpy(x)
    scale = nvfp4_tensor.per_tensor_amax_to_scale(data.abs().max()) if two_level else None
    return nvfp4_tensor.NVFP4Tensor.to_nvfp4(data, per_tensor_scale=scale)


def torchao_nvfp4():
    scale_ties = midpoints(value_of_each_code("float8_e4m3fn"))
    middles = midpoints(value_of_each_code("float4_e2m1fn"))
    for two_level, largest in product((True, False), (2688, *np.exp2(rng.uniform(-12, 14, 4)))):
        unit = largest / 448 if two_level else 6
        near = with_neighbours(rng.choice(scale_ties[scale_ties > 0], 5) * unit)
        others = largest * np.array([1, 0, *np.exp2(rng.uniform(-20, 0, 7))])
        peaks = np.concatenate([near, others]).astype(np.float32)
        steps = to_nvfp4(np.repeat(peaks, 16).reshape(-1, 16), two_level).get_hp_scales()
        x = blocks(peaks, steps.flatten(), middles, 16).reshape(6, 64)
        got = to_nvfp4(x, two_level)
        arrays = {"x": x, "y": got.dequantize().numpy(), "codes": as_bytes(got.qdata)}
        arrays["scale"] = got.scale.float().numpy()
        if two_level:
            arrays["tensor_scale"] = got.per_tensor_scale.numpy()
        record.add("nvfp4", **arrays)


ml_dtypes_casts()
gfloat_roundings()
torchao_mx()
gfloat_mxint8()
torchao_nvfp4()
record.save()
