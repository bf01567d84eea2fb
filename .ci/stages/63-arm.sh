# The Catch2 suite on NEON: natively on an Arm machine, else cross-built and run under qemu-user.
source .ci/common.sh
apt_install clang-tidy-22 ninja-build libeigen3-dev catch2 nlohmann-json3-dev libcli11-dev

options=(-DFAKEQUANT_BUILD_TESTS=ON -DFAKEQUANT_WERROR=ON)
if [[ $(uname -m) == aarch64 ]]; then
  apt_install g++
else
  apt_install g++-aarch64-linux-gnu qemu-user
  options+=(-DCMAKE_TOOLCHAIN_FILE=cmake/aarch64-linux-gnu.cmake)
fi

clang-tidy-22 --quiet include/fakequant/simd/pack.hpp -- -x c++ -std=c++17 --target=aarch64-linux-gnu \
  -Wall -Wextra -Wpedantic -Wno-pragma-once-outside-header -Iinclude

cmake -S . -B build/arm -G Ninja "${options[@]}"
# The comparison tool and the manual's programs have no vector code of their own.
suites=(core ops observers algorithms quantizers formats compat deploy io)
cmake --build build/arm -j "$(nproc)" --target "${suites[@]/#/test_}"
cd build/arm
ctest --output-on-failure --no-tests=error -j "$(nproc)" --tests-regex "^($(IFS='|'; echo "${suites[*]}"))$"
