// PyTorch's observers of extremes. Their members are in range_observer.hpp.
#pragma once

#include "fakequant/compat/pytorch/range_observer.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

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

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail

namespace fakequant::compat::pytorch {

/// The extremes of everything seen.
class MinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_MEMBER explicit MinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver(kName, detail::torch_args(kName, args, QScheme::per_tensor_affine),
                      detail::TorchUpdate::extreme) {}

 private:
  static constexpr const char* kName = "pytorch::MinMaxObserver";
};

/// The same, for each index along `ch_axis`.
class PerChannelMinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_MEMBER explicit PerChannelMinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver(kName, detail::torch_args(kName, args, QScheme::per_channel_affine),
                      detail::TorchUpdate::extreme) {}

 private:
  static constexpr const char* kName = "pytorch::PerChannelMinMaxObserver";
};

/// Each end moves by `averaging_constant` of the way to the batch's. The first batch is copied.
class MovingAverageMinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_MEMBER explicit MovingAverageMinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver(kName, detail::torch_args(kName, args, QScheme::per_tensor_affine),
                      detail::TorchUpdate::toward) {}

 private:
  static constexpr const char* kName = "pytorch::MovingAverageMinMaxObserver";
};

/// The same, for each index along `ch_axis`.
class MovingAveragePerChannelMinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_MEMBER explicit MovingAveragePerChannelMinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver(kName, detail::torch_args(kName, args, QScheme::per_channel_affine),
                      detail::TorchUpdate::toward) {}

 private:
  static constexpr const char* kName = "pytorch::MovingAveragePerChannelMinMaxObserver";
};

}  // namespace fakequant::compat::pytorch
