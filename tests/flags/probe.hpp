// The inputs of the probe, and the hashes of its results. It does no arithmetic on floats itself,
// so that whatever a compiler flag changes is the library's doing.
#pragma once

#include <cstdint>
#include <cstring>
#include <fakequant/fakequant.hpp>
#include <limits>
#include <map>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

namespace fakequant::test {

inline const Shape kProbeShape{12, 75};

template <class To, class From>
To from_bytes(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

/// Rows 0 to 7 are ordinary, and the odd ones among them are short enough to meet ties. The others
/// hold zeros of both signs, subnormals, huge values, and values that are not finite.
inline std::vector<std::uint32_t> probe_bits(std::uint32_t seed, bool ordinary) {
  std::mt19937 engine(seed);
  std::vector<std::uint32_t> all;
  for (std::int64_t i = 0; i < kProbeShape.elements(); ++i) {
    const std::int64_t row = i / kProbeShape[1] % (ordinary ? 8 : 12);
    const auto random = static_cast<std::uint32_t>(engine());
    const auto binade = static_cast<std::uint32_t>(engine() % 6);
    const std::uint32_t sign = random & 0x80000000U;
    const std::uint32_t fraction = random & (row % 2 == 1 ? 0x780000U : 0x7FFFFFU);
    std::uint32_t size = (123 + binade) << 23 | fraction;
    if (row == 8) size = 0;
    if (row == 9) size = fraction;
    if (row == 10) size = (249 + binade) << 23 | fraction;
    if (row == 11 && binade < 2) size = binade == 0 ? 0x7F800000U : 0x7FC00000U;
    all.push_back(sign | size);
  }
  return all;
}

template <class T>
NdArray<T> probe_tensor(std::uint32_t seed, bool ordinary = false) {
  NdArray<T> x(kProbeShape);
  const std::vector<std::uint32_t> all = probe_bits(seed, ordinary);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const std::uint64_t bits = all[i];
    if constexpr (std::is_same_v<T, float>) {
      x[i] = from_bytes<T>(all[i]);
    } else if constexpr (std::is_same_v<T, double>) {
      const std::uint64_t field = bits >> 23 & 0xFF;
      const std::uint64_t wide = field == 0 ? 0 : field == 0xFF ? 0x7FF : field + 896;
      x[i] = from_bytes<T>(bits >> 31 << 63 | wide << 52 | (bits & 0x7FFFFF) << 29 |
                           (field == 0xFF ? 0 : bits & 0xFFFF));
    } else {
      x[i] = from_bytes<T>(static_cast<std::uint16_t>(bits >> 16));
    }
  }
  return x;
}

/// A hash for each name. All NaNs count as one.
class Hashes {
 public:
  const std::map<std::string, std::uint64_t>& all() const { return hashes_; }

  void begin(const std::string& name) { current_ = &hashes_[name]; }

  template <class Values>
  void add(const Values& values) {
    for (const auto& value : values) add_one(value);
  }

  void add(const QParams& q) {
    add(q.scale());
    add(q.zero_point());
    add_one(q.tensor_scale());
  }

  void add(const State& state) {
    for (const auto& entry : state) std::visit([this](const auto& all) { add(all); }, entry.second);
  }

  template <class T>
  void add_one(const T& value) {
    volatile std::uint64_t opaque = 0;  // or a flag could rule out that these are a NaN's bits
    std::uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    opaque = bits;
    bits = opaque;
    if constexpr (!std::is_integral_v<T>) {
      constexpr int kFraction = std::numeric_limits<T>::digits - 1;
      constexpr std::uint64_t kSize = (std::uint64_t{1} << (8 * sizeof(T) - 1)) - 1;
      if ((bits & kSize) > kSize >> kFraction << kFraction) bits = kSize;
    }
    *current_ = (*current_ ^ bits ^ *current_ >> 29) * 0x9E3779B97F4A7C15U + 1;
  }

 private:
  std::map<std::string, std::uint64_t> hashes_;
  std::uint64_t* current_ = nullptr;
};

}  // namespace fakequant::test
