# clang-tidy, with clang's warnings as errors. What needs the headers of PyTorch, MPI or CUDA is
# left to the stage that installs them. simd/pack.hpp brings in this machine's instruction set.
# In compiled mode the kernels are read once, in compiled.cpp, and not again with each test.
# Version 22 does not search the system's headers, and so takes a third of the time of version 14.
source .ci/common.sh
apt_install clang-tidy-22 libclang-rt-22-dev python3 libeigen3-dev catch2 libbenchmark-dev \
  nlohmann-json3-dev libcli11-dev zlib1g-dev libzip-dev
flags='-std=c++17 -Wall -Wextra -Wpedantic -Iinclude -Itests -Ibench -isystem /usr/include/eigen3
       -DFAKEQUANT_COMPILED -DEIGEN_USE_THREADS= -DFAKEQUANT_TEST_DIR="" -DFASHION_MNIST_DIR=""'
tracked '*.cpp' 'include/*.hpp' ':!:python' ':!:examples/mpi' ':!:examples/cuda' ':!:bench/cuda' \
  ':!:*/simd/avx*.hpp' ':!:*/simd/neon.hpp' ':!:*/simd/pack_body.hpp' |
  xargs -d '\n' python3 .ci/tidy.py --flags="$flags"
