// The arguments of an op that learns: its raw arrays, and their gradients.
#pragma once

#include <cstdint>

#include "fakequant/ops/op.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Reads arrays that have as many values as `lead`: against the grid of a call, or without one.
template <class T>
class RawReader {
 public:
  RawReader(const char* op, const Layout& lead, Arena& arena)
      : op_(op), groups_(lead.size()), arena_(arena) {}
  RawReader(Call<T>& call, const Layout& lead)
      : op_(call.op()), groups_(lead.size()), arena_(call.arena()), call_(&call) {}

  const char* op() const { return op_; }
  std::int64_t groups() const { return groups_; }
  Arena& arena() const { return arena_; }
  T* room() const { return arena_.take<T>(groups_); }

  const T* read(const Layout& array, const char* name) const {
    const T* values =
        call_ != nullptr ? call_->group_values(array, name) : read_values<T>(array, arena_);
    if (array.size() != groups_) fail(op_, {"needs ", groups_, " ", name, ", got ", array.size()});
    return values;
  }

  const T* read_finite(const Layout& array, const char* name) const {
    return check_finite(op_, read(array, name), groups_, name);
  }

 private:
  const char* op_;
  std::int64_t groups_;
  Arena& arena_;
  Call<T>* call_ = nullptr;
};

template <class T, class Where = Options>
class LearnedCall : public CallOn<T, Where> {
 public:
  using Base = CallOn<T, Where>;
  using Base::Base;

  InputOperand upstream(const Layout& dy) {
    if (this->options().ste == Ste::identity) {
      fail(this->op(), {"a learned op has its own estimator, and cannot use Ste::identity"});
    }
    return this->input(dy, "dy");
  }

  /// Checks where the gradient of `parameter` is to go.
  void expect(const Gradient& target, const char* name, const Layout& parameter) {
    const Layout& layout = target.layout();
    check_float_or_double(this->op(), layout, name);
    if (layout.given && layout.size() != parameter.size()) {
      fail(this->op(), {"needs room for ", parameter.size(), " ", name, ", got ", layout.size()});
    }
    if (layout.size() > 1) this->check_fits(layout.shape, name);
    this->other_output(layout, name);
  }

  /// The same for a parameter that has a value for each group. An empty array asks for nothing.
  void expect_groups(const Gradient& target, const char* name) {
    if (target.layout().size() == 0) return;
    check_float_or_double(this->op(), target.layout(), name);
    this->group_output(target.layout(), name);
  }

  /// On the CPU, writes `value(i)` for each parameter i; or zeros, for an empty tensor.
  template <class Value>
  void write(const Gradient& target, Value value) {
    if (target.layout().type == ElementType::float32) return write_as<float>(target, value);
    write_as<double>(target, value);
  }

 private:
  template <class Stored, class Value>
  void write_as(const Gradient& target, Value value) {
    const Layout& layout = target.layout();
    const std::int64_t count = layout.size();
    if (count == 0) return;
    // This is the caller's own memory if that is dense, and otherwise a copy to write back.
    auto* values = const_cast<Stored*>(read_values<Stored>(layout, this->arena()));
    const bool adds = target.accumulates();
    const bool empty = this->empty();
    for (std::int64_t i = 0; i < count; ++i) {
      const One<Stored> gradient(empty ? 0 : value(i).value);
      values[i] = (adds ? One<Stored>(values[i]) + gradient : gradient).value;
    }
    if (values != layout.data) write_values(values, layout, this->arena());
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
