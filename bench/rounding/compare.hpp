// One whole comparison: every scheme on every tensor, with one tensor in memory at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "rounding/candidates.hpp"
#include "rounding/measure.hpp"
#include "rounding/results.hpp"
#include "rounding/sources.hpp"

namespace rounding {

inline std::string title_for(const Settings& settings, const std::vector<Source>& sources) {
  if (!settings.title.empty()) return settings.title;
  if (sources.size() == 1) return sources[0].full_name();
  if (settings.files.empty()) return joined(settings.distributions, ", ");
  if (settings.files.size() > 1) return std::to_string(settings.files.size()) + " files";
  return std::filesystem::path(settings.files[0]).filename().string();
}

inline Tensor load_tensor(const Source& source, const Settings& settings) {
  Tensor tensor{source.shape, source.load()};
  if (settings.transpose && tensor.shape.size() > 1) return transposed(tensor);
  return tensor;
}

/// Notes what is odd about a tensor, and says whether it can be measured.
inline bool is_measurable(const Measurer& measurer, const std::string& name, Log& log) {
  if (const std::int64_t count = measurer.non_finite_count(); count > 0) {
    log.note(name + ": left out " + std::to_string(count) + " of its values: not finite as floats");
  }
  if (!measurer.has_signal()) log.note("skipped " + name + ": it has no value but zero");
  return measurer.has_signal();
}

/// Everything but the speeds.
inline Results compare(const Settings& settings, Log& log) {
  Results results;
  results.candidates = make_candidates(settings, log);
  const std::vector<Source> sources = select_sources(settings, log);
  const std::size_t count = results.candidates.size();
  results.instruction_set = fq::to_string(fq::instruction_set());
  results.total = {title_for(settings, sources), std::vector<Sums>(count)};
  results.speeds.resize(count);

  double work = 0;
  for (const Source& source : sources) work += static_cast<double>(elements(source.shape));
  double done = 0;
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const Source& source = sources[index];
    Section section{source.full_name(), {}};
    Measurer measurer(load_tensor(source, settings), settings, index);
    if (!is_measurable(measurer, section.name, log)) continue;
    for (std::size_t i = 0; i < count; ++i) {
      log.progress("measuring", done / work, section.name);
      section.sums.push_back(measurer.measure(results.candidates[i].scheme));
      results.total.sums[i] += section.sums[i];
      done += static_cast<double>(elements(source.shape)) / static_cast<double>(count);
    }
    ++results.tensor_count;
    if (settings.each_tensor) results.tensors.push_back(std::move(section));
  }
  if (results.tensor_count == 0)
    throw std::invalid_argument("no tensor has a value other than zero");
  results.notes = log.notes();
  return results;
}

}  // namespace rounding
