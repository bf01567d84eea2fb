// Where the results go. Destinations are checked before anything is measured, and again
// before they are written.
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
#include "rounding/own_output.hpp"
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
  if (fs::exists(path) && !is_replaceable(path)) {
    return "it exists and is not a CSV, JSON or SVG from this tool; name another file, or remove "
           "it";
  }
  const fs::path folder = fs::absolute(fq::detail::follow_links(path)).parent_path();
  if (!fs::is_directory(folder)) return "its folder does not exist";
  return ::access(folder.c_str(), W_OK) == 0 ? nullptr : "its folder is not writable";
}

inline void refuse_output(const Output& output, const char* objection) {
  if (objection == nullptr) return;
  throw std::invalid_argument("cannot write to " + output.path + ": " + objection);
}

/// What was asked for, and the table unless standard output is taken. The table comes last, since
/// standard output may lead to one of the files, which would then no longer be empty.
inline std::vector<Output> choose_outputs(const Settings& settings) {
  namespace fs = std::filesystem;
  std::vector<Output> outputs;
  std::set<fs::path> taken;
  for (const Output& output :
       {Output{settings.csv, as_csv}, {settings.json, as_json}, {settings.svg, as_svg}}) {
    if (output.path.empty()) continue;
    const bool is_file = output.path != "-";
    if (is_file) refuse_output(output, objection_to(output.path, settings));
    const fs::path place =
        is_file ? fs::weakly_canonical(fs::absolute(fq::detail::follow_links(output.path))) : "-";
    if (!taken.insert(place).second) refuse_output(output, "two outputs go there");
    outputs.push_back(output);
  }
  if (taken.count("-") == 0) outputs.push_back({"-", as_table});
  return outputs;
}

inline void write_output(const Output& output, const Results& results, const Settings& settings,
                         std::ostream& out) {
  const std::string text = output.render(results);
  if (output.path != "-") {
    refuse_output(output, objection_to(output.path, settings));
    return fq::detail::replace_file(output.path, {text});
  }
  if (!(out << text << std::flush)) throw std::runtime_error("cannot write to standard output");
}

}  // namespace rounding
