// Choosing the kernels of one call, and their room in the workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "fakequant/cuda/kernels.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// It holds the partial totals, the parameters of the groups that have some, and a codebook.
inline constexpr std::size_t kWorkspaceBytes =
    kMostPartials * (sizeof(Sums) + sizeof(float)) + 4096;

template <class Element, class Queue>
class Launcher {
 public:
  using T = ComputeType<Element>;

  Launcher(const char* op, const Queue& queue, const Geometry& geometry, const Operands& operands)
      : op_(op),
        queue_(queue),
        geometry_(geometry),
        operands_(operands),
        room_(queue.workspace().data()),
        room_bytes_(queue.workspace().size()) {}

  LevelMap<T> level_map(const Scheme& scheme, float tensor_scale = 1) {
    LevelMap<T> levels(scheme, tensor_scale);
    if (levels.kind != FormatKind::codebook) return levels;
    TableKernel kernel{{}, take<float>(TableKernel::kSize)};
    std::copy_n(levels.codebook.padded, TableKernel::kSize, kernel.values);
    queue_.for_each(TableKernel::kSize, kernel);
    levels.codebook.padded = kernel.table;
    return levels;
  }

  /// The scales are on the device, so the host cannot rule out an overflow.
  FakeQuantForward<T> forward(const Scheme& scheme, float tensor_scale = 1) {
    const double largest = info(element_type<Element>()).largest_finite;
    return FakeQuantForward<T>(level_map(scheme, tensor_scale).saturate_at(largest));
  }

  template <class F, class Params>
  void map(const F& formula, const Params& params) {
    on_path(formula, [&](auto path, const ThreadMap& threads) {
      using P = decltype(path);
      queue_.for_each(threads.count(),
                      MapKernel<P, F, Params>{threads, {{formula, operands_}, params}});
    });
  }

  template <class F, class Params, class Sink>
  void map_and_sum(const F& formula, const Params& params, const Sink& sink) {
    on_path(formula, [&](auto path, const ThreadMap& threads) {
      using P = decltype(path);
      this->template reduce<P>(threads, MapSource<P, F, Params>{{formula, operands_}, params},
                               sink);
    });
  }

  template <class Sink>
  void measure(const Sink& sink) {
    on_access(true, [&](auto path, const ThreadMap& threads) {
      using P = decltype(path);
      this->template reduce<P>(threads, MeasureSource<P>{operands_.inputs[0]}, sink);
    });
  }

  /// Small groups take one kernel. Large ones take two, and their parameters go through memory.
  template <class F>
  void fit_and_map(const F& formula, WriteFit fitter, DeviceParams params) {
    on_path(formula, [&](auto path, const ThreadMap& threads) {
      using P = decltype(path);
      const MapPass<P, F> pass{formula, operands_};
      if (threads.parts() == 1) {
        return queue_.reduce(threads.count(), threads.team(),
                             FusedKernel<P, F>{threads, pass, fitter});
      }
      if (fitter.scale == nullptr) fitter.scale = take<float>(threads.groups());
      if (fitter.zero_point.data == nullptr)
        fitter.zero_point = {take<float>(threads.groups()), false};
      params.scale = fitter.scale;
      params.zero_point = fitter.zero_point;
      this->template reduce<P>(threads, MeasureSource<P>{operands_.inputs[0]}, fitter);
      queue_.for_each(threads.count(), MapKernel<P, F, DeviceParams>{threads, {pass, params}});
    });
  }

 private:
  using Along = Path<Element, Access::along>;

  bool takes_packets() const {
    return operands_.are_aligned() && geometry_.divides_into(Along::kWidth);
  }

  /// The usual schemes have kernels with no branch on the scheme.
  template <class F, class Use>
  void on_path(const F& formula, Use use) {
    if constexpr (std::is_same_v<T, float>) {
      LevelMap<T> unbounded = formula.levels;
      unbounded.saturates = false;
      const int key = formula.is_common() && takes_packets() ? unbounded.plain_variant() : -1;
      if (geometry_.is_across()) {
        if (key == PlainInteger<>::kKey)
          return on<Path<Element, Access::across, PlainInteger<>>>(use);
      } else if (key == PlainInteger<>::kKey) {
        return on<Path<Element, Access::along, PlainInteger<>>>(use);
      } else if (key == PlainOffset::kKey) {
        return on<Path<Element, Access::along, PlainOffset>>(use);
      } else if constexpr (F::kInputs == 1) {
        if (key == PlainFloat::kKey) return on<Path<Element, Access::along, PlainFloat>>(use);
      }
    }
    on_access(formula.is_common(), use);
  }

  template <class Use>
  void on_access(bool common, Use use) {
    if (!common || !takes_packets()) {
      on<Path<Element, Access::single>>(use);
    } else if (geometry_.is_across()) {
      on<Path<Element, Access::across>>(use);
    } else {
      on<Along>(use);
    }
  }

  template <class P, class Use>
  void on(Use use) {
    const ThreadMap threads(geometry_, P::kWidth, P::kBurst);
    if (divide_up(threads.count(), kBlockThreads) > INT32_MAX) {
      fail(op_, {"the tensor has too many groups for one launch: ", threads.groups()});
    }
    if (threads.count() > 0) use(P(), threads);
  }

  template <class P, class Source, class Sink>
  void reduce(const ThreadMap& threads, const Source& source, const Sink& sink) {
    using Total = typename Source::Total;
    const int parts = threads.parts();
    Total* partials = parts > 1 ? take<Total>(threads.groups() * parts) : nullptr;
    queue_.reduce(threads.count(), threads.team(),
                  ReduceKernel<P, Source, Sink>{threads, source, sink, partials});
    if (parts == 1) return;
    int team = 1;
    while (team < kBlockThreads && 4 * team < parts) team *= 2;
    queue_.reduce(
        threads.groups() * team, team,
        PartsKernel<Total, Sink>{partials, static_cast<int>(threads.groups()), parts, team, sink});
  }

  template <class U>
  U* take(std::int64_t count) {
    const std::size_t bytes = static_cast<std::size_t>(count) * sizeof(U);
    if (std::align(kPacketBytes, bytes, room_, room_bytes_) == nullptr) {
      fail(op_, {"needs a workspace of up to ", kWorkspaceBytes,
                 " bytes (cuda::workspace_bytes), got ", queue_.workspace().size()});
    }
    auto* taken = static_cast<U*>(room_);
    room_ = taken + count;
    room_bytes_ -= bytes;
    return taken;
  }

  const char* op_;
  const Queue& queue_;
  Geometry geometry_;
  Operands operands_;
  void* room_;
  std::size_t room_bytes_;
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
