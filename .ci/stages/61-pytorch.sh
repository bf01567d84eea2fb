# The PyTorch package: installed with pip, tested with its exports on their real runtimes, and linted
# against PyTorch's headers.
source .ci/common.sh
apt_install clang-tidy-22 libeigen3-dev
llama_cpp # without it, its tests would be skipped
./run pytest -q

site=$(echo "${FAKEQUANT_BUILD_DIR:-build}"/venv/torch/lib/python*/site-packages)
# cuda.cpp needs the CUDA headers, which PyTorch brings.
tracked 'python/*.cpp' |
  xargs -P "$(nproc)" -I {} clang-tidy-22 --quiet {} -- -std=c++20 -Wall -Wextra -Wpedantic -Iinclude -Itests -Ipython/src \
    -isystem /usr/include/eigen3 -isystem "$site/torch/include" -DFAKEQUANT_COMPILED \
    -isystem "$site"/nvidia/cu*[0-9]/include -DUSE_CUDA -DFAKEQUANT_CUDA_COMPILED -DTORCH_TARGET_VERSION=0x020a000000000000
