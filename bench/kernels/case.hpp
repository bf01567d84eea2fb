// One timed case, with no timer: the kernel benchmark and the shared library both run these.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace bench {

using Work = std::function<void()>;
using Arrays = std::vector<std::vector<double>>;

/// The memory of one step, which the caller owns. Each buffer has the case's `bytes`.
struct Buffers {
  void* x;
  void* dy;
  void* y;
  void* dx;
};

/// A kernel whose parameters are ready.
struct Job {
  Work step;
  /// What the steps so far have produced, besides y and dx.
  std::function<Arrays()> results = [] { return Arrays(); };
  /// Readies the work that the kernel benchmark times beside the step.
  std::function<Work()> baseline = {};
};

struct Case {
  std::string name;
  const char* counter;  ///< the name of the ratio of the step to its baseline
  std::int64_t elements;
  std::size_t bytes;
  /// Writes normal values to x and dy.
  void (*fill)(const Buffers&, std::int64_t elements);
  /// Reads x, which must be filled by then.
  std::function<Job(const Buffers&)> ready;

  /// How many steps to time as one, so that reading the clock is no part of a short one.
  int batch() const { return elements < 32768 ? static_cast<int>(65536 / elements) : 1; }
};

/// Buffers of a case's own, filled.
class Tensors {
 public:
  explicit Tensors(const Case& timed) {
    for (std::vector<std::byte>& buffer : memory_) buffer.resize(timed.bytes);
    timed.fill(buffers(), timed.elements);
  }

  Buffers buffers() {
    return {memory_[0].data(), memory_[1].data(), memory_[2].data(), memory_[3].data()};
  }

 private:
  std::array<std::vector<std::byte>, 4> memory_;
};

/// Every case, in the order in which they are reported.
const std::vector<Case>& cases();

/// The instruction set that the kernels use on this processor.
std::string instruction_set();

}  // namespace bench
