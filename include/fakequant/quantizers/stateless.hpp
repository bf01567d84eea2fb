// The layers that keep no range: one that fits each tensor anew, and one that leaves it in float.
#pragma once

#include <cstddef>

#include "fakequant/ops/dynamic.hpp"
#include "fakequant/quantizers/quantizer_base.hpp"

namespace fakequant::detail {

template <bool Quantizes>
class StatelessQuantizer : public QuantizerBase<StatelessQuantizer<Quantizes>> {
 public:
  FAKEQUANT_TAGGED explicit StatelessQuantizer(const Scheme& scheme = {})
      : scheme_(check_scheme(kName, scheme)) {}

  const Scheme& scheme() const { return scheme_; }
  static bool ready() { return false; }

  FAKEQUANT_TAGGED static QParams qparams() {
    misuse(kName, {Quantizes ? "each tensor gets parameters of its own; ask its forward's context"
                             : "it has no parameters"});
  }

  template <class X>
  FAKEQUANT_TAGGED void backward(const AnyView& dy, const X& x, const Context& context,
                                 const Gradient& dx, const Options& options) const {
    Base::template straight_through<RealOf<X>>(dy, AnyView(x), context, dx, options, Ste::identity);
  }

  FAKEQUANT_TAGGED State state() const {
    State state = state_of(kName, scheme_);
    this->save_switches(state);
    return state;
  }

  FAKEQUANT_TAGGED void load_state(const State& state) {
    check_state_of(kName, state, kName, scheme_);
    this->set_switches(Base::load_switches(state));
  }

 private:
  using Base = QuantizerBase<StatelessQuantizer>;
  friend Base;
  static constexpr const char* kName = Quantizes ? "dynamic quantizer" : "float layer";

  static std::size_t count() { return 0; }
  FAKEQUANT_TAGGED static void remember(Undo& /*undo*/, std::size_t /*groups*/) {}

  template <class T>
  FAKEQUANT_TAGGED bool prepare(const View<const T>& x, ForwardRecord& record,
                                const Options& options) const {
    if (!Quantizes || !this->is_quantizing()) return false;
    dynamic_qparams_op<ComputeType<T>>(Layout(x), scheme_, {}, &record.qparams, options);
    return true;
  }

  Scheme scheme_;
};

using DynamicQuantizer = StatelessQuantizer<true>;
using FloatLayer = StatelessQuantizer<false>;

}  // namespace fakequant::detail
