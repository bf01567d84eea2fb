// How one call is run.
#pragma once

#include <Eigen/Core>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <type_traits>
#include <unsupported/Eigen/CXX11/Tensor>
#include <utility>

#include "fakequant/core/shape.hpp"

namespace fakequant {

/// What an executor runs: `task(begin, end)` does the work items of that range.
class Task {
 public:
  template <class Body, std::enable_if_t<!std::is_same_v<Body, Task>, int> = 0>
  explicit Task(const Body& body)
      : body_(&body), call_([](const void* erased, std::int64_t begin, std::int64_t end) {
          (*static_cast<const Body*>(erased))(begin, end);
        }) {}

  void operator()(std::int64_t begin, std::int64_t end) const { call_(body_, begin, end); }

 private:
  const void* body_;
  void (*call_)(const void*, std::int64_t, std::int64_t);
};

/// The caller's threads. By default there are none.
class Executor {
 public:
  Executor() = default;
  Executor(const Eigen::DefaultDevice& /*serial*/) {}

  /// An Eigen::ThreadPoolDevice, which must outlive the executor.
  template <class Device, class = decltype(&Device::numThreadsInPool)>
  Executor(const Device& device)
      : parallel_for_([&device](std::int64_t count, Task task) {
          device.parallelFor(count, Eigen::TensorOpCost(0, 0, 1e5), task);
        }) {}

  template <class Device, class = decltype(&Device::numThreadsInPool)>
  Executor(const Device&& temporary) = delete;

  /// Any `parallel_for(count, task)` that covers [0, count) once and returns when that is done.
  template <class ParallelFor,
            std::enable_if_t<std::is_invocable_v<ParallelFor&, std::int64_t, Task> &&
                                 !std::is_same_v<ParallelFor, Executor>,
                             int> = 0>
  Executor(ParallelFor parallel_for) : parallel_for_(std::move(parallel_for)) {}

  bool is_serial() const { return !parallel_for_; }

  /// Runs work items 0 to count - 1.
  void run(std::int64_t count, Task task) const {
    if (is_serial() || count == 1) {
      task(0, count);
    } else {
      parallel_for_(count, task);
    }
  }

 private:
  std::function<void(std::int64_t, Task)> parallel_for_;
};

/// Chooses the random numbers of stochastic rounding. Give each tensor a stream of its own.
struct Noise {
  std::uint64_t seed = 0;
  std::uint64_t stream = 0;
  std::uint64_t step = 0;
};

/// Places a tensor inside a larger one, so that it gets that one's noise.
struct Shard {
  Shape origin;
  Shape whole;
};

/// The straight-through estimators.
enum class Ste {
  clipped,   ///< dx = dy where the value was not clipped, else 0
  identity,  ///< dx = dy
};

/// The last argument of every op.
struct Options {
  // Not an aggregate, so that a braced list of outputs is never taken for one.
  Options() {}  // NOLINT(modernize-use-equals-default)

  Executor executor;
  std::optional<Noise> noise;
  std::optional<Shard> shard;

  /// By default `Ste::identity` where the scales are fitted to x itself, since a weight that they
  /// clip would never learn again; and else `Ste::clipped`.
  std::optional<Ste> ste;

  /// If set, each forward adds to it the number of NaNs and infinities in x, in the same pass.
  /// Quantization makes an infinity finite, so this is how a loss scaler can see one.
  std::int64_t* non_finite = nullptr;

  /// Whether a forward leaves infinities as they are. Quantizers do, but for a fixed range.
  bool keeps_infinities = false;

  /// If set, this is added to the seed of `noise`. A GPU reads it when the op runs, so that each
  /// replay of a CUDA graph can have other noise.
  const std::uint64_t* seed_offset = nullptr;
};

namespace detail {

/// Options whose type is deduced, in a place where `{}` has to mean "no gradient".
template <class Given>
using IfOptions = std::enable_if_t<std::is_same_v<Given, Options>, int>;

}  // namespace detail

/// The caller's buffer for one bit an element, with which backward does not need x.
/// What it holds is private to the library, and good for one run of a program.
class SteMask {
 public:
  SteMask() = default;
  explicit SteMask(void* buffer, std::size_t bytes) : data_(buffer), bytes_(bytes) {}

  /// The size of buffer that a tensor of so many elements needs.
  static constexpr std::size_t bytes_for(std::int64_t elements) {
    return 16 + static_cast<std::size_t>((elements + 31) / 32) * 4;
  }

  void* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace fakequant
