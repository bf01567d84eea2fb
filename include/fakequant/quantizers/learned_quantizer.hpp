// The layer of any estimator, from its descriptor. It owns the raw values and their gradients.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "fakequant/observers/bounds.hpp"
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

/// It learns each of the estimator's arrays, but a `Learned::kIfAffine` only under a scheme
/// with zero points or offsets.
template <class Params>
class LearnedQuantizer : public QuantizerBase<LearnedQuantizer<Params>> {
 public:
  /// Takes the scheme and any settings from `settings`, whose arrays are left out. A
  /// `Learned::kSetting` starts at `first_setting`.
  FAKEQUANT_TAGGED explicit LearnedQuantizer(Params settings, float first_setting = 0)
      : settings_(std::move(settings)), first_setting_(first_setting) {
    settings_.scheme = E::scheme(kName, settings_);
  }

  const Scheme& scheme() const { return settings_.scheme; }

  /// Sets the parameters to those that lose least of a tensor. The first forward in training does
  /// it, if nothing has. A tensor with no finite value sets nothing.
  template <class X>
  FAKEQUANT_TAGGED void initialize(const X& x, const Options& options = {}) {
    const AnyView input(x);
    const Shape grid = checked_grid(kName, input, scheme().granularity, options);
    if (input.layout().size() == 0) return;
    check_same_grid(kName, grid_, grid);
    std::vector<float> values(count() * static_cast<std::size_t>(grid.elements()), first_setting_);
    AnyOutput arrays[E::kRaws];
    const AnyOutput* targets[E::kRaws];
    for (std::size_t k = 0; k < E::kRaws; ++k) {
      if (E::kLearned[k].kind != Learned::kSetting) arrays[k] = part(values, k);
      targets[k] = &arrays[k];
    }
    std::vector<float> reach(starts_as_paper_ ? 0 : values.size() / count());
    met_nothing_finite_ = !initialize_op<RealOf<X>>(
        kName, input, settings_, targets, starts_as_paper_ ? nullptr : reach.data(), options);
    if (!met_nothing_finite_)
      take(grid, values, std::vector<float>(values.size()), std::move(reach));
  }

  /// Sets the parameters to those that stand for `q`, as nearly as the estimator can.
  FAKEQUANT_TAGGED void initialize(const QParams& q) {
    const StandardFloats floats;
    check_start(q);
    const std::int64_t groups = q.grid().elements();
    const bool keeps_grid = q.grid().rank() == 1 && groups == grid_.elements();
    const Shape grid = keeps_grid ? grid_ : q.grid();
    check_same_grid(kName, grid_, grid);
    Arena arena;
    const Start* starts =
        fitted_starts(scheme(), q.scale().data(), q.zero_point().data(), groups, arena);
    std::vector<float> values(count() * static_cast<std::size_t>(groups), first_setting_);
    const E estimator(scheme(), settings_);
    for (std::size_t k = 0; k < count(); ++k) {
      if (E::kLearned[k].kind == Learned::kSetting) continue;
      const Start* start = starts;
      for (float& value : part(values, k))
        value = One<float>(estimator.first_value(static_cast<int>(k), *start++)).value;
    }
    take(grid, values, std::vector<float>(values.size()));
  }

  /// Whether it has parameters yet.
  bool ready() const { return !values_.empty(); }

  FAKEQUANT_TAGGED QParams qparams() const { return new_qparams(*this); }

  /// The same, reusing the memory of `target`.
  FAKEQUANT_TAGGED void qparams(QParams& target) const {
    check_ready();
    to_qparams_op(kName, params(values_), target);
    QParamsAccess::reshape(target, grid_);
  }

  /// Each array of parameters, with one value for each group.
  FAKEQUANT_TAGGED std::vector<Parameter> parameters() {
    check_ready();
    std::vector<Parameter> list;
    for (std::size_t k = 0; k < count(); ++k) {
      list.push_back({E::kLearned[k].name, part(values_, k), part(gradients_, k)});
    }
    return list;
  }

  void zero_gradients() { std::fill(gradients_.begin(), gradients_.end(), 0.0F); }

  /// Writes dx, and adds to the parameters' gradients: those of the context's forward, whatever the
  /// parameters have become since.
  template <class X>
  FAKEQUANT_TAGGED void backward(const AnyView& dy, const X& x, const Context& context,
                                 const Gradient& dx, const Options& options = {}) {
    using T = RealOf<X>;
    const AnyView input(x);
    const ForwardRecord& record = Base::recorded(context, input.shape());
    if (!record.quantized) return Base::template pass_back<T>(dy, context, dx, options);
    if (record.learned.size() != values_.size())
      misuse(kName, {"the context is older than its parameters"});
    Gradient sums[E::kRaws];
    const Gradient* targets[E::kRaws];
    for (std::size_t k = 0; k < E::kRaws; ++k)
      targets[k] = &(sums[k] = add_to(part(gradients_, k)));
    learned_backward_op<T>(dy, input, params(record.learned), dx, targets,
                           this->options_for(record, options));
  }

  /// The same, into a new tensor like x.
  template <class X>
  FAKEQUANT_TAGGED Owning<X> backward(const AnyView& dy, const X& x, const Context& context) {
    return backward(dy, x, context, Options());
  }

  /// The same, with options.
  template <class X, class Given, IfOptions<Given> = 0>
  FAKEQUANT_TAGGED Owning<X> backward(const AnyView& dy, const X& x, const Context& context,
                                      const Given& options) {
    return filled_like(x,
                       [&](const auto& in, auto& dx) { backward(dy, in, context, dx, options); });
  }

  FAKEQUANT_TAGGED State state() const {
    State state = state_of(kName, scheme());
    this->save_switches(state);
    save_grid(state, grid_);
    for (std::size_t k = 0; k < count(); ++k) {
      const Span<const float> values = part(values_, k);
      const Span<const float> gradients = part(gradients_, k);
      state[E::kLearned[k].name] = std::vector<float>(values.begin(), values.end());
      state[gradient_name(k)] = std::vector<float>(gradients.begin(), gradients.end());
    }
    if (!reach_.empty()) state["reach"] = reach_;
    return state;
  }

  /// Changes nothing if it fails. If the quantizer was ready, its parameters' spans stay good.
  FAKEQUANT_TAGGED void load_state(const State& state) {
    check_state_of(kName, state, kName, scheme());
    const Shape grid = load_grid(kName, state, scheme(), grid_);
    const auto groups = static_cast<std::size_t>(grid.elements());
    std::vector<float> values;
    std::vector<float> gradients;
    for (std::size_t k = 0; k < count(); ++k) {
      for (const float value : state_array<float>(kName, state, E::kLearned[k].name, groups)) {
        if (!is_finite(value))
          fail(kName, {"the state's '", E::kLearned[k].name, "' holds ", value});
        values.push_back(value);
      }
      const auto& saved = state_array<float>(kName, state, gradient_name(k).c_str(), groups);
      gradients.insert(gradients.end(), saved.begin(), saved.end());
    }
    std::vector<float> reach;
    if (state.count("reach") != 0) reach = state_array<float>(kName, state, "reach", groups);
    for (const float value : reach) check_not_negative(kName, "the state's 'reach'", value);
    const auto switches = Base::load_switches(state);
    take(grid, values, gradients, std::move(reach));
    this->set_switches(switches);
  }

 private:
  using Base = QuantizerBase<LearnedQuantizer>;
  using E = Estimator<Params>;
  friend Base;
  friend Undo;
  static constexpr const char* kName = E::kNames.layer;

  friend void start_as_paper(LearnedQuantizer* self) { self->starts_as_paper_ = true; }
  friend void stop_following(LearnedQuantizer* self) { self->reach_.clear(); }

  /// How many of the arrays it learns. One that only affine schemes have must be the last.
  std::size_t count() const {
    return E::kRaws -
           (E::kLearned[E::kRaws - 1].kind == Learned::kIfAffine && !has_shift(scheme()));
  }

  static std::string gradient_name(std::size_t k) {
    return join({E::kLearned[k].name, "_gradient"});
  }

  /// Array k of those that lie one after another in `joined`; empty if it is not learned.
  template <class Vector>
  auto part(Vector& joined, std::size_t k) const {
    const std::size_t groups = k < count() ? joined.size() / count() : 0;
    return Span(joined.data() + k * groups, groups);
  }

  FAKEQUANT_TAGGED Params params(const std::vector<float>& raw) const {
    Params params = settings_;
    for (std::size_t k = 0; k < E::kRaws; ++k) *E::fields(params)[k] = part(raw, k);
    return params;
  }

  void take(const Shape& grid, const std::vector<float>& values,
            const std::vector<float>& gradients, std::vector<float> reach = {}) {
    values_.reserve(values.size());
    gradients_.reserve(gradients.size());
    values_.assign(values.begin(), values.end());
    gradients_.assign(gradients.begin(), gradients.end());
    if (std::all_of(reach.begin(), reach.end(), [](float each) { return each == 0; })) reach = {};
    reach_ = std::move(reach);
    grid_ = grid;
    met_nothing_finite_ = false;
  }

  /// Widens each group that started as zeros by as much as its largest magnitude has grown. No
  /// gradient could do that in time: PACT's needs clipped values, and TQT's moves a logarithm.
  template <class T>
  FAKEQUANT_TAGGED void follow(const Layout& x, const Options& options) {
    const StandardFloats floats;
    Arena arena;
    const Ranges<T> ranges = ranges_op<T>(kName, x, scheme().granularity, options, arena);
    const E estimator(scheme(), settings_);
    const bool shifts =
        has_zero_point(scheme()) && E::kLearned[count() - 1].kind == Learned::kIfAffine;
    const auto first_value = [&](std::size_t k, float reach) {
      return Number(
          estimator.first_value(static_cast<int>(k), start_reaching(scheme(), shifts, reach)));
    };
    for (std::size_t i = 0; i < reach_.size(); ++i) {
      if (reach_[i] == 0 || is_blank(ranges, static_cast<std::int64_t>(i))) continue;
      const float peak = std::max(range_end(-ranges.least[i]), range_end(ranges.most[i]));
      if (peak <= reach_[i]) continue;
      for (std::size_t k = 0; k < count(); ++k) {
        if (E::kLearned[k].kind == Learned::kSetting) continue;
        float& value = part(values_, k)[i];
        value =
            range_end((Number(value) + (first_value(k, peak) - first_value(k, reach_[i]))).value);
      }
      reach_[i] = peak;
    }
  }

  /// The numbers of `q` must mean what its own do. The estimator may have changed its scheme, so
  /// that of `q` gets the same change.
  FAKEQUANT_TAGGED void check_start(const QParams& q) const {
    if (q.scale().empty()) fail(kName, {"cannot start from empty QParams"});
    Params theirs = settings_;
    theirs.scheme.format = q.scheme().format;
    if (E::scheme(kName, theirs).format != scheme().format ||
        q.scheme().granularity != scheme().granularity ||
        q.scheme().symmetry != scheme().symmetry || q.scheme().nested != scheme().nested ||
        q.scheme().signed_scales != scheme().signed_scales ||
        storage_of(q.scheme()).has_tensor_scale) {
      fail(kName, {"under '", scheme(), "' it cannot start from parameters of '", q.scheme(), "'"});
    }
    if (const auto& nested = scheme().nested)
      check_whole_nests(kName, scheme(), *nested, "scales", q.grid().elements());
  }

  FAKEQUANT_TAGGED void check_ready() const {
    if (ready()) return;
    const char* cause = "neither has happened";
    if (!this->is_training()) cause = "it is in evaluation";
    if (!this->is_quantizing()) cause = "quantizing is off";
    if (met_nothing_finite_) cause = "so far those have met no finite value";
    misuse(kName, {"it has no parameters before initialize() or a forward in training with "
                   "quantizing on, and ",
                   cause});
  }

  /// A forward changes it only by setting its first parameters, or by following.
  FAKEQUANT_TAGGED void remember(Undo& undo, std::size_t /*groups*/) {
    if (!reach_.empty()) {
      undo.save_span(Span<float>(values_));
      undo.save_span(Span<float>(reach_));
    }
    undo.on_failure([this, was_ready = ready(), met = met_nothing_finite_] {
      if (was_ready) return;
      take(no_grid(), {}, {});
      met_nothing_finite_ = met;
    });
  }

  FAKEQUANT_TAGGED void remember_gradients(Undo& undo) { undo.save_span(Span<float>(gradients_)); }

  template <class T>
  FAKEQUANT_TAGGED bool prepare(const View<const T>& x, ForwardRecord& record,
                                const Options& options) {
    if (!this->is_quantizing()) return false;
    if (!ready() && this->is_training()) {
      initialize(x, options);
      if (!ready()) return false;
    }
    check_same_grid(kName, grid_, grid_shape(scheme().granularity, x.shape()));
    if (!reach_.empty() && this->is_training()) follow<ComputeType<T>>(Layout(x), options);
    qparams(record.qparams);
    record.learned = values_;
    return true;
  }

  Params settings_;
  float first_setting_;
  Shape grid_ = no_grid();
  std::vector<float> values_;
  std::vector<float> gradients_;
  std::vector<float> reach_;  // if any group started as zeros: its largest magnitude yet, or else 0
  bool starts_as_paper_ = false;
  bool met_nothing_finite_ = false;  // for the message of `check_ready`
};

}  // namespace detail
}  // namespace fakequant
