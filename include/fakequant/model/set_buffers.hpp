// Merging the QuantizerSets of several workers. A set's buffer holds an array for each quantizer:
// its observer's own buffer, or else one word that stands for the parameters that it has.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/model/quantizer_set.hpp"
#include "fakequant/observers/buffer.hpp"

namespace fakequant {
namespace detail {

struct SetExchange {
  using Buffer = std::vector<std::int64_t>;

  const QuantizerSet& set;

  FAKEQUANT_LAZY State state() const {
    State arrays;
    set.for_each([&](const AnyQuantizer& each) {
      const ObservingQuantizer* observing = each.core().observing();
      arrays[each.place_->name] =
          observing != nullptr ? to_buffer(observing->observer()) : Buffer{fingerprint(each)};
    });
    return arrays;
  }

  FAKEQUANT_LAZY static void merge(const char* op, QuantizerSet& set,
                                   Span<const std::int64_t> buffers,
                                   void (*merge_observer)(AnyObserver&, Span<const std::int64_t>)) {
    std::size_t count = 0;
    set.for_each([&](const AnyQuantizer& /*each*/) { ++count; });
    std::vector<State> workers;
    for (BufferReader<std::int64_t> reader(op, buffers); reader.has_next();) {
      if (workers.emplace_back(reader.next()).size() == count) continue;
      fail(op, {"the set has ", count, " quantizers, but a buffer has ", workers.back().size()});
    }
    set.change_all(
        [&](const AnyQuantizer& each) -> std::optional<AnyObserver> {
          const ObservingQuantizer* observing = each.core().observing();
          Buffer all;
          for (const State& worker : workers) {
            const Buffer& own = array_of(op, worker, each.place_->name);
            if (observing != nullptr ? own.size() == 1 : own != Buffer{fingerprint(each)}) {
              misuse(op, {"the workers have different learned parameters; give the quantizer a "
                          "start, and merge before quantizing is switched on"});
            }
            all.insert(all.end(), own.begin(), own.end());
          }
          if (observing == nullptr) return std::nullopt;
          AnyObserver merged = observing->observer();
          merge_observer(merged, all);
          return merged;
        },
        [](QuantizerCore& core, AnyObserver&& merged) {
          core.observing()->observer() = std::move(merged);
        });
  }

  FAKEQUANT_LAZY static void end_steps(QuantizerSet& set) {
    if (set.committing_) set.commit();
  }

 private:
  FAKEQUANT_LAZY static const Buffer& array_of(const char* op, const State& worker,
                                               const std::string& name) {
    const auto found = worker.find(name);
    const Buffer* array = found != worker.end() ? std::get_if<Buffer>(&found->second) : nullptr;
    if (array == nullptr) fail(op, {"a buffer has no quantizer of this name"});
    return *array;
  }

  FAKEQUANT_LAZY static std::int64_t fingerprint(const AnyQuantizer& quantizer) {
    if (!quantizer.ready()) return 0;
    const QParams q = quantizer.qparams();
    std::uint64_t hash = 0;
    for (const Span<const float> values : {q.scale(), q.zero_point()}) {
      for (const float value : values) hash = mix64(hash ^ bits_of(value));
    }
    return static_cast<std::int64_t>(hash);
  }
};

}  // namespace detail

/// These three are those of an observer, for every observer of a set at once. They change nothing
/// if they fail. Learned parameters must be the same on all workers, and gradients are left alone.
FAKEQUANT_LAZY std::vector<std::int64_t> to_buffer(const QuantizerSet& set) {
  return to_buffer(detail::SetExchange{set});
}

FAKEQUANT_LAZY void merge_all_steps(QuantizerSet& set, Span<const std::int64_t> buffers) {
  detail::SetExchange::merge("merge_all_steps", set, buffers, merge_all_steps<detail::AnyObserver>);
  detail::SetExchange::end_steps(set);
}

FAKEQUANT_LAZY void merge_current_step(QuantizerSet& set, Span<const std::int64_t> buffers) {
  detail::SetExchange::merge("merge_current_step", set, buffers,
                             merge_current_step<detail::AnyObserver>);
}

}  // namespace fakequant
