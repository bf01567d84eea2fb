// Saving states and buffers, and resuming from them. Both print the same lines: the first from
// objects that were never interrupted, and the second from those that it loads.
#pragma once

#include <algorithm>
#include <exception>
#include <fakequant/io/checkpoint.hpp>
#include <filesystem>
#include <functional>
#include <string>
#include <variant>

#include "subjects.hpp"

namespace probe {

/// In the middle of an update.
inline constexpr int kSavedAt = 3;

/// The arrays of `now` that `saved` has, at no more than the saved lengths: a state may grow.
inline fq::State saved_part(const fq::State& now, const fq::State& saved) {
  fq::State part;
  for (const auto& [name, array] : saved) {
    const std::size_t size = std::visit([](const auto& values) { return values.size(); }, array);
    std::visit([size](auto& values) { values.resize(std::min(size, values.size())); },
               part[name] = now.at(name));
  }
  return part;
}

/// Prints the lines of a saved state. `loaded()` gives a subject in that state, and `untrained()`
/// one that has seen nothing.
inline void report_record(const std::string& name, const Sample& sample, const fq::State& record,
                          const std::function<Subject()>& untrained,
                          const std::function<Subject()>& loaded, int step) {
  const fq::State state = fq::extract_state(record, "state");
  report("load_checkpoint/" + name, [&](Digest& add) { add(record); });
  report("load_state/" + name, [&](Digest& add) { add(saved_part(loaded().state(), state)); });
  report("resume/" + name, [&](Digest& add) { loaded().train(add, sample, step, kSteps); });
  if (record.count("buffer") == 0) return;

  const auto& buffer = std::get<Words>(record.at("buffer"));
  report("load_buffer/" + name, [&](Digest& add) {
    const Subject subject = untrained();
    subject.merge_all_steps(buffer);
    add(saved_part(subject.state(), state));
  });
  report("merge/" + name, [&](Digest& add) {
    // One worker wrote its buffer earlier, and the other writes it now.
    const Subject subject = loaded();
    Words all = subject.to_buffer();
    all.insert(all.end(), buffer.begin(), buffer.end());
    subject.merge_current_step(all);
    subject.train(add, sample, step, kSteps);
  });
}

/// Calls `use(name, sample, step)` for each moment at which a subject is saved.
inline void for_each_moment(
    const std::string& subject,
    const std::function<void(const std::string&, const Sample&, int)>& use) {
  for (const Sample& sample : samples()) {
    if (sample.name.rfind("bfloat16", 0) == 0) continue;
    use(subject + "/" + sample.name, sample, kSavedAt);
    if (sample.name == "float/ordinary") use(subject + "/float/untrained", sample, 0);
  }
}

inline std::string file_of(const std::filesystem::path& folder, std::string subject) {
  std::replace(subject.begin(), subject.end(), '/', '-');
  return (folder / (subject + ".safetensors")).string();
}

inline void save_subjects(const std::filesystem::path& folder) {
  for (const auto& entry : subjects()) {
    fq::State file;
    for_each_moment(entry.first, [&](const std::string& name, const Sample& sample, int step) {
      const auto trained = [&] {
        Subject subject = entry.second();
        Digest unused;
        subject.train(unused, sample, 0, step);
        return subject;
      };
      fq::State record;
      try {
        const Subject subject = trained();
        fq::insert_state(record, "state", subject.state());
        if (subject.to_buffer) record["buffer"] = subject.to_buffer();
      } catch (const std::logic_error&) {
        return;  // What is refused has no state to save. Its refusal is among the hashes.
      }
      fq::insert_state(file, name, record);
      report_record(name, sample, record, entry.second, trained, step);
    });
    fq::io::save_checkpoint(file_of(folder, entry.first), file);
  }
}

inline void resume_subjects(const std::filesystem::path& folder) {
  for (const auto& entry : subjects()) {
    const fq::State file = fq::io::load_checkpoint(file_of(folder, entry.first));
    for_each_moment(entry.first, [&](const std::string& name, const Sample& sample, int step) {
      const fq::State record = fq::extract_state(file, name);
      if (record.empty()) return;
      const auto loaded = [&] {
        Subject subject = entry.second();
        subject.load_state(fq::extract_state(record, "state"));
        return subject;
      };
      report_record(name, sample, record, entry.second, loaded, step);
    });
  }
}

}  // namespace probe
