// Which elements each GPU thread visits.
//
// A thread loads a packet at a time: 16 bytes of neighbours in memory, or one element. A packet
// lies along one group; or across several, where the innermost axis is the channel. The group or
// groups of a packet are a unit, and all the packets of a unit are its members. If S threads share
// a unit, thread s takes members s, s + S, s + 2S and so on, which are called its slice.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/core/granularity.hpp"

namespace fakequant::detail::gpu {
namespace FAKEQUANT_ABI {}
using namespace FAKEQUANT_ABI;

inline constexpr int kBlockThreads = 256;

/// The most partial results that one kernel leaves in the workspace.
inline constexpr std::int64_t kMostPartials = 1 << 19;

/// Divides by a multiplication while both numbers are below 2^31 (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::int64_t value) : value_(value) {
    if (value >> 31 != 0) return;
    while (std::int64_t{1} << shift_ < value) ++shift_;
    magic_ = static_cast<std::uint32_t>((((std::int64_t{1} << shift_) - value) << 32) / value + 1);
  }

  FAKEQUANT_FORMULA std::int64_t value() const { return value_; }

  FAKEQUANT_FORMULA std::int64_t quotient(std::int64_t number) const {
    if (rarely((number | value_) >> 31 != 0)) return number / value_;
    const auto low = static_cast<std::uint32_t>(number);
    return (static_cast<std::uint32_t>(std::uint64_t{low} * magic_ >> 32) + low) >> shift_;
  }

  /// Returns the remainder, and leaves the quotient in `number`.
  FAKEQUANT_FORMULA std::int64_t take_digit(std::int64_t& number) const {
    const std::int64_t whole = number;
    number = quotient(whole);
    return whole - number * value_;
  }

 private:
  std::int64_t value_ = 1;
  std::uint32_t magic_ = 1;
  int shift_ = 0;
};

/// The position of an element, or the distance between two.
struct Spot {
  std::int64_t position;  // in memory
  std::int64_t index;     // row-major in the whole tensor, for the noise

  FAKEQUANT_FORMULA Spot moved(const Spot& step, std::int64_t count) const {
    return {position + step.position * count, index + step.index * count};
  }
};

/// The axes of a dense tensor, innermost first, merged wherever groups and noise allow it.
struct Geometry {
  struct Axis {
    std::int64_t extent;
    std::int64_t block;
    Spot step;
    std::int64_t group_step;

    std::int64_t groups() const { return divide_up(extent, block); }
  };

  Axis axes[max_rank] = {{1, 1, {1, 0}, 0}};
  int rank = 0;
  std::int64_t groups;
  bool empty;
  std::int64_t first_index;

  /// `order` has the outermost axis first. With no noise, `index_strides` are all zero.
  Geometry(const Shape& shape, const Shape& block, const Shape& order, const Shape& index_strides,
           std::int64_t origin)
      : groups(count_blocks(shape, block).elements()),
        empty(shape.elements() == 0),
        first_index(origin) {
    const Shape group_strides = row_major_strides(count_blocks(shape, block));
    std::int64_t stride = 1;
    for (int i = order.rank() - 1; i >= 0 && !empty; --i) {
      const int axis = static_cast<int>(order[i]);
      append({shape[axis],
              std::min(block[axis], shape[axis]),
              {stride, index_strides[axis]},
              group_strides[axis]});
      stride *= shape[axis];
    }
    rank = std::max(rank, 1);
  }

  bool is_across() const { return axes[0].block == 1; }

  bool divides_into(int width) const {
    return axes[0].extent % width == 0 && (is_across() || axes[0].block % width == 0);
  }

 private:
  void append(const Axis& outer) {
    Axis& inner = axes[std::max(rank - 1, 0)];
    const bool adjoins = rank > 0 && outer.step.index == inner.step.index * inner.extent;
    if (adjoins && inner.groups() == 1) {
      inner = {inner.extent * outer.extent, inner.extent * outer.block, inner.step,
               outer.group_step};
    } else if (adjoins && outer.block == 1 && inner.extent % inner.block == 0 &&
               outer.group_step == inner.group_step * inner.groups()) {
      inner.extent *= outer.extent;
    } else {
      axes[rank++] = outer;
    }
  }
};

/// A thread's share of the work.
struct Place {
  bool active;
  int slice;
  unsigned short_axes;  // a bit for each axis along which the unit is the short last block
  std::int64_t group;   // of a packet's first lane
  Spot corner;
};

class ThreadMap {
 public:
  /// Packets have `width` elements, and a thread loads `burst` of them before it uses any.
  ThreadMap(const Geometry& geometry, int width, int burst)
      : across_(geometry.is_across()),
        groups_(geometry.groups),
        first_index_(geometry.first_index),
        lane_index_(geometry.axes[0].step.index),
        lane_group_(geometry.axes[0].group_step) {
    for (int i = 0; i < geometry.rank; ++i) add_axis(geometry.axes[i], i == 0 ? width : 1, 1U << i);
    if (geometry.empty) {
      members_ = 0;
      units_ = groups_;
      unit_digits_[unit_rank_++] = {Divisor(std::max<std::int64_t>(groups_, 1)), {0, 0}, 1, 0};
    } else if (across_) {
      slice_across();
    } else {
      slice_along(width, burst);
    }
    split_ = Divisor(across_ ? std::max<std::int64_t>(units_, 1) : slices());
  }

  std::int64_t groups() const { return groups_; }
  FAKEQUANT_FORMULA std::int64_t count() const { return units_ * slices(); }
  FAKEQUANT_FORMULA std::int64_t members() const { return members_; }
  FAKEQUANT_FORMULA int slices() const { return team_ * parts_; }

  /// A unit's threads form `parts` teams, each of which merges its totals into one partial result.
  /// A team is `team` neighbouring threads of one block, and that number is a power of two.
  FAKEQUANT_FORMULA int team() const { return team_; }
  FAKEQUANT_FORMULA int parts() const { return parts_; }

  FAKEQUANT_FORMULA std::int64_t group_of(const Place& place, int lane) const {
    return place.group + lane * lane_group_;
  }
  FAKEQUANT_FORMULA std::int64_t index_of(const Spot& packet, int lane) const {
    return packet.index + lane * lane_index_;
  }

  /// Neighbouring threads get neighbouring packets.
  FAKEQUANT_FORMULA Place place(std::int64_t thread) const {
    std::int64_t high = thread;
    const std::int64_t low = split_.take_digit(high);
    std::int64_t unit = across_ ? low : high;
    Place place{thread < count(), static_cast<int>(across_ ? high : low), 0, 0, {0, first_index_}};
    FAKEQUANT_ROLLED
    for (int i = 0; i < unit_rank_; ++i) {
      const UnitDigit& axis = unit_digits_[i];
      const std::int64_t digit = i + 1 < unit_rank_ ? axis.count.take_digit(unit) : unit;
      place.corner = place.corner.moved(axis.step, digit);
      place.group += digit * axis.group_step;
      if (digit + 1 == axis.count.value()) place.short_axes |= axis.short_bit;
    }
    return place;
  }

  /// Finds the spot of one of the unit's members. It returns false if there is no such member.
  FAKEQUANT_FORMULA bool find(const Place& place, std::int64_t member, Spot& spot) const {
    bool exists = member < members_;
    spot = place.corner;
    FAKEQUANT_ROLLED
    for (int i = 0; i + 1 < member_rank_; ++i) {
      const std::int64_t digit = member_digits_[i].count.take_digit(member);
      exists = member_digits_[i].advance(place, digit, spot) && exists;
    }
    return outer_member_.advance(place, member, spot) && exists;
  }

 private:
  struct UnitDigit {
    Divisor count;
    Spot step;
    std::int64_t group_step;
    unsigned short_bit;
  };

  struct MemberDigit {
    Divisor count;
    Spot step;
    std::int64_t short_count;
    unsigned short_bit;

    FAKEQUANT_FORMULA bool advance(const Place& place, std::int64_t digit, Spot& spot) const {
      spot = spot.moved(step, digit);
      return (place.short_axes & short_bit) == 0 || digit < short_count;
    }
  };

  void add_axis(const Geometry::Axis& axis, int width, unsigned bit) {
    const int packed_groups = axis.block == 1 ? width : 1;
    const int packed_members = axis.block == 1 ? 1 : width;
    const std::int64_t rest = axis.extent % axis.block;
    const unsigned short_bit = rest != 0 ? bit : 0;
    const Spot start{0, 0};
    if (const std::int64_t count = axis.groups() / packed_groups; count > 1) {
      unit_digits_[unit_rank_++] = {Divisor(count),
                                    start.moved(axis.step, axis.block * packed_groups),
                                    axis.group_step * packed_groups, short_bit};
      units_ *= count;
    }
    if (const std::int64_t count = axis.block / packed_members; count > 1) {
      outer_member_ = {Divisor(count), start.moved(axis.step, packed_members),
                       rest / packed_members, short_bit};
      member_digits_[member_rank_++] = outer_member_;
      members_ *= count;
    }
  }

  /// Makes a team wide enough to read a 32-byte sector. A unit that fits in cache gets one team.
  void slice_along(int width, int burst) {
    constexpr std::int64_t kEnoughBlocks = 4096;
    const int least_team = width > 1 ? 2 : 8;
    while (team_ < least_team && team_ < members_) team_ *= 2;
    while (team_ < kBlockThreads && 2 * team_ * burst <= members_) team_ *= 2;
    if (members_ <= 16 * kBlockThreads) return;
    parts_ = at_least_one(std::min(members_ / (burst * kBlockThreads), kEnoughBlocks / units_));
  }

  /// Each thread leaves a partial result for each lane, so it has to visit many members.
  void slice_across() {
    constexpr std::int64_t kMostParts = 16384;
    if (members_ <= 128) return;
    parts_ = at_least_one(std::min({members_ / 16, kMostPartials / groups_, kMostParts}));
  }

  static int at_least_one(std::int64_t count) { return std::max(static_cast<int>(count), 1); }

  bool across_;
  std::int64_t groups_;
  std::int64_t first_index_;
  std::int64_t lane_index_;
  std::int64_t lane_group_;
  std::int64_t units_ = 1;
  std::int64_t members_ = 1;
  int team_ = 1;
  int parts_ = 1;
  int unit_rank_ = 0;
  int member_rank_ = 0;
  Divisor split_;
  UnitDigit unit_digits_[max_rank] = {};
  MemberDigit member_digits_[max_rank] = {};
  MemberDigit outer_member_ = {};  // the last of them, which needs no division
};

}  // namespace fakequant::detail::gpu
