// What PyTorch's and MQBench's observers of extremes share: float state, and PyTorch's qparams.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "fakequant/compat/pytorch/types.hpp"
#include "fakequant/observers/bounds.hpp"

namespace fakequant::compat::pytorch {

/// The keyword arguments of an observer.
struct ObserverArgs {
  DType dtype = DType::quint8;
  std::optional<QScheme> qscheme = {};  ///< by default affine, with the observer's granularity
  bool reduce_range = false;
  std::optional<std::int64_t> quant_min = {};  ///< both or neither; by default the dtype's
  std::optional<std::int64_t> quant_max = {};
  float eps = FLT_EPSILON;           ///< the smallest scale
  int ch_axis = 0;                   ///< of a per-channel observer
  double averaging_constant = 0.01;  ///< of a moving average
};

}  // namespace fakequant::compat::pytorch

namespace fakequant::detail {

/// How an end v of the range follows the batch's end c, given the weight w.
enum class TorchUpdate {
  extreme,
  toward,  // v + w * (c - v)
  blend,   // v * w + c * (1 - w)
};

namespace FAKEQUANT_ABI {

inline bool torch_is_symmetric(compat::pytorch::QScheme qscheme) {
  using compat::pytorch::QScheme;
  return qscheme == QScheme::per_tensor_symmetric || qscheme == QScheme::per_channel_symmetric;
}

inline bool torch_is_per_channel(compat::pytorch::QScheme qscheme) {
  using compat::pytorch::QScheme;
  return qscheme != QScheme::per_tensor_affine && qscheme != QScheme::per_tensor_symmetric;
}

/// Gives the arguments the `usual` qscheme if they have none, and refuses one of another
/// granularity.
inline compat::pytorch::ObserverArgs torch_args(const char* op, compat::pytorch::ObserverArgs args,
                                                compat::pytorch::QScheme usual) {
  args.qscheme = args.qscheme.value_or(usual);
  if (torch_is_per_channel(*args.qscheme) != torch_is_per_channel(usual)) {
    fail(op, {"needs a per-", torch_is_per_channel(usual) ? "channel" : "tensor", " qscheme"});
  }
  return args;
}

inline IntFormat torch_range(const char* op, const compat::pytorch::ObserverArgs& args) {
  using compat::pytorch::DType;
  const IntFormat held = compat::pytorch::iinfo(args.dtype);
  if (args.quant_min.has_value() != args.quant_max.has_value())
    fail(op, {"give both quant_min and quant_max, or neither"});
  const std::int64_t low = args.quant_min.value_or(held.qmin);
  const std::int64_t high = args.quant_max.value_or(held.qmax);
  if (low >= high) fail(op, {"quant_min must be less than quant_max, got [", low, ",", high, "]"});
  if (low < held.qmin || high > held.qmax) {
    fail(op, {"the range [", low, ",", high, "] is out of the dtype's bounds, [", held.qmin, ",",
              held.qmax, "]"});
  }
  if (low > 0 || high < 0) fail(op, {"the range must include 0, got [", low, ",", high, "]"});
  const bool reducible =
      args.quant_min || args.dtype == DType::quint8 || args.dtype == DType::qint8;
  return args.reduce_range && reducible ? IntFormat{-divide_up(-low, 2), high / 2}
                                        : IntFormat{low, high};
}

inline Scheme torch_observer_scheme(const char* op, const compat::pytorch::ObserverArgs& args) {
  using compat::pytorch::QScheme;
  const QScheme qscheme = args.qscheme.value_or(QScheme::per_tensor_affine);
  Scheme scheme = compat::pytorch::scheme(torch_range(op, args), torch_is_per_channel(qscheme)
                                                                     ? per_channel(args.ch_axis)
                                                                     : per_tensor());
  if (qscheme == QScheme::per_channel_affine_float_qparams)
    scheme.convention = Convention::pytorch_float_zero_point;
  if (is_wide(scheme.format.codes()) && !torch_is_symmetric(qscheme)) {
    fail(op, {"a range beyond 2^24 needs a symmetric qscheme"});
  }
  if (qscheme == QScheme::per_tensor_symmetric && args.reduce_range &&
      args.dtype == compat::pytorch::DType::quint8) {
    fail(op, {"cannot reduce the range of symmetric quint8"});
  }
  return scheme;
}

inline float torch_symmetric_zero_point(const compat::pytorch::ObserverArgs& args,
                                        const IntFormat& range) {
  using compat::pytorch::DType;
  if (args.dtype == DType::uint16) return 32768;
  if (args.dtype != DType::quint8) return 0;
  const std::int64_t middle = args.quant_min ? (range.qmin + range.qmax) / 2 : 128;
  return static_cast<float>(middle);
}

/// Moves one group's range toward a batch's. An infinite end stands for no value yet.
inline void torch_update(TorchUpdate update, double weight, float batch_least, float batch_most,
                         float& least, float& most) {
  using V = One<float>;
  if (!is_finite(batch_least)) return;
  const auto moved = [&](V end, V batch, V extreme) {
    if (!is_finite(end.value)) return batch.value;
    if (update == TorchUpdate::extreme) return extreme.value;
    const V w(static_cast<float>(weight));
    const V blended = end * w + batch * V(static_cast<float>(1 - weight));
    if (update == TorchUpdate::blend) return blended.value;
    const V stepped = end + w * (batch - end);
    return is_finite(stepped.value) ? stepped.value : (end * (V(1) - w) + batch * w).value;
  };
  most = moved(V(most), V(batch_most), max(V(most), V(batch_most)));
  least = std::min(moved(V(least), V(batch_least), min(V(least), V(batch_least))), most);
}

inline constexpr const char* kTorchWeight = "the weight of the average";

/// Where a range is too wide for a float, PyTorch's scale is infinite.
inline One<float> torch_finite_scale(One<float> scale, One<float> steps) {
  return is_finite(scale.value) ? scale : One<float>(0x1.fffffap127F) / steps;
}

}  // namespace FAKEQUANT_ABI

template <class T>
FAKEQUANT_BOUNDARY void torch_observe(const Ranges<T>& batch, TorchUpdate update, double weight,
                                      Span<float> least, Span<float> most) {
  const StandardFloats floats;
  for (std::size_t i = 0; i < least.size(); ++i) {
    torch_update(update, weight, range_end(batch.least[i]), range_end(batch.most[i]), least[i],
                 most[i]);
  }
}
FAKEQUANT_PREBUILT_OP(torch_observe);

/// How PyTorch's observers turn a range into a scale and a zero point.
struct TorchFit {
  bool symmetric;
  float symmetric_zero_point;
  float eps;
  bool rounds_to_powers_of_two = false;

  FAKEQUANT_TAGGED Group<One<float>> operator()(const Scheme& scheme, float least,
                                                float most) const {
    using V = One<float>;
    if (!is_finite(least)) return {V(1), V(0)};
    const auto [qmin, qmax] = scheme.format.codes();
    const V lowest(static_cast<float>(qmin));
    const V highest(static_cast<float>(qmax));
    const V steps(static_cast<float>(qmax - qmin));
    if (scheme.convention == Convention::pytorch_float_zero_point) {
      const V wanted = torch_finite_scale((V(most) - V(least)) / steps, steps);
      const V scale = select(wanted > V(eps), wanted, V(1));
      return {scale, V(-least) / scale};
    }
    const V low = min(V(least), V(0));
    const V high = max(V(most), V(0));
    const V wanted =
        symmetric ? max(magnitude(low), high) / (steps * V(0.5)) : (high - low) / steps;
    const V scale = max(torch_finite_scale(wanted, steps), V(eps));
    const V zero_point = symmetric ? V(symmetric_zero_point)
                                   : clamp(lowest - round_half_even(low / scale), lowest, highest);
    if (!rounds_to_powers_of_two) return {scale, zero_point};
    const One<double> exponent =
        portable_log(One<double>(scale.value)) / portable_log(One<double>(2));
    return {V(power_of_two<float>(static_cast<int>(round_half_even(V(exponent.value)).value))),
            zero_point};
  }
};

/// Takes each channel's parameters from `rule(scheme, least, most)`. With no channels yet, there is
/// one that has no range.
template <class Rule>
FAKEQUANT_BOUNDARY void torch_fit_op(const Rule& rule, const Scheme& scheme,
                                     Span<const float> least, Span<const float> most,
                                     QParams& target) {
  const StandardFloats floats;
  Arena arena;
  const auto count = std::max<std::int64_t>(static_cast<std::int64_t>(least.size()), 1);
  auto* scale = arena.take<float>(count);
  auto* zero_point = arena.take<float>(count);
  const float none = infinity<One<float>>().value;
  for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i) {
    const auto fitted = least.empty() ? rule(scheme, none, -none) : rule(scheme, least[i], most[i]);
    scale[i] = fitted.scale.value;
    zero_point[i] = fitted.zero_point.value;
  }
  QParamsAccess::assign(target, scheme, {count}, scale, zero_point);
}
FAKEQUANT_PREBUILT(torch_fit_op<TorchFit>);

class TorchObserver {
 public:
  const Scheme& scheme() const { return scheme_; }
  std::int64_t quant_min() const { return scheme_.format.codes().qmin; }
  std::int64_t quant_max() const { return scheme_.format.codes().qmax; }

  /// One value for each channel; none before the first tensor.
  Span<const float> min_val() const { return least_; }
  Span<const float> max_val() const { return most_; }

  /// NaNs and infinities are skipped, and so is an empty tensor.
  template <class X>
  FAKEQUANT_TAGGED void observe(const X& x, const Options& options = {}) {
    const AnyView input(x);
    Arena arena;
    const auto batch = ranges_op<RealOf<X>>(name_, input, scheme_.granularity, options, arena);
    if (input.layout().size() == 0) return;
    const auto channels = static_cast<std::size_t>(batch.grid.elements());
    check_channels(channels);
    most_.reserve(channels);
    least_.resize(channels, infinity<One<float>>().value);
    most_.resize(least_.size(), negative_infinity<One<float>>().value);
    torch_observe(batch, update_, weight_, least_, most_);
  }

  /// A scale of 1 and a zero point of 0, until something has been observed.
  FAKEQUANT_TAGGED QParams calculate_qparams() const { return qparams(); }

  // As the main API's FakeQuantize asks for them.
  static bool ready() { return true; }
  FAKEQUANT_TAGGED QParams qparams() const { return new_qparams(*this); }
  FAKEQUANT_TAGGED void qparams(QParams& target) const {
    torch_fit_op(fit_, scheme_, least_, most_, target);
  }

  FAKEQUANT_TAGGED State state() const {
    State state = state_of(name_, scheme_);
    state["settings"] = settings();
    state["min_val"] = least_;
    state["max_val"] = most_;
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_TAGGED void load_state(const State& state) {
    check_state_of(name_, state, name_, scheme_);
    check_settings(state_array<double>(name_, state, "settings", settings().size()));
    const auto& least = state_array<float>(name_, state, "min_val");
    const auto& most = state_array<float>(name_, state, "max_val", least.size());
    if (!least.empty()) check_channels(least.size());
    check_ranges<float>(name_, least, most, "channel ");
    most_.reserve(most.size());
    least_ = least;
    most_ = most;
  }

 protected:
  /// `name` also marks its saved state.
  FAKEQUANT_TAGGED TorchObserver(const char* name, const compat::pytorch::ObserverArgs& args,
                                 TorchUpdate update)
      : name_(name),
        scheme_(torch_observer_scheme(name, args)),
        fit_{args.qscheme && torch_is_symmetric(*args.qscheme),
             torch_symmetric_zero_point(args, scheme_.format.codes()), args.eps},
        update_(update),
        weight_(update == TorchUpdate::extreme
                    ? 0
                    : check_decay(name, args.averaging_constant, kTorchWeight)) {
    if (!is_positive_finite(fit_.eps) || fit_.eps < FLT_MIN)
      fail(name, {"eps must be positive, finite and normal, got ", fit_.eps});
    if (fit_.symmetric && fit_.symmetric_zero_point > static_cast<float>(quant_max())) {
      fail(name, {"the symmetric zero point ", fit_.symmetric_zero_point, " is above quant_max, ",
                  quant_max()});
    }
  }

  FAKEQUANT_TAGGED TorchObserver(const char* name, const compat::pytorch::ObserverArgs& args,
                                 compat::pytorch::QScheme usual, TorchUpdate update)
      : TorchObserver(name, torch_args(name, args, usual), update) {}

  bool is_symmetric() const { return fit_.symmetric; }
  void use_convention(Convention convention) { scheme_.convention = convention; }
  void round_scales_to_powers_of_two(bool on) { fit_.rounds_to_powers_of_two = on; }

 private:
  friend Undo;

  FAKEQUANT_TAGGED void remember(Undo& undo, std::size_t groups) {
    undo.save_vector(least_, groups);
    undo.save_vector(most_, groups);
  }

  std::vector<double> settings() const {
    return {fit_.symmetric ? 1.0 : 0.0, fit_.symmetric_zero_point, fit_.eps, weight_,
            fit_.rounds_to_powers_of_two ? 1.0 : 0.0};
  }

  FAKEQUANT_TAGGED void check_settings(const std::vector<double>& saved) const {
    constexpr const char* kNames[] = {"symmetric", "the symmetric zero point", "eps", kTorchWeight,
                                      "pot_scale"};
    const std::vector<double> own = settings();
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (is_finite(saved[i]) && saved[i] == own[i]) continue;
      fail(name_, {"the state was saved under other arguments: ", kNames[i], " was ", saved[i],
                   ", and is ", own[i]});
    }
  }

  FAKEQUANT_TAGGED void check_channels(std::size_t count) const {
    const std::size_t own = scheme_.granularity == per_tensor() ? 1 : least_.size();
    if (own != 0 && own != count)
      fail(name_, {"it holds ", own, " channels, which cannot become ", count});
  }

  const char* name_;
  Scheme scheme_;
  TorchFit fit_;
  TorchUpdate update_;
  double weight_;
  std::vector<float> least_;
  std::vector<float> most_;
};

}  // namespace fakequant::detail
