// An integer runtime as its users see it: a name, and the schemes that it takes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "fakequant/integer/runtime_rules.hpp"

namespace fakequant {

class IntegerRuntime {
 public:
  /// A runtime of your own, which takes any integer formats. Products and multiplications share
  /// one rounding, and so do poolings and means.
  FAKEQUANT_LAZY IntegerRuntime(Requantization products, Addition addition, Averaging averaging)
      : rules_{
            {"the runtime", Row::kAny, {}, addition, products, averaging, averaging, averaging}} {
    constexpr const char* kOp = "IntegerRuntime";
    detail::check_known(kOp, "requantization", products, detail::kRequantizations);
    detail::check_known(kOp, "addition", addition, detail::kAdditions);
    detail::check_known(kOp, "averaging", averaging, detail::kAveragings);
  }

  explicit IntegerRuntime(const detail::RuntimeRow& row) : rules_{row} {}

  const char* name() const { return rules_.name(); }

  /// The scheme of the tensors between layers.
  FAKEQUANT_LAZY Scheme activation_scheme(int bits = 8) const {
    const auto has = [&](const Kernel& kernel) { return kernel.activation_bits == bits; };
    if (rules_.is_any() ? bits < 2 || bits > 16
                        : std::none_of(rules_.row.products.begin(), rules_.row.products.end(), has))
      detail::fail(name(), {"it has no kernels for activations of ", bits, " bits"});
    const IntFormat format{-(std::int64_t{1} << (bits - 1)), (std::int64_t{1} << (bits - 1)) - 1};
    return bits > 8 ? symmetric(format)
                    : affine(rules_.row.codes == Row::kUnsigned ? quint8 : format);
  }

  /// The scheme of a layer's weight, with a scale for each output channel if the runtime takes
  /// that.
  FAKEQUANT_LAZY Scheme weight_scheme(LayerKind kind, int bits = 8, int channel_axis = 0) const {
    if (bits < 2 || bits > 8) detail::fail(name(), {"weights have 2 to 8 bits, got ", bits});
    const Kernel found = rules_.kernel(name(), kind, 8, bits, 32);
    const std::int64_t half = std::int64_t{1} << (bits - 1);
    const std::int64_t middle = rules_.row.codes == Row::kUnsigned ? 128 : 0;
    const std::int64_t below = found.weight_bits == 4 ? half : half - 1;
    return symmetric(IntFormat{middle - below, middle + half - 1},
                     found.needs_one_scale ? per_tensor() : per_channel(channel_axis));
  }

  /// For a layer that moves codes and cannot rescale them: a max pooling, a reshape, or each input
  /// of a concatenation.
  FAKEQUANT_LAZY void check_same_qparams(const std::string& layer, const QParams& input,
                                         const QParams& output) const {
    rules_.check_same_qparams(layer, input, output);
  }

  friend const detail::RuntimeRules& rules_of(const IntegerRuntime& runtime) {
    return runtime.rules_;
  }

 private:
  using Row = detail::RuntimeRow;
  using Kernel = detail::ProductKernel;

  detail::RuntimeRules rules_;
};

}  // namespace fakequant
