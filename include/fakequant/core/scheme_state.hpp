// The settings and the grid that a saved state belongs to.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "fakequant/core/scheme.hpp"
#include "fakequant/core/state.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

inline std::vector<std::int64_t> scheme_numbers(const Scheme& scheme) {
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

/// Starts the state of an object. `kind` names its class for good, as an array of its characters.
inline State state_of(const std::string& kind, const Scheme& scheme) {
  State state;
  state["kind"] = std::vector<std::int64_t>(kind.begin(), kind.end());
  state["scheme"] = scheme_numbers(scheme);
  return state;
}

/// The part of a scheme that this one of its numbers belongs to.
inline const char* scheme_part(const Scheme& scheme, std::ptrdiff_t number) {
  constexpr const char* kParts[] = {"symmetry", "scale rule", "rounding", "convention"};
  if (number >= 7 && number < 11) return kParts[number - 7];
  return number >= 11 && number < 13 + scheme.granularity.block.rank() ? "granularity" : "format";
}

inline void check_state_of(const char* op, const State& state, const std::string& kind,
                           const Scheme& scheme) {
  if (state.empty()) fail(op, {"the state is empty; check the prefix given to extract_state"});
  if (state.count("kind") == 0)
    fail(op,
         {"the state has no array named 'kind'; for a part of a checkpoint, use extract_state"});
  if (state_array<std::int64_t>(op, state, "kind") !=
      std::vector<std::int64_t>(kind.begin(), kind.end())) {
    fail(op, {"the state is not that of a ", kind});
  }
  const std::vector<std::int64_t>& saved = state_array<std::int64_t>(op, state, "scheme");
  const std::vector<std::int64_t> own = scheme_numbers(scheme);
  if (saved != own) {
    const auto differs = std::mismatch(own.begin(), own.end(), saved.begin(), saved.end()).first;
    fail(op, {"the state was saved under another scheme than '", scheme, "': its ",
              scheme_part(scheme, differs - own.begin()), " differs"});
  }
}

/// Stands for the grid of an object that has met no tensor.
inline Shape no_grid() { return {0}; }

inline void save_grid(State& state, const Shape& grid) {
  state["grid"] = std::vector<std::int64_t>(grid.begin(), grid.end());
}

/// An object with no grid adopts any; one that has a grid keeps it.
inline void check_same_grid(const char* op, const Shape& own, const Shape& other) {
  if (own.elements() != 0 && !same_grid(own, other)) {
    fail(op, {"it holds a grid of ", own, " groups, which cannot become ", other,
              "; for groups that change from call to call, use dynamic_fake_quant"});
  }
}

inline Shape load_grid(const char* op, const State& state, const Scheme& scheme, const Shape& own) {
  const Shape grid = check_shape(op, Shape(state_array<std::int64_t>(op, state, "grid")));
  if (grid.elements() == 0) return no_grid();
  if (scheme.granularity.kind == GranularityKind::tensor && grid.elements() != 1) {
    fail(op, {"per_tensor() has 1 group, but the state has ", grid.elements()});
  }
  check_same_grid(op, own, grid);
  return grid;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
