# The Open MPI example gets the results of one process on 2 and 4 ranks.
source .ci/common.sh
CXXFLAGS='-Wall -Wextra -Wpedantic -Werror' examples/mpi/run 2 4
apt_install clang-tidy-22
read -ra mpi_folders < <(mpicxx --showme:incdirs)
clang-tidy-22 --quiet --header-filter=examples/mpi examples/mpi/calibrate.cpp -- -std=c++17 \
  -Wall -Wextra -Wpedantic -DOMPI_SKIP_MPICXX -Iinclude -isystem /usr/include/eigen3 \
  "${mpi_folders[@]/#/-isystem}"
