// Saving every subject in the middle of an update, and resuming from what a release saved.
#pragma once

#include <algorithm>
#include <fakequant/io/checkpoint.hpp>
#include <fakequant/io/rules.hpp>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <variant>

#include "subjects.hpp"

namespace probe {

inline constexpr int kSavedAt = 3;

inline const Sample& stored_sample() {
  return *std::find_if(samples().begin(), samples().end(),
                       [](const Sample& sample) { return sample.name == "float/ordinary"; });
}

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

/// Writes a fixture of the subjects whose names start so. A scheme of each kind of format is enough
/// to meet every array.
inline void save_subjects(const std::string& path, const std::string& prefix) {
  fq::State file;
  for (const auto& [name, make] : subjects()) {
    const auto has = [&whole = name](const char* part) {
      return whole.find(part) != std::string::npos;
    };
    if (name.rfind(prefix, 0) != 0 || has("per_tensor") || has("/mx:")) continue;
    fq::State record;
    try {
      const Subject subject = make();
      Digest unused;
      subject.train(unused, stored_sample(), 0, kSavedAt);
      fq::insert_state(record, "state", subject.state());
      if (subject.to_buffer) record["buffer"] = subject.to_buffer();
    } catch (const std::logic_error&) {
      continue;  // What is refused has no state to save. Its refusal is among the hashes.
    }
    fq::insert_state(file, name, record);
  }
  fq::io::save_checkpoint(path, file);
}

/// Each record must load whole, and train on as a subject that was never interrupted does.
inline void resume_subjects(const std::filesystem::path& path) {
  const fq::State file = fq::io::load_checkpoint(path.string());
  for (const auto& entry : subjects()) {
    const fq::State record = fq::extract_state(file, entry.first);
    if (record.empty()) continue;
    const fq::State state = fq::extract_state(record, "state");
    const auto check = [&](bool holds, const char* what) {
      if (!holds) throw std::runtime_error(path.string() + ": " + entry.first + what);
    };
    const Subject resumed = entry.second();
    resumed.load_state(state);
    check(saved_part(resumed.state(), state) == state, " did not load whole");

    const Subject unbroken = entry.second();
    Digest digests[3];
    unbroken.train(digests[2], stored_sample(), 0, kSavedAt);
    unbroken.train(digests[0], stored_sample(), kSavedAt, kSteps);
    resumed.train(digests[1], stored_sample(), kSavedAt, kSteps);
    check(digests[0].value() == digests[1].value(), " resumes to other bits");
    report("resume:" + path.stem().string() + "/" + entry.first, [&](Digest& add) {
      add(digests[1].value());
      if (record.count("buffer") == 0) return;
      const auto& buffer = std::get<Words>(record.at("buffer"));
      const Subject merged = entry.second();
      merged.merge_all_steps(buffer);
      add(saved_part(merged.state(), state));
      // One worker wrote its buffer earlier, and the other writes it now.
      Words all = merged.to_buffer();
      all.insert(all.end(), buffer.begin(), buffer.end());
      merged.merge_current_step(all);
      merged.train(add, stored_sample(), kSavedAt, kSteps);
    });
  }
}

/// Reads each checkpoint and each file of rules in the folder.
inline void read_stored(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::filesystem::path& path = entry.path();
    if (path.extension() == ".safetensors") resume_subjects(path);
    if (path.extension() != ".json") continue;
    const auto set = std::make_shared<fq::QuantizerSet>(whole_set());
    set->apply(fq::io::load_rules(path.string()));
    report("rules:" + path.stem().string(),
           [&](Digest& add) { subject_of(set, kTrainSet).train(add, stored_sample(), 0, kSteps); });
  }
}

}  // namespace probe
