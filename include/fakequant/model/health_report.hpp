// The layers and channels of a model that lose the most.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "fakequant/core/error_subject.hpp"
#include "fakequant/ops/health.hpp"

namespace fakequant {

/// Both lists start with the worst: any that met NaNs or infinities, and then by rising SQNR.
struct HealthReport {
  struct Layer {
    std::string name;
    Scheme scheme;
    Health health;
    std::vector<Health> channels;  ///< each group's, if it has several that stayed the same
  };

  struct Channel {
    std::string layer;
    std::int64_t index = 0;
    Health health;
  };

  std::vector<Layer> layers;
  std::vector<Channel> channels;
};

namespace detail::FAKEQUANT_ABI {

/// Equals keep their order.
template <class Entry>
void sort_worst_first(std::vector<Entry>& entries) {
  std::stable_sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    if ((a.health.non_finite > 0) != (b.health.non_finite > 0)) return a.health.non_finite > 0;
    return (One<double>(a.health.sqnr_db) < One<double>(b.health.sqnr_db)).set;
  });
}

template <class = void>
HealthReport ranked_report(std::vector<HealthReport::Layer> layers, std::size_t most_channels) {
  HealthReport report{std::move(layers), {}};
  sort_worst_first(report.layers);
  const auto keep_the_worst = [&] {
    sort_worst_first(report.channels);
    report.channels.resize(std::min(report.channels.size(), most_channels));
  };
  for (const HealthReport::Layer& layer : report.layers) {
    std::int64_t index = 0;
    for (const Health& each : layer.channels)
      report.channels.push_back({layer.name, index++, each});
    if (report.channels.size() / 2 > most_channels) keep_the_worst();
  }
  keep_the_worst();
  return report;
}

/// `value * factor` with two decimals, whatever the locale.
template <class = void>
std::string in_hundredths(double value, double factor) {
  using V = One<double>;
  const StandardFloats floats;
  if (!is_finite(value)) return join({value});
  const V size = min(magnitude(V(value)) * V(factor * 100), V(1e18));
  const auto whole = static_cast<std::int64_t>(round_half_even(size).value);
  return join({value < 0 && whole > 0 ? "-" : "", whole / 100, ".", whole / 10 % 10, whole % 10});
}

/// The name comes last, so that the columns line up whatever it holds.
template <class = void>
void append_row(std::string& text, const std::vector<std::string>& cells, const std::string& name) {
  constexpr std::size_t kWidth = 10;
  for (const std::string& cell : cells)
    text.append(kWidth - std::min(cell.size(), kWidth), ' ').append(cell).append(" ");
  append(text, {" ", printable(name), "\n"});
}

template <class = void>
std::vector<std::string> cells_of(const Health& health) {
  return {in_hundredths(health.sqnr_db, 1),
          in_hundredths(health.clipped_low_share, 100),
          in_hundredths(health.clipped_high_share, 100),
          in_hundredths(health.flushed_share, 100),
          join({health.levels_used}),
          join({health.non_finite})};
}

}  // namespace detail::FAKEQUANT_ABI

/// A table of the layers, and one of the channels.
FAKEQUANT_LAZY std::string to_string(const HealthReport& report) {
  const std::vector<std::string> heads{"SQNR dB",   "low %",  "high %",
                                       "flushed %", "levels", "NaN, inf"};
  std::string text;
  detail::append_row(text, heads, "layer");
  for (const HealthReport::Layer& layer : report.layers)
    detail::append_row(text, detail::cells_of(layer.health), layer.name);
  if (report.channels.empty()) return text;
  detail::append_row(text += "\n", heads, "channel");
  for (const HealthReport::Channel& channel : report.channels) {
    detail::append_row(text, detail::cells_of(channel.health),
                       channel.layer + detail::join({"[", channel.index, "]"}));
  }
  return text;
}

}  // namespace fakequant
