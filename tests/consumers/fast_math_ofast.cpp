#include "fast_math.hpp"

Bits results_with_ofast(const std::vector<float>& x, const std::vector<float>& dy) {
  return results(x, dy);
}
