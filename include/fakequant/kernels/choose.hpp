// Choosing the loop that runs a formula.
#pragma once

#include <type_traits>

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

/// Each loop costs every header-only file a twentieth of a second, so those convert only integers.
template <class Variant>
inline constexpr bool kGetsConvertingLoops =
#if defined(FAKEQUANT_BUILDING)
    Variant::kRounding == Rounding::half_even && !Variant::kInverts;
#else
    Variant::kKey == PlainInteger<>::kKey;
#endif

template <class Stored>
constexpr ElementType stored_type() {
  if constexpr (std::is_enum_v<Stored>) {
    return std::is_same_v<Stored, Half> ? ElementType::float16 : ElementType::bfloat16;
  } else {
    return element_type<Stored>();
  }
}

template <class Widest, class F, class From, class To, class... Variants>
void choose_converting(Job<float>& job, int key, Types<From, To> /*types*/,
                       VariantList<Variants...> /*variants*/) {
  // The registers of AVX-512 load and store no codes.
  using Isa = std::conditional_t<std::is_enum_v<From>, Widest, SimdIsa>;
  if (!job.has_types(stored_type<From>(), stored_type<To>())) return;
  const auto choose = [&](auto variant) {
    using Variant = decltype(variant);
    if constexpr (kGetsConvertingLoops<Variant>) {
      if (key == Variant::kKey)
        job.converting_kernel = kKernel<Isa, AlignedLoop<F, typename Variant::Bare, From, To>>;
    }
  };
  (choose(Variants()), ...);
}

/// Replaces the general kernel with the fastest one that takes the job.
template <class Isa, class F, class... Converted>
void choose_variant(Job<float>& job, const F& formula, VariantList<Converted...> /*types*/) {
  if (!formula.has_stages()) return;
  job.kernel = kKernel<Isa, MapLoop<float, F, Staged<false>>>;
  if (job.mask != nullptr) return;
  for (int k = 0; k < F::kOutputs; ++k) {
    if (job.outputs[k].accumulates) return;
  }
  const int key = formula.plain_variant();
  choose_plain<Isa, FloatLoop, F>(key, typename F::PlainVariants(), job.kernel);
  choose_plain<Isa, ShortRunLoop, F>(key, typename F::ShortRunVariants(), job.short_run_kernel);
  if (job.may_invert)
    choose_plain<Isa, FloatLoop, F>(key | InvertedInteger::kFlag, typename F::PlainVariants(),
                                    job.kernel);
  (choose_converting<Isa, F>(job, key, Converted(), typename F::PlainVariants()), ...);
}

/// Gives the job this formula, and its kernels for this machine. Bind the job's operands first.
template <class T, class F>
FAKEQUANT_NOINLINE void set_formula(Job<T>& job, const F& formula) {
  static_assert(kDeclaresOperands<F>,
                "fakequant: each enum of a formula's operands must end with its count, such as "
                "kInputs, which is at most kMaxOperands");
  job.formula = &formula;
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
