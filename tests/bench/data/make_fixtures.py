"""Has NumPy, safetensors and PyTorch write the files that the readers are tested on.

Needs numpy, ml_dtypes, safetensors and torch. Every 2x3x4 tensor holds (i - 8) / 4 at row-major
index i, which all the float types hold exactly.
"""

import pickle
import zipfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
RAMP = ((np.arange(24) - 8) / 4).reshape(2, 3, 4)


def save_npy(name, array, version=None):
    with open(HERE / f"{name}.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)


def make_npy():
    for bits in (16, 32, 64):
        save_npy(f"float{bits}", RAMP.astype(f"<f{bits // 8}"))
        save_npy(f"float{bits}_big_fortran", np.asfortranarray(RAMP.astype(f">f{bits // 8}")))
    save_npy("bfloat16", RAMP.astype(ml_dtypes.bfloat16))
    save_npy("version2", RAMP.astype("<f4"), (2, 0))
    save_npy("version3", RAMP.astype("<f4"), (3, 0))
    save_npy("scalar", np.array(1.5, "<f4"))
    save_npy("empty", np.zeros((0, 3), "<f4"))
    save_npy("int32", np.arange(3, dtype="<i4"))
    save_npy("objects", np.array([{}, None]))
    save_npy("structured", np.zeros(2, [("a", "<f4"), ("b", "<i4")]))


def make_npz():
    arrays = {
        "half": RAMP.astype("<f2"),
        "layer/größe": RAMP.astype("<f4"),
        "big_fortran": np.asfortranarray(RAMP.astype(">f8")),
        "steps": np.arange(3, dtype="<i8"),
        "labels": np.array(["cat", "dog"]),
        "objects": np.array([{}, None]),
        "records": np.zeros(2, [("a", "<f4")]),
    }
    np.savez(HERE / "stored.npz", **arrays)
    np.savez_compressed(HERE / "deflated.npz", **arrays)
    # The directory of an archive of over 2 GiB.
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 1):
        np.savez_compressed(HERE / "zip64.npz", **arrays)
    with zipfile.ZipFile(HERE / "bzip2.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(HERE / "float32.npy", "w.npy")


def make_safetensors():
    ramp = torch.from_numpy(RAMP)
    floats = ("float16", "bfloat16", "float32", "float64")
    tensors = {name: ramp.to(getattr(torch, name)) for name in floats}
    tensors |= {
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
        "int64": torch.tensor([-1, 2**40]),
        "bool": torch.tensor([True, False]),
        "float8": torch.tensor([1.0, -448.0]).to(torch.float8_e4m3fn),
    }
    save_file(tensors, HERE / "mixed.safetensors", {"format": "pt", "note": "größe"})


def make_pickles():
    torch.save({"weight": torch.zeros(1)}, HERE / "torch.pt")
    (HERE / "list.pkl").write_bytes(pickle.dumps([1.0, 2.0]))


if __name__ == "__main__":
    make_npy()
    make_npz()
    make_safetensors()
    make_pickles()
