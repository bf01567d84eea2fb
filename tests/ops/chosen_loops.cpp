// All variants of a formula give the same bits, so only these tests see whether the fast ones run.
#include <fakequant/extending.hpp>
#include <set>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Forward = detail::FakeQuantForward<float>;

enum Loop { kGeneral, kStaged, kPlain, kPlainForShortRuns, kPlainForHalfBatches, kInverted };

/// The forward, except that it writes which loop it was run by.
struct WhichLoop : Forward {
  using Forward::Forward;
  using PlainVariants = detail::VariantList<detail::PlainInteger<>, detail::PlainFloat,
                                            detail::Aligned<detail::InvertedInteger>>;
  using ConvertedTypes = detail::VariantList<>;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    using Variant = typename Io::Variant;
    using Params = std::decay_t<decltype(io.params)>;
    const bool short_runs = std::is_same_v<Params, detail::ShortRunParams<V>>;
    const bool halves = std::is_same_v<Params, detail::HalfBatchParams<V>>;
    const int loop = int{Variant::kStaged} + int{Variant::kPlain} + int{short_runs} +
                     2 * int{halves} + 3 * int{Variant::kInverts};
    io.output(kY, V(static_cast<float>(loop)));
  }
};

/// The loop that takes the first element, of a tensor whose scales are all `scale`.
Loop loop_of(const Scheme& scheme, float scale = 1, float tensor_scale = 1) {
  NdArray<float> x({256, 64});
  const detail::Layout layout(x);
  const QParams q(scheme, Floats(grid_shape(scheme.granularity, x.shape()).elements(), scale), {},
                  tensor_scale);
  const Options options;
  detail::Call<float> call("loop_of", layout, scheme.granularity, options);
  const auto group = call.params(q);
  call.run_forward<WhichLoop>(group, call.output(layout, "y"));
  return static_cast<Loop>(static_cast<int>(x[0]));
}

template <class F>
detail::Kernel<float> kernel_of(const Scheme& scheme, bool accumulates = false) {
  const F formula{detail::LevelMap<float>(scheme)};
  detail::Job<float> job;
  job.bind(detail::OutputOperand{nullptr, accumulates, {}});
  detail::set_formula(job, formula);
  return job.kernel;
}

TEST_CASE("the usual schemes are run by the loops with no branch") {
  if (instruction_set() == InstructionSet::scalar) return;
  CHECK(loop_of(symmetric(qint8)) == kInverted);
  CHECK(loop_of(symmetric(qint8), 1e-30F) == kPlain);
  CHECK(loop_of(affine(quint8, per_channel(1))) == kPlain);
  CHECK(loop_of(symmetric(float8_e4m3fn, per_group(-1, 32))) == kPlain);
  CHECK(loop_of(symmetric(qint4, per_group(-1, 8))) == kPlainForShortRuns);
  CHECK(loop_of(nvfp4(), 1, 0.37F) == kPlainForHalfBatches);
  CHECK(loop_of(symmetric(float8_e4m3fnuz)) == kStaged);
  CHECK(loop_of(symmetric(qint8), 1e37F) == kStaged);
  CHECK(loop_of(symmetric(nf4)) == kStaged);
  CHECK(loop_of(symmetric(qint32)) == kGeneral);
}

TEST_CASE("each rounding of the forward, and each learned backward, has a loop of its own") {
  if (instruction_set() == InstructionSet::scalar) return;
  Scheme scheme = symmetric(qint8);
  const Scheme rare = symmetric(qint32);
  std::set<detail::Kernel<float>> kernels{kernel_of<Forward>(scheme, true),
                                          kernel_of<Forward>(rare),
                                          kernel_of<Forward>(symmetric(float8_e4m3fn))};
  for (int mode = 0; mode <= static_cast<int>(Rounding::stochastic); ++mode) {
    scheme.rounding = static_cast<Rounding>(mode);
    kernels.insert(kernel_of<Forward>(scheme));
  }
  scheme = symmetric(qint8);
  for (const auto of :
       {&kernel_of<detail::LsqBackward<float>>, &kernel_of<detail::DsqBackward<float>>,
        &kernel_of<detail::ClippedBackward<float>>}) {
    kernels.insert({of(scheme, false), of(scheme, true), of(rare, false)});
  }
  scheme.convention = Convention::pytorch;
  kernels.insert(kernel_of<Forward>(scheme));
  CHECK(kernels.size() == 3 + 7 + 3 * 3 + 1);
}

template <class F, class From, class To>
bool converts(const F& formula) {
  std::vector<From> from(1);
  std::vector<To> to(1);
  const detail::Layout input(from);
  const detail::Layout output(to);
  detail::Job<float> job;
  job.is_aligned = true;
  job.bind(detail::InputOperand{&input});
  job.bind(detail::OutputOperand{&output, false, {}});
  detail::set_formula(job, formula);
  return job.converting_kernel != nullptr;
}

TEST_CASE("16-bit floats and codes have loops that convert them in registers") {
  if (instruction_set() == InstructionSet::scalar) return;
  using Decode = detail::Decode<float>;
  using Encode = detail::Encode<float>;
  const detail::LevelMap<float> levels(symmetric(qint8));
  CHECK(converts<Forward, Eigen::bfloat16, Eigen::bfloat16>(Forward(levels)));
  CHECK(converts<Forward, Eigen::half, Eigen::half>(Forward(levels)));
  CHECK_FALSE(converts<Forward, Eigen::half, Eigen::bfloat16>(Forward(levels)));
  CHECK(converts<Encode, float, std::int8_t>(Encode(levels, qint8)));
  CHECK(converts<Decode, std::int8_t, float>(Decode(levels)));
}

TEST_CASE("codes, gradients and health have a loop of their own for each kind of format") {
  if (instruction_set() == InstructionSet::scalar) return;
  std::set<detail::Kernel<float>> kernels;
  for (const auto of :
       {&kernel_of<detail::Decode<float>>, &kernel_of<detail::ClippedBackward<float>>,
        &kernel_of<detail::LsqBackward<float>>, &kernel_of<detail::HealthTerms<float>>}) {
    for (const char* words : {"int8", "gguf:q4_1", "mxfp4", "nf4", "int8 floor", "int32"})
      kernels.insert(of(parse_scheme(words), false));
  }
  CHECK(kernels.size() == 4 * 6);
}

}  // namespace
}  // namespace fakequant::test
