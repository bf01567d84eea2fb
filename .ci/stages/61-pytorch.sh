# The PyTorch custom ops: installed with pip, tested, and linted against PyTorch's headers.
source .ci/common.sh
apt_install clang-tidy libeigen3-dev
examples/pytorch/run test -q

site=$(echo "${FAKEQUANT_BUILD_DIR:-build}"/venv/torch/lib/python*/site-packages)
clang-tidy --quiet examples/pytorch/src/ops.cpp -- -std=c++20 -Wall -Wextra -Wpedantic -Iinclude \
  -isystem /usr/include/eigen3 -isystem "$site/torch/include" \
  -DTORCH_TARGET_VERSION=0x020a000000000000
