// Where the results go. Destinations are checked before anything is measured.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <ostream>
#include <set>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "fakequant/io/file.hpp"
#include "rounding/chart.hpp"
#include "rounding/report.hpp"
#include "rounding/settings.hpp"

namespace rounding {

struct Output {
  std::string path;
  std::string (*render)(const Results&);
};

/// Why results must not be written to `path`, or null.
inline const char* objection_to(const std::filesystem::path& path, const Settings& settings) {
  namespace fs = std::filesystem;
  std::error_code missing;
  for (const std::string& file : settings.files) {
    if (fs::equivalent(file, path, missing)) return "it is one of the inputs";
  }
  if (path.extension() == ".npy" || path.extension() == ".safetensors") {
    return "it is named like a file of tensors; --csv, --json and --svg each take a file to write";
  }
  if (fs::exists(path) && !fs::is_regular_file(path)) {
    return "it is not a regular file; use - for standard output";
  }
  const fs::path folder = fs::absolute(path).parent_path();
  if (!fs::is_directory(folder)) return "its folder does not exist";
  return ::access(folder.c_str(), W_OK) == 0 ? nullptr : "its folder is not writable";
}

/// What was asked for, and the table unless standard output is taken.
inline std::vector<Output> choose_outputs(const Settings& settings) {
  std::vector<Output> outputs;
  std::set<std::filesystem::path> taken;
  for (const Output& output :
       {Output{settings.csv, as_csv}, {settings.json, as_json}, {settings.svg, as_svg}}) {
    if (output.path.empty()) continue;
    const bool is_file = output.path != "-";
    const char* objection = is_file ? objection_to(output.path, settings) : nullptr;
    if (!taken.insert(is_file ? std::filesystem::absolute(output.path).lexically_normal() : "-")
             .second) {
      objection = "two outputs go there";
    }
    if (objection != nullptr) {
      throw std::invalid_argument("cannot write to " + output.path + ": " + objection);
    }
    outputs.push_back(output);
  }
  if (taken.count("-") == 0) outputs.insert(outputs.begin(), {"-", as_table});
  return outputs;
}

inline void write_output(const Output& output, const Results& results, std::ostream& out) {
  const std::string text = output.render(results);
  if (output.path != "-") return fq::detail::replace_file(output.path, {text});
  if (!(out << text << std::flush)) throw std::runtime_error("cannot write to standard output");
}

}  // namespace rounding
