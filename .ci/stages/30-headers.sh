# Every header compiles alone, after Eigen, which is precompiled to save time. The .cuh headers are
# left to nvcc, and those of one instruction set come in through simd/pack.hpp.
source .ci/common.sh
apt_install g++ libeigen3-dev nlohmann-json3-dev
compile=(g++ -std=c++17 -Wall -Wextra -Wpedantic -Werror -Iinclude -isystem /usr/include/eigen3)

mkdir -p build/headers
echo '#include <unsupported/Eigen/CXX11/Tensor>' >build/headers/eigen.hpp
"${compile[@]}" -x c++-header build/headers/eigen.hpp

tracked 'include/*.hpp' ':!:*/simd/avx*.hpp' ':!:*/simd/neon.hpp' ':!:*/simd/pack_body.hpp' |
  sed 's|^include/||' |
  for_each_line "${compile[@]}" -fsyntax-only -x c++ /dev/null -include build/headers/eigen.hpp -include
