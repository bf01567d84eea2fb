# Every header compiles alone. The .cuh headers are left to nvcc, and those of one instruction set
# come in through simd/native.hpp.
source .ci/common.sh
apt_install g++ libeigen3-dev nlohmann-json3-dev
tracked 'include/*.hpp' ':!:*/simd/avx2.hpp' ':!:*/simd/neon.hpp' | sed 's|^include/||' |
  for_each_line g++ -std=c++17 -Wall -Wextra -Wpedantic -Werror -fsyntax-only \
    -Iinclude -isystem /usr/include/eigen3 -x c++ /dev/null -include
