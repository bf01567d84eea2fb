// The results as an SVG chart: a bar for the first rounding mode, and a mark for each other one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "rounding/results.hpp"
#include "rounding/text.hpp"

namespace rounding {

/// A chart is known by these words when it is about to be replaced, so they stay as they are.
inline constexpr const char* kChartSubtitle = "Signal-to-noise ratio after quantization, over ";

class Chart {
 public:
  explicit Chart(const Results& results) : results_(results) {
    collect_rows();
    choose_axis();
  }

  std::string svg() const {
    std::string body;
    double y = kTop;
    for (std::size_t i = 0; i < rows_.size(); ++i, y += kRowHeight) {
      if (i == 0 || rows_[i].bits() != rows_[i - 1].bits()) {
        body += group_heading(rows_[i].bits(), y);
        y += kRowHeight + 4;
      }
      body += row(rows_[i], y);
    }
    const double height = y + 48;
    return printed(R"(<svg xmlns="http://www.w3.org/2000/svg" width="%g" height="%g" )"
                   R"(viewBox="0 0 %g %g" font-family="Helvetica, Arial, sans-serif" )"
                   R"(font-size="13" fill="#1f2933" role="img">)"
                   "\n<title>%s</title>\n"
                   R"(<rect width="100%%" height="100%%" fill="#fff"/>)"
                   "\n",
                   kWidth, height, kWidth, height, xml_text(results_.total.name).c_str()) +
           heading() + axis(y) + body + "</svg>\n";
  }

 private:
  static constexpr double kWidth = 880;
  static constexpr double kMargin = 24;
  static constexpr double kTop = 128;
  static constexpr double kRowHeight = 22;
  static constexpr double kGranularityX = 140;
  static constexpr double kBitsX = 294;
  static constexpr double kClippedX = 356;
  static constexpr double kPlotLeft = 388;
  static constexpr double kPlotRight = 816;
  static constexpr const char* kMuted = R"( fill="#5f6b7a")";
  static constexpr const char* kNumber = R"( text-anchor="end")";

  /// One format at one granularity, with its sums for each rounding mode.
  struct Row {
    const Candidate* candidate;
    const Sums* sums;

    int bits() const { return candidate->scheme.format.bits(); }
  };

  void collect_rows() {
    for (const Candidate& candidate : results_.candidates) {
      const fq::Rounding mode = candidate.scheme.rounding;
      if (std::count(modes_.begin(), modes_.end(), mode) == 0) modes_.push_back(mode);
    }
    for (std::size_t i = 0; i < results_.candidates.size(); i += modes_.size()) {
      rows_.push_back({&results_.candidates[i], &results_.total.sums[i]});
    }
    std::stable_sort(rows_.begin(), rows_.end(), [](const Row& a, const Row& b) {
      return std::pair(a.bits(), a.sums->sqnr_db()) > std::pair(b.bits(), b.sums->sqnr_db());
    });
  }

  void choose_axis() {
    for (const Sums& sums : results_.total.sums) {
      if (!std::isfinite(sums.sqnr_db())) continue;
      low_ = std::min(low_, sums.sqnr_db());
      high_ = std::max(high_, sums.sqnr_db());
    }
    while (high_ - low_ > 12 * tick_) tick_ *= 2;
    low_ = tick_ * std::floor(low_ / tick_);
    high_ = tick_ * std::ceil(high_ / tick_);
  }

  double x_of(double db) const {
    return kPlotLeft +
           (std::clamp(db, low_, high_) - low_) / (high_ - low_) * (kPlotRight - kPlotLeft);
  }

  static std::string text(double x, double y, const std::string& words,
                          const std::string& style = "") {
    return printed("<text x=\"%.1f\" y=\"%.1f\"%s>%s</text>\n", x, y, style.c_str(),
                   xml_text(words).c_str());
  }

  static std::string line(double x1, double y1, double x2, double y2, const char* colour) {
    return printed("<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\"/>\n", x1, y1, x2, y2, colour);
  }

  static std::string bar(double from, double to, double y) {
    return printed("<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"14\" fill=\"#a9cbe8\"/>\n",
                   std::min(from, to), y - 7, std::abs(to - from));
  }

  /// Each mode has a shape and a colour of its own, open so that equal results show through.
  static std::string mark(fq::Rounding mode, double x, double y) {
    constexpr std::pair<const char*, const char*> kMarks[] = {
        {"m-4 -4h8v8h-8z", "#0b4f8a"},
        {"m-4 -4l8 8m0 -8l-8 8", "#0b4f8a"},
        {"m-5 0h10m-5 -5v10", "#0b4f8a"},
        {"m-4.5 -4h9l-4.5 8z", "#3d3d3d"},
        {"m-4.5 4h9l-4.5 -8z", "#8e3b8e"},
        {"m-5 0l5 -5l5 5l-5 5z", "#00795a"},
        {"m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0", "#c94a00"},
    };
    const auto [outline, colour] = kMarks[static_cast<std::size_t>(mode)];
    return printed("<path d=\"M%.1f %.1f%s\" fill=\"none\" stroke=\"%s\" stroke-width=\"1.6\"/>\n",
                   x, y, outline, colour);
  }

  std::string legend(double y) const {
    std::string svg = text(kMargin, y + 4.5, "rounding", kMuted);
    double x = kMargin + 72;
    for (const fq::Rounding mode : modes_) {
      const std::string name = fq::to_string(mode);
      svg += mode == modes_[0] ? bar(x, x + 16, y) : mark(mode, x + 8, y);
      svg += text(x + 22, y + 4.5, name);
      x += 42 + 7.0 * static_cast<double>(name.size());
    }
    return svg;
  }

  std::string heading() const {
    const double y = kTop - 8;
    const std::string number = std::string(kMuted) + kNumber;
    return text(kMargin, 34, shortened(plain_text(results_.total.name), 76),
                R"( font-size="18" font-weight="bold")") +
           text(kMargin, 55, kChartSubtitle + results_.extent(), kMuted) + legend(82) +
           text(kMargin, y, "format", kMuted) + text(kGranularityX, y, "granularity", kMuted) +
           text(kBitsX, y, "bits/value", number) + text(kClippedX, y, "clipped", number);
  }

  std::string axis(double bottom) const {
    const std::string centred = std::string(kMuted) + R"( text-anchor="middle")";
    std::string svg;
    for (int i = 0; low_ + i * tick_ <= high_; ++i) {
      const double db = low_ + i * tick_;
      svg += line(x_of(db), kTop, x_of(db), bottom, db == 0 ? "#9aa5b1" : "#e8ebef");
      for (const double y : {kTop - 8, bottom + 16})
        svg += text(x_of(db), y, printed("%g", db), centred);
    }
    return svg + text((kPlotLeft + kPlotRight) / 2, bottom + 36, "SQNR in dB (higher is better)",
                      centred);
  }

  static std::string group_heading(int bits, double top) {
    return line(kMargin, top, kWidth - kMargin, top, "#cbd2d9") +
           text(kMargin, top + 19, printed("%d-bit codes", bits), R"( font-weight="bold")");
  }

  std::string row(const Row& row, double top) const {
    const double middle = top + kRowHeight / 2 - 1;
    const double baseline = middle + 4.5;
    const double db = row.sums->sqnr_db();
    std::string svg =
        text(kMargin, baseline, row.candidate->format) +
        text(kGranularityX, baseline, row.candidate->granularity) +
        text(kBitsX, baseline, printed("%.2f", row.sums->bits_per_value()), kNumber) +
        text(kClippedX, baseline, printed("%.1f%%", 100 * row.sums->clipped_share()), kNumber) +
        bar(x_of(0), x_of(db), middle);
    double right = x_of(std::max(db, 0.0));
    for (std::size_t i = 1; i < modes_.size(); ++i) {
      const double x = x_of(row.sums[i].sqnr_db());
      svg += mark(modes_[i], x, middle);
      right = std::max(right, x + 3);
    }
    return svg + text(right + 6, baseline, std::isinf(db) ? "exact" : printed("%.1f", db));
  }

  const Results& results_;
  std::vector<fq::Rounding> modes_;
  std::vector<Row> rows_;
  double low_ = 0;
  double high_ = 5;
  double tick_ = 5;
};

inline std::string as_svg(const Results& results) { return Chart(results).svg(); }

}  // namespace rounding
