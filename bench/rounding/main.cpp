#include <unistd.h>

#include <iostream>

#include "rounding/npz.hpp"
#include "rounding/speed.hpp"
#include "rounding/tool.hpp"

int main(int argc, char** argv) {
  using rounding::ProgressStyle;
  const auto progress =
      ::isatty(STDERR_FILENO) != 0 ? ProgressStyle::in_place : ProgressStyle::lines;
  return rounding::run_tool(
      argc, argv, {std::cout, std::cerr, progress, rounding::time_candidates, rounding::open_npz});
}
