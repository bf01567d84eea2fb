// Choosing a call's kernels and their threads, and their room in the workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/cuda/fit.hpp"
#include "fakequant/cuda/sums.hpp"
#include "fakequant/formulas/learned.hpp"

namespace fakequant::detail::gpu {

struct Tuning {
  /// A thread holds so many neighbouring bytes of x. On an H200, a bare kernel had 0.99 of a copy's
  /// bandwidth with 32, 0.90 with 16, and 0.68 with 64.
  static constexpr int kThreadBytes = 32;

  /// Within a group, a thread takes so many strips, so that its start and its team's exchanges cost
  /// little. With more, what a fused kernel reads again would have left the cache.
  static constexpr int kStripsInThread = 4;

  /// A group is cut into parts if a thread of a whole block would have more strips than this.
  static constexpr int kMostStripsInThread = 16;
  static constexpr int kMostParts = 4096;

  /// A team reads at least a cache line at a time, if its group is so long.
  static constexpr int kLineBytes = 128;

  /// What is staged for each group bounds how many one launch takes.
  static constexpr std::int64_t kWindowGroups = std::int64_t{1} << 18;
  static constexpr std::size_t kPartialBytes = std::size_t{2} << 20;
};

/// All that any call needs, whatever the size of its tensors.
struct Workspace {
  CodebookArrays codebook;
  double whole_range[2];
  float tensor_scale;
  alignas(16) float scale[Tuning::kWindowGroups];
  alignas(16) float zero_point[Tuning::kWindowGroups];
  double for_groups[2 * Tuning::kWindowGroups];  // ranges, or totals to be added up
  double for_blocks[2 * (kBlockThreads + 1)];
  double partials[Tuning::kPartialBytes / sizeof(double)];
};

}  // namespace fakequant::detail::gpu

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// The least n for which 2^n is at least this.
inline int bits_for(std::int64_t count) {
  int bits = 0;
  while (std::int64_t{1} << bits < count) ++bits;
  return bits;
}

/// How many blocks a multiprocessor must hold at once, which limits a kernel's registers. Memory
/// is kept busy only by enough threads. Each is the most at which nvcc 13 spills nothing on sm_90.
template <class Kernel>
inline constexpr int kLeastBlocks = 1;
template <int Width>
inline constexpr int
    kLeastBlocks<MapKernel<Along<Width>, FakeQuantForward<float>, GivenParams<float>>> = 4;
template <int Width, class E>
inline constexpr int
    kLeastBlocks<MapKernel<Along<Width>, FakeQuantForward<float>, RawParams<float, E>>> = 3;
template <int Width>
inline constexpr int
    kLeastBlocks<MapKernel<Along<Width>, ClippedBackward<float>, GivenParams<float>>> = 3;
template <class Lanes, bool Once>
inline constexpr int kLeastBlocks<FusedKernel<Lanes, FakeQuantForward<float>, Once>> = Once ? 4 : 3;
template <class Lanes, class Source, class Sink>
inline constexpr int
    kLeastBlocks<ReduceKernel<Lanes, SumWork<LsqBackward<float>, Source, Sink>, true>> = 2;

/// Brings a codebook to the device in a kernel's own arguments, for which nobody has to wait.
struct CodebookWork {
  static constexpr int kFloats = sizeof(CodebookArrays) / sizeof(float);

  float* copy;
  float values[kFloats];

  FAKEQUANT_FORMULA void operator()(std::int64_t i) const { copy[i] = values[i]; }
};

template <class T, class Queue>
class Launcher {
 public:
  Launcher(const Queue& queue, const Geometry& geometry) : queue_(queue), geometry_(geometry) {}

  const Geometry& geometry() const { return geometry_; }

  /// Only its address may be used here.
  Workspace& workspace() const { return *queue_.workspace(); }

  template <class Kernel>
  void launch(std::int64_t threads, int team, const Kernel& kernel) const {
    if (threads > 0) queue_.launch(threads, team, kernel);
  }

  template <class Work>
  void each(std::int64_t count, const Work& work) const {
    launch(count, 1, EachKernel<Work>{count, work});
  }

  const CodebookArrays* copy_of(const CodebookArrays& codebook) const {
    CodebookWork work{workspace().codebook.padded, {}};
    std::memcpy(work.values, &codebook, sizeof work.values);
    each(CodebookWork::kFloats, work);
    return &workspace().codebook;
  }

  /// Calls `use(window)` for all the groups: at once, or in windows of whole nests that can be
  /// staged.
  template <class Use>
  void for_windows(bool stages, int together, const Use& use) const {
    const std::int64_t unit = std::int64_t{Across::kGroups} * together;
    const std::int64_t most = stages ? Tuning::kWindowGroups / unit * unit : geometry_.groups();
    for (std::int64_t first = 0; first < geometry_.groups(); first += most)
      use(Window{first, std::min(most, geometry_.groups() - first)});
  }

  template <class F, class Source>
  void map(const Pass<F>& pass, const Source& source, const Window& groups) const {
    if (geometry_.size() == 0) return;
    if constexpr (kHasStrips && Source::kGoesAcross && F::kOnlyRounds) {
      using Kernel = AcrossKernel<F, Source>;
      constexpr int kWidth = Across::kGroups;
      if (geometry_.is_across(kWidth) && pass.takes_strips(kWidth) && source.takes_strips()) {
        const std::int64_t strips = groups.count / kWidth;
        return launch(strips * divide_up(geometry_.group_size(), Kernel::kRows), 1,
                      Kernel{groups.first, Divider(strips), geometry_, source, pass});
      }
    }
    with_lanes(width_for(pass), [&](auto lanes) {
      MapKernel<decltype(lanes), F, Source> kernel{geometry_.positions_of(groups), groups,
                                                   geometry_, source, pass};
      const std::int64_t before = kernel.positions.first % kernel.per_thread();
      kernel.positions = {kernel.positions.first - before, kernel.positions.count + before};
      launch(divide_up(kernel.positions.count, kernel.per_thread()), 1, kernel);
    });
  }

  template <class F, class Source, class Sink>
  void map_and_sum(const Pass<F>& pass, const Source& source, const Sink& sink,
                   const Window& groups) const {
    with_lanes(width_for(pass), [&](auto lanes) {
      constexpr bool kIsHot = decltype(lanes)::V::kWidth == 16 && std::is_same_v<F, LsqBackward<T>>;
      reduce<decltype(lanes), kIsHot>(SumWork<F, Source, Sink>{source, sink, pass}, groups);
    });
  }

  void ranges(const Array& x, const Array& least, const Array& most, const Window& groups) const {
    const RangeWork<T> work{x, least, most};
    const bool dense = takes_packets(x, false);
    if constexpr (kHasStrips) {
      if (dense && geometry_.is_across(Across::kGroups)) return reduce<Across>(work, groups);
    }
    with_lanes(width_for(x.is_plain, [=](int) { return dense; }),
               [&](auto lanes) { reduce<decltype(lanes)>(work, groups); });
  }

  void means(const Array& x, const Array& least, const Array& most, const Window& groups) const {
    const MeanWork<T> work{x, least, most, Divider(geometry_.cpu_run()), geometry_.size()};
    if constexpr (kHasStrips) {
      if (takes_packets(x, false) && geometry_.is_along(8) && geometry_.cpu_run() > 1)
        return reduce<Along<8>>(work, groups);
    }
    reduce<Single<T>>(work, groups);
  }

  /// Whether `fit_and_map` takes the pass: it has strips, and one team can take a whole group.
  template <class F>
  bool fuses(const Pass<F>& pass) const {
    const int width = width_for(pass);
    return width > 1 && geometry_.size() > 0 &&
           geometry_.group_size() <=
               std::int64_t{width} * kBlockThreads * Tuning::kMostStripsInThread;
  }

  template <class F>
  void fit_and_map(const Pass<F>& pass, const Fitter& fitter, const FittedArrays& targets) const {
    with_lanes(width_for(pass), [&](auto lanes) {
      using Lanes = decltype(lanes);
      if constexpr (Lanes::V::kWidth > 1) {
        const std::int64_t strips = geometry_.group_size() / Lanes::V::kWidth;
        const int bits = team_bits(strips, Tuning::kLineBytes / Tuning::kThreadBytes);
        const bool writes = targets.scale.data != nullptr || targets.zero_point.data != nullptr;
        const auto run = [&](auto once) {
          launch(geometry_.groups() << bits, 1 << bits,
                 FusedKernel<Lanes, F, decltype(once)::value>{bits, geometry_.groups(), geometry_,
                                                              fitter, writes, targets, pass});
        };
        geometry_.is_flat() && strips == 1 << bits ? run(std::true_type()) : run(std::false_type());
      }
    });
  }

  GrandTotal* staged_totals() const {
    return reinterpret_cast<GrandTotal*>(workspace().for_groups);
  }

  /// Adds a window's staged totals to those of the windows before it. After the last, it delivers
  /// them.
  void add_up(const Window& window, AddTotals last, bool is_last) const {
    auto* const of_blocks = reinterpret_cast<GrandTotal*>(workspace().for_blocks);
    const GrandTotal* totals = staged_totals();
    std::int64_t count = window.count;
    constexpr int kInBlock = Tuning::kWindowGroups / kBlockThreads;
    if (count > kInBlock) {
      merge_parts(totals, count, {0, divide_up(count, kInBlock)}, kInBlock,
                  AddTotals{of_blocks + 1});
      totals = of_blocks + 1;
      count = divide_up(count, kInBlock);
    }
    last.sums = of_blocks;
    last.adds = window.first > 0;
    if (!is_last) last.count = 0;
    merge_parts(totals, count, {0, 1}, static_cast<int>(count), last);
  }

 private:
  static constexpr bool kHasStrips = std::is_same_v<T, float>;

  /// The width of the strips along a group that `takes` accepts, or else 1.
  template <class Takes>
  int width_for(bool has_floats, const Takes& takes) const {
    for (int width = Tuning::kThreadBytes / (has_floats ? 4 : 2); kHasStrips && width >= 8;
         width /= 2) {
      if (geometry_.is_along(width) && takes(width)) return width;
    }
    return 1;
  }

  template <class F>
  int width_for(const Pass<F>& pass) const {
    return width_for(pass.has_floats(), [&](int width) { return pass.takes_strips(width); });
  }

  template <class Use>
  static void with_lanes([[maybe_unused]] int width, const Use& use) {
    if constexpr (kHasStrips) {
      if (width > 1) return width == 16 ? use(Along<16>()) : use(Along<8>());
    }
    use(Single<T>());
  }

  /// For a group of so many strips, and a team of at least `least` threads if it has as many.
  static int team_bits(std::int64_t strips, int least, int most = kBlockThreads) {
    const std::int64_t wanted =
        std::max(std::min<std::int64_t>(strips, least), strips / Tuning::kStripsInThread);
    return bits_for(std::min<std::int64_t>(wanted, most));
  }

  template <class Lanes, bool MayBeOnce = false, class Work>
  void reduce(const Work& work, const Window& groups) const {
    using Kernel = ReduceKernel<Lanes, Work>;
    using Total = typename Work::Total;
    const std::int64_t strips = divide_up(geometry_.group_size(), Kernel::kStep);
    const std::int64_t units = groups.count / Lanes::kGroups;
    const int lead_bits =
        geometry_.is_across() ? bits_for(std::min<std::int64_t>(units, kWarpThreads)) : 0;
    const int in_line =
        Lanes::V::kWidth > 1 ? Tuning::kLineBytes / Tuning::kThreadBytes : kWarpThreads;
    const int bits = team_bits(strips, lead_bits > 0 ? 1 : in_line, kBlockThreads >> lead_bits);
    std::int64_t parts = 1;
    if (strips >> bits > Tuning::kMostStripsInThread) {
      const auto room =
          static_cast<std::int64_t>(Tuning::kPartialBytes / sizeof(Total)) / groups.count;
      const std::int64_t wanted = (strips >> bits) / (Tuning::kMostStripsInThread / 2);
      parts = std::clamp<std::int64_t>(std::min(wanted, room), 1, Tuning::kMostParts);
    }
    auto* const partials = parts > 1 ? reinterpret_cast<Total*>(workspace().partials) : nullptr;
    const std::int64_t rows = divide_up(units, std::int64_t{1} << lead_bits);
    const Teams teams{groups, lead_bits, bits, static_cast<int>(parts), Divider(rows)};
    const auto run = [&](auto once) {
      launch(rows * parts << (lead_bits + bits), bits > 0 ? 1 << (lead_bits + bits) : 1,
             ReduceKernel<Lanes, Work, decltype(once)::value>{teams, partials, geometry_, work});
    };
    strips <= 1 << bits ? run(std::bool_constant<MayBeOnce>()) : run(std::false_type());
    if (parts > 1) merge_parts(partials, groups.count * parts, groups, teams.parts, work);
  }

  template <class Work>
  void merge_parts(const typename Work::Total* partials, std::int64_t count, const Window& groups,
                   int parts, const Work& work) const {
    const int bits = team_bits(parts, 1);
    launch(groups.count << bits, 1 << bits,
           PartsKernel<Work>{partials, count, groups, parts, bits, work});
  }

  const Queue& queue_;
  Geometry geometry_;
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
