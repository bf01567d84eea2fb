// Formats: which levels exist.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>

#include "fakequant/core/bits.hpp"
#include "fakequant/core/environment.hpp"
#include "fakequant/core/error.hpp"
#include "fakequant/core/span.hpp"

namespace fakequant {

/// The integers from qmin to qmax, both included: two or more, within int32 or uint32.
struct IntFormat {
  std::int64_t qmin;
  std::int64_t qmax;
};

inline constexpr IntFormat qint2{-2, 1};
inline constexpr IntFormat quint2{0, 3};
inline constexpr IntFormat qint4{-8, 7};
inline constexpr IntFormat quint4{0, 15};
inline constexpr IntFormat qint8{-128, 127};
inline constexpr IntFormat quint8{0, 255};
inline constexpr IntFormat qint16{-32768, 32767};
inline constexpr IntFormat quint16{0, 65535};
inline constexpr IntFormat qint32{INT32_MIN, INT32_MAX};

/// Which codes of a small float are not numbers.
enum class FloatSpecials {
  none,               ///< every code is a number
  ieee,               ///< the top exponent holds infinities and NaNs
  nan_all_ones,       ///< all ones, with either sign, is NaN; there is no infinity
  nan_negative_zero,  ///< the code of -0 is NaN; there is no infinity and no -0
};

namespace detail {

constexpr int usual_bias(int exponent_bits, FloatSpecials specials) {
  if (exponent_bits < 1 || exponent_bits > 8) return 0;
  return (1 << (exponent_bits - 1)) - (specials == FloatSpecials::nan_negative_zero ? 0 : 1);
}

}  // namespace detail

/// A sign, an exponent and a mantissa, with subnormals. Its values must be floats.
struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  FloatSpecials specials = FloatSpecials::none;
  int bias = detail::usual_bias(exponent_bits, specials);
};

inline constexpr FloatFormat float8_e4m3fn{4, 3, FloatSpecials::nan_all_ones};
inline constexpr FloatFormat float8_e5m2{5, 2, FloatSpecials::ieee};
inline constexpr FloatFormat float8_e4m3fnuz{4, 3, FloatSpecials::nan_negative_zero};
inline constexpr FloatFormat float8_e5m2fnuz{5, 2, FloatSpecials::nan_negative_zero};
inline constexpr FloatFormat float6_e3m2fn{3, 2};
inline constexpr FloatFormat float6_e2m3fn{2, 3};
inline constexpr FloatFormat float4_e2m1fn{2, 1};

/// From 2 to 256 rising levels. A code is the index of its level.
class Codebook {
 public:
  static constexpr std::size_t max_size = 256;

  FAKEQUANT_TAGGED constexpr explicit Codebook(Span<const float> levels) : size_(levels.size()) {
    if (size_ < 2 || size_ > max_size) {
      detail::fail("Codebook", {"needs from 2 to ", max_size, " levels, got ", size_});
    }
    for (std::size_t i = 0; i < size_; ++i) levels_[i] = levels[i];
  }
  FAKEQUANT_TAGGED constexpr Codebook(std::initializer_list<float> levels)
      : Codebook(Span<const float>(levels.begin(), levels.size())) {}

  constexpr Span<const float> levels() const { return {levels_, size_}; }

 private:
  float levels_[max_size] = {};
  std::size_t size_;
};

/// QLoRA's 4-bit NormalFloat.
inline constexpr Codebook nf4{-1.0F,
                              -0.6961928009986877F,
                              -0.5250730514526367F,
                              -0.39491748809814453F,
                              -0.28444138169288635F,
                              -0.18477343022823334F,
                              -0.09105003625154495F,
                              0.0F,
                              0.07958029955625534F,
                              0.16093020141124725F,
                              0.24611230194568634F,
                              0.33791524171829224F,
                              0.44070982933044434F,
                              0.5626170039176941F,
                              0.7229568362236023F,
                              1.0F};

enum class FormatKind { integer, floating, codebook };

namespace detail {

/// The code, without its sign, of the largest finite value.
constexpr int largest_code(const FloatFormat& format) {
  const int codes = 1 << (format.exponent_bits + format.mantissa_bits);
  if (format.specials == FloatSpecials::ieee) return codes - (1 << format.mantissa_bits) - 1;
  return codes - (format.specials == FloatSpecials::nan_all_ones ? 2 : 1);
}

inline double largest_value(const FloatFormat& format) {
  const int code = largest_code(format);
  const int binades = std::max((code >> format.mantissa_bits) - 1, 0);
  return (code - (binades << format.mantissa_bits)) *
         power_of_two<double>(binades + 1 - format.bias - format.mantissa_bits);
}

/// A codebook as the kernels search it. Past each end lies one more level, as far away as the last
/// gap is wide: a value that rounds to it is clipped. Infinities fill the rest.
struct CodebookArrays {
  /// The most levels of a codebook that has `starts` and `levels`.
  static constexpr std::size_t kShort = 16;

  float padded[Codebook::max_size + 2];

  // Entry [i % 2][i / 2] is for level i. The last level is repeated to fill them.
  float starts[2][kShort];  // the least float that half_even rounds to the level
  float levels[2][kShort];
  float inside[2];  // half_even goes past the ends below the first of these, and from the second on
  float even_indices[kShort / 2] = {0, 2, 4, 6, 8, 10, 12, 14};
};

struct CodebookTable : CodebookArrays {
  Codebook codebook;
};

/// The least float that is nearer to `above` than to `below`, by float differences.
FAKEQUANT_TAGGED FAKEQUANT_COLD inline float least_nearer(float below, float above) {
  // These numbers count the floats in order, so that bisection ends within 32 steps.
  const auto number = [](float value) {
    const std::int64_t size = bits_of(value) & ~FloatLayout<float>::kSign;
    return value < 0 ? -size : size;
  };
  float nearer = above;
  for (std::int64_t low = number(below), high = number(above); high - low > 1;) {
    const std::int64_t middle = (low + high) / 2;
    const auto size = static_cast<std::uint32_t>(std::abs(middle));
    const auto value = bit_cast<float>(middle < 0 ? size | FloatLayout<float>::kSign : size);
    const bool goes_up =
        nearest_float(double{above} - value) < nearest_float(value - double{below});
    (goes_up ? high : low) = middle;
    if (goes_up) nearer = value;
  }
  return nearer;
}

template <class = void>
FAKEQUANT_BOUNDARY void check_int_format(const IntFormat& format) {
  const auto [qmin, qmax] = format;
  if (qmin >= qmax) fail("IntFormat", {"the range needs qmin < qmax, got [", qmin, ",", qmax, "]"});
  if (qmin < INT32_MIN || qmax > (qmin < 0 ? std::int64_t{INT32_MAX} : std::int64_t{UINT32_MAX})) {
    fail("IntFormat", {"the range [", qmin, ",", qmax, "] does not fit in 32 bits"});
  }
}
FAKEQUANT_PREBUILT(check_int_format<>);

template <class = void>
FAKEQUANT_BOUNDARY void check_float_format(const FloatFormat& format) {
  const int exponent = format.exponent_bits;
  const int mantissa = format.mantissa_bits;
  if (exponent < 1 || exponent > 8 || mantissa < 0 || mantissa > 23 - exponent) {
    fail("FloatFormat",
         {"needs 1 to 8 exponent bits and at most 24 bits in all, got E", exponent, "M", mantissa});
  }
  if (format.specials < FloatSpecials::none || format.specials > FloatSpecials::nan_negative_zero) {
    fail("FloatFormat", {"unknown specials ", static_cast<int>(format.specials)});
  }
  if (largest_code(format) < 1) {
    fail("FloatFormat", {"E", exponent, "M", mantissa, " has no code left for a positive number"});
  }
  if (format.bias > 127 || format.bias < -126 || largest_value(format) >= 0x1p128) {
    fail("FloatFormat", {"E", exponent, "M", mantissa, " with bias ", format.bias,
                         " has values outside the range of float"});
  }
}
FAKEQUANT_PREBUILT(check_float_format<>);

FAKEQUANT_LAZY FAKEQUANT_NOINLINE std::shared_ptr<const void> make_table(const Codebook& book) {
  const StandardFloats floats;
  const Span<const float> levels = book.levels();
  const std::size_t size = levels.size();
  CodebookTable table{{}, book};
  for (float& level : table.padded) level = bit_cast<float>(FloatLayout<float>::kInfinity);
  for (std::size_t i = 0; i < size; ++i) {
    if (!is_finite(levels[i]) || std::abs(levels[i]) > 0x1p125F ||
        (i > 0 && levels[i] <= levels[i - 1])) {
      fail("Codebook", {"levels must be finite and rising, but level ", i, " is ", levels[i]});
    }
    table.padded[i + 1] = levels[i];
  }
  table.padded[0] = static_cast<float>(2.0 * levels[0] - levels[1]);
  table.padded[size + 1] = static_cast<float>(2.0 * levels[size - 1] - levels[size - 2]);
  for (std::size_t i = 0; size <= CodebookTable::kShort && i < CodebookTable::kShort; ++i) {
    const std::size_t own = std::min(i, size - 1);
    table.levels[i % 2][i / 2] = levels[own];
    if (i > 0) table.starts[i % 2][i / 2] = least_nearer(levels[own - 1], levels[own]);
  }
  const float last = levels[size - 1];
  table.inside[0] = least_nearer(table.padded[0], levels[0]);
  table.inside[1] =
      least_nearer(last, std::max(table.padded[size + 1], std::nextafter(last, FLT_MAX)));
  return std::make_shared<const CodebookTable>(table);
}

FAKEQUANT_TAGGED inline int check_bits(const char* op, int bits) {
  if (bits < 1 || bits > 32) fail(op, {"needs from 1 to 32 bits, got ", bits});
  return bits;
}

}  // namespace detail

/// Any of the three kinds of format, checked when it is made.
class Format {
 public:
  Format() = default;
  FAKEQUANT_TAGGED Format(IntFormat format) : codes_(format) { detail::check_int_format(format); }
  FAKEQUANT_TAGGED Format(FloatFormat format) : kind_(FormatKind::floating), floating_(format) {
    detail::check_float_format(format);
    codes_ = {0, (2 << (format.exponent_bits + format.mantissa_bits)) - 1};
  }
  FAKEQUANT_LAZY Format(const Codebook& codebook)
      : kind_(FormatKind::codebook),
        codes_{0, static_cast<std::int64_t>(codebook.levels().size()) - 1} {
    table_ = detail::make_table(codebook);
  }

  FormatKind kind() const { return kind_; }

  /// The range of the codes: the integers themselves, bit patterns, or indices.
  IntFormat codes() const { return codes_; }

  /// How many bits tell its codes apart.
  int bits() const {
    return detail::exponent_of(static_cast<double>(codes_.qmax - codes_.qmin)) + 1;
  }

  /// The lowest finite level.
  FAKEQUANT_NOINLINE double lowest() const {
    if (kind_ == FormatKind::floating) return -highest();
    return table_ ? table()->padded[1] : static_cast<double>(codes_.qmin);
  }

  /// The highest finite level.
  FAKEQUANT_NOINLINE double highest() const {
    if (kind_ == FormatKind::floating) return detail::largest_value(floating_);
    return table_ ? codebook_levels()[codebook_levels().size() - 1]
                  : static_cast<double>(codes_.qmax);
  }

  /// The fields of a small float; zeros for the other kinds.
  const FloatFormat& floating() const { return floating_; }

  /// The levels of a codebook; empty for the other kinds.
  Span<const float> codebook_levels() const {
    return table_ ? table()->codebook.levels() : Span<const float>();
  }

  /// For the library's own use.
  const detail::CodebookTable* table() const {
    return static_cast<const detail::CodebookTable*>(table_.get());
  }

 private:
  FormatKind kind_ = FormatKind::integer;
  IntFormat codes_ = qint8;
  FloatFormat floating_{0, 0};
  detail::Shared table_;
};

inline bool operator==(const Format& a, const Format& b) {
  const detail::StandardFloats floats;
  const FloatFormat& f = a.floating();
  const FloatFormat& g = b.floating();
  return a.kind() == b.kind() && a.codes().qmin == b.codes().qmin &&
         a.codes().qmax == b.codes().qmax && f.exponent_bits == g.exponent_bits &&
         f.mantissa_bits == g.mantissa_bits && f.specials == g.specials && f.bias == g.bias &&
         std::equal(a.codebook_levels().begin(), a.codebook_levels().end(),
                    b.codebook_levels().begin());
}
inline bool operator!=(const Format& a, const Format& b) { return !(a == b); }

namespace detail {

/// What the suffix "fn" stands for. The FP4 and FP6 formats are known by it, but have no NaN.
constexpr FloatSpecials fn_specials(int exponent_bits, int mantissa_bits) {
  const bool is_fp4_or_fp6 = exponent_bits == 2 ? mantissa_bits == 1 || mantissa_bits == 3
                                                : exponent_bits == 3 && mantissa_bits == 2;
  return is_fp4_or_fp6 ? FloatSpecials::none : FloatSpecials::nan_all_ones;
}

/// "codebook[16]:nf4", or else with its exact levels.
FAKEQUANT_COLD inline std::string codebook_name(Span<const float> levels) {
  std::string text = join({"codebook[", levels.size(), "]"});
  if (std::equal(levels.begin(), levels.end(), nf4.levels().begin(), nf4.levels().end()))
    return text += ":nf4";
  for (std::size_t i = 0; i < levels.size(); ++i) append(text, {i == 0 ? "{" : ",", levels[i]});
  return text += '}';
}

}  // namespace detail

/// "int[-8,7]", "e4m3fn", "codebook[16]:nf4" or "codebook[3]{-1,0,1}".
FAKEQUANT_COLD inline std::string to_string(const Format& format) {
  const auto [qmin, qmax] = format.codes();
  if (format.kind() == FormatKind::integer) return detail::join({"int[", qmin, ",", qmax, "]"});
  if (format.kind() == FormatKind::codebook) return detail::codebook_name(format.codebook_levels());
  const FloatFormat& f = format.floating();
  const bool is_fn = f.specials == detail::fn_specials(f.exponent_bits, f.mantissa_bits);
  const char* const suffixes[] = {"finite", "", "nan", "fnuz"};
  const bool usual = f.bias == detail::usual_bias(f.exponent_bits, f.specials);
  return detail::join({"e", f.exponent_bits, "m", f.mantissa_bits,
                       is_fn ? "fn" : suffixes[static_cast<int>(f.specials)],
                       usual ? "" : detail::join({" bias ", f.bias})});
}

/// [-2^(bits-1), 2^(bits-1) - 1].
FAKEQUANT_TAGGED inline IntFormat qint(int bits) {
  const std::int64_t half = std::int64_t{1} << (detail::check_bits("qint", bits) - 1);
  return {-half, half - 1};
}

/// [0, 2^bits - 1].
FAKEQUANT_TAGGED inline IntFormat quint(int bits) {
  return {0, (std::int64_t{1} << detail::check_bits("quint", bits)) - 1};
}

}  // namespace fakequant
