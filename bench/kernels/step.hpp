// A step's buffers as tensors.
#pragma once

#include <cstdint>
#include <cstring>
#include <fakequant/fakequant.hpp>
#include <random>

#include "case.hpp"

namespace bench {

namespace fq = fakequant;

inline fq::Shape dense(const fq::Shape& shape) {
  const float any = 0;
  return fq::view(&any, shape).strides();
}

template <class T>
struct Step {
  Buffers buffers;
  fq::Shape shape;
  fq::Shape strides;

  fq::View<T> x() const { return over(buffers.x); }
  fq::View<T> dy() const { return over(buffers.dy); }
  fq::View<T> y() const { return over(buffers.y); }
  fq::View<T> dx() const { return over(buffers.dx); }

  /// Copies the elements from `begin` to `end` of x into y.
  void copy(std::int64_t begin, std::int64_t end) const {
    std::memcpy(static_cast<T*>(buffers.y) + begin, static_cast<const T*>(buffers.x) + begin,
                (end - begin) * sizeof(T));
  }

  static void fill(const Buffers& target, std::int64_t elements) {
    fill_normal(static_cast<T*>(target.x), elements, 1);
    fill_normal(static_cast<T*>(target.dy), elements, 2);
  }

 private:
  fq::View<T> over(void* data) const { return fq::view(static_cast<T*>(data), shape, strides); }

  static void fill_normal(T* values, std::int64_t count, unsigned seed) {
    constexpr std::int64_t kFresh = 100003;  // repeated from there on, to start quickly
    std::mt19937 generator(seed);
    std::normal_distribution<float> distribution;
    for (std::int64_t i = 0; i < count; ++i) {
      values[i] = i < kFresh ? static_cast<T>(distribution(generator)) : values[i - kFresh];
    }
  }
};

}  // namespace bench
