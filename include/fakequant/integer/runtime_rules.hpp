// What an integer runtime does with each layer: its arithmetic, and its limits. deploy/integer.hpp
// has the rows of the real ones.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "fakequant/integer/ops.hpp"
#include "fakequant/scheme/scheme.hpp"

namespace fakequant {

enum class LayerKind {
  conv,       ///< with groups or without
  depthwise,  ///< one filter for each input channel
  transposed_conv,
  dense,
  add,
  multiply,
  average_pool,
  mean
};

namespace detail {

inline constexpr NamedRow kLayerKinds[] = {{"conv"}, {"depthwise"}, {"transposed_conv"}, {"dense"},
                                           {"add"},  {"multiply"},  {"average_pool"},    {"mean"}};

}  // namespace detail

inline std::string to_string(LayerKind kind) { return detail::name_of(kind, detail::kLayerKinds); }

namespace detail {

/// A kernel that sums products. Its weights have a scale for each channel, or one for all.
struct ProductKernel {
  LayerKind kind;
  int activation_bits;
  int weight_bits;
  int bias_bits;
  Requantization rounding;
  bool needs_one_scale = false;
  Requantization odd_rounding = rounding;  // where each sum has an odd number of terms
};

/// The ratios of scales, from `least` to below `most`, for which a kernel is used.
struct Ratios {
  double least = 0;
  double most = DBL_MAX;

  FAKEQUANT_TAGGED bool hold(double ratio) const { return ratio >= least && ratio < most; }
};

/// Past this ratio of an input's scale to the output's, the runtimes' element-wise ops overflow.
inline constexpr double kMostRatio = 0x1p14;

struct RuntimeRow {
  enum Codes { kAny, kSigned, kUnsigned, kSignedOrUnsigned };

  const char* name;
  Codes codes;  // of 8-bit activations. Weights may be signed, or else like the activations
  Span<const ProductKernel> products;
  Addition addition;
  Requantization multiplication;
  Averaging pooling;
  Averaging global_pooling;
  Averaging mean;

  // Outside these, `Addition::single_rounding` and `Requantization::double_rounding` take over.
  Ratios addition_ratios = {};
  Ratios multiplication_ratios = {};
  double most_float_multiplier = DBL_MAX;
};

/// Whatever is given a layer's name refuses what the runtime would refuse or get wrong.
struct RuntimeRules {
  RuntimeRow row;

  const char* name() const { return row.name; }

  /// Whether it is a user's own, which takes any formats, and whose integers cannot overflow.
  bool is_any() const { return row.codes == RuntimeRow::kAny; }

  FAKEQUANT_LAZY void check_same_qparams(const std::string& layer, const QParams& input,
                                         const QParams& output) const {
    const char* op = layer.c_str();
    const StandardFloats floats;
    const Coding from = coding_of(op, "the input", input);
    const Coding to = coding_of(op, "the output", output);
    if (same_coding(input, output)) return;
    fail(op, {name(), " needs the same format, scale and zero point on both sides, got ",
              input.scheme().format, ", ", from.scale, " and ", from.zero_point, " against ",
              output.scheme().format, ", ", to.scale, " and ", to.zero_point,
              "; give the output the input's parameters"});
  }

  /// The rounding of a convolution or dense layer, each of whose sums has so many `terms`. Its bias
  /// has 32 bits by default, or 64 if the input has more than 8.
  FAKEQUANT_LAZY Requantization requantization(const std::string& layer, LayerKind kind,
                                               const QParams& input, const QParams& weight,
                                               const QParams& output, std::int64_t terms,
                                               std::optional<int> bias_bits = {}) const {
    const char* op = layer.c_str();
    const StandardFloats floats;
    const ProductKernel found = product_kernel(op, kind, input, weight, bias_bits);
    const Requantization rounding = terms % 2 != 0 ? found.odd_rounding : found.rounding;
    const Span<const float> scales = weight.scale();
    const double ratio = ratio_of(input.scale()[0], *std::max_element(scales.begin(), scales.end()),
                                  activation(op, kind, "the output", output, input).scale);
    if (info(rounding).is_float()) check_ratio(op, ratio, row.most_float_multiplier);
    if (rounding == Requantization::short_multiplier) check_ratio(op, ratio, 128);
    return rounding;
  }

  /// The rounding of an element-wise product.
  FAKEQUANT_LAZY Requantization multiplication(const std::string& layer, const QParams& a,
                                               const QParams& b, const QParams& output) const {
    const char* op = layer.c_str();
    const StandardFloats floats;
    const float first = activation(op, LayerKind::multiply, "an input", a, a).scale;
    const float second = activation(op, LayerKind::multiply, "an input", b, a).scale;
    const double ratio =
        ratio_of(first, second, activation(op, LayerKind::multiply, "the output", output, a).scale);
    check_ratio(op, ratio, kMostRatio);
    return row.multiplication_ratios.hold(ratio) ? row.multiplication
                                                 : Requantization::double_rounding;
  }

  /// `sample_size` is the number of elements that the runtime adds for one sample of a batch.
  FAKEQUANT_LAZY Addition addition(const std::string& layer, const QParams& a, const QParams& b,
                                   const QParams& output, std::int64_t sample_size) const {
    const char* op = layer.c_str();
    const StandardFloats floats;
    const float to = activation(op, LayerKind::add, "the output", output, a).scale;
    bool usual = true;
    for (const QParams* q : {&a, &b}) {
      const double ratio = ratio_of(activation(op, LayerKind::add, "an input", *q, a).scale, 1, to);
      check_ratio(op, ratio, kMostRatio);
      usual = usual && row.addition_ratios.hold(ratio);
    }
    if (usual) return row.addition;
    if (sample_size % 16 != 0) {
      fail(op, {name(), " leaves scales this far apart to a kernel that rounds the last ",
                sample_size % 16, " of ", sample_size, " elements in another way; bring ",
                "each input's scale within 1/1024 and 256 times the output's"});
    }
    return Addition::single_rounding;
  }

  /// The rounding of an average pooling or a mean of a tensor of this shape.
  FAKEQUANT_LAZY Averaging averaging(const std::string& layer, LayerKind kind, const QParams& input,
                                     const QParams& output, const Shape& shape,
                                     const PoolWindows& windows) const {
    using V = One<double>;
    const char* op = layer.c_str();
    const StandardFloats floats;
    if (kind != LayerKind::average_pool && kind != LayerKind::mean)
      fail(op, {"an average is an average_pool or a mean, got ", kind});
    const V from(activation(op, kind, "the input", input, input).scale);
    const double ratio = (from / V(activation(op, kind, "the output", output, input).scale)).value;
    const bool global = WindowWalk<>(op, shape, windows).is_global();
    if (kind == LayerKind::mean && !global && !is_any()) {
      fail(op, {name(), " has a mean only over each whole image, but not a ", windows.size,
                " window of a ", shape, " tensor; use an average_pool"});
    }
    const Averaging rounding = kind == LayerKind::mean ? row.mean
                               : global                ? row.global_pooling
                                                       : row.pooling;
    if (rounding == Averaging::raw_codes) check_same_qparams(layer, input, output);
    const V count(windows.size.elements());
    check_ratio(op, ratio,
                rounding == Averaging::float32_levels ? (V(256) * count).value : kMostRatio);
    return rounding;
  }

  /// Weights of up to 4 bits are stored in 4, and others in 8.
  FAKEQUANT_LAZY ProductKernel kernel(const char* op, LayerKind kind, int activation_bits,
                                      int weight_bits, int bias_bits) const {
    if (kind < LayerKind::conv || kind > LayerKind::dense)
      fail(op, {"a layer with weights is a convolution or a dense one, got ", kind});
    if (bias_bits != 32 && bias_bits != 64) fail(op, {"a bias has 32 or 64 bits, got ", bias_bits});
    const int stored = weight_bits <= 4 ? 4 : 8;
    if (is_any()) return {kind, activation_bits, stored, bias_bits, row.multiplication};
    for (const ProductKernel& each : row.products) {
      if (each.kind == kind && each.activation_bits == activation_bits &&
          each.weight_bits == stored && each.bias_bits == bias_bits) {
        return each;
      }
    }
    const auto alike = [&](const ProductKernel& each) { return each.kind == kind; };
    if (std::none_of(row.products.begin(), row.products.end(), alike))
      fail(op, {"the preset ", name(), " has no ", kind,
                " kernel; give an IntegerRuntime its rounding yourself"});
    fail(op, {name(), " has no ", kind, " kernel for ", activation_bits, "-bit activations, ",
              stored, "-bit weights and a ", bias_bits,
              "-bit bias; give this layer 8-bit activations and weights, and a 32-bit bias"});
  }

  FAKEQUANT_LAZY ProductKernel product_kernel(const char* op, LayerKind kind, const QParams& input,
                                              const QParams& weight,
                                              std::optional<int> bias_bits) const {
    activation(op, kind, "the input", input, input);
    const Scheme& scheme = check_integer(op, "the weight", weight).scheme();
    const int bits = input.scheme().format.bits();
    const auto [qmin, qmax] = scheme.format.codes();
    const ProductKernel found =
        kernel(op, kind, bits, scheme.format.bits(), bias_bits.value_or(bits > 8 ? 64 : 32));
    if (is_any()) return found;
    const bool is_signed = qmin < 0 && qmax > 0 && qmin >= (found.weight_bits == 4 ? -8 : -127) &&
                           qmax <= (found.weight_bits == 4 ? 7 : 127);
    const bool is_unsigned = qmin >= 0 && qmax <= 255 && input.scheme().format == quint8;
    if (scheme.symmetry != Symmetry::symmetric || !(is_signed || is_unsigned)) {
      fail(op, {name(), " needs symmetric weights within [-127,127], or unsigned ones for ",
                "an unsigned input, got ", scheme.symmetry, " ", scheme.format,
                "; use its weight_scheme()"});
    }
    if (found.needs_one_scale && scheme.granularity.kind != GranularityKind::tensor) {
      fail(op, {name(), " takes ", found.weight_bits, "-bit weights in a ", kind,
                " layer only with one scale, got ", scheme.granularity,
                "; use per_tensor(), or 8 bits"});
    }
    return found;
  }

  /// Without VNNI, ONNX Runtime adds two products of unsigned and signed bytes in 16 bits.
  bool saturates_pairs(LayerKind kind, const QParams& input, const QParams& weight) const {
    return !is_any() && kind != LayerKind::depthwise && input.scheme().format == quint8 &&
           weight.scheme().format.codes().qmin < 0;
  }

 private:
  FAKEQUANT_LAZY static double ratio_of(float first, float second, float output) {
    return multiplier_of(first, second, output, Requantization::float32).factor;
  }

  FAKEQUANT_LAZY void check_ratio(const char* op, double ratio, double most) const {
    if (is_any() || ratio < most) return;
    fail(op, {name(), " needs a multiplier below ", most, " from the input's scale to the ",
              "output's, got ", ratio, "; widen the output's range"});
  }

  /// Checks one of a layer's tensors, which has the format of the layer's `first`.
  FAKEQUANT_LAZY Coding activation(const char* op, LayerKind kind, const char* which,
                                   const QParams& q, const QParams& first) const {
    const Coding coding = coding_of(op, which, q);
    if (is_any()) return coding;
    const Format& format = q.scheme().format;
    const bool wide = format == qint16 && kind <= LayerKind::dense;
    if (!wide && !(format == qint8 && row.codes != RuntimeRow::kUnsigned) &&
        !(format == quint8 && row.codes != RuntimeRow::kSigned)) {
      fail(op, {name(), " has no ", kind, " kernel with ", format, " for ", which,
                "; use its activation_scheme()"});
    }
    if (format != first.scheme().format) {
      fail(op, {name(), " needs one format for a layer's activations, got ", first.scheme().format,
                " and ", format, "; use its activation_scheme()"});
    }
    if (wide && coding.zero_point != 0) {
      fail(op, {name(), " needs a zero point of 0 at 16 bits, but ", which, " has ",
                coding.zero_point, "; use a symmetric scheme"});
    }
    return coding;
  }
};

}  // namespace detail
}  // namespace fakequant
