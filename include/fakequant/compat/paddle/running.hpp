// Paddle's ops whose threshold follows the batches: a window or a moving average. In training, a
// batch updates the state and is then quantized with it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/compat/paddle/call.hpp"
#include "fakequant/core/undo.hpp"

namespace fakequant {
namespace compat::paddle {

/// The state of `fake_quantize_range_abs_max`.
struct Window {
  float scale = 0.001F;
  std::int64_t iter = 0;           ///< batches so far; the op counts them
  std::vector<float> scales = {};  ///< the last batches' largest magnitudes; sized by the first
};

}  // namespace compat::paddle

namespace detail {

FAKEQUANT_TAGGED inline void check_window(const char* op, const compat::paddle::Window& window,
                                          std::int64_t size) {
  constexpr std::int64_t kLargest = 1 << 24;
  if (size < 1 || size > kLargest) fail(op, {"window_size must be from 1 to 2^24, got ", size});
  if (window.iter < 0 || window.iter == INT64_MAX)
    fail(op, {"iter is out of range: ", window.iter});
  if (!window.scales.empty() && static_cast<std::int64_t>(window.scales.size()) != size) {
    fail(op, {"window_size is ", size, ", but the window holds ", window.scales.size(), " scales"});
  }
  check_not_negative(op, "a scale", window.scale);
}

/// The scale once `abs_max` has taken the place of the oldest entry. The window is searched again
/// only if that entry was the scale, and while it fills, the search leaves out the newest.
FAKEQUANT_TAGGED inline float next_window_scale(const compat::paddle::Window& window,
                                                float abs_max) {
  if (abs_max > window.scale) return abs_max;
  const auto iter = static_cast<std::size_t>(window.iter);
  const std::size_t slot = iter % window.scales.size();
  const double gap = (One<float>(window.scales[slot]) - One<float>(window.scale)).value;
  if (std::abs(gap) >= 1e-6) return window.scale;
  float largest = 0;
  for (std::size_t i = 0; i < std::clamp<std::size_t>(iter, 1, window.scales.size()); ++i) {
    largest = std::max(largest, i == slot ? abs_max : window.scales[i]);
  }
  return largest;
}

template <class T>
FAKEQUANT_BOUNDARY void paddle_range(const Layout& x, compat::paddle::Window& window,
                                     const Layout& out,
                                     const compat::paddle::Attributes& attributes,
                                     const Options& options) {
  constexpr const char* kOp = "fake_quantize_range_abs_max";
  const PaddleLevels levels = paddle_levels(kOp, attributes);
  Undo undo;
  PaddleCall<T> call(kOp, x, per_tensor(), out, options);
  if (attributes.is_test || call.empty())
    return call.quantize(window.scale, levels, PaddleOutput::levels);
  check_window(kOp, window, attributes.window_size);
  undo.save_size(window.scales);
  window.scales.resize(static_cast<std::size_t>(attributes.window_size));
  const float abs_max = range_end(*call.abs_max());
  const float scale = next_window_scale(window, abs_max);
  call.quantize(scale, levels, PaddleOutput::levels);
  window.scale = scale;
  window.scales[static_cast<std::size_t>(window.iter++ % attributes.window_size)] = abs_max;
  undo.keep();
}
FAKEQUANT_PREBUILT_OP(paddle_range);

template <class T>
FAKEQUANT_BOUNDARY void paddle_moving(const char* op, PaddleOutput output, const Layout& x,
                                      compat::paddle::MovingAverage& average, const Layout& out,
                                      const compat::paddle::Attributes& attributes,
                                      const Options& options) {
  const PaddleLevels levels = paddle_levels(op, attributes);
  PaddleCall<T> call(op, x, per_tensor(), out, options);
  if (attributes.is_test) return call.quantize(average.scale, levels, output);
  call.quantize_with_average(average, attributes.moving_rate, levels, output);
}
FAKEQUANT_PREBUILT_OP(paddle_moving);

}  // namespace detail

namespace compat::paddle {
inline namespace FAKEQUANT_ABI {

/// Writes the levels, under the largest magnitude of the last `window_size` batches.
template <class X>
void fake_quantize_range_abs_max(const X& x, Window& window, const AnyOutput& out,
                                 const Attributes& attributes = {}, const Options& options = {}) {
  detail::paddle_range<detail::RealOf<X>>(AnyView(x), window, out, attributes, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quantize_range_abs_max(const X& x, Window& window,
                                              const Attributes& attributes = {},
                                              const Options& options = {}) {
  return detail::filled_like(x, [&](const auto& in, auto& out) {
    fake_quantize_range_abs_max(in, window, out, attributes, options);
  });
}

/// Each of these ops has a form that fills `out`, and one that returns a new tensor.
#define FAKEQUANT_PADDLE_OP(name, output)                                                       \
  template <class X>                                                                            \
  void name(const X& x, MovingAverage& average, const AnyOutput& out,                           \
            const Attributes& attributes = {}, const Options& options = {}) {                   \
    detail::paddle_moving<detail::RealOf<X>>(#name, detail::PaddleOutput::output, AnyView(x),   \
                                             average, out, attributes, options);                \
  }                                                                                             \
  template <class X>                                                                            \
  detail::Owning<X> name(const X& x, MovingAverage& average, const Attributes& attributes = {}, \
                         const Options& options = {}) {                                         \
    return detail::filled_like(                                                                 \
        x, [&](const auto& in, auto& out) { name(in, average, out, attributes, options); });    \
  }

/// Writes the levels, under a moving average of the batches' largest magnitudes.
FAKEQUANT_PADDLE_OP(fake_quantize_moving_average_abs_max, levels)
/// Writes the values of those levels.
FAKEQUANT_PADDLE_OP(fake_quantize_dequantize_moving_average_abs_max, values)
/// Moves the average, and copies x.
FAKEQUANT_PADDLE_OP(moving_average_abs_max_scale, copy)
#undef FAKEQUANT_PADDLE_OP

}  // namespace FAKEQUANT_ABI
}  // namespace compat::paddle
}  // namespace fakequant
