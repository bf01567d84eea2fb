# Every header compiles alone. The CUDA headers are left to nvcc.
source .ci/common.sh
apt_install g++ libeigen3-dev nlohmann-json3-dev
tracked 'include/*.hpp' ':!:include/fakequant/cuda' | sed 's|^include/||' |
  for_each_line g++ -std=c++17 -Wall -Wextra -Wpedantic -Werror -fsyntax-only \
    -Iinclude -isystem /usr/include/eigen3 -x c++ /dev/null -include
