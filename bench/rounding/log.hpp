// Notes and progress, which go to the error stream.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "rounding/text.hpp"

namespace rounding {

enum class ProgressStyle { none, lines, in_place };

class Log {
 public:
  Log(std::ostream& stream, ProgressStyle style) : stream_(stream), style_(style) {}
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log() { clear_progress(); }

  void note(const std::string& text) {
    clear_progress();
    stream_ << "note: " << plain_text(text) << '\n';
    notes_.push_back(text);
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
  std::ostream& stream_;
  ProgressStyle style_;
  std::string stage_;
  int step_ = 0;
  std::vector<std::string> notes_;
};

}  // namespace rounding
