#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fakequant::test::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

double single(double value) { return static_cast<float>(value); }

/// Narrows the result of one operation to the type in which a tensor computes.
struct Arithmetic {
  bool wide;
  double operator()(double value) const { return wide ? value : single(value); }
};

double round_to_whole(double value, Rounding mode, double noise) {
  const double below = std::floor(value);
  const double above = std::ceil(value);
  if (below == above) return value;
  switch (mode) {
    case Rounding::half_even:
      return std::nearbyint(value);
    case Rounding::half_away:
      return std::round(value);
    case Rounding::half_up:
      return value >= below + 0.5 ? above : below;
    case Rounding::floor:
      return below;
    case Rounding::ceil:
      return above;
    case Rounding::toward_zero:
      return std::trunc(value);
    default:
      return value - below > noise ? above : below;
  }
}

/// The exponent of the binade that holds a finite value; subnormals share the lowest.
int binade(const FloatFormat& format, double value) {
  return std::max(value == 0 ? 1 - format.bias : std::ilogb(value), 1 - format.bias);
}

/// As if the exponent had no upper limit.
double round_to_format(const FloatFormat& format, double value, Rounding mode, double noise = 0) {
  if (!std::isfinite(value)) return value;
  const double gap = std::ldexp(1.0, binade(format, value) - format.mantissa_bits);
  // With no mantissa, the even neighbour is the one with the even code.
  if (format.mantissa_bits == 0 && mode == Rounding::half_even && std::abs(value / gap) == 1.5) {
    mode = encode(format, gap) % 2 == 0 ? Rounding::toward_zero : Rounding::half_away;
  }
  return round_to_whole(value / gap, mode, noise) * gap;
}

std::int64_t sign_bit(const FloatFormat& format) {
  return std::int64_t{1} << (format.exponent_bits + format.mantissa_bits);
}

/// x / s, for the conventions that add the zero point later.
double divide(const Scheme& scheme, Arithmetic r, double x, const Group& group) {
  if (scheme.convention == Convention::pytorch) {
    return r(x * single(r(1 / group.tensor_scale) / group.scale));
  }
  return r(x / r(group.scale * group.tensor_scale));
}

double unless_overflowed(double own, double direct) { return std::isfinite(own) ? own : direct; }

Outcome to_integer(const Scheme& scheme, Arithmetic r, double x, const Group& group, double noise) {
  const auto qmin = static_cast<double>(scheme.format.codes().qmin);
  const auto qmax = static_cast<double>(scheme.format.codes().qmax);
  const double a = r(qmin);
  const double b = r(qmax);
  const double s = group.scale;
  const double z = group.zero_point;
  const auto round = [&](double value) { return round_to_whole(value, scheme.rounding, noise); };
  const auto outcome = [&](double position, double level, bool inside) {
    const double steps = r(r(std::clamp(level, qmin, qmax) + 0.0) - z);
    const double code = std::isnan(level) ? std::nearbyint(z) : level;
    return Outcome{position, steps, std::clamp(code, qmin, qmax) + 0.0, r(steps * s), inside};
  };
  const auto by_level = [&](double position, double level) {
    return outcome(position, level, qmin <= level && level <= qmax);
  };

  const double u = divide(scheme, r, x, group);
  switch (scheme.convention) {
    case Convention::pytorch_float_zero_point: {
      const auto reciprocal = static_cast<float>(1 / s);
      const double v = r.wide ? single(std::fma(x, double{reciprocal}, z))
                              : std::fma(static_cast<float>(x), reciprocal, static_cast<float>(z));
      Outcome at = by_level(v - z, round(v));
      at.y = r((r(std::clamp(round(v), qmin, qmax)) + 0.0 - z) * s);
      return at;
    }
    case Convention::megengine: {
      const double level = r(round(u) + z);
      const Outcome at = outcome(u, level, a <= level && level <= b);
      return {u, at.steps, std::nearbyint(at.code), at.y, at.inside};
    }
    case Convention::megengine_lsq:
    case Convention::mqbench_dsq: {
      const double v = r(u + z);
      return outcome(v - z, round(std::clamp(v, a, b)), a <= v && v <= b);
    }
    case Convention::megengine_tqt:
      return outcome(u, round(u), r(a - 0.5) <= u && u <= r(b + 0.5));
    case Convention::paddle: {
      const double threshold = r(s * b);
      const double v = unless_overflowed(r(r(b * r(1 / threshold)) * x), u);
      Outcome at = by_level(v, round(v));
      at.y = unless_overflowed(r(r(at.steps * threshold) / b), at.y);
      return at;
    }
    case Convention::tensorflow: {
      const double low = r(r(a - z) * s);
      const double high = r(r(b - z) * s);
      const double v = r(r(r(std::clamp(x, low, high) - low) / s) - r(z - a));
      const double whole = scheme.rounding == Rounding::half_up ? std::floor(r(v + 0.5)) : round(v);
      return outcome(v, r(whole + z), low <= x && x <= high);
    }
    default:
      return by_level(u, r(round(u) + z));
  }
}

Outcome to_small_float(const Scheme& scheme, double u, double noise) {
  const FloatFormat& format = scheme.format.floating();
  const double top = largest(format);
  const double level = round_to_format(format, u, scheme.rounding, noise);
  double kept = std::clamp(level, -top, top);
  if (format.specials == FloatSpecials::nan_negative_zero && kept == 0) kept = 0;
  return {u, kept, static_cast<double>(encode(format, kept)), 0, std::abs(level) <= top};
}

bool takes_upper_level(double u, double below, double above, Rounding mode, Arithmetic r,
                       double noise) {
  const double down = r(u - below);
  const double up = r(above - u);
  if (u == below || mode == Rounding::floor) return false;
  if (mode == Rounding::ceil) return true;
  if (mode == Rounding::toward_zero) return std::abs(above) < std::abs(below);
  if (mode == Rounding::stochastic) return r(down / r(above - below)) > noise;
  if (up != down) return up < down;
  return mode == Rounding::half_up || (mode == Rounding::half_away && u >= 0);
}

/// Past each end lies an imaginary level, one last gap away. A value that goes to it is clipped.
Outcome to_codebook(const Scheme& scheme, Arithmetic r, double u, double noise) {
  const Span<const float> levels = scheme.format.codebook_levels();
  const auto last = static_cast<std::int64_t>(levels.size()) - 1;
  const auto level = [&](std::int64_t i) -> double {
    if (i < 0) return single(2.0 * levels[0] - levels[1]);
    return i > last ? single(2.0 * levels[last] - levels[last - 1]) : levels[i];
  };
  const double value = std::isnan(u) ? 0 : u;
  std::int64_t index = std::upper_bound(levels.begin(), levels.end(), value) - levels.begin() - 1;
  const Rounding mode = std::isnan(u) ? Rounding::half_even : scheme.rounding;
  if (value >= level(last + 1) ||
      (value > level(-1) &&
       takes_upper_level(value, level(index), level(index + 1), mode, r, noise))) {
    ++index;
  }
  const std::int64_t code = std::clamp<std::int64_t>(index, 0, last);
  return {u, std::isnan(u) ? u : level(code), static_cast<double>(code), 0,
          code == index && !std::isnan(u)};
}

/// 0 stands for a whole axis.
std::int64_t group_extent(const Granularity& granularity, int rank, int axis) {
  const bool named = axis == granularity.axis || axis == granularity.axis + rank;
  const int block_axis = axis - (rank - granularity.block.rank());
  switch (granularity.kind) {
    case GranularityKind::tensor:
      return 0;
    case GranularityKind::channel:
      return named ? 1 : 0;
    case GranularityKind::token:
      return axis == rank - 1 ? 0 : 1;
    case GranularityKind::group:
      return named ? granularity.block[0] : 1;
    default:
      return block_axis < 0 ? 1 : granularity.block[block_axis];
  }
}

double mx_scale(const Scheme& scheme, double abs_max) {
  const bool integer = scheme.format.kind() == FormatKind::integer;
  const double top = integer ? scheme.format.highest() : largest(scheme.format.floating());
  const int top_exponent = std::ilogb(top);
  const int mantissa_bits = integer ? top_exponent : scheme.format.floating().mantissa_bits;
  const int implied = integer ? top_exponent : 0;  // integer elements stand for code / 2^implied
  if (abs_max == 0) return std::ldexp(1.0, -127 - implied);
  const int exponent = std::ilogb(abs_max);
  const double m = std::ldexp(abs_max, -exponent);
  bool raised = false;
  if (scheme.scale_rule == ScaleRule::mx_ceil) raised = m > 1;
  if (scheme.scale_rule == ScaleRule::mx_rceil) raised = m > std::ldexp(top, -top_exponent);
  if (scheme.scale_rule == ScaleRule::mx_even) raised = m >= 2 - std::ldexp(0.5, -mantissa_bits);
  return std::ldexp(1.0, std::max(exponent + (raised ? 1 : 0) - top_exponent, -127 - implied));
}

Group fit_free_scale(const Scheme& scheme, double low, double high) {
  const double a = single(scheme.format.lowest());
  const double b = single(scheme.format.highest());
  const bool integer = scheme.format.kind() == FormatKind::integer;
  const bool symmetric = scheme.symmetry == Symmetry::symmetric;
  const bool shifts = !symmetric && b - a < 0x1p24;
  const double z = symmetric ? middle(scheme) : 0;
  double scale = 0;
  if (shifts) {
    scale = single(high - low) / (b - a);
  } else if (scheme.scale_rule == ScaleRule::half_range) {
    scale = std::max(-low, high) / single((b - a) / 2);
  } else if (integer && symmetric) {
    scale = std::max(-low, high) / std::min(z - a, b - z);
  } else {
    scale = std::max(a < 0 ? low / a : 0, b > 0 ? high / b : 0);
  }
  const bool deep = std::ldexp(0x1p-23, 1 - scheme.format.floating().bias) <= 0x1p-126;
  const double least = scheme.least_scale.value_or(integer || deep ? 0x1p-23F : 0x1p-126F);
  scale = std::max(single(scale), low == high ? std::max(least, 0x1p-23) : least);
  if (scheme.scale_rule == ScaleRule::power_of_two) scale = std::exp2(std::ceil(std::log2(scale)));
  return {scale, shifts ? std::clamp(a - std::nearbyint(single(low / scale)), a, b) : z};
}

}  // namespace

double narrow(Type type, double value) {
  if (type == Type::float64) return value;
  if (type == Type::float32) return single(value);
  const FloatFormat& format = type == Type::half ? kHalf : kBfloat16;
  const double rounded = round_to_format(format, value, Rounding::half_even);
  return std::abs(rounded) > largest(format) ? rounded * kInfinity : rounded;
}

Values narrow(Type type, Values values) {
  for (double& value : values) value = narrow(type, value);
  return values;
}

Values saturate(Type type, Values values) {
  const double top = type == Type::float64   ? std::numeric_limits<double>::max()
                     : type == Type::float32 ? std::numeric_limits<float>::max()
                                             : largest(type == Type::half ? kHalf : kBfloat16);
  for (double& value : values) value = narrow(type, std::clamp(value, -top, top));
  return values;
}

double decode(const FloatFormat& format, std::int64_t code) {
  const std::int64_t unit = std::int64_t{1} << format.mantissa_bits;
  const std::int64_t size = code & (sign_bit(format) - 1);
  const double sign = code == size ? 1 : -1;
  const auto exponent = static_cast<int>(size >> format.mantissa_bits);
  const std::int64_t mantissa = size & (unit - 1);
  if (format.specials == FloatSpecials::nan_negative_zero && code == sign_bit(format)) return kNan;
  if (format.specials == FloatSpecials::nan_all_ones && size == sign_bit(format) - 1) return kNan;
  if (format.specials == FloatSpecials::ieee && exponent == (1 << format.exponent_bits) - 1) {
    return mantissa == 0 ? sign * kInfinity : kNan;
  }
  return sign * std::ldexp(static_cast<double>(exponent == 0 ? mantissa : unit + mantissa),
                           std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

std::int64_t encode(const FloatFormat& format, double value) {
  const std::int64_t unit = std::int64_t{1} << format.mantissa_bits;
  if (std::isnan(value)) {
    for (const std::int64_t code :
         {sign_bit(format) - unit / 2, sign_bit(format) - 1, sign_bit(format)}) {
      if (std::isnan(decode(format, code))) return code;
    }
    return 0;
  }
  const std::int64_t sign = std::signbit(value) ? sign_bit(format) : 0;
  if (std::isinf(value)) return sign + sign_bit(format) - unit;
  const int exponent = binade(format, value);
  return sign + (exponent + format.bias - 1) * unit +
         static_cast<std::int64_t>(std::ldexp(std::abs(value), format.mantissa_bits - exponent));
}

double largest(const FloatFormat& format) {
  const std::int64_t unit = std::int64_t{1} << format.mantissa_bits;
  const std::int64_t reserved = format.specials == FloatSpecials::ieee           ? unit
                                : format.specials == FloatSpecials::nan_all_ones ? 1
                                                                                 : 0;
  return decode(format, sign_bit(format) - 1 - reserved);
}

Outcome quantize(const Scheme& scheme, Type type, double x, const Group& group, double noise) {
  const Arithmetic r{type == Type::float64};
  Outcome at{};
  if (scheme.format.kind() == FormatKind::integer) {
    at = to_integer(scheme, r, x, group, noise);
  } else {
    const double u = divide(scheme, r, x, group);
    at = scheme.format.kind() == FormatKind::floating ? to_small_float(scheme, u, noise)
                                                      : to_codebook(scheme, r, u, noise);
    at.y = r(at.steps * r(group.scale * group.tensor_scale));
  }
  if (scheme.convention == Convention::pytorch &&
      scheme.granularity.kind == GranularityKind::tensor) {
    at.y = single(at.y);
  }
  return at;
}

bool keeps_negative_zero(const Scheme& scheme) {
  return scheme.convention == Convention::paddle ||
         scheme.convention == Convention::megengine_tqt ||
         scheme.convention == Convention::megengine_lsq;
}

double middle(const Scheme& scheme) {
  const double a = scheme.format.lowest();
  const double b = scheme.format.highest();
  const bool one_sign = scheme.format.kind() == FormatKind::integer && (a >= 0 || b <= 0);
  return one_sign ? std::ceil((a + b) / 2) + 0.0 : 0;
}

Shape grid(const Granularity& granularity, const Shape& shape) {
  Shape counts = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const std::int64_t extent = group_extent(granularity, shape.rank(), axis);
    counts[axis] = extent == 0 ? 1 : (shape[axis] + extent - 1) / extent;
  }
  return counts;
}

std::vector<std::size_t> groups(const Granularity& granularity, const Shape& shape) {
  const Shape counts = grid(granularity, shape);
  std::vector<std::size_t> outer{0};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const std::int64_t extent = group_extent(granularity, shape.rank(), axis);
    std::vector<std::size_t> inner;
    for (const std::size_t group : outer) {
      for (std::int64_t i = 0; i < shape[axis]; ++i) {
        inner.push_back(group * counts[axis] + (extent == 0 ? 0 : i / extent));
      }
    }
    outer.swap(inner);
  }
  return outer;
}

Extremes extremes(const Granularity& granularity, const Shape& shape, const Values& x) {
  const auto count = static_cast<std::size_t>(grid(granularity, shape).elements());
  const std::vector<std::size_t> group = groups(granularity, shape);
  Extremes found{Values(count, kInfinity), Values(count, -kInfinity)};
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (std::isfinite(x[i])) {
      found.least[group[i]] = std::min(found.least[group[i]], x[i]);
      found.most[group[i]] = std::max(found.most[group[i]], x[i]);
    } else {
      ++found.non_finite;
    }
  }
  return found;
}

std::vector<Group> fit(const Scheme& scheme, const Extremes& extremes) {
  const auto low = [&](std::size_t i) { return single(std::min(extremes.least[i], 0.0)); };
  const auto high = [&](std::size_t i) { return single(std::max(extremes.most[i], 0.0)); };
  const auto abs_max = [&](std::size_t i) { return std::max(-low(i), high(i)); };
  std::vector<Group> fitted(extremes.least.size());
  double overall = 0;
  for (std::size_t i = 0; i < fitted.size(); ++i) overall = std::max(overall, abs_max(i));

  for (std::size_t i = 0; i < fitted.size(); ++i) {
    if (scheme.scale_rule == ScaleRule::nvfp4) {
      const double top = largest(scheme.format.floating());
      const double tensor_scale = std::max(single(overall / (448 * top)), 0x1p-120);
      const double wanted =
          std::clamp(single(single(abs_max(i) / top) / tensor_scale), 0x1p-6, 448.0);
      fitted[i] = {round_to_format(float8_e4m3fn, wanted, Rounding::half_even), 0, tensor_scale};
    } else if (scheme.scale_rule >= ScaleRule::mx_floor) {
      fitted[i].scale = mx_scale(scheme, abs_max(i));
    } else {
      fitted[i] = fit_free_scale(scheme, low(i), high(i));
    }
  }
  return fitted;
}

}  // namespace fakequant::test::reference
