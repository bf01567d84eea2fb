// The results as a table, as CSV and as JSON.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "rounding/ranking.hpp"
#include "rounding/results.hpp"
#include "rounding/text.hpp"

namespace rounding {

struct Figure {
  const char* key;
  const char* heading;
  const char* table_format;
  double table_factor;
  double value;
};

/// The numbers of one row, which all three outputs share.
inline std::array<Figure, 8> figures(const Sums& sums, const Speed& speed) {
  return {{
      {"bits_per_value", "bits", "%.2f", 1, sums.bits_per_value()},
      {"sqnr_db", "SQNR dB", "%.2f", 1, sums.sqnr_db()},
      {"bias", "bias %", "%+.3f", 100, sums.bias()},
      {"magnitude_bias", "|x| bias %", "%+.3f", 100, sums.magnitude_bias()},
      {"clipped_share", "clipped %", "%.3f", 100, sums.clipped_share()},
      {"drift", "drift %", "%+.0f", 100, sums.drift()},
      {"ns_per_value", "ns/value", "%.2f", 1, speed.ns_per_value},
      {"ratio_to_copy", "x copy", "%.1f", 1, speed.ratio_to_copy},
  }};
}

inline constexpr std::array<const char*, 3> kLabelKeys{"format", "granularity", "rounding"};

inline std::array<std::string, 3> labels(const Candidate& candidate) {
  return {candidate.format, candidate.granularity, fq::to_string(candidate.scheme.rounding)};
}

using Cells = std::vector<std::string>;

/// Labels go to the left of their columns and numbers to the right. An empty row is a blank line.
/// Cells after the first `columns` are not padded.
inline std::string aligned(const std::vector<Cells>& rows, std::size_t columns) {
  std::vector<std::size_t> widths(rows[0].size());
  for (const Cells& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Cells& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(i < columns ? widths[i] - row[i].size() : 0, ' ');
      text += (i == 0 ? "" : "  ") + (i < kLabelKeys.size() ? row[i] + padding : padding + row[i]);
    }
    text += '\n';
  }
  return text;
}

inline std::string section_table(const Results& results, const Section& section) {
  std::vector<Cells> rows{{kLabelKeys.begin(), kLabelKeys.end()}};
  for (const Figure& figure : figures({}, {})) rows[0].emplace_back(figure.heading);
  const std::vector<Candidate>& candidates = results.candidates;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    const fq::Rounding first_mode = candidates[0].scheme.rounding;
    const bool starts_group = i > 0 && candidates[i].scheme.rounding == first_mode &&
                              candidates[i - 1].scheme.rounding != first_mode;
    if (starts_group) rows.emplace_back();
    const auto names = labels(candidates[i]);
    Cells& row = rows.emplace_back(names.begin(), names.end());
    for (const Figure& figure : figures(section.sums[i], results.speeds[i])) {
      const double shown = figure.value * figure.table_factor;
      row.push_back(std::isnan(shown) ? "-" : printed(figure.table_format, shown));
    }
  }
  return aligned(rows, rows[0].size());
}

inline std::string worst_table(const Results& results) {
  std::vector<Cells> rows{{kLabelKeys.begin(), kLabelKeys.end()}};
  rows[0].insert(rows[0].end(), {"SQNR dB", "total dB", "error %", "values", "tensor"});
  for (const std::size_t i : ranked_candidates(results.candidates)) {
    if (i > 0) rows.emplace_back();
    const auto names = labels(results.candidates[i]);
    const Sums& total = results.total.sums[i];
    for (const Section* tensor : worst_first(results.tensors, i, results.worst)) {
      const Sums& sums = tensor->sums[i];
      const double share = sums.squared_error / total.squared_error;
      rows.push_back({names[0], names[1], names[2], printed("%.2f", sums.sqnr_db()),
                      printed("%.2f", total.sqnr_db()),
                      std::isnan(share) ? "-" : printed("%.1f", 100 * share),
                      printed("%.0f", sums.values), plain_text(tensor->name)});
    }
  }
  return "The worst tensors, each with its share of the total's squared error\n\n" +
         aligned(rows, rows[0].size() - 1) + "\n";
}

inline std::string tensor_tables(const Results& results) {
  std::string text;
  for (const Section* tensor : worst_first(results.tensors, 0, results.tensors.size())) {
    text += plain_text(tensor->name) + "\n\n" + section_table(results, *tensor) + "\n";
  }
  if (results.tensors.size() < 2) return text;
  return text + "Tensors are in order of the first row's SQNR. --worst N lists only the worst.\n\n";
}

inline std::string as_table(const Results& results) {
  const std::string text = (results.each_tensor ? tensor_tables(results) : "") +
                           (results.worst > 0 ? worst_table(results) : "");
  return text + plain_text(results.total.name) + ": " + results.extent() + ", " +
         results.instruction_set + " kernels\n\n" + section_table(results, results.total) +
         "\nbits: per value, with scales and zero points. bias: mean error, in % of the RMS.\n"
         "drift: error after many small updates; at -100 all were lost, at 0 all were kept.\n";
}

inline std::string csv_rows(const Results& results, const char* scope, const Section& section) {
  std::string text;
  for (std::size_t i = 0; i < results.candidates.size(); ++i) {
    text += scope + ("," + csv_text(section.name));
    for (const std::string& label : labels(results.candidates[i])) text += "," + label;
    for (const Figure& figure : figures(section.sums[i], results.speeds[i])) {
      text += std::isnan(figure.value) ? "," : printed(",%.7g", figure.value);
    }
    text += '\n';
  }
  return text;
}

inline std::string csv_header() {
  std::string text = "scope,name";
  for (const char* key : kLabelKeys) text += std::string(",") + key;
  for (const Figure& figure : figures({}, {})) text += std::string(",") + figure.key;
  return text + '\n';
}

inline std::string as_csv(const Results& results) {
  std::string text = csv_header() + csv_rows(results, "total", results.total);
  for (const Section* tensor : reported_tensors(results)) {
    text += csv_rows(results, "tensor", *tensor);
  }
  return text;
}

inline nlohmann::json json_section(const Results& results, const Section& section) {
  nlohmann::json rows = nlohmann::json::array();
  for (std::size_t i = 0; i < results.candidates.size(); ++i) {
    nlohmann::json& row = rows.emplace_back();
    const auto names = labels(results.candidates[i]);
    for (std::size_t k = 0; k < names.size(); ++k) row[kLabelKeys[k]] = names[k];
    for (const Figure& figure : figures(section.sums[i], results.speeds[i])) {
      row[figure.key] = figure.value;
    }
  }
  const auto values = static_cast<std::int64_t>(section.sums.at(0).values);
  return {{"name", section.name}, {"values", values}, {"schemes", rows}};
}

inline std::string as_json(const Results& results) {
  nlohmann::json root{{"instruction_set", results.instruction_set},
                      {"notes", results.notes},
                      {"total", json_section(results, results.total)},
                      {"tensors", nlohmann::json::array()}};
  for (const Section* tensor : reported_tensors(results)) {
    root["tensors"].push_back(json_section(results, *tensor));
  }
  return root.dump(2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace rounding
