// From a layer's integer sums to its output's codes, as a runtime rounds them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/integer/multiplier.hpp"
#include "fakequant/ops/op.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/integer/requantize_loop.hpp"
#endif

namespace fakequant {
namespace detail {

/// Refuses parameters that no integer runtime has.
template <class = void>
FAKEQUANT_BOUNDARY const QParams& check_integer(const char* op, const char* name,
                                                const QParams& q) {
  if (q.scale().empty()) fail(op, {"the QParams of ", name, " are empty"});
  const Format& format = check_positive_scheme(op, q.scheme()).format;
  if (format.kind() != FormatKind::integer || format.codes().qmin < INT16_MIN ||
      format.codes().qmax > UINT16_MAX || format.bits() > 16 || q.tensor_scale() != 1) {
    fail(op, {name, " needs integer codes of up to 16 bits, got '", q.scheme(), "'"});
  }
  for (const float zero : q.zero_point()) {
    const auto [qmin, qmax] = format.codes();
    if (zero < static_cast<float>(qmin) || zero > static_cast<float>(qmax) || !is_whole(zero))
      fail(op, {"the zero point of ", name, " must be one of its codes, got ", zero});
  }
  return q;
}
FAKEQUANT_PREBUILT(check_integer<>);

FAKEQUANT_LAZY Coding coding_of(const char* op, const char* name, const QParams& q) {
  if (check_integer(op, name, q).scale().size() != 1)
    fail(op, {name, " needs 1 scale, got ", q.scale().size()});
  return {q.scale()[0], q.zero_point()[0], q.scheme().format.codes()};
}

FAKEQUANT_LAZY CodeFormula code_formula(const char* op, const Coding& output,
                                        FusedActivation activation, bool in_floats) {
  check_known(op, "activation", activation, kActivations);
  return {{}, output.zero_point, activated_codes(output, activation, in_floats)};
}

/// What a Requantizer holds.
struct Rescaling {
  Requantization mode = Requantization::double_rounding;
  float zero_point = 0;
  IntFormat format = qint8;
  IntFormat clipped = qint8;
  std::vector<Multiplier> channels;
};

/// It reuses the target's memory.
template <class = void>
FAKEQUANT_BOUNDARY void plan_rescaling(const char* op, const QParams& input, const QParams& weight,
                                       const QParams& output, Requantization mode,
                                       FusedActivation activation, Rescaling& target) {
  const StandardFloats floats;
  check_known(op, "requantization", mode, kRequantizations);
  const Coding from = coding_of(op, "the input", input);
  const Coding to = coding_of(op, "the output", output);
  const Span<const float> scales = check_integer(op, "the weight", weight).scale();
  check_output_channels(op, weight);
  const CodeFormula result = code_formula(op, to, activation, info(mode).is_float());
  target.channels.resize(scales.size());
  for (std::size_t i = 0; i < scales.size(); ++i)
    target.channels[i] = multiplier_of(from.scale, scales[i], to.scale, mode);
  target.mode = mode;
  target.zero_point = to.zero_point;
  target.format = to.codes;
  target.clipped = result.codes;
}
FAKEQUANT_PREBUILT(plan_rescaling<>);

/// The bias of each channel, for sums that are known to be whole and in bounds.
struct KnownSums {
  Span<const std::int64_t> bias;
  bool fit_int32;  // with their bias
};

template <class T = double>
FAKEQUANT_BOUNDARY void requantize_op(const char* op, const Rescaling& plan, const Layout& sums,
                                      int axis, const KnownSums* known, const Layout& codes,
                                      const Options& options) {
  if (known == nullptr && sums.type != ElementType::int32 && sums.type != ElementType::int64)
    fail(op, {"the sums must be int32 or int64, got ", info(sums.type).name});
  const bool shared = plan.channels.size() == 1;
  Call<T> call(op, sums, shared && known == nullptr ? per_tensor() : per_channel(axis), options,
               "the sums");
  if (!shared) call.check_fits({plan.channels.size()}, "weight scales");
  const auto out = call.output_codes(codes, "the codes", plan.format);
  if (call.empty()) return;
  const RequantizeSums formula{{{}, plan.zero_point, plan.clipped}, info(plan.mode)};
  const std::int64_t* bias = known != nullptr ? known->bias.data() : nullptr;
  if ((known == nullptr || known->fit_int32) &&
      requantize_wholes(sums, call.block(), Span<const Multiplier>(plan.channels), bias, formula,
                        codes, options.executor, call.arena())) {
    return;
  }
  T* params[] = {call.room(), call.room(), call.room()};
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    const Multiplier& by = plan.channels[shared ? 0 : static_cast<std::size_t>(i)];
    params[RequantizeSums::kBias][i] = static_cast<T>(bias != nullptr ? bias[i] : 0);
    params[RequantizeSums::kFactor][i] = by.factor;
    params[RequantizeSums::kSlack][i] = by.slack;
  }
  call.run(formula, call.param(params[0]), call.param(params[1]), call.param(params[2]), out);
}
FAKEQUANT_PREBUILT(requantize_op<>);

}  // namespace detail

/// Turns the sums of `(input code - zero point) * weight level`, bias included, into output codes.
class Requantizer {
 public:
  /// The input and output have one scale each. The weight has one, or one for each output channel.
  FAKEQUANT_LAZY Requantizer(const QParams& input, const QParams& weight, const QParams& output,
                             Requantization rounding,
                             FusedActivation activation = FusedActivation::none) {
    detail::plan_rescaling(kName, input, weight, output, rounding, activation, plan_);
  }

  /// The sums are int32, or int64 below 2^53. The axis is not read if the weight has one scale.
  FAKEQUANT_LAZY void apply(const AnyView& sums, int channel_axis, const AnyOutput& codes,
                            const Options& options = {}) const {
    detail::requantize_op(kName, plan_, sums, channel_axis, nullptr, codes, options);
  }

  /// The codes that the activation leaves.
  IntFormat codes() const { return plan_.clipped; }

 private:
  static constexpr const char* kName = "Requantizer";

  detail::Rescaling plan_;
};

}  // namespace fakequant
