// PyTorch's FakeQuantize module and its presets.
#pragma once

#include <utility>

#include "fakequant/compat/pytorch/observers.hpp"
#include "fakequant/quantizers/fake_quantize.hpp"

namespace fakequant::compat::pytorch {

/// The main API's FakeQuantize under PyTorch's switches. It has no evaluation mode: it observes
/// until `disable_observer`. The observer checks the dtype and the range.
template <class Observer = MovingAverageMinMaxObserver>
class FakeQuantize : protected fakequant::FakeQuantize<Observer> {
  using Main = fakequant::FakeQuantize<Observer>;

 public:
  FAKEQUANT_TAGGED explicit FakeQuantize(const ObserverArgs& args = {})
      : FakeQuantize(Observer(args)) {}
  explicit FakeQuantize(Observer observer) : Main(std::move(observer)) {
    this->overflow_to_infinity();
  }

  using Main::backward, Main::forward, Main::load_state, Main::replay, Main::state;

  /// The scale and zero point that it quantizes with.
  using Main::qparams;
  FAKEQUANT_TAGGED QParams calculate_qparams() const {
    return this->observer().calculate_qparams();
  }

  Observer& activation_post_process() { return this->observer(); }
  const Observer& activation_post_process() const { return this->observer(); }

  void enable_observer(bool enabled = true) { this->set_observing(enabled); }
  void disable_observer() { enable_observer(false); }
  bool observer_enabled() const { return this->is_observing(); }

  void enable_fake_quant(bool enabled = true) { this->set_quantizing(enabled); }
  void disable_fake_quant() { enable_fake_quant(false); }
  bool fake_quant_enabled() const { return this->is_quantizing(); }
};

FakeQuantize(const ObserverArgs&)->FakeQuantize<>;

inline namespace FAKEQUANT_ABI {

/// For activations: affine quint8. Its range is reduced, to [0, 127].
inline FakeQuantize<> default_fake_quant() {
  return FakeQuantize<>(
      ObserverArgs{DType::quint8, QScheme::per_tensor_affine, /*reduce_range=*/true});
}

/// Symmetric qint8.
inline FakeQuantize<> default_weight_fake_quant() {
  return FakeQuantize<>(ObserverArgs{DType::qint8, QScheme::per_tensor_symmetric});
}

/// Symmetric qint8, for each index along axis 0.
inline FakeQuantize<MovingAveragePerChannelMinMaxObserver> default_per_channel_weight_fake_quant() {
  return FakeQuantize<MovingAveragePerChannelMinMaxObserver>(
      ObserverArgs{DType::qint8, QScheme::per_channel_symmetric});
}

/// quint8 with a float zero point for each row, from the last batch.
inline FakeQuantize<MovingAveragePerChannelMinMaxObserver> default_embedding_fake_quant() {
  ObserverArgs args{DType::quint8, QScheme::per_channel_affine_float_qparams};
  args.averaging_constant = 1;
  return FakeQuantize<MovingAveragePerChannelMinMaxObserver>(args);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::compat::pytorch
