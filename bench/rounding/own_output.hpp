// Telling a file that this tool wrote from any other, by what it holds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>

#include "fakequant/io/file.hpp"
#include "rounding/chart.hpp"
#include "rounding/report.hpp"
#include "rounding/text.hpp"

namespace rounding {

inline bool is_own_csv(const std::string& text) {
  std::istringstream rows(text.substr(csv_header().size()));
  for (std::string row; std::getline(rows, row);) {
    if (!starts_with(row, "total,\"") && !starts_with(row, "tensor,\"")) return false;
  }
  return true;
}

inline bool is_own_json(const std::string& text) {
  const auto root = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  return root.size() == 4 && root.contains("notes") && root.contains("tensors") &&
         root.contains("total") && root["total"].contains("schemes");
}

inline bool is_own_svg(const std::string& text) {
  return text.find(std::string(">") + kChartSubtitle) != std::string::npos &&
         ends_with(text, "</text>\n</svg>\n");
}

/// Whether a regular file is empty, or a CSV, JSON or SVG of this tool's. No more than the start of
/// any other file is read.
inline bool is_replaceable(const std::filesystem::path& path) {
  fq::detail::InputFile file(path);
  const std::string start = file.text(0, std::min<std::int64_t>(file.size(), 256));
  const auto whole = [&] { return file.text(0, file.size()); };
  if (starts_with(start, csv_header())) return is_own_csv(whole());
  if (starts_with(start, "{\n  \"instruction_set\": \"")) return is_own_json(whole());
  if (starts_with(start, R"(<svg xmlns="http://www.w3.org/2000/svg" width=")")) {
    return is_own_svg(whole());
  }
  return start.empty();
}

}  // namespace rounding
