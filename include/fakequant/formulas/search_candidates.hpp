// The scales that a search tries for each group, as multiples of the one that its range asks for.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/scheme/scheme.hpp"
#include "fakequant/simd/scalar.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct SearchCandidate {
  /// What keeps its value as the scale changes, where a group has a zero point or an offset. The
  /// middle is the zero point, or lies halfway between the ends under an offset.
  enum Pivot { kMiddle, kLowest, kHighest };

  float ratio;  // if it is negative, the peak goes to the other end
  Pivot pivot;
};

/// Candidates lie around the scale of a range, which for signed scales is best the peak's.
inline Scheme centred_for_search(Scheme scheme, bool has_own_candidates) {
  if ((has_own_candidates && scheme.signed_scales) || fits_values(scheme))
    scheme.scale_rule = ScaleRule::search;
  return scheme;
}

class SearchCandidates {
 public:
  /// The caller's own, of which there are at most `kMostCandidates`.
  explicit SearchCandidates(Span<const float> ratios) {
    for (const float ratio : ratios) add(V(ratio));
  }

  /// The few of the rule `search`, which runs in each step of training. Each moves the end of the
  /// range by about a third of the gap between two levels.
  static SearchCandidates quick(const Scheme& scheme) {
    SearchCandidates list({});
    const V step = V(0.6F) / span_of(scheme);
    if (has_offset(scheme)) {
      list.add_steps(-3, 1, step, SearchCandidate::kLowest);
      list.add_steps(-3, -1, step, SearchCandidate::kHighest);
      list.add_steps(1, 1, step, SearchCandidate::kHighest);
    } else {
      list.add_steps(-4, 4, step);
      if (fits_signs(scheme)) list.add_flipped(2, step);
    }
    return list;
  }

  /// Those of `search_qparams`, for groups of so many elements.
  static SearchCandidates thorough(const Scheme& scheme, std::int64_t size) {
    SearchCandidates list({});
    if (has_power_of_two_scales(scheme)) {
      list.add_powers(V(4), V(0.5F), size > kShortGroup ? 6 : 4);
    } else if (scheme.format.kind() == FormatKind::floating) {
      // These are close enough to meet each E4M3 value from 2 below the plain one to 6 above it.
      list.add_powers(V(0.72F), V(1.058F), 17);
    } else {
      const V step = V(0.45F) / span_of(scheme);
      list.add_steps(-6, has_shift(scheme) ? 2 : 6, step);
      if (has_shift(scheme)) {
        list.add_steps(-6, 2, step, SearchCandidate::kLowest);
        list.add_steps(-6, 2, step, SearchCandidate::kHighest);
      }
      if (fits_signs(scheme))
        list.add_flipped(scheme.format.kind() == FormatKind::codebook ? 6 : 2, step + step);
      // An outlier is worth clipping far if it matters little, or if it has many neighbours.
      const bool is_short = size <= kShortGroup;
      list.add_powers(V(1) - V(6) * step, V(is_short ? 0.88F : 0.93F), is_short ? 4 : 32);
    }
    return list;
  }

  FAKEQUANT_FORMULA int size() const noexcept { return count_; }
  FAKEQUANT_FORMULA SearchCandidate operator[](int i) const noexcept { return list_[i]; }

 private:
  using V = One<float>;
  using Pivot = SearchCandidate::Pivot;
  static constexpr std::int64_t kShortGroup = 128;

  static V span_of(const Scheme& scheme) { return V(1 << std::clamp(scheme.format.bits(), 3, 16)); }

  void add(V ratio, Pivot pivot = SearchCandidate::kMiddle) {
    list_[count_++] = {ratio.value, pivot};
  }

  void add_steps(int first, int last, V step, Pivot pivot = SearchCandidate::kMiddle) {
    for (int k = first; k <= last; ++k) add(V(1) + V(k) * step, pivot);
  }

  void add_flipped(int count, V step) {
    for (int k = 1; k <= count; ++k) add(V(-1) - V(k) * step);
  }

  /// `from` times each power of `factor`, from the first on.
  void add_powers(V from, V factor, int count) {
    for (int k = 0; k < count; ++k) add(from = from * factor);
  }

  SearchCandidate list_[kMostCandidates];
  int count_ = 0;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
