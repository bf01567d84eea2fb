// Notes and progress, which go to the error stream.
#pragma once

#include <cstdint>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "rounding/text.hpp"

namespace rounding {

enum class ProgressStyle { none, lines, in_place };

class Log {
 public:
  /// A quiet log writes nothing, but still keeps its notes.
  Log(std::ostream& stream, ProgressStyle style, bool quiet = false)
      : stream_(stream), style_(quiet ? ProgressStyle::none : style), quiet_(quiet) {}
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log() { clear_progress(); }

  void note(const std::string& text) {
    show(text);
    keep(text);
  }

  /// Adds to `notes()` without a word on the stream.
  void keep(const std::string& text) { notes_.push_back(text); }

  /// `reason` goes on from "it", as in "is empty". It is shown by `summarize`.
  void skipped(const std::string& name, const std::string& reason) {
    keep("skipped " + name + ": it " + reason);
    skipped_[reason].add(name);
  }

  /// It is shown by `summarize`.
  void left_out(const std::string& name, std::int64_t values) {
    keep(left_out_text({name, 1}, values));
    not_finite_.add(name);
    not_finite_values_ += values;
  }

  /// Shows one note for all that was skipped or left out.
  void summarize() {
    std::vector<std::string> parts;
    for (const auto& [reason, names] : skipped_) {
      parts.push_back("skipped " + names.text() + (names.count == 1 ? ": it " : ": each ") +
                      reason);
    }
    if (not_finite_.count > 0) parts.push_back(left_out_text(not_finite_, not_finite_values_));
    if (!parts.empty()) show(joined(parts, "; "));
  }

  /// A terminal gets every percent on one line; a log file gets a line for every tenth.
  void progress(const std::string& stage, double share, const std::string& item) {
    const int percent = static_cast<int>(100 * share);
    const int step = style_ == ProgressStyle::in_place ? percent : percent / 10;
    if (style_ == ProgressStyle::none || (stage == stage_ && step == step_)) return;
    clear_progress();
    stage_ = stage;
    step_ = step;
    stream_ << stage << printed(" %3d%%  ", percent) << shortened(plain_text(item), 56)
            << (style_ == ProgressStyle::lines ? "\n" : "") << std::flush;
  }

  void clear_progress() {
    if (style_ != ProgressStyle::in_place || stage_.empty()) return;
    stream_ << "\r\x1b[K" << std::flush;
    stage_.clear();
  }

  const std::vector<std::string>& notes() const { return notes_; }

 private:
  struct Names {
    std::string first;
    std::int64_t count = 0;

    void add(const std::string& name) {
      if (count++ == 0) first = name;
    }
    std::string text() const {
      return count == 1 ? first : first + " and " + std::to_string(count - 1) + " more";
    }
  };

  static std::string left_out_text(const Names& names, std::int64_t values) {
    return names.text() + ": left out " + std::to_string(values) +
           (names.count == 1 ? " of its" : " of their") + " values: not finite as floats";
  }

  void show(const std::string& text) {
    clear_progress();
    if (!quiet_) stream_ << "note: " << plain_text(text) << '\n';
  }

  std::ostream& stream_;
  ProgressStyle style_;
  bool quiet_;
  std::string stage_;
  int step_ = 0;
  std::vector<std::string> notes_;
  std::map<std::string, Names> skipped_;
  Names not_finite_;
  std::int64_t not_finite_values_ = 0;
};

}  // namespace rounding
