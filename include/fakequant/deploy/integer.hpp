// The integer runtimes, each a row of kernels. tests/peers/record_integer.py runs the real ones.
#pragma once

#include <cstddef>
#include <string>

#include "fakequant/model.hpp"

namespace fakequant {
namespace detail {

// The kind of layer, the bits of its activations, weights and bias, and its rounding.

inline constexpr ProductKernel kMicroKernels[] = {
    {LayerKind::conv, 8, 8, 32, Requantization::double_rounding},
    {LayerKind::depthwise, 8, 8, 32, Requantization::double_rounding},
    {LayerKind::dense, 8, 8, 32, Requantization::double_rounding},
    {LayerKind::conv, 8, 4, 32, Requantization::double_rounding},
    {LayerKind::dense, 8, 4, 32, Requantization::double_rounding, true},
    {LayerKind::conv, 16, 8, 64, Requantization::short_multiplier},
    {LayerKind::dense, 16, 8, 64, Requantization::short_multiplier},
    {LayerKind::conv, 16, 8, 32, Requantization::double_rounding}};

inline constexpr ProductKernel kReferenceKernels[] = {
    {LayerKind::conv, 8, 8, 32, Requantization::double_rounding},
    {LayerKind::depthwise, 8, 8, 32, Requantization::double_rounding},
    {LayerKind::dense, 8, 8, 32, Requantization::float64},
    {LayerKind::conv, 8, 4, 32, Requantization::double_rounding},
    {LayerKind::dense, 8, 4, 32, Requantization::float64, true},
    {LayerKind::conv, 16, 8, 64, Requantization::short_multiplier},
    {LayerKind::dense, 16, 8, 64, Requantization::float64},
    {LayerKind::conv, 16, 8, 32, Requantization::double_rounding}};

/// Those that are not `float32` are LiteRT's optimized kernels, which XNNPACK leaves them to.
inline constexpr ProductKernel kXnnpackKernels[] = {
    {LayerKind::conv, 8, 8, 32, Requantization::float32},
    {LayerKind::depthwise, 8, 8, 32, Requantization::float32},
    {LayerKind::dense, 8, 8, 32, Requantization::float32},
    {LayerKind::conv, 8, 4, 32, Requantization::double_rounding_half_up},
    {LayerKind::dense, 8, 4, 32, Requantization::float32, true,
     Requantization::double_rounding_half_up},
    {LayerKind::conv, 16, 8, 64, Requantization::short_multiplier},
    {LayerKind::dense, 16, 8, 64, Requantization::float64},
    {LayerKind::conv, 16, 8, 32, Requantization::double_rounding_half_up}};

inline constexpr ProductKernel kOnnxRuntimeKernels[] = {
    {LayerKind::conv, 8, 8, 32, Requantization::float32},
    {LayerKind::depthwise, 8, 8, 32, Requantization::float32},
    {LayerKind::dense, 8, 8, 32, Requantization::float32}};

template <std::size_t Count>
constexpr Span<const ProductKernel> all_of(const ProductKernel (&kernels)[Count]) {
  return {kernels, Count};
}

/// ONNX Runtime makes the int8 activations of a QDQ graph unsigned, which changes its sums.
inline constexpr RuntimeRow kRuntimes[] = {
    {"tflite-micro", RuntimeRow::kSigned, all_of(kMicroKernels), Addition::double_rounding,
     Requantization::double_rounding, Averaging::raw_codes, Averaging::raw_codes,
     Averaging::double_rounding},
    {"litert-reference", RuntimeRow::kSigned, all_of(kReferenceKernels), Addition::double_rounding,
     Requantization::double_rounding, Averaging::raw_codes, Averaging::raw_codes,
     Averaging::double_rounding},
    {"xnnpack", RuntimeRow::kSigned, all_of(kXnnpackKernels), Addition::shared_shift,
     Requantization::float32, Averaging::raw_codes, Averaging::raw_codes, Averaging::float32_codes,
     Ratios{0x1p-10, 256}, Ratios{0x1p-16, 256}, 256},
    {"onnxruntime", RuntimeRow::kUnsigned, all_of(kOnnxRuntimeKernels), Addition::float32,
     Requantization::float32_with_zero_point, Averaging::float32_values, Averaging::float32_levels,
     Averaging::float32_levels},
    {"onnxruntime-qlinear", RuntimeRow::kSignedOrUnsigned, all_of(kOnnxRuntimeKernels),
     Addition::float32, Requantization::float32_with_zero_point, Averaging::float32_values,
     Averaging::float32_levels, Averaging::float32_levels}};

}  // namespace detail

namespace deploy {

/// "tflite-micro", "litert-reference", "xnnpack" (LiteRT's default), "onnxruntime" (for a QDQ
/// graph) or "onnxruntime-qlinear" (for a graph of QLinear operators).
FAKEQUANT_LAZY IntegerRuntime integer_runtime(const std::string& name) {
  std::string known;
  for (const detail::RuntimeRow& row : detail::kRuntimes) {
    if (name == row.name) return IntegerRuntime(row);
    detail::append(known, {known.empty() ? "" : ", ", row.name});
  }
  detail::fail("integer_runtime", {"'", name, "' is none of ", known});
}

}  // namespace deploy
}  // namespace fakequant
