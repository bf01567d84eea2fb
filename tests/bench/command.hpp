// Running the rounding comparison through its command line.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "io/scratch.hpp"
#include "rounding/tool.hpp"
#include "support/catch.hpp"

namespace fakequant::test::command {

using nlohmann::json;
using Arguments = std::vector<std::string>;

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

inline Outcome run(const Arguments& arguments, rounding::OpenArchive open_archive = nullptr) {
  std::vector<const char*> argv{"fakequant_bench_rounding", "--no-speed"};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  std::ostringstream out;
  std::ostringstream err;
  const int status =
      rounding::run_tool(static_cast<int>(argv.size()), argv.data(),
                         {out, err, rounding::ProgressStyle::lines, nullptr, open_archive});
  return {status, out.str(), err.str()};
}

inline json report(Arguments arguments) {
  arguments.insert(arguments.end(), {"--json", "-"});
  const Outcome outcome = run(arguments);
  INFO(outcome.err);
  REQUIRE(outcome.status == 0);
  return json::parse(outcome.out);
}

inline json schemes(const Arguments& arguments) { return report(arguments)["total"]["schemes"]; }

inline double number(const json& row, const char* key) { return row.at(key).get<double>(); }

inline std::string save_one(const Scratch& scratch, const std::vector<float>& values,
                            const rounding::Extents& shape, const std::string& name = "w") {
  fakequant::io::SafetensorsWriter writer;
  writer.add(name, values, shape);
  writer.save(scratch.path("w.safetensors"));
  return scratch.path("w.safetensors");
}

inline void check_fails(const Arguments& arguments, int status, const std::string& cause) {
  const Outcome outcome = run(arguments);
  CHECK(outcome.status == status);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.err, ContainsSubstring(cause) && !ContainsSubstring("measuring"));
}

inline std::vector<float> normal_values(std::int64_t count, std::uint64_t seed = 1) {
  return rounding::distribution("normal", {count}, seed).load();
}

inline Arguments tensor_names(const json& all) {
  Arguments names;
  for (const json& tensor : all.at("tensors")) names.push_back(tensor.at("name"));
  return names;
}

}  // namespace fakequant::test::command
