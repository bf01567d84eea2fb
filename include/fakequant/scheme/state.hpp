// The settings and the grid that a saved state belongs to.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "fakequant/core/state.hpp"
#include "fakequant/scheme/scheme.hpp"

namespace fakequant::detail {

/// An object with no grid adopts any; one that has a grid keeps it.
template <class = void>
FAKEQUANT_BOUNDARY void check_same_grid(const char* op, const Shape& own, const Shape& other) {
  if (own.elements() != 0 && !same_grid(own, other)) {
    fail(op, {"it holds a grid of ", own, " groups, which cannot become ", other,
              "; for groups that change from call to call, use dynamic_fake_quant"});
  }
}
FAKEQUANT_PREBUILT(check_same_grid<>);

FAKEQUANT_LAZY std::vector<std::int64_t> scheme_numbers(const Scheme& scheme) {
  const Format& format = scheme.format;
  const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
  std::vector<std::int64_t> numbers{number(format.kind()),
                                    format.codes().qmin,
                                    format.codes().qmax,
                                    format.floating().exponent_bits,
                                    format.floating().mantissa_bits,
                                    number(format.floating().specials),
                                    format.floating().bias,
                                    number(scheme.symmetry),
                                    number(scheme.scale_rule),
                                    number(scheme.rounding),
                                    number(scheme.convention),
                                    number(scheme.granularity.kind),
                                    scheme.granularity.axis};
  for (const std::int64_t extent : scheme.granularity.block) numbers.push_back(extent);
  for (const float level : format.codebook_levels()) numbers.push_back(bits_of(level));
  return numbers;
}

/// The settings that came after the array "scheme". They are all zero for most schemes, whose
/// states leave them out.
FAKEQUANT_LAZY std::vector<std::int64_t> storage_numbers(const Scheme& scheme) {
  const NestedScales nested = scheme.nested.value_or(NestedScales{});
  return {scheme.scale_type ? static_cast<int>(*scheme.scale_type) + 1 : 0,
          scheme.signed_scales,
          nested.groups,
          nested.codes.qmin,
          nested.codes.qmax,
          bits_of(scheme.tensor_scale.value_or(0))};
}

/// Starts the state of an object. `kind` names its class, is stored, and must never change.
FAKEQUANT_LAZY State state_of(const std::string& kind) {
  State state;
  state["kind"] = std::vector<std::int64_t>(kind.begin(), kind.end());
  return state;
}

FAKEQUANT_LAZY State state_of(const std::string& kind, const Scheme& scheme) {
  State state = state_of(kind);
  state["scheme"] = scheme_numbers(scheme);
  if (scheme.least_scale) state["least_scale"] = std::vector<float>{*scheme.least_scale};
  if (storage_numbers(scheme) != storage_numbers({})) state["storage"] = storage_numbers(scheme);
  return state;
}

/// The reverse of `state_of`. It refuses numbers that are those of no format.
FAKEQUANT_LAZY FAKEQUANT_COLD Scheme saved_scheme(const char* op, const State& state) {
  constexpr std::size_t kFixed = 13;
  const std::vector<std::int64_t>& numbers = state_array<std::int64_t>(op, state, "scheme");
  const auto small = [&](std::size_t i) { return static_cast<int>(numbers[i]); };
  const bool whole = numbers.size() >= kFixed;
  const auto kind = static_cast<FormatKind>(whole ? small(0) : 0);
  const std::size_t levels =
      kind == FormatKind::codebook ? static_cast<std::size_t>(numbers[2]) + 1 : 0;
  if (!whole || levels > numbers.size() - kFixed) fail(op, {"the state's scheme is cut short"});
  const std::size_t first_level = numbers.size() - levels;

  Scheme scheme;
  if (kind == FormatKind::codebook) {
    std::vector<float> values(levels);
    for (std::size_t i = 0; i < levels; ++i) {
      values[i] = bit_cast<float>(static_cast<std::uint32_t>(numbers[first_level + i]));
    }
    scheme.format = Codebook(values);
  } else if (kind == FormatKind::floating) {
    scheme.format = FloatFormat{small(3), small(4), static_cast<FloatSpecials>(small(5)), small(6)};
  } else {
    scheme.format = IntFormat{numbers[1], numbers[2]};
  }
  scheme.symmetry = static_cast<Symmetry>(small(7));
  scheme.scale_rule = static_cast<ScaleRule>(small(8));
  scheme.rounding = static_cast<Rounding>(small(9));
  scheme.convention = static_cast<Convention>(small(10));
  scheme.granularity = {static_cast<GranularityKind>(small(11)), small(12),
                        Span<const std::int64_t>(numbers.data() + kFixed, first_level - kFixed)};
  if (state.count("least_scale") != 0) {
    scheme.least_scale = state_array<float>(op, state, "least_scale", 1)[0];
  }
  if (state.count("storage") == 0) return scheme;
  const std::vector<std::int64_t>& more = state_array<std::int64_t>(op, state, "storage", 6);
  if (more[0] > 0) scheme.scale_type = static_cast<ScaleType>(static_cast<int>(more[0] - 1));
  scheme.signed_scales = more[1] != 0;
  if (more[2] != 0) scheme.nested = NestedScales{static_cast<int>(more[2]), {more[3], more[4]}};
  if (more[5] != 0) scheme.tensor_scale = bit_cast<float>(static_cast<std::uint32_t>(more[5]));
  return scheme;
}

/// The first part in which `other` differs from `own`, for a message that has named both.
FAKEQUANT_LAZY FAKEQUANT_COLD std::string scheme_difference(const Scheme& own,
                                                            const Scheme& other) {
  const Span<const float> levels = own.format.codebook_levels();
  const Span<const float> others = other.format.codebook_levels();
  for (std::size_t i = 0; levels.size() == others.size() && i < levels.size(); ++i) {
    if (bits_of(levels[i]) == bits_of(others[i])) continue;
    return join({"its format differs, with ", others[i], " for ", levels[i], " as level ", i});
  }
  if (own.format != other.format) return "its format differs";
  if (own.symmetry != other.symmetry) return "its symmetry differs";
  if (own.scale_rule != other.scale_rule) return "its scale rule differs";
  if (own.rounding != other.rounding) return "its rounding differs";
  if (own.convention != other.convention) return "its convention differs";
  if (own.granularity != other.granularity) return "its granularity differs";
  if (storage_numbers(own) != storage_numbers(other)) return "the storage of its scales differs";
  return own.least_scale != other.least_scale ? "its least scale differs"
                                              : "its numbers are damaged";
}

/// The class that a state names, as it can stand in a message.
FAKEQUANT_LAZY FAKEQUANT_COLD std::string saved_kind(const std::vector<std::int64_t>& letters) {
  constexpr std::size_t kLongest = 100;
  std::string kind;
  for (std::size_t i = 0; i < std::min(letters.size(), kLongest); ++i) {
    kind += letters[i] >= ' ' && letters[i] <= '~' ? static_cast<char>(letters[i]) : '?';
  }
  return kind;
}

FAKEQUANT_LAZY void check_state_of(const char* op, const State& state, const std::string& kind) {
  if (state.empty()) fail(op, {"the state is empty; check the prefix given to extract_state"});
  if (state.count("kind") == 0)
    fail(op,
         {"the state has no array named 'kind'; for a part of a checkpoint, use extract_state"});
  const std::vector<std::int64_t>& letters = state_array<std::int64_t>(op, state, "kind");
  if (letters != std::vector<std::int64_t>(kind.begin(), kind.end())) {
    fail(op, {"the state is not that of a ", kind, ": its kind is ", saved_kind(letters)});
  }
}

FAKEQUANT_LAZY void check_state_of(const char* op, const State& state, const std::string& kind,
                                   const Scheme& scheme) {
  check_state_of(op, state, kind);
  const Scheme saved = saved_scheme(op, state);
  if (saved != scheme || state_array<std::int64_t>(op, state, "scheme") != scheme_numbers(scheme)) {
    fail(op, {"the state was saved under another scheme than '", scheme, "', namely '", saved,
              "': ", scheme_difference(scheme, saved)});
  }
}

/// Stands for the grid of an object that has met no tensor.
FAKEQUANT_LAZY Shape no_grid() { return {0}; }

FAKEQUANT_LAZY void save_grid(State& state, const Shape& grid) {
  state["grid"] = std::vector<std::int64_t>(grid.begin(), grid.end());
}

FAKEQUANT_LAZY Shape load_grid(const char* op, const State& state, const Scheme& scheme,
                               const Shape& own) {
  const Shape grid = check_shape(op, Shape(state_array<std::int64_t>(op, state, "grid")));
  if (grid.elements() == 0) return no_grid();
  if (scheme.granularity.kind == GranularityKind::tensor && grid.elements() != 1) {
    fail(op, {"per_tensor() has 1 group, but the state has ", grid.elements()});
  }
  check_same_grid(op, own, grid);
  return grid;
}

}  // namespace fakequant::detail
