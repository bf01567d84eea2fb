// Choosing the loop that runs a formula.
#pragma once

#include <cstddef>
#include <iterator>
#include <type_traits>
#include <utility>

#include "fakequant/kernels/map.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class F, class Variant>
using FloatLoop = MapLoop<float, F, Variant>;

template <class Isa, class Loop>
inline constexpr Kernel<float> kKernel =
    &Isa::template enter<Loop, const void*, const Tile<float>*>;

/// Replaces the kernel with that of the plain variant with this key, if there is one.
template <class Isa, template <class, class> class Loop, class F, class... Variants>
void choose_plain([[maybe_unused]] int key, VariantList<Variants...> /*variants*/,
                  [[maybe_unused]] Kernel<float>& kernel) {
  ((kernel = key == Variants::kKey ? kKernel<Isa, Loop<F, Variants>> : kernel), ...);
}

/// Each loop costs a twentieth of a second to compile, which only compiled mode pays just once.
/// With no optimization it would not be fast.
#if defined(FAKEQUANT_BUILDING) && defined(__OPTIMIZE__) && !FAKEQUANT_SANITIZED
inline constexpr bool kBuildsRareLoops = true;
#else
inline constexpr bool kBuildsRareLoops = false;
#endif

/// Whether a plain variant gets loops that convert, or save a mask.
template <class Variant>
inline constexpr bool kGetsMoreLoops =
    kBuildsRareLoops ? Variant::kRounding == Rounding::half_even && !Variant::kInverts
                     : Variant::kKey == PlainInteger<>::kKey;

template <class Stored>
constexpr ElementType stored_type() {
  if constexpr (std::is_enum_v<Stored>) {
    return std::is_same_v<Stored, Half> ? ElementType::float16 : ElementType::bfloat16;
  } else {
    return element_type<Stored>();
  }
}

/// Calls `use(variant)` for the one of those with this key, if there is one.
template <class Use, class... Variants>
void with_hot_variant([[maybe_unused]] int key, VariantList<Variants...> /*variants*/,
                      const Use& use) {
  [[maybe_unused]] const auto try_one = [&](auto variant) {
    using Variant = decltype(variant);
    if constexpr (kGetsMoreLoops<Variant>) {
      if (key == Variant::kKey) use(typename Variant::Bare());
    }
  };
  (try_one(Variants()), ...);
}

template <class Isa, class F, class From, class To>
void choose_converting(Job<float>& job, int key, Types<From, To> /*types*/) {
  if (!job.has_types(stored_type<From>(), stored_type<To>())) return;
  with_hot_variant(key, typename F::PlainVariants(), [&](auto variant) {
    job.converting_kernel = kKernel<Isa, AlignedLoop<F, decltype(variant), From, To>>;
  });
}

template <class Isa, class F, std::size_t... Rows>
Kernel<float> convention_kernel(Convention convention, std::index_sequence<Rows...> /*rows*/) {
  constexpr Kernel<float> kKernels[] = {
      kKernel<Isa, AlignedLoop<F, InConvention<static_cast<Convention>(Rows)>>>...};
  return kKernels[static_cast<int>(convention)];
}

/// Replaces the general kernel with the fastest one that takes the job. Each choice beats those
/// before it.
template <class Isa, class F, class... Converted>
void choose_variant(Job<float>& job, const F& formula, VariantList<Converted...> /*types*/) {
  bool overwrites = job.mask == nullptr;
  for (int k = 0; k < F::kOutputs; ++k) overwrites = overwrites && !job.outputs[k].accumulates;
  if (formula.has_stages()) job.kernel = kKernel<Isa, MapLoop<float, F, Staged<false>>>;
  if constexpr (kBuildsRareLoops && F::kHasConventionLoops) {
    constexpr auto kRows = std::make_index_sequence<std::size(ConventionRow::kRows)>();
    if (job.is_aligned && formula.levels.is_integer_with_zero_point() &&
        (overwrites || !formula.has_stages()))
      job.kernel = convention_kernel<Isa, F>(formula.levels.convention_name, kRows);
  }
  const int key = formula.plain_variant();
  const typename F::PlainVariants plain{};
  if constexpr (F::kHasMaskLoops) {
    if (job.mask != nullptr && job.is_aligned) {
      with_hot_variant(key, plain, [&](auto variant) {
        job.kernel = kKernel<Isa, AlignedLoop<F, WithMask<decltype(variant)>>>;
      });
    }
  }
  if (!formula.has_stages() || !overwrites) return;
  choose_plain<Isa, FloatLoop, F>(key, plain, job.kernel);
  choose_plain<Isa, ShortRunLoop, F>(key, typename F::ShortRunVariants(), job.short_run_kernel);
  if (!job.is_aligned) return;
  if (job.may_invert)
    choose_plain<Isa, FloatLoop, F>(key | InvertedInteger::kFlag, plain, job.kernel);
  (choose_converting<Isa, F>(job, key, Converted()), ...);
}

/// Gives the job this formula, and its kernels for this machine. Bind the job's operands first.
template <class T, class F>
FAKEQUANT_NOINLINE void set_formula(Job<T>& job, const F& formula) {
  static_assert(kDeclaresOperands<F>,
                "fakequant: each enum of a formula's operands must end with its count, such as "
                "kInputs, which is at most kMaxOperands");
  job.formula = &formula;
  job.screens = F::kScreensInput;
  job.short_run_kernel = job.converting_kernel = nullptr;
  job.kernel = wide_entry<T, MapLoop<T, F, General>, const void*, const Tile<T>*>();
  if constexpr (F::kStagedWidth > 0 && std::is_same_v<T, float> &&
                !std::is_same_v<SimdIsa, ScalarIsa>) {
    if (!use_simd()) return;
    with_widest([&](auto isa) {
      choose_variant<decltype(isa)>(job, formula, typename F::ConvertedTypes());
    });
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
