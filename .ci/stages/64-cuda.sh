# All that needs nvcc compiles at the oldest end of what is promised: CUDA 12, for compute capability
# 7.5. The kernels use no local memory, and keep their bits under --use_fast_math. Their logic is
# tested on the host, in the ordinary suite; `./run gpu` needs a GPU.
source .ci/common.sh
apt_install g++ ninja-build clang-tidy-22 libeigen3-dev catch2 libbenchmark-dev nlohmann-json3-dev libcli11-dev

toolkit=$PWD/build/conda-cuda-12
[[ -x $toolkit/bin/nvcc ]] || micromamba create --quiet --yes -p "$toolkit" -c conda-forge \
  cuda-version=12.4 cuda-nvcc-impl libcublas-dev
export CUDACXX=$toolkit/bin/nvcc

build=$PWD/build/cuda-compile
mkdir -p "$build/kept"
cmake -S bench/cuda -B "$build" -G Ninja -DCMAKE_CUDA_ARCHITECTURES=75-real -DFAKEQUANT_WERROR=ON \
  -DFAKEQUANT_KERNEL_OPTIMIZATION='-O0;-DFAKEQUANT_NO_AVX512' -DCUDAToolkit_ROOT="$toolkit" \
  -DCMAKE_CUDA_FLAGS="--use_fast_math -Xptxas=--warn-on-local-memory-usage --keep --keep-dir $build/kept"
cmake --build "$build" -j "$(nproc)" --target all every_header

grep -q 'div\.rn\.f32' "$build/kept/fakequant_cuda_0.ptx"
# Cutting to an integer gives 0 for a subnormal, flushed or not.
if grep -hE '\.(ftz|approx|full)\.' "$build"/kept/*.ptx | grep -vE 'cvt\.rzi\.ftz\.[su]32\.f32' | head; then
  echo "These instructions flush subnormals or approximate; use simd/exact.hpp." >&2
  exit 1
fi

printf '%s\n' bench/cuda/main.cpp examples/cuda/train.cpp |
  xargs -P "$(nproc)" -I {} clang-tidy-22 --quiet {} -- -std=c++17 -Wall -Wextra -Iinclude \
    -isystem /usr/include/eigen3 -isystem "$toolkit"/targets/*/include -DFAKEQUANT_COMPILED \
    -DFAKEQUANT_CUDA_COMPILED
