"""Builds the ops against the stable ABIs of LibTorch 2.10 and CPython 3.10."""

import os
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

# In the repository `include` is a link to the library's headers, and in an sdist a copy of them.
fakequant = Path(os.environ.get("FAKEQUANT_INCLUDE_DIR", "include")).resolve()
eigen = Path(os.environ.get("EIGEN3_INCLUDE_DIR", "/usr/include/eigen3")).resolve()
if not (fakequant / "fakequant/fakequant.hpp").is_file():
    raise SystemExit(f"fakequant's headers are not in {fakequant}: set FAKEQUANT_INCLUDE_DIR")
if not (eigen / "Eigen/Core").is_file():
    raise SystemExit(f"Eigen is not in {eigen}: install it, or set EIGEN3_INCLUDE_DIR")

extension = CppExtension(
    "fakequant_torch._C",
    [f"src/{name}.cpp" for name in ("kernels", "ops", "parameters", "algorithms", "deploy")],
    include_dirs=[str(fakequant), str(eigen)],
    depends=[str(path) for folder in (fakequant, Path("src")) for path in folder.rglob("*.hpp")],
    define_macros=[("TORCH_TARGET_VERSION", "0x020a000000000000"), ("FAKEQUANT_COMPILED", None)],
    extra_compile_args=["-O2", "-g0", "-fvisibility=hidden"],
    py_limited_api=True,
)
setup(
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
