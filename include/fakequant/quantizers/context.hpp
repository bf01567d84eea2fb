// What a quantizer's forward leaves for its backward.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "fakequant/core/undo.hpp"
#include "fakequant/formulas/noise.hpp"
#include "fakequant/scheme/qparams.hpp"

namespace fakequant {
namespace detail {

/// A number that tells quantizers apart. A move carries it along. A new copy gets its own, and
/// copying into an existing quantizer leaves that one's number as it is.
class Identity {
 public:
  Identity() = default;
  Identity(const Identity& /*other*/) {}
  Identity(Identity&&) = default;
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment)
  Identity& operator=(const Identity& /*other*/) { return *this; }
  Identity& operator=(Identity&&) = default;

  std::uint64_t number() const { return number_; }

  /// For a copy that is to take the other's place.
  void adopt(const Identity& other) { number_ = other.number_; }

 private:
  // Each shared library may count on its own, so each starts from its own address.
  static inline std::atomic<std::uint64_t> made{0};
  std::uint64_t number_ = mix64(reinterpret_cast<std::uintptr_t>(&made)) + made++;
};

struct ForwardRecord {
  std::optional<std::uint64_t> author;
  bool quantized = false;
  Shape shape;
  QParams qparams;
  std::optional<Noise> noise;
  std::optional<Shard> shard;
  std::vector<float> learned;  // the raw parameters, for a quantizer that has some

  /// Saves all of it, before a forward with so many groups and raw parameters.
  FAKEQUANT_LAZY void remember(Undo& undo, std::size_t groups, std::size_t raw_parameters) {
    undo.save(author, quantized, shape, noise, shard);
    QParamsAccess::remember(qparams, undo, groups);
    undo.save_vector(learned, raw_parameters);
  }
};

/// The records of forwards that were given no context: one for each thread that is in such a
/// forward at the same time. They hold nothing between calls, so a copy starts with none.
class SpareRecords {
 public:
  SpareRecords() = default;
  SpareRecords(const SpareRecords& /*other*/) noexcept {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment)
  SpareRecords& operator=(const SpareRecords& /*other*/) noexcept { return *this; }

  /// Calls `use(record)` with a record that no other thread has.
  template <class Use>
  FAKEQUANT_INLINE void lend(Use use) {
    std::list<ForwardRecord> lent;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (!idle_.empty()) lent.splice(lent.end(), idle_, idle_.begin());
    }
    use(lent.empty() ? lent.emplace_back() : lent.front());
    const std::lock_guard<std::mutex> lock(mutex_);
    idle_.splice(idle_.begin(), lent);
  }

 private:
  std::mutex mutex_;
  std::list<ForwardRecord> idle_;
};

template <class Derived>
class QuantizerBase;

}  // namespace detail

/// What one forward did, for its backward and its replay. Reusing one allocates nothing.
class Context {
 public:
  /// False if the forward passed x through.
  bool quantized() const { return record_.quantized; }

  /// The parameters that the forward used, if it quantized.
  const QParams& qparams() const { return record_.qparams; }

 private:
  template <class Derived>
  friend class detail::QuantizerBase;

  detail::ForwardRecord record_;
};

}  // namespace fakequant
