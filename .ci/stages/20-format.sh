# clang-format on all C++ and CUDA.
source .ci/common.sh
apt_install clang-format
tracked '*.hpp' '*.cpp' '*.cuh' '*.cu' | xargs -d '\n' clang-format --dry-run --Werror
