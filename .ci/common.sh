# Sourced by every stage, from the root of the repository.
set -euo pipefail
source cmake/packages.sh
# Where there is nvcc, the package's CUDA part is built for one architecture.
export CUDAARCHS=${CUDAARCHS:-80-virtual}
# Stages share the cores, so PyTorch's idle threads must not spin.
export OMP_WAIT_POLICY=passive
# The tests start many interpreters, and each would compile PyTorch's sources again.
unset PYTHONDONTWRITEBYTECODE
# With huge pages for its heap, clang is about a tenth faster.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1

# Prints the files of the repository that match the given patterns.
tracked() { git ls-files -- "$@"; }

# Runs a command once for each line of standard input, on every core.
for_each_line() { xargs --no-run-if-empty -d '\n' -n 1 -P "$(nproc)" "$@"; }
