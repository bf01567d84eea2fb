// A model's files: its rules, its report and its checkpoint. The Python package's tests read the
// same rules.json and rules_cases.json.
#include <fakequant/model.hpp>

#include <fakequant/io/checkpoint.hpp>
#include <fakequant/io/health_report.hpp>
#include <fakequant/io/rules.hpp>

#include "io/scratch.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

constexpr const char* kRulesFile = FAKEQUANT_TEST_DIR "/io/data/rules.json";

nlohmann::json rules_cases(const char* list) {
  return nlohmann::json::parse(file_bytes(FAKEQUANT_TEST_DIR "/io/data/rules_cases.json"))[list];
}

TEST_CASE("a file of rules gives each layer its quantizer, and a checkpoint restores them") {
  QuantizerSet set;
  QuantizerSet expected;
  for (const auto& layer : rules_cases("layers")) {
    const std::vector<std::string> words = layer;
    set.add(words[0], {parse_scheme("int8"), "dynamic"});
    expected.add(words[0], {parse_scheme(words[1]), words[2], words[3]});
  }
  const Scratch scratch;
  set.apply(io::load_rules(scratch.write("bom.json", "\xEF\xBB\xBF" + file_bytes(kRulesFile))));
  QuantizerSet resumed = set;
  const NdArray<float> w({4, 32}, Dice(1).normals(128));
  for (const std::string& name : set.names())
    CHECK(values_of(set[name].forward(w)) == values_of(expected[name].forward(w)));
  io::save_checkpoint(scratch.path("set"), set.state());
  resumed.load_state(io::load_checkpoint(scratch.path("set")));
  CHECK(resumed.state() == expected.state());
}

TEST_CASE("patterns match as Python's fnmatchcase has them") {
  for (const auto& each : rules_cases("patterns")) {
    INFO(each.dump());
    CHECK(detail::glob_matches(each[0].get<std::string>(), each[1].get<std::string>()) ==
          each[2].get<bool>());
  }
}

TEST_CASE("a bad file of rules is refused with its name and the cause") {
  const Scratch scratch;
  const auto load = [&](const std::string& text) {
    return io::load_rules(scratch.write("rules.json", text));
  };
  for (const auto& each : rules_cases("refused")) {
    const std::vector<std::string> words = each;
    INFO(words[0]);
    CHECK_REFUSED(words[1].c_str(), load(words[0]));
    CHECK_REFUSED("rules.json: ", load(words[0]));
  }
  std::string padded = R"({"rules": [{"match": "*"}]})";
  CHECK_REFUSED("NUL bytes", load(padded + '\0' + "x"));
  CHECK_REFUSED("not JSON in UTF-8", load("{\"rules\": [{\"match\": \"\xE9\"}]}"));
  padded.resize(1 << 20, ' ');
  CHECK(load(padded).size() == 1);
  CHECK_REFUSED("over the limit of 1 MiB", load(padded + " "));
  CHECK_REFUSED("cannot open", io::load_rules(scratch.path("missing.json")));
}

TEST_CASE("a report's JSON keeps names as text, and infinities too") {
  const Scheme scheme = symmetric(qint4);
  const HealthReport report{
      {{"007", scheme, {12.5, 0.25, 0.5, 0.125, 3, 4}, {}}, {"\"\n\xFF", scheme, {kInf}, {}}},
      {{"true", 2, {-kInf}}}};
  const auto json = nlohmann::json::parse(io::to_json(report));
  CHECK(json["layers"][0] == nlohmann::json{{"name", "007"},
                                            {"scheme", to_string(scheme)},
                                            {"sqnr_db", 12.5},
                                            {"clipped_low_share", 0.25},
                                            {"clipped_high_share", 0.5},
                                            {"flushed_share", 0.125},
                                            {"levels_used", 3},
                                            {"non_finite", 4}});
  CHECK(json["layers"][1]["name"] == "\"\n\xEF\xBF\xBD");
  CHECK(json["layers"][1]["sqnr_db"] == "Infinity");
  CHECK(json["channels"][0]["layer"] == "true");
  CHECK(json["channels"][0]["index"] == 2);
  CHECK(json["channels"][0]["sqnr_db"] == "-Infinity");
}

}  // namespace
}  // namespace fakequant::test
