// The hash of each case: of all that it gave, or of the type of its refusal.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <fakequant/fakequant.hpp>
#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <variant>

namespace probe {

namespace fq = fakequant;

/// Hashes values with the sizes of their types. All NaNs are alike, but 0 and -0 differ.
class Digest {
 public:
  template <class... Values>
  void operator()(const Values&... values) {
    (add(values), ...);
  }

  std::uint64_t value() const { return hash_; }

 private:
  void mix(std::uint64_t word) {
    hash_ = (hash_ ^ word) * 0x9E3779B97F4A7C15U;
    hash_ ^= hash_ >> 29;
  }

  void mix_real(double value) {
    std::uint64_t word = UINT64_MAX;
    if (!std::isnan(value)) std::memcpy(&word, &value, sizeof word);
    mix(word);
  }

  template <class T>
  void add(const T& value) {
    if constexpr (std::is_integral_v<T>) {
      mix(static_cast<std::uint64_t>(value));
    } else if constexpr (std::is_constructible_v<double, T>) {
      mix_real(static_cast<double>(value));
    } else {
      mix(sizeof *value.begin());
      for (const auto& element : value) add(element);
    }
  }

  template <class T>
  void add(const fq::NdArray<T>& array) {
    (*this)(array.shape(), fq::Span<const T>(array));
  }

  template <class Codes>
  void add(const fq::QuantizedTensor<Codes>& tensor) {
    (*this)(tensor.codes, tensor.qparams, tensor.counts);
  }

  void add(const fq::QuantizeCounts& counts) { (*this)(counts.nan, counts.clipped); }

  void add(const fq::QParams& q) {
    (*this)(q.scale(), q.zero_point(), q.tensor_scale(), q.grid());
    const fq::Scheme& scheme = q.scheme();
    (*this)(scheme.format.lowest(), scheme.format.highest(), fq::to_string(scheme.granularity),
            fq::to_string(scheme.symmetry), fq::to_string(scheme.scale_rule),
            fq::to_string(scheme.rounding), fq::to_string(scheme.convention));
  }

  void add(const fq::State& state) {
    for (const auto& [name, array] : state) {
      (*this)(name, array.index());
      std::visit([this](const auto& values) { add(values); }, array);
    }
  }

  std::uint64_t hash_ = 1;
};

/// By op/format/variant/element/data.
inline std::map<std::string, std::uint64_t> hashes;

/// A refusal counts by the standard type that catches it, and never by its wording.
inline void report(const std::string& name, const std::function<void(Digest&)>& run) {
  std::uint64_t& hash = hashes[name];
  try {
    Digest digest;
    run(digest);
    hash = digest.value();
  } catch (const std::invalid_argument&) {
    hash = 1;
  } catch (const std::logic_error&) {
    hash = 2;
  } catch (const std::runtime_error&) {
    hash = 3;
  }
}

/// Prints one line for all the cases whose names agree in so many fields.
inline void print_hashes(int fields) {
  std::map<std::string, Digest> lines;
  for (const auto& [name, hash] : hashes) {
    std::size_t end = 0;
    for (int k = 0; k < fields && end != std::string::npos; ++k) end = name.find('/', end + 1);
    lines[name.substr(0, end)](hash);
  }
  for (const auto& [name, digest] : lines)
    std::cout << name << ' ' << std::hex << (digest.value() >> 32) << '\n';
}

}  // namespace probe
