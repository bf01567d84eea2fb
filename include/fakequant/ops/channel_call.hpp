// A call whose parameters and results are plain arrays over the channels of a tensor.
#pragma once

#include <cstdint>

#include "fakequant/ops/op.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class ChannelCall : public Call<T> {
 public:
  using V = One<double>;

  ChannelCall(const char* op, const Layout& x, const Granularity& channels, const Options& options,
              const char* name)
      : Call<T>(op, x, check_granularity(op, channels), options, name), channels_(channels) {}

  const T* read(const AnyView& array, const char* name) {
    const Layout& layout = array.layout();
    check_fits_grid(this->op(), name, layout.given ? layout.shape : Shape{0}, channels_,
                    this->shape(), this->grid());
    return this->values(layout, name);
  }

  /// Checks an array that `write` will fill.
  void expect(const Layout& target, const char* name) {
    check_float_or_double(this->op(), target, name);
    this->group_output(target, name);
  }

  /// `value(i)` for each channel i.
  template <class Value>
  const T* computed(Value value) {
    T* values = this->room();
    for (std::int64_t i = 0; i < this->groups(); ++i) values[i] = exact::convert<T>(value(i).value);
    return values;
  }

  template <class Value>
  void write(const Gradient& target, Value value) {
    write(target.layout(), value, target.accumulates());
  }

  /// Writes `value(i)` for each channel i, or adds it.
  template <class Value>
  void write(const Layout& target, Value value, bool adds = false) {
    if (!target.given) return;
    Arena& arena = this->arena();
    const double* held = adds ? read_values<double>(target, arena) : nullptr;
    auto* values = arena.take<double>(this->groups());
    for (std::int64_t i = 0; i < this->groups(); ++i) {
      values[i] = (held != nullptr ? V(held[i]) + value(i) : value(i)).value;
    }
    write_values(values, target, arena);
  }

 private:
  Granularity channels_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
