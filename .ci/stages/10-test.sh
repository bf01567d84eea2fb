# The README's test command, under g++ with warnings as errors.
source .ci/common.sh
apt_install g++ ninja-build
CXX=g++ ./run test -DFAKEQUANT_WERROR=ON
