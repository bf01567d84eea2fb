// Only the tool's command line is promised, so the released tests run today's program.
#pragma once

#include <sys/wait.h>

#include <cstdint>
#include <cstdlib>
#include <fakequant/io/safetensors.hpp>
#include <ostream>
#include <regex>
#include <string>
#include <vector>

#include "io/scratch.hpp"

namespace rounding {

using Extents = std::vector<std::int64_t>;

enum class ProgressStyle { lines };

struct Host {
  std::ostream& out;
  std::ostream& err;
  ProgressStyle progress;
  const void* timer;
};

inline std::string for_shell(const std::string& word) {
  return " '" + std::regex_replace(word, std::regex("'"), R"('\'')") + "'";
}

inline int run_tool(int argc, const char* const* argv, const Host& host) {
  const fakequant::test::Scratch scratch;
  std::string command = for_shell(TODAYS_TOOL);
  for (int i = 1; i < argc; ++i) command += for_shell(argv[i]);
  command += " >" + for_shell(scratch.path("out")) + " 2>" + for_shell(scratch.path("err"));
  const int status = std::system(command.c_str());
  host.out << fakequant::test::file_bytes(scratch.path("out"));
  host.err << fakequant::test::file_bytes(scratch.path("err"));
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace rounding
