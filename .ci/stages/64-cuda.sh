# Every CUDA kernel compiles with nvcc, warnings as errors, and keeps its bits under --use_fast_math.
# Their logic is tested on the host, in the ordinary suite; bench/cuda/run needs a GPU.
source .ci/common.sh
apt_install g++ ninja-build libeigen3-dev catch2 libbenchmark-dev nlohmann-json3-dev libcli11-dev

if ! command -v nvcc >/dev/null; then
  toolkit=$PWD/build/conda-cuda
  [[ -x $toolkit/bin/nvcc ]] ||
    micromamba create --quiet --yes -p "$toolkit" -c conda-forge cuda-nvcc-impl=13.0
  export CUDACXX=$toolkit/bin/nvcc
fi

kept=$PWD/build/cuda-compile/kept
mkdir -p "$kept"
cmake -S bench/cuda -B build/cuda-compile -G Ninja -DCMAKE_CUDA_ARCHITECTURES=80-real \
  -DFAKEQUANT_WERROR=ON -DCMAKE_CUDA_FLAGS="--use_fast_math --keep --keep-dir $kept"
cmake --build build/cuda-compile -j "$(nproc)" --target gpu_device fakequant_bench_cuda

grep -q 'div\.rn\.f32' "$kept/gpu_device.ptx"
# Cutting to an integer gives 0 for a subnormal, flushed or not.
if grep -E '\.(ftz|approx|full)\.' "$kept/gpu_device.ptx" | grep -vF cvt.rzi.ftz.s32.f32; then
  echo "These instructions flush subnormals or approximate; use simd/exact.hpp." >&2
  exit 1
fi
