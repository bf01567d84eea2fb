// A layer that owns the parameters of a learned op, and their gradients.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/ops/learned.hpp"
#include "fakequant/quantizers/quantizer_base.hpp"

namespace fakequant {

/// What an optimizer needs: it updates `values` from `gradients`. The spans last until the
/// quantizer is moved, assigned or destroyed.
struct Parameter {
  const char* name;
  Span<float> values;
  Span<float> gradients;
};

namespace detail {

/// One array for each of an op's parameters; empty for one that the scheme lacks.
template <class T>
using Arrays = std::array<Span<T>, 3>;

/// `Derived` has `kName`; `kParameters`, their names; `count()`, how many of those it has;
/// `params(arrays)`; `start(x, arrays, options)`; and `run_backward<T>(dy, x, params, dx, arrays,
/// options)`.
template <class Derived>
class LearnedQuantizer : public QuantizerBase<Derived> {
 public:
  const Scheme& scheme() const { return scheme_; }

  /// Sets the parameters from a tensor. The first forward in training does it, if nothing has.
  /// A tensor with no finite value sets nothing.
  template <class X>
  FAKEQUANT_MEMBER void initialize(const X& x, const Options& options = {}) {
    const AnyView input(x);
    const Layout& layout = input.layout();
    const Shape grid =
        count_blocks(layout.shape, block_shape(Derived::kName, scheme_.granularity, layout.shape));
    if (layout.size() == 0) return;
    check_same_grid(Derived::kName, grid_, grid);
    if (Call<RealOf<X>>(Derived::kName, layout, scheme_.granularity, options).ranges().non_finite ==
        layout.size()) {
      met_nothing_finite_ = true;
      return;
    }
    std::vector<float> values(self().count() * static_cast<std::size_t>(grid.elements()));
    self().start(view(static_cast<const ElementOf<X>*>(layout.data), layout.shape, layout.strides),
                 split(values), options);
    take(grid, values, std::vector<float>(values.size()));
  }

  /// Whether it has parameters yet.
  bool ready() const { return !values_.empty(); }

  FAKEQUANT_MEMBER QParams qparams() const {
    QParams q;
    qparams(q);
    return q;
  }

  /// The same, reusing the memory of `target`.
  FAKEQUANT_MEMBER void qparams(QParams& target) const {
    check_ready();
    map_to_qparams(Derived::kName, self().params(split(values_)), target);
    QParamsWriter::reshape(target, grid_);
  }

  /// Each array of parameters, with one value for each group.
  FAKEQUANT_MEMBER std::vector<Parameter> parameters() {
    check_ready();
    std::vector<Parameter> list;
    for (std::size_t k = 0; k < self().count(); ++k) {
      list.push_back({Derived::kParameters[k], split(values_)[k], split(gradients_)[k]});
    }
    return list;
  }

  void zero_gradients() { std::fill(gradients_.begin(), gradients_.end(), 0.0F); }

  /// Writes dx, and adds to the parameters' gradients: those of the context's forward, whatever the
  /// parameters have become since.
  template <class X>
  FAKEQUANT_MEMBER void backward(const AnyView& dy, const X& x, const Context& context,
                                 const Gradient& dx, const Options& options = {}) {
    backward_into<RealOf<X>>(dy.layout(), AnyView(x).layout(), context, dx, options);
  }

  /// The same, into a new tensor like x.
  template <class X>
  FAKEQUANT_MEMBER Owning<X> backward(const AnyView& dy, const X& x, const Context& context) {
    return backward(dy, x, context, Options());
  }

  /// The same, with options.
  template <class X, class Given, IfOptions<Given> = 0>
  FAKEQUANT_MEMBER Owning<X> backward(const AnyView& dy, const X& x, const Context& context,
                                      const Given& options) {
    return filled_like<ElementOf<X>>(x, [&](const Layout& in, auto& dx) {
      backward_into<RealOf<X>>(dy.layout(), in, context, dx, options);
    });
  }

  FAKEQUANT_MEMBER State state() const {
    State state = state_of(Derived::kName, scheme_);
    this->save_switches(state);
    save_grid(state, grid_);
    for (std::size_t k = 0; k < self().count(); ++k) {
      const Span<const float> values = split(values_)[k];
      const Span<const float> gradients = split(gradients_)[k];
      state[Derived::kParameters[k]] = std::vector<float>(values.begin(), values.end());
      state[gradient_name(k)] = std::vector<float>(gradients.begin(), gradients.end());
    }
    return state;
  }

  /// Changes nothing if it fails. If the quantizer was ready, its parameters' spans stay good.
  FAKEQUANT_MEMBER void load_state(const State& state) {
    check_state_of(Derived::kName, state, Derived::kName, scheme_);
    const Shape grid = load_grid(Derived::kName, state, scheme_, grid_);
    const auto groups = static_cast<std::size_t>(grid.elements());
    std::vector<float> values;
    std::vector<float> gradients;
    for (std::size_t k = 0; k < self().count(); ++k) {
      for (const float value :
           state_array<float>(Derived::kName, state, Derived::kParameters[k], groups)) {
        if (!is_finite(value))
          fail(Derived::kName, {"the state's '", Derived::kParameters[k], "' holds ", value});
        values.push_back(value);
      }
      const auto& saved =
          state_array<float>(Derived::kName, state, gradient_name(k).c_str(), groups);
      gradients.insert(gradients.end(), saved.begin(), saved.end());
    }
    const auto switches = Base::load_switches(state);
    take(grid, values, gradients);
    this->set_switches(switches);
  }

 protected:
  explicit LearnedQuantizer(Scheme scheme) : scheme_(std::move(scheme)) {}

 private:
  using Base = QuantizerBase<Derived>;
  friend Base;
  friend Undo;

  const Derived& self() const { return static_cast<const Derived&>(*this); }

  static std::string gradient_name(std::size_t k) {
    return join({Derived::kParameters[k], "_gradient"});
  }

  template <class Vector>
  auto split(Vector& joined) const {
    Arrays<std::remove_pointer_t<decltype(joined.data())>> arrays;
    const std::size_t groups = joined.size() / self().count();
    for (std::size_t k = 0; k < self().count(); ++k)
      arrays[k] = {joined.data() + k * groups, groups};
    return arrays;
  }

  void take(const Shape& grid, const std::vector<float>& values,
            const std::vector<float>& gradients) {
    values_.reserve(values.size());
    gradients_.reserve(gradients.size());
    values_.assign(values.begin(), values.end());
    gradients_.assign(gradients.begin(), gradients.end());
    grid_ = grid;
    met_nothing_finite_ = false;
  }

  FAKEQUANT_MEMBER void check_ready() const {
    if (ready()) return;
    const char* cause = "neither has happened";
    if (!this->is_training()) cause = "it is in evaluation";
    if (!this->is_quantizing()) cause = "quantizing is off";
    if (met_nothing_finite_) cause = "so far those have met no finite value";
    misuse(Derived::kName,
           {"it has no parameters before initialize() or a forward in training with "
            "quantizing on, and ",
            cause});
  }

  /// A forward changes it only by setting its first parameters.
  FAKEQUANT_MEMBER void remember(Undo& undo, std::size_t /*groups*/) {
    undo.on_failure([this, was_ready = ready(), met = met_nothing_finite_] {
      if (was_ready) return;
      take(no_grid(), {}, {});
      met_nothing_finite_ = met;
    });
  }

  FAKEQUANT_MEMBER void remember_gradients(Undo& undo) { undo.save_span(Span<float>(gradients_)); }

  template <class T>
  FAKEQUANT_MEMBER bool prepare(const View<const T>& x, ForwardRecord& record,
                                const Options& options) {
    if (!this->is_quantizing()) return false;
    if (!ready() && this->is_training()) {
      initialize(x, options);
      if (!ready()) return false;
    }
    check_same_grid(Derived::kName, grid_, grid_shape(scheme_.granularity, x.shape()));
    qparams(record.qparams);
    record.learned = values_;
    return true;
  }

  template <class T>
  FAKEQUANT_MEMBER void backward_into(const Layout& dy, const Layout& x, const Context& context,
                                      const Gradient& dx, const Options& options) {
    const ForwardRecord& record = Base::recorded(context, x.shape);
    if (!record.quantized) return Base::template pass_back<T>(dy, context, dx, options);
    if (record.learned.size() != values_.size())
      misuse(Derived::kName, {"the context is older than its parameters"});
    Base::with_noise(record, options, [&](const Options& own) {
      Derived::template run_backward<T>(dy, x, self().params(split(record.learned)), dx,
                                        split(gradients_), own);
    });
  }

  Scheme scheme_;
  Shape grid_ = no_grid();
  std::vector<float> values_;
  std::vector<float> gradients_;
  bool met_nothing_finite_ = false;  // for the message of `check_ready`
};

}  // namespace detail
}  // namespace fakequant
