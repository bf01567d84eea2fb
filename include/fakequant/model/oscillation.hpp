// Finding the weights that flip between two levels, and pinning them (Nagel et al., 2022).
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "fakequant/core/strided.hpp"
#include "fakequant/ops/quantize.hpp"
#include "fakequant/scheme/state.hpp"

namespace fakequant {
namespace detail {

/// Each has a value for each weight, in row-major order. A level is a number that rises by one from
/// each of the format's values to the next.
struct Oscillations {
  std::vector<std::int32_t> level;
  std::vector<std::int8_t> direction;  // of the last change, or 0 before the first
  std::vector<std::int8_t> frozen;
  std::vector<double> frequency;
  std::vector<double> average;  // of the level
};

/// The sign bit of a small float's code. Other codes are levels already, and this is 0.
FAKEQUANT_LAZY std::int32_t code_sign(const Format& format) {
  return format.kind() == FormatKind::floating ? std::int32_t{1} << (format.bits() - 1) : 0;
}

namespace FAKEQUANT_ABI {

/// One step, from the weights' new codes. The first only notes them.
struct Track : Formula {
  enum Input { kCode, kLevel, kDirection, kFrozen, kFrequency, kAverage, kInputs };
  enum Output { kNewLevel, kNewDirection, kNewFrozen, kNewFrequency, kNewAverage, kOutputs };

  double sign;
  bool first;
  double rate;  // the weight of a new value
  double threshold;

  /// An average that decays for long would become subnormal, which many CPUs handle slowly.
  template <class V>
  FAKEQUANT_FORMULA V moved(const V& average, const V& value) const noexcept {
    const V result = average + V(rate) * (value - average);
    return keep(magnitude(result) > V(0x1p-500), result);
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    V code = io.input(kCode);
    if (sign != 0) code = select(code >= V(sign), V(sign) - code, code);
    const V before = first ? code : io.input(kLevel);
    const V frozen = io.input(kFrozen);
    const V level = select(frozen > V(0), before, code);
    const V direction = clamp(level - before, V(-1), V(1));
    const V last = io.input(kDirection);
    const V frequency = moved(io.input(kFrequency), keep(direction * last < V(0), V(1)));
    const V average = moved(first ? code : io.input(kAverage), level);
    const auto freezes = (frozen == V(0)) & (frequency > V(threshold));
    io.output(kNewLevel, select(freezes, round_half_even(average), level));
    io.output(kNewDirection, select(level == before, last, direction));
    io.output(kNewFrozen, frozen + keep(freezes, V(1)));
    io.output(kNewFrequency, frequency);
    io.output(kNewAverage, average);
  }
};

}  // namespace FAKEQUANT_ABI

template <class T>
FAKEQUANT_BOUNDARY void track_op(Oscillations& seen, Span<const std::int32_t> codes,
                                 std::int32_t sign, bool first, T decay, T threshold) {
  const Layout x(codes);
  const Layout arrays[] = {Layout(seen.level), Layout(seen.direction), Layout(seen.frozen),
                           Layout(seen.frequency), Layout(seen.average)};
  const Options serial;  // an executor could fail when only some of the state has changed
  Call<T> call("OscillationTracker", x, per_tensor(), serial);
  std::array<InputOperand, Track::kOutputs> inputs{};
  std::array<OutputOperand, Track::kOutputs> outputs{};
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    inputs[k] = {&arrays[k]};
    outputs[k] = {&arrays[k], false, qint(17)};
  }
  const T rate = (One<T>(1) - One<T>(decay)).value;
  call.run(Track{{}, static_cast<T>(sign), first, rate, threshold}, inputs, outputs);
}
FAKEQUANT_PREBUILT(track_op<double>);

/// (1 - cos(pi t)) / 2, by a series, so that it has the same bits everywhere.
FAKEQUANT_LAZY One<double> cosine_rise(const char* op, double progress, double delay) {
  using V = One<double>;
  const V t = (V(check_decay(op, progress, "the progress")) - V(delay)) / (V(1) - V(delay));
  const V angle = max(t, V(0)) * V(3.141592653589793);
  V cosine(1);
  for (int k = 30; k > 0; k -= 2) cosine = V(1) - cosine * angle * angle / V(k * (k - 1));
  return clamp((V(1) - cosine) / V(2), V(0), V(1));
}

}  // namespace detail

/// Falls from 0.1 to 0.01 along a cosine, as training goes from 0 to 1.
FAKEQUANT_LAZY double freezing_threshold(double progress) {
  using V = detail::One<double>;
  const detail::StandardFloats floats;
  return (V(0.1) - V(0.09) * detail::cosine_rise("freezing_threshold", progress, 0)).value;
}

/// Is 0 for the first quarter of training, and then rises to 0.1 along a cosine.
FAKEQUANT_LAZY double dampening_strength(double progress) {
  using V = detail::One<double>;
  const detail::StandardFloats floats;
  return (V(0.1) * detail::cosine_rise("dampening_strength", progress, 0.25)).value;
}

/// Follows one tensor of weights. A weight oscillates when its level changes in the other direction
/// than it last did, and its frequency is the moving average of that.
class OscillationTracker {
 public:
  /// `decay` is the weight of the old value in each moving average.
  FAKEQUANT_LAZY explicit OscillationTracker(const Scheme& scheme, double decay = 0.999)
      : scheme_(detail::check_scheme(kName, scheme)), decay_(detail::check_decay(kName, decay)) {
    if (scheme.format.bits() > 16)
      detail::fail(kName, {"takes formats of up to 16 bits, got ", scheme.format});
    // Any other rounding could take a pinned value to a neighbouring level.
    if (scheme.rounding != Rounding::half_even && scheme.rounding != Rounding::half_away &&
        scheme.rounding != Rounding::half_up) {
      detail::fail(kName, {"needs rounding to the nearest level, got ", scheme.rounding});
    }
  }

  const Scheme& scheme() const { return scheme_; }

  /// Call it once after each optimizer step. A weight whose frequency passes the threshold is
  /// frozen for good, at its rounded average level. None passes 1.
  template <class W>
  FAKEQUANT_TAGGED void update(const W& w, const AnyQParams& q, double threshold = 1,
                               const Options& options = {}) {
    const AnyView weights(w);
    detail::check_decay(kName, threshold, "the threshold");
    const detail::Layout codes = room_for_codes(weights, q);
    if (const auto nans = detail::quantize_op<detail::RealOf<W>>(weights, q, codes, options).nan)
      detail::fail(kName, {nans, " of the weights are NaN"});
    const bool first = seen_.level.empty();
    if (first) seen_ = blank(codes_.size());
    if (first && !codes_.empty()) shape_ = weights.shape();
    detail::track_op(seen_, codes_, detail::code_sign(scheme_.format), first, decay_, threshold);
  }

  /// Sets each frozen weight to the value that its level has under `q`, and leaves the others.
  template <class W, class = detail::Writable<W>>
  FAKEQUANT_TAGGED void pin(W&& w, const AnyQParams& q, const Options& options = {}) {
    using Element = detail::ElementOf<W>;
    const detail::Layout weights = AnyOutput(w).layout();
    const detail::Layout codes = room_for_codes(weights, q);
    detail::Footprint().add(kName, weights, "w", detail::Footprint::kWrite);
    if (seen_.level.empty()) return;
    const std::int32_t sign = detail::code_sign(scheme_.format);
    std::transform(seen_.level.begin(), seen_.level.end(), codes_.begin(), [=](std::int32_t level) {
      return sign != 0 && level < 0 ? sign - level : level;
    });
    values_.resize(codes_.size() * sizeof(Element));
    detail::Layout values = codes;
    values.data = values_.data();
    values.type = weights.type;
    detail::dequantize_op<detail::RealOf<W>>(codes, q, values, options);
    const detail::Strided walk(shape_, weights.strides, detail::index_order(shape_.rank()));
    walk.for_each_run(0, weights.size(), [&](auto done, auto offset, auto length) {
      auto* const run = static_cast<Element*>(weights.data) + offset;
      for (std::int64_t i = 0; i < length; ++i) {
        const auto at = static_cast<std::size_t>(done + i);
        if (seen_.frozen[at] == 0) continue;
        std::memcpy(static_cast<void*>(run + i * walk.inner_stride()),
                    &values_[at * sizeof(Element)], sizeof(Element));
      }
    });
  }

  /// For each weight, in row-major order. They are empty before the first update.
  Span<const double> frequency() const { return seen_.frequency; }
  Span<const std::int8_t> frozen() const { return seen_.frozen; }

  FAKEQUANT_LAZY State state() const {
    using Wholes = std::vector<std::int64_t>;
    State state = detail::state_of(kName, scheme_);
    state["decay"] = std::vector<double>{decay_};
    state["shape"] = Wholes(shape_.begin(), shape_.end());
    state["level"] = Wholes(seen_.level.begin(), seen_.level.end());
    state["direction"] = Wholes(seen_.direction.begin(), seen_.direction.end());
    state["frozen"] = Wholes(seen_.frozen.begin(), seen_.frozen.end());
    state["frequency"] = seen_.frequency;
    state["average"] = seen_.average;
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_LAZY void load_state(const State& state) {
    detail::check_state_of(kName, state, kName, scheme_);
    const double decay = detail::state_array<double>(kName, state, "decay", 1)[0];
    if (detail::bits_of(decay) != detail::bits_of(decay_))
      detail::fail(kName, {"its decay is ", decay_, ", but the state's is ", decay});
    const Shape shape =
        detail::check_shape(kName, Shape(detail::state_array<std::int64_t>(kName, state, "shape")));
    if (shape.elements() != 0) check_same_shape(shape);
    const auto size = static_cast<std::size_t>(shape.elements());
    const auto [lowest, highest] = levels();
    detail::Oscillations seen;
    load<std::int64_t>(state, "level", size, lowest, highest, seen.level);
    load<std::int64_t>(state, "direction", size, -1, 1, seen.direction);
    load<std::int64_t>(state, "frozen", size, 0, 1, seen.frozen);
    load<double>(state, "frequency", size, 0, 1, seen.frequency);
    load<double>(state, "average", size, lowest, highest, seen.average);
    seen_ = std::move(seen);
    shape_ = shape;
  }

 private:
  static constexpr const char* kName = "OscillationTracker";

  FAKEQUANT_LAZY static detail::Oscillations blank(std::size_t size) {
    return {std::vector<std::int32_t>(size), std::vector<std::int8_t>(size),
            std::vector<std::int8_t>(size), std::vector<double>(size), std::vector<double>(size)};
  }

  FAKEQUANT_LAZY IntFormat levels() const {
    const Format& format = scheme_.format;
    if (format.kind() != FormatKind::floating) return format.codes();
    const detail::StandardFloats floats;
    const auto top =
        detail::SmallFloat<double>(format.floating()).encode(detail::One<double>(format.highest()));
    return {-static_cast<std::int64_t>(top.value), static_cast<std::int64_t>(top.value)};
  }

  FAKEQUANT_LAZY void check_same_shape(const Shape& other) const {
    if (seen_.level.empty() || other == shape_) return;
    detail::fail(kName, {"it follows a ", shape_, " tensor, got ", other});
  }

  FAKEQUANT_LAZY detail::Layout room_for_codes(const detail::Layout& w, const AnyQParams& q) {
    if (q.scheme() != scheme_)
      detail::fail(kName, {"its scheme is '", scheme_, "', got parameters of '", q.scheme(), "'"});
    check_same_shape(w.shape);
    codes_.resize(static_cast<std::size_t>(w.size()));
    return detail::Layout(view(codes_.data(), w.shape));
  }

  template <class Saved, class Kept>
  FAKEQUANT_TAGGED static void load(const State& state, const char* name, std::size_t size,
                                    std::int64_t least, std::int64_t most,
                                    std::vector<Kept>& kept) {
    for (const Saved value : detail::state_array<Saved>(kName, state, name, size)) {
      const auto real = static_cast<double>(value);
      if (!detail::is_finite(real) || real < static_cast<double>(least) ||
          real > static_cast<double>(most)) {
        detail::fail(
            kName, {"the state's '", name, "' must be in [", least, ", ", most, "], got ", value});
      }
      kept.push_back(static_cast<Kept>(value));
    }
  }

  Scheme scheme_;
  double decay_;
  Shape shape_{0};
  detail::Oscillations seen_;
  std::vector<std::int32_t> codes_;  // these two are scratch memory
  std::vector<unsigned char> values_;
};

}  // namespace fakequant
