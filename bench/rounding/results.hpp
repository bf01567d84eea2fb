// What was measured.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "rounding/candidates.hpp"

namespace rounding {

inline constexpr double kNotMeasured = std::numeric_limits<double>::quiet_NaN();

/// Sums over values, each tensor scaled to an RMS of 1. So sums of tensors add, and a tensor
/// counts by its size, whatever its magnitude.
struct Sums {
  double values = 0;
  double squared_error = 0;
  double error = 0;
  double magnitude_error = 0;
  double clipped = 0;
  double bits = 0;
  double moved = 0;
  double intended_move = 0;

  Sums& operator+=(const Sums& other) {
    values += other.values;
    squared_error += other.squared_error;
    error += other.error;
    magnitude_error += other.magnitude_error;
    clipped += other.clipped;
    bits += other.bits;
    moved += other.moved;
    intended_move += other.intended_move;
    return *this;
  }

  double bits_per_value() const { return bits / values; }
  double sqnr_db() const { return 10 * std::log10(values / squared_error); }
  double bias() const { return error / values; }
  double magnitude_bias() const { return magnitude_error / values; }
  double clipped_share() const { return clipped / values; }
  double drift() const { return intended_move > 0 ? moved / intended_move - 1 : kNotMeasured; }
};

struct Speed {
  double ns_per_value = kNotMeasured;
  double ratio_to_copy = kNotMeasured;
};

/// One tensor, or all together. It has one entry for each candidate.
struct Section {
  std::string name;
  std::vector<Sums> sums;
};

struct Results {
  std::string instruction_set;
  std::int64_t tensor_count = 0;
  std::vector<Candidate> candidates;
  std::vector<Speed> speeds;
  Section total;
  std::vector<Section> tensors;  ///< only on request
  bool each_tensor = false;
  std::size_t worst = 0;  ///< how many tensors are ranked
  std::vector<std::string> notes;
  std::vector<std::string> errors;  ///< what went wrong, and left the rest of the results sound

  /// "24 tensors, 42.5 million values".
  std::string extent() const {
    const double values = total.sums.at(0).values;
    return std::to_string(tensor_count) + (tensor_count == 1 ? " tensor, " : " tensors, ") +
           (values < 1e6 ? printed(values == 1 ? "%.0f value" : "%.0f values", values)
                         : printed("%.1f million values", values / 1e6));
  }
};

}  // namespace rounding
