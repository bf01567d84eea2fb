# The test programs that use threads, under ThreadSanitizer. Threads share out the work in the same
# way on every instruction set, so one vector set is enough.
source .ci/common.sh
apt_install g++ ninja-build libeigen3-dev catch2 nlohmann-json3-dev libcli11-dev

cmake -S . -B build/threads -G Ninja -DCMAKE_CXX_COMPILER=g++ \
  -DCMAKE_CXX_FLAGS="-fsanitize=thread -DFAKEQUANT_NO_AVX512" \
  -DFAKEQUANT_BUILD_TESTS=ON -DFAKEQUANT_KERNEL_OPTIMIZATION=-O1
cmake --build build/threads -j "$(nproc)" --target test_{ops,observers,algorithms,quantizers}
# The sanitizer cannot start under the widest address randomization. Huge tests use one thread.
printf 'build/threads/tests/test_%s\n' ops quantizers observers algorithms |
  TSAN_OPTIONS=halt_on_error=1 xargs -P "$(nproc)" -I{} setarch -R {} '~[huge]'
