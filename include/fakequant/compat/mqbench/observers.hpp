// MQBench's observers of extremes. Their members are in pytorch/range_observer.hpp.
#pragma once

#include <cstdint>
#include <optional>

#include "fakequant/compat/pytorch/range_observer.hpp"

namespace fakequant::compat::mqbench {

using pytorch::DType;
using pytorch::QScheme;

/// The keyword arguments of an observer.
struct ObserverArgs {
  DType dtype = DType::quint8;
  QScheme qscheme = QScheme::per_tensor_affine;
  bool reduce_range = false;                   ///< of the dtype's range, not of a given one
  std::optional<std::int64_t> quant_min = {};  ///< both or neither; by default the dtype's
  std::optional<std::int64_t> quant_max = {};
  int ch_axis = -1;        ///< -1 for a per-tensor qscheme, and only for one
  bool pot_scale = false;  ///< rounds each scale to a power of two, and keeps the zero point
  double ema_ratio = 0.9;  ///< of a moving average
};

}  // namespace fakequant::compat::mqbench

namespace fakequant::detail {

class MqbenchObserver : public TorchObserver {
 public:
  FAKEQUANT_TAGGED MqbenchObserver(const char* name, const compat::mqbench::ObserverArgs& args,
                                   TorchUpdate update)
      : TorchObserver(name, translated(name, args), update) {
    round_scales_to_powers_of_two(args.pot_scale);
  }

  // For the quantizers.
  using TorchObserver::is_symmetric;
  using TorchObserver::use_convention;

 private:
  FAKEQUANT_TAGGED static compat::pytorch::ObserverArgs translated(
      const char* name, const compat::mqbench::ObserverArgs& args) {
    using compat::pytorch::QScheme;
    if (args.qscheme == QScheme::per_channel_affine_float_qparams)
      fail(name, {"its zero points are integers, and cannot be float qparams"});
    if (torch_is_per_channel(args.qscheme) ? args.ch_axis < 0 : args.ch_axis != -1) {
      fail(name,
           {"ch_axis must be -1 per tensor and an axis from 0 per channel, got ", args.ch_axis});
    }
    compat::pytorch::ObserverArgs result{args.dtype, args.qscheme,
                                         args.reduce_range && !args.quant_min, args.quant_min,
                                         args.quant_max};
    result.ch_axis = args.ch_axis;
    result.averaging_constant = args.ema_ratio;
    return result;
  }
};

}  // namespace fakequant::detail

namespace fakequant::compat::mqbench {

/// The extremes of everything seen.
class MinMaxObserver : public detail::MqbenchObserver {
 public:
  FAKEQUANT_TAGGED explicit MinMaxObserver(const ObserverArgs& args = {})
      : MqbenchObserver("mqbench::MinMaxObserver", args, detail::TorchUpdate::extreme) {}
};

/// end = end * ema_ratio + the batch's * (1 - ema_ratio). The first batch is copied.
class EMAMinMaxObserver : public detail::MqbenchObserver {
 public:
  FAKEQUANT_TAGGED explicit EMAMinMaxObserver(const ObserverArgs& args = {})
      : MqbenchObserver("mqbench::EMAMinMaxObserver", args, detail::TorchUpdate::blend) {}
};

}  // namespace fakequant::compat::mqbench
