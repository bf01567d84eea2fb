#!/usr/bin/env bash
# How long two small programs take to compile in each mode, beside a file that only includes Eigen's
# Tensor. The files take turns, and each figure is the median of ROUNDS (default 5).
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
echo '#include <unsupported/Eigen/CXX11/Tensor>' >"$work/eigen.cpp"
awk '/^```/ { inside = $0 == "```cpp"; next } inside' README.md >"$work/readme.cpp"

compile=("${CXX:-g++}" -std=c++17 -O2 -Iinclude -I"${EIGEN_INCLUDE_DIR:-/usr/include/eigen3}" -c -o /dev/null)
TIMEFORMAT=%R
measure() { { time "${compile[@]}" "${@:2}" 2>&3; } 3>&2 2>>"$work/$1"; }
for ((round = 0; round < ${ROUNDS:-5}; ++round)); do
  measure Eigen "$work/eigen.cpp"
  measure "first program" tests/consumers/first_program.cpp
  measure "first program in compiled mode" -DFAKEQUANT_COMPILED tests/consumers/first_program.cpp
  measure "README's program" "$work/readme.cpp"
  measure "README's program in compiled mode" -DFAKEQUANT_COMPILED "$work/readme.cpp"
done

median() { sort -n "$work/$1" | awk '{ times[NR] = $1 } END { print times[int((NR + 1) / 2)] }'; }
for name in {first,"README's"}" program"{," in compiled mode"}; do
  awk -v name="$name" -v eigen="$(median Eigen)" -v own="$(median "$name")" \
    'BEGIN { printf "Eigen %.2f s, %s %.2f s: %.2f times\n", eigen, name, own, own / eigen }'
done
