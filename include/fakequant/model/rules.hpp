// Rules that choose each layer's scheme and method by its name.
#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "fakequant/core/error_subject.hpp"
#include "fakequant/model/glob.hpp"
#include "fakequant/model/quantizer_core.hpp"

namespace fakequant {

/// What it leaves out stays as the layer has it. The method "float" leaves a layer unquantized.
struct QuantizerRule {
  std::string match;  ///< a pattern of names, with *, ? and [sets]
  std::optional<Scheme> scheme = {};
  std::string method = {};
  std::string start = {};
};

namespace detail::FAKEQUANT_ABI {

inline std::string rule_name(const QuantizerRule& rule) {
  return join({"the rule '", printable(rule.match), "'"});
}

inline bool have_same_result(const QuantizerRule& a, const QuantizerRule& b) {
  return a.scheme == b.scheme && a.method == b.method && a.start == b.start;
}

/// What can be told without a model. Each message starts with `source`.
template <class = void>
void check_rules(const std::vector<QuantizerRule>& rules, const std::string& source = {}) {
  std::set<std::string> patterns;
  for (const QuantizerRule& rule : rules) {
    const std::string name = source + rule_name(rule);
    if (!patterns.insert(rule.match).second) fail(name.c_str(), {"its pattern is there twice"});
    const std::string subject = name + ": ";
    const ErrorSubject about(subject.c_str());
    if (rule.scheme) check_scheme("QuantizerRule", *rule.scheme);
    make_quantizer(trial_scheme(), rule.method.empty() ? "lsq" : rule.method, rule.start);
  }
}

/// The quantizer that a rule makes of a layer's present one, with the same switches.
template <class = void>
QuantizerCore follow_rule(const QuantizerRule& rule, const QuantizerCore& present) {
  constexpr const char* kOp = "QuantizerSet";
  QuantizerRecipe recipe = present.recipe;
  if (rule.scheme) recipe.scheme = rule.scheme;
  if (rule.scheme && present.held->is_float()) recipe.method = "dynamic";
  if (!rule.method.empty()) recipe.method = rule.method;
  if (recipe.method.empty())
    fail(kOp, {"the quantizer was not made from a method's name, so the rule must give a method"});
  const Scheme scheme = recipe.scheme.value_or(Scheme());
  const std::unique_ptr<HeldQuantizer> trial = make_method_op(scheme, recipe.method);
  if (!recipe.scheme && !trial->is_float())
    fail(kOp, {"the layer has no scheme, so the rule must give one"});
  if (!rule.start.empty() || !trial->learns()) recipe.start = rule.start;
  QuantizerCore core{make_quantizer(scheme, recipe.method, recipe.start), recipe};
  core.held->set_training(present.held->is_training());
  core.held->set_quantizing(present.held->is_quantizing());
  return core;
}

}  // namespace detail::FAKEQUANT_ABI
}  // namespace fakequant
