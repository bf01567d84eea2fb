# The PyTorch package: installed with pip, tested with its exports on their real runtimes, and linted
# against PyTorch's headers.
source .ci/common.sh
apt_install clang-tidy libeigen3-dev
llama_cpp # without it, its tests would be skipped
./run pytest -q

site=$(echo "${FAKEQUANT_BUILD_DIR:-build}"/venv/torch/lib/python*/site-packages)
for source in ops parameters algorithms deploy; do echo "python/src/$source.cpp"; done |
  xargs -P "$(nproc)" -I {} clang-tidy --quiet {} -- -std=c++20 -Wall -Wextra -Wpedantic -Iinclude \
    -isystem /usr/include/eigen3 -isystem "$site/torch/include" -DFAKEQUANT_COMPILED \
    -DTORCH_TARGET_VERSION=0x020a000000000000
