# The other stages test compiled mode. This one runs a part of the same tests header-only: those that
# replay the records of other frameworks, and the manual's programs.
source .ci/common.sh
apt_install g++ ninja-build libeigen3-dev catch2 nlohmann-json3-dev libcli11-dev

cmake -S . -B build/header-only -G Ninja -DCMAKE_CXX_COMPILER=g++ -DFAKEQUANT_BUILD_TESTS=ON \
  -DFAKEQUANT_WERROR=ON -DFAKEQUANT_HEADER_ONLY=ON
cmake --build build/header-only -j "$(nproc)" --target test_{compat,formats,docs}
cd build/header-only
ctest --output-on-failure --no-tests=error -j "$(nproc)" --tests-regex '^(compat|formats|docs)$'
