# A quick part of the matrix of compiler flags: each build gives the usual bits, or is refused.
source .ci/common.sh
[[ $(uname -m) == x86_64 ]] || { echo "The matrix is of x86-64 flags."; exit 0; }
apt_install g++ clang lld python3 libeigen3-dev
apt_install "g++-$(g++ -dumpversion)-multilib"
tests/flags/run.py --quick
