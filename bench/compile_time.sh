#!/usr/bin/env bash
# How long the first program takes to compile, beside a file that only includes Eigen's Tensor.
set -euo pipefail
cd "$(dirname "$0")/.."

compile=("${CXX:-g++}" -std=c++17 -O2 -Iinclude -I"${EIGEN_INCLUDE_DIR:-/usr/include/eigen3}" -c -o /dev/null)
TIMEFORMAT=%R
for _ in 1 2 3; do
  eigen+=("$({ time "${compile[@]}" -x c++ /dev/null -include unsupported/Eigen/CXX11/Tensor; } 2>&1)")
  first+=("$({ time "${compile[@]}" tests/consumers/first_program.cpp; } 2>&1)")
done
median() { printf '%s\n' "$@" | sort -n | sed -n 2p; }
awk -v eigen="$(median "${eigen[@]}")" -v first="$(median "${first[@]}")" \
  'BEGIN { printf "Eigen %.2f s, first program %.2f s: %.2f times\n", eigen, first, first / eigen }'
