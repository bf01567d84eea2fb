// Reading a model's rules from a JSON file. Needs nlohmann_json.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "fakequant/io/safetensors_header.hpp"
#include "fakequant/model/rules.hpp"
#include "fakequant/scheme/parse.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

inline constexpr std::int64_t kMaxRulesBytes = 1 << 20;

/// Builds the rules as the parser goes. A tree would hide a key that is there twice.
class RulesReader : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit RulesReader(const InputFile& file) : file_(file) {}

  std::vector<QuantizerRule> rules;

  bool start_object(std::size_t /*size*/) override {
    if (depth_ == kInList) rules.emplace_back();
    if (depth_ != kOutside && depth_ != kInList) refuse("an object");
    keys_.clear();
    ++depth_;
    return true;
  }

  bool key(std::string& name) override {
    const bool known = depth_ == kInFile ? name == "rules"
                                         : name == "match" || name == "scheme" ||
                                               name == "method" || name == "start";
    if (!known) {
      file_.refuse({where(), " has the unknown key ", quoted_name(name), "; it takes ",
                    depth_ == kInFile ? "rules" : "match, scheme, method and start"});
    }
    if (!keys_.insert(name).second) file_.refuse({where(), " has ", quoted_name(name), " twice"});
    key_ = name;
    return true;
  }

  bool end_object() override {
    const char* needed = depth_ == kInFile ? "rules" : "match";
    if (keys_.count(needed) == 0) file_.refuse({where(), " has no \"", needed, "\""});
    --depth_;
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (depth_ != kInFile) refuse("a list");
    ++depth_;
    return true;
  }

  bool end_array() override {
    keys_ = {"rules"};
    --depth_;
    return true;
  }

  bool string(std::string& text) override {
    if (depth_ != kInRule) refuse("text");
    if (text.empty()) refuse("empty text");
    if (key_ == "match") rules.back().match = text;
    if (key_ == "method") rules.back().method = text;
    if (key_ == "start") rules.back().start = text;
    const std::string subject = join({file_.name(), ": ", where(), ": "});
    const ErrorSubject about(subject.c_str());
    if (key_ == "scheme") rules.back().scheme = parse_scheme(text);
    return true;
  }

  bool null() override { refuse("null"); }
  bool boolean(bool /*value*/) override { refuse("true or false"); }
  bool number_integer(std::int64_t /*value*/) override { refuse("a number"); }
  bool number_unsigned(std::uint64_t /*value*/) override { refuse("a number"); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { refuse("a number"); }
  bool binary(binary_t& /*value*/) override { refuse("bytes"); }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string cause = error.what();
    file_.refuse({"this is not JSON in UTF-8: ", shown(cause.substr(cause.find("] ") + 2), 300)});
  }

 private:
  enum Depth { kOutside, kInFile, kInList, kInRule };

  std::string where() const {
    return depth_ == kInRule ? join({"rule ", rules.size()}) : "the file";
  }

  [[noreturn]] void refuse(const char* found) const {
    if (depth_ == kOutside)
      file_.refuse({"the file must be an object with \"rules\", got ", found});
    if (depth_ == kInFile) file_.refuse({"\"rules\" must be a list, got ", found});
    if (depth_ == kInList)
      file_.refuse({"rule ", rules.size() + 1, " must be an object, got ", found});
    file_.refuse({"\"", key_, "\" of ", where(), " must be text, got ", found});
  }

  const InputFile& file_;
  int depth_ = kOutside;
  std::set<std::string> keys_;  // of the object that is open
  std::string key_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI

namespace fakequant::io {

/// Reads {"rules": [{"match": ..., "scheme": ..., "method": ..., "start": ...}]}, of up to 1 MiB.
FAKEQUANT_LAZY std::vector<QuantizerRule> load_rules(const std::filesystem::path& path) {
  detail::InputFile file(path);
  if (file.size() > detail::kMaxRulesBytes) file.refuse({"the file is over the limit of 1 MiB"});
  const std::string text = file.text(0, file.size());
  // The parser takes a NUL for the end of its input.
  if (text.find('\0') != std::string::npos)
    file.refuse({"this is not JSON in UTF-8: it holds NUL bytes, as UTF-16 does"});
  detail::RulesReader reader(file);
  nlohmann::json::sax_parse(text, &reader);
  detail::check_rules(reader.rules, detail::join({file.name(), ": "}));
  return reader.rules;
}

}  // namespace fakequant::io
