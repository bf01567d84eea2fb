// The checks of one call of an op, which are the same on every device. Its arguments are checked as
// they are named, and each check returns an operand. A back end derives from this, and its `run`
// binds the operands to a formula, in the order in which that declares them:
//
//     CallOn<float, Where> call("my_op", x, granularity, options);  // x is the first input
//     const auto group = call.params(q);
//     const auto dy_in = call.input(dy, "dy");
//     const auto dx_out = call.output(dx, "dx");
//     call.run(MyFormula(group.levels), group, dy_in, dx_out);
//
// Nothing is written before `run`. The Options and every Layout given to a call must outlive it.
#pragma once

#include <cstdint>
#include <optional>

#include "fakequant/formulas/operands.hpp"
#include "fakequant/ops/arguments.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

class CallChecks {
 public:
  const char* op() const { return op_; }
  const Options& options() const { return options_; }
  const Shape& shape() const { return x_.shape; }
  const Shape& block() const { return block_; }
  const Shape& grid() const { return grid_; }
  std::int64_t groups() const { return groups_; }
  bool empty() const { return is_empty_; }

  /// With `holds_codes`, the input may have any element type.
  InputOperand input(const Layout& tensor, const char* name, bool holds_codes = false) {
    check_like_x(tensor, name, holds_codes);
    footprint_.add(op_, tensor, name, Footprint::kReadInStep);
    return {&tensor};
  }

  OutputOperand output(const Layout& tensor, const char* name) {
    check_like_x(tensor, name, false);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    return {&tensor, false, {}};
  }

  /// A gradient of x's shape, which need not be wanted.
  OutputOperand gradient(const Gradient& target, const char* name) {
    if (!target.layout().given) return {};
    return {output(target.layout(), name).tensor, target.accumulates(), {}};
  }

  /// An output of whole numbers in `codes`, in an integer type that holds them.
  OutputOperand output_codes(const Layout& tensor, const char* name, const IntFormat& codes) {
    check_like_x(tensor, name, true);
    check_holds(op_, tensor, name, codes);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    return {&tensor, false, codes};
  }

  /// The same, or in floats or doubles whatever x has.
  OutputOperand output_numbers(const Layout& tensor, const char* name, const IntFormat& range) {
    if (!is_real(tensor.type)) return output_codes(tensor, name, range);
    check_like_x(tensor, name, true);
    check_float_or_double(op_, tensor, name);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    return {&tensor, false, {}};
  }

  void check_fits(const Shape& parameters, const char* name) const {
    if (empty() || (parameters.rank() == 1 && parameters[0] == groups())) return;
    check_fits_grid(op_, name, parameters, granularity_, shape(), grid());
  }

  /// Checks the caller's array of one value for each group.
  void group_input(const Layout& array, const char* name) {
    check_fits(array.given ? array.shape : Shape{0}, name);
    other_input(array, name);
  }

  void other_input(const Layout& array, const char* name) {
    footprint_.add(op_, array, name, Footprint::kRead);
  }

  /// Checks an array that will get one value for each group, if it is given.
  void group_output(const Layout& array, const char* name) {
    if (array.given) check_fits_grid(op_, name, array.shape, granularity_, shape(), grid());
    other_output(array, name);
  }

  void other_output(const Layout& array, const char* name) {
    footprint_.add(op_, array, name, Footprint::kWrite);
  }

  FAKEQUANT_NOINLINE void use_mask(const SteMask& mask, Footprint::Use use) {
    if (empty()) return;
    mask_ = mask_layout(op_, mask, shape());
    footprint_.add(op_, *mask_, "the mask", use);
    saves_mask_ = use == Footprint::kWrite;
  }

  /// Makes any mask that the run saves pass every gradient.
  void let_all_pass() { all_pass_ = true; }

  /// Readies the noise, if this rounding needs it.
  void use_rounding(Rounding rounding) {
    needs_noise_ = rounding == Rounding::stochastic;
    if (rarely(needs_noise_) && !options_.noise)
      fail(op_, {"stochastic rounding needs options.noise = Noise{seed, stream, step}"});
  }

  /// Makes the run add x's NaNs and infinities to `Options::non_finite`, as every forward does.
  void count_non_finite() { counts_non_finite_ = options_.non_finite != nullptr; }

  /// The same, and heeds `Options::keeps_infinities`, for a run that writes values.
  void act_as_forward() {
    count_non_finite();
    keeps_infinities_ = options_.keeps_infinities;
  }

  /// Makes the run add up only the formula's first `count` sums.
  void want_sums(int count) { most_sums_ = count; }

 protected:
  /// `x` may hold codes.
  FAKEQUANT_NOINLINE CallChecks(const char* op, const Layout& x, const Granularity& granularity,
                                const Options& options, const char* x_name, bool is_double)
      : op_(op),
        x_name_(x_name),
        x_(x),
        granularity_(granularity),
        options_(options),
        block_(block_shape(op, granularity, x.shape)),
        grid_(count_blocks(x.shape, block_)),
        groups_(grid_.elements()),
        is_empty_(x.shape.elements() == 0),
        is_double_(is_double) {
    if (options.shard) check_shard(op, *options.shard, x.shape, block_);
    footprint_.add(op, x, x_name, Footprint::kReadInStep);
  }

  /// Checks all but the values in the arrays, and returns the tensor scale.
  FAKEQUANT_NOINLINE float check_view(const QParamsView& q) {
    const Layout& zero_points = q.zero_point;
    check_scale_type(op_, check_scheme(op_, q.scheme), q.scale.layout().type);
    group_input(q.scale, "scales");
    const float tensor_scale = tensor_scale_of(op_, q.scheme, q.tensor_scale);
    check_tensor_scale(op_, q.scheme, tensor_scale);
    if (has_offset(q.scheme))
      check_fits(zero_points.given ? zero_points.shape : Shape{0}, "offsets");
    if (zero_points.size() > 0) {
      group_input(zero_points, "zero points");
    } else if (!has_offset(q.scheme)) {
      const auto usual = static_cast<double>(default_zero_point(q.scheme));
      check_zero_points(op_, q.scheme, &usual, 1);
    }
    return tensor_scale;
  }

  void check_rows(const Scheme& scheme) const {
    if (scheme.nested) check_nested_rows(op_, scheme, *scheme.nested, shape());
  }

  StandardFloats floats_;
  const char* op_;
  const char* x_name_;
  const Layout& x_;
  Granularity granularity_;
  const Options& options_;
  Shape block_;
  Shape grid_;
  std::optional<Layout> mask_;
  int most_sums_ = kMaxOperands;
  bool saves_mask_ = false;
  bool all_pass_ = false;
  bool keeps_infinities_ = false;
  bool needs_noise_ = false;
  bool counts_non_finite_ = false;

 private:
  FAKEQUANT_NOINLINE void check_like_x(const Layout& tensor, const char* name,
                                       bool holds_codes) const {
    if (!tensor.given) fail(op_, {name, " is missing"});
    if (tensor.shape != shape()) {
      fail(op_, {name, " must have the shape of ", x_name_, ", ", shape(), ", got ", tensor.shape});
    }
    if (!holds_codes &&
        (!is_real(tensor.type) || (tensor.type == ElementType::float64) != is_double_)) {
      fail(op_, {name, " must be ", is_double_ ? "double" : "float, half or bfloat16", ", got ",
                 info(tensor.type).name});
    }
  }

  std::int64_t groups_;
  bool is_empty_;
  bool is_double_;
  Footprint footprint_;
};

template <class T, class F, class... Operands>
constexpr void check_operands() {
  static_assert(
      (1 + ... + kOperandsIn<InputOperand, Operands>) == F::kInputs &&
          (0 + ... + kOperandsIn<ParamOperand<T>, Operands>) == F::kParams &&
          (0 + ... + kOperandsIn<OutputOperand, Operands>) == F::kOutputs,
      "fakequant: a run needs each input, parameter and output that its formula declares");
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
