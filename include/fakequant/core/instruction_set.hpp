// The instruction sets that kernels are written for.
#pragma once

#include <string>

namespace fakequant {

enum class InstructionSet { scalar, avx2, neon };

inline std::string to_string(InstructionSet set) {
  if (set == InstructionSet::avx2) return "avx2";
  return set == InstructionSet::neon ? "neon" : "scalar";
}

}  // namespace fakequant
