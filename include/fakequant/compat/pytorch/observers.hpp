// PyTorch's observers of extremes. Their members are in range_observer.hpp.
#pragma once

#include "fakequant/compat/pytorch/range_observer.hpp"

namespace fakequant::compat::pytorch {

/// The extremes of everything seen.
class MinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_TAGGED explicit MinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver("pytorch::MinMaxObserver", args, QScheme::per_tensor_affine,
                      detail::TorchUpdate::extreme) {}
};

/// The same, for each index along `ch_axis`.
class PerChannelMinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_TAGGED explicit PerChannelMinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver("pytorch::PerChannelMinMaxObserver", args, QScheme::per_channel_affine,
                      detail::TorchUpdate::extreme) {}
};

/// Each end moves by `averaging_constant` of the way to the batch's. The first batch is copied.
class MovingAverageMinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_TAGGED explicit MovingAverageMinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver("pytorch::MovingAverageMinMaxObserver", args, QScheme::per_tensor_affine,
                      detail::TorchUpdate::toward) {}
};

/// The same, for each index along `ch_axis`.
class MovingAveragePerChannelMinMaxObserver : public detail::TorchObserver {
 public:
  FAKEQUANT_TAGGED explicit MovingAveragePerChannelMinMaxObserver(const ObserverArgs& args = {})
      : TorchObserver("pytorch::MovingAveragePerChannelMinMaxObserver", args,
                      QScheme::per_channel_affine, detail::TorchUpdate::toward) {}
};

}  // namespace fakequant::compat::pytorch
