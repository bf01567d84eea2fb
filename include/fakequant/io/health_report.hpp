// A HealthReport as JSON. Needs nlohmann_json.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "fakequant/model/health_report.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// JSON has no number for an infinity, so one is written as text that most languages can convert.
inline nlohmann::ordered_json with_health(nlohmann::ordered_json entry, const Health& health) {
  entry["sqnr_db"] = health.sqnr_db;
  if (!is_finite(health.sqnr_db))
    entry["sqnr_db"] =
        bits_of(health.sqnr_db) < FloatLayout<double>::kSign ? "Infinity" : "-Infinity";
  entry["clipped_low_share"] = health.clipped_low_share;
  entry["clipped_high_share"] = health.clipped_high_share;
  entry["flushed_share"] = health.flushed_share;
  entry["levels_used"] = health.levels_used;
  entry["non_finite"] = health.non_finite;
  return entry;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI

namespace fakequant::io {

/// An object with the lists "layers" and "channels". Bytes of a name that are not UTF-8 become
/// U+FFFD.
FAKEQUANT_LAZY std::string to_json(const HealthReport& report) {
  using Json = nlohmann::ordered_json;
  Json root{{"layers", Json::array()}, {"channels", Json::array()}};
  for (const HealthReport::Layer& layer : report.layers) {
    root["layers"].push_back(detail::with_health(
        {{"name", layer.name}, {"scheme", fakequant::to_string(layer.scheme)}}, layer.health));
  }
  for (const HealthReport::Channel& channel : report.channels) {
    root["channels"].push_back(
        detail::with_health({{"layer", channel.layer}, {"index", channel.index}}, channel.health));
  }
  return root.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace fakequant::io
