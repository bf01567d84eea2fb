# The tests again with everything changed: clang with warnings as errors, AddressSanitizer and
# UndefinedBehaviorSanitizer, Eigen 5 and Catch2 v3.
source .ci/common.sh
apt_install clang libclang-rt-dev lld ninja-build libzip-dev
command -v micromamba >/dev/null || { echo "This stage gets its libraries with micromamba."; exit 1; }

libraries=$PWD/build/conda
# Later builds of Catch2 need a newer libstdc++ than Debian 12's.
[[ -d $libraries/include/catch2 ]] || micromamba create --quiet --yes --no-deps -p "$libraries" \
  -c conda-forge eigen=5.0.1 catch2=3.6.0 cli11=2.7.2 nlohmann_json=3.12.0

# Instrumented kernels are slow to compile, and are of no use where they cannot run.
runnable_kernels=$(grep -qw avx512f /proc/cpuinfo || echo -DFAKEQUANT_NO_AVX512)

# With its usual register allocator, or with each address check inline, clang spends minutes more on
# the instrumented kernels.
kernel_flags='-O1;SHELL:-mllvm -optimize-regalloc=0;-fsanitize-address-outline-instrumentation'
cmake -S . -B build/sanitizers -G Ninja -DCMAKE_PREFIX_PATH="$libraries" \
  -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld \
  -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all $runnable_kernels" \
  -DFAKEQUANT_BUILD_TESTS=ON -DFAKEQUANT_WERROR=ON -DFAKEQUANT_KERNEL_OPTIMIZATION="$kernel_flags"
cmake --build build/sanitizers -j "$(nproc)"
cd build/sanitizers
ctest --output-on-failure --no-tests=error -j "$(nproc)" --label-exclude consumer
