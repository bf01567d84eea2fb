// One whole comparison: every scheme on every tensor, with one tensor in memory at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <new>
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
  const auto path = std::filesystem::absolute(settings.files[0]).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename().string();
}

inline Tensor load_tensor(const Source& source, const Settings& settings) {
  Tensor tensor{source.shape, source.load()};
  if (settings.transpose && tensor.shape.size() > 1) return transposed(tensor);
  return tensor;
}

/// One entry for each candidate, or none if the tensor has nothing to measure.
inline std::vector<Sums> measure_tensor(const Source& source, std::uint64_t stream,
                                        const Settings& settings,
                                        const std::vector<Candidate>& candidates, Log& log,
                                        const std::function<void()>& before_each) {
  std::vector<Sums> sums(candidates.size());
  bool first = true;
  for (const bool own_magnitude : {false, true}) {
    const auto is_due = [&](const Candidate& each) {
      return minds_magnitude(each.scheme) == own_magnitude;
    };
    if (std::none_of(candidates.begin(), candidates.end(), is_due)) continue;
    Measurer measurer(load_tensor(source, settings), settings, stream, own_magnitude);
    if (std::exchange(first, false) && measurer.non_finite_count() > 0)
      log.left_out(source.full_name(), measurer.non_finite_count());
    if (!measurer.has_signal()) {
      log.skipped(source.full_name(), "has no value but zero");
      return {};
    }
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      if (!is_due(candidates[i])) continue;
      before_each();
      sums[i] = measurer.measure(candidates[i]);
    }
  }
  return sums;
}

inline void add_tensor(const Section& section, Results& results) {
  if (section.sums.empty()) return;
  if (results.each_tensor || results.worst > 0) results.tensors.push_back(section);
  for (std::size_t i = 0; i < section.sums.size(); ++i) results.total.sums[i] += section.sums[i];
  ++results.tensor_count;
}

/// A tensor that cannot be read, or held in memory, adds an error and nothing else.
inline void measure_sources(std::vector<Source> sources, const Settings& settings, Results& results,
                            Log& log) {
  double work = 0;
  for (const Source& source : sources) work += static_cast<double>(elements(source.shape));
  double done = 0;
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const Source source = std::move(sources[index]);  // Its file closes after its last tensor.
    const std::string name = source.full_name();
    const auto size = static_cast<double>(elements(source.shape));
    double next = done;
    const auto advance = [&] {
      log.progress("measuring", next / work, name);
      next += size / static_cast<double>(results.candidates.size());
    };
    const auto give_up = [&](const std::string& cause) {
      log.keep(results.errors.emplace_back(name + " was not measured: " + cause));
    };
    try {
      add_tensor({name, measure_tensor(source, index, settings, results.candidates, log, advance)},
                 results);
    } catch (const std::bad_alloc&) {
      give_up(
          printed("there is too little memory for its %.0f values, which need at least %.0f MiB",
                  size, std::ceil(2 * sizeof(float) * size / 0x1p20)));
    } catch (const std::invalid_argument& error) {
      give_up(error.what());
    }
    done += size;
  }
}

/// Everything but the speeds.
inline Results compare(const Settings& settings, OpenArchive open_archive, Log& log) {
  Results results;
  results.candidates = make_candidates(settings, log);
  std::vector<Source> sources = select_sources(settings, open_archive, log);
  const std::size_t count = results.candidates.size();
  results.instruction_set = fq::to_string(fq::instruction_set());
  results.total = {title_for(settings, sources), std::vector<Sums>(count)};
  results.speeds.resize(count);
  results.each_tensor = settings.each_tensor;
  results.worst = static_cast<std::size_t>(settings.worst);

  measure_sources(std::move(sources), settings, results, log);
  log.summarize();
  if (results.tensor_count == 0 && results.errors.empty()) {
    throw std::invalid_argument("no tensor has a value other than zero");
  }
  results.notes = log.notes();
  return results;
}

}  // namespace rounding
