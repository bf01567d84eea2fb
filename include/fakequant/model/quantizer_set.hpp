// The quantizers of a model, by name.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fakequant/model/any_quantizer.hpp"
#include "fakequant/model/health_report.hpp"
#include "fakequant/model/rules.hpp"

namespace fakequant {

/// A reference to one of its quantizers lasts until the set is assigned to or destroyed. The errors
/// of a quantizer start with its name.
class QuantizerSet {
 public:
  QuantizerSet() = default;

  /// Each quantizer's stochastic rounding gets this seed, and a stream that follows from its name.
  explicit QuantizerSet(std::uint64_t seed) : seed_(seed) {}

  FAKEQUANT_TAGGED QuantizerSet(const QuantizerSet& other)
      : seed_(other.seed_), committing_(other.committing_), measuring_(other.measuring_) {
    std::map<const Core*, std::shared_ptr<Core>> copies;
    for (const AnyQuantizer* each : other.order_) {
      std::shared_ptr<Core>& core = copies[each->core_.get()];
      if (!core) core = std::make_shared<Core>(each->core().copy(false));
      insert(each->place_->name, core, each->place_->index).place_->meter.record =
          each->place_->meter.snapshot();
    }
  }
  QuantizerSet(QuantizerSet&&) = default;
  FAKEQUANT_TAGGED QuantizerSet& operator=(const QuantizerSet& other) {
    return *this = QuantizerSet(other);
  }
  QuantizerSet& operator=(QuantizerSet&&) = default;

  /// The quantizer keeps its switches, and gets the set's noise.
  FAKEQUANT_LAZY AnyQuantizer& add(const std::string& name, AnyQuantizer quantizer) {
    quantizer.set_noise({seed_, stream_of(name)});
    quantizer.core().committing = committing_;
    return insert(name, quantizer.core_, 0);
  }

  /// Adds a name for the quantizer of an earlier one. Within a step they all quantize with the same
  /// parameters, and an observer takes the range of all their tensors as one step's.
  FAKEQUANT_LAZY AnyQuantizer& share(const std::string& name, std::string_view earlier) {
    const std::shared_ptr<Core> core = (*this)[earlier].core_;
    core->has_run.reserve(core->has_run.size() + 1);
    AnyQuantizer& added = insert(name, core, core->has_run.size());
    core->has_run.push_back(0);
    return added;
  }

  FAKEQUANT_LAZY AnyQuantizer& operator[](std::string_view name) { return find(name); }
  FAKEQUANT_LAZY const AnyQuantizer& operator[](std::string_view name) const { return find(name); }
  bool contains(std::string_view name) const { return by_name_.find(name) != by_name_.end(); }

  /// In the order in which they were added.
  FAKEQUANT_LAZY std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (const AnyQuantizer* each : order_) all.push_back(each->place_->name);
    return all;
  }

  /// Makes each quantizer anew by the first rule that matches one of its names. A rule that matches
  /// no name, or that earlier ones hide, is refused. It changes nothing if it fails.
  FAKEQUANT_LAZY void apply(const std::vector<QuantizerRule>& rules) {
    detail::check_rules(rules);
    std::map<const Core*, const QuantizerRule*> chosen;
    for (const QuantizerRule& rule : rules) {
      bool counts = rule.match == "*";  // a catch-all may find nothing left
      const QuantizerRule* first = nullptr;
      for (const AnyQuantizer* each : matching(rule.match, "the rule")) {
        first = chosen.emplace(each->core_.get(), &rule).first->second;
        counts = counts || detail::have_same_result(*first, rule);
      }
      if (counts) continue;
      detail::fail(kName, {detail::rule_name(rule), " never counts, since earlier ones such as '",
                           detail::printable(first->match), "' match all that it does"});
    }
    change_all(
        [&](const AnyQuantizer& each) -> std::optional<Core> {
          const auto found = chosen.find(each.core_.get());
          if (found == chosen.end()) return std::nullopt;
          const std::string subject = detail::join({detail::printable(each.place_->name), ", by ",
                                                    detail::rule_name(*found->second), ": "});
          const detail::ErrorSubject about(subject.c_str());
          return detail::follow_rule(*found->second, each.core());
        },
        [](Core& core, Core&& changed) { core.replace(std::move(changed)); });
  }

  FAKEQUANT_LAZY void train() {
    for_each([](AnyQuantizer& each) { each.train(); });
  }
  FAKEQUANT_LAZY void eval() {
    for_each([](AnyQuantizer& each) { each.eval(); });
  }
  FAKEQUANT_LAZY void set_quantizing(bool on) {
    for_each([=](AnyQuantizer& each) { each.set_quantizing(on); });
  }
  FAKEQUANT_LAZY void set_observing(bool on) {
    for_each([=](AnyQuantizer& each) { each.set_observing(on); });
  }
  FAKEQUANT_LAZY void freeze() {
    for_each([](AnyQuantizer& each) { each.freeze(); });
  }
  FAKEQUANT_LAZY void unfreeze() {
    for_each([](AnyQuantizer& each) { each.unfreeze(); });
  }
  FAKEQUANT_LAZY void zero_gradients() {
    for_each([](AnyQuantizer& each) { each.zero_gradients(); });
  }

  /// Each learned array once, under a name such as "conv1.weight.scale". It refuses to leave out a
  /// quantizer that is quantizing and has yet to start, which an optimizer would never learn.
  FAKEQUANT_LAZY std::vector<Parameter> parameters() {
    std::vector<Parameter> all;
    for_each([&](AnyQuantizer& each) {
      if (each.held().learns() && !each.ready() && each.is_quantizing() && !each.is_frozen())
        detail::misuse(kName,
                       {"it has no parameters yet; calibrate, or run a forward in training"});
      for (Parameter parameter : each.parameters()) {
        detail::PlaceInSet& place = *each.place_;
        parameter.name =
            place.parameter_names.insert(place.name + "." + parameter.name).first->c_str();
        all.push_back(parameter);
      }
    });
    return all;
  }

  /// While it is off, forwards only add to their observers' current step, which `commit` ends. That
  /// is for workers that merge each step, and for steps of several batches.
  FAKEQUANT_LAZY void set_committing(bool on) {
    if (on != committing_) commit();
    for_each([=](AnyQuantizer& each) { each.core().committing = on; });
    committing_ = on;
  }
  FAKEQUANT_LAZY void commit() {
    for_each([](AnyQuantizer& each) { each.core().commit(); });
  }

  /// While it is on, each forward that quantizes is measured for `report`. Switching it on forgets
  /// the earlier measurements.
  FAKEQUANT_LAZY void set_measuring(bool on) {
    measuring_ = on;
    for (const AnyQuantizer* each : order_) {
      detail::HealthRecord& record = each->place_->meter.record;
      if (on) record = {true, record.channel_axis};
      record.measuring = on;
    }
  }

  /// Where the names that match have one scale for the tensor, measures each channel along this
  /// axis too. Their earlier measurements are forgotten.
  FAKEQUANT_LAZY void set_channel_axis(std::string_view pattern, int axis) {
    for (const AnyQuantizer* each : matching(pattern, "the pattern"))
      each->place_->meter.record = {measuring_, axis};
  }

  /// Every layer that was measured, and so many of the worst channels.
  FAKEQUANT_LAZY HealthReport report(std::size_t channels = 10) const {
    std::vector<HealthReport::Layer> layers;
    for (const AnyQuantizer* each : order_) {
      const detail::HealthRecord record = each->place_->meter.snapshot();
      if (!record.grid) continue;
      layers.push_back({each->place_->name, record.scheme, record.whole.health(), {}});
      for (const auto& group : record.groups) layers.back().channels.push_back(group.health());
    }
    if (layers.empty()) {
      detail::misuse(kName, {"nothing has been measured; call set_measuring(true), and then run a "
                             "forward that quantizes"});
    }
    return detail::ranked_report(std::move(layers), channels);
  }

  /// Each quantizer's arrays, under its first name and a dot.
  FAKEQUANT_LAZY State state() const {
    State all;
    for_each([&](const AnyQuantizer& each) {
      const State own = each.state();
      const std::size_t size = all.size() + own.size();
      insert_state(all, each.place_->name, own);
      if (all.size() != size)
        detail::misuse(kName, {"its arrays have the names of another quantizer's; rename it"});
    });
    return all;
  }

  /// Loads every quantizer, or none. Arrays that are no quantizer's, such as an epoch, are ignored.
  FAKEQUANT_LAZY void load_state(const State& state) {
    for (const auto& entry : state) check_expected(entry.first);
    change_all(
        [&](const AnyQuantizer& each) -> std::optional<Core> {
          const State part = extract_state(state, each.place_->name);
          if (part.count("kind") == 0)
            detail::fail(kName, {"the state has no quantizer of this name"});
          return each.core().loaded(part);
        },
        [](Core& core, Core&& changed) { core.take(std::move(changed)); });
  }

 private:
  friend detail::SetExchange;
  using Core = detail::QuantizerCore;
  static constexpr const char* kName = "QuantizerSet";

  FAKEQUANT_LAZY static std::uint64_t stream_of(std::string_view name) {
    std::uint64_t stream = 0;
    for (const char letter : name)
      stream = detail::mix64(stream ^ static_cast<unsigned char>(letter));
    return stream;
  }

  FAKEQUANT_LAZY AnyQuantizer& insert(const std::string& name, const std::shared_ptr<Core>& core,
                                      std::size_t index) {
    if (name.empty()) detail::fail(kName, {"a name cannot be empty"});
    if (contains(name)) detail::fail(kName, {"it has '", detail::printable(name), "' already"});
    auto place = std::make_unique<detail::PlaceInSet>();
    place->name = name;
    place->subject = detail::printable(name) + ": ";
    place->index = index;
    place->meter.record.measuring = measuring_;
    std::unique_ptr<AnyQuantizer> added(new AnyQuantizer(core, std::move(place)));
    if (order_.size() == order_.capacity()) order_.reserve(2 * order_.size() + 1);
    order_.push_back(by_name_.emplace(name, std::move(added)).first->second.get());
    return *order_.back();
  }

  /// Ends a message about a name that is not there.
  FAKEQUANT_LAZY std::string hint(std::string_view name) const {
    if (order_.empty()) return "; the set is empty";
    const std::string wanted(name.substr(0, 200));
    const auto nearest = std::min_element(order_.begin(), order_.end(), [&](auto* a, auto* b) {
      return detail::edit_distance(wanted, a->place_->name) <
             detail::edit_distance(wanted, b->place_->name);
    });
    return detail::join({"; the nearest is '", detail::printable((*nearest)->place_->name), "'"});
  }

  FAKEQUANT_LAZY AnyQuantizer& find(std::string_view name) const {
    const auto found = by_name_.find(name);
    if (found == by_name_.end())
      detail::fail(kName,
                   {"it has no quantizer named '", detail::printable(name), "'", hint(name)});
    return *found->second;
  }

  FAKEQUANT_LAZY std::vector<AnyQuantizer*> matching(std::string_view pattern,
                                                     const char* what) const {
    std::vector<AnyQuantizer*> found;
    for (AnyQuantizer* each : order_) {
      if (detail::glob_matches(pattern, each->place_->name)) found.push_back(each);
    }
    if (!found.empty()) return found;
    detail::fail(kName,
                 {what, " '", detail::printable(pattern), "' matches no layer", hint(pattern)});
  }

  /// Visits each quantizer once, under its first name.
  template <class Visit>
  FAKEQUANT_TAGGED void for_each(Visit visit) const {
    for (AnyQuantizer* each : order_) {
      const detail::ErrorSubject about(each->subject());
      if (each->place_->index == 0) visit(*each);
    }
  }

  /// `make` may fail, or give nothing. `put` runs only after each `make`, and cannot fail.
  template <class Make, class Put>
  FAKEQUANT_TAGGED void change_all(Make make, Put put) {
    std::vector<std::pair<Core*, decltype(make(*order_[0]))>> changes;
    for_each([&](const AnyQuantizer& each) { changes.emplace_back(each.core_.get(), make(each)); });
    for (auto& [core, changed] : changes) {
      if (changed) put(*core, std::move(*changed));
    }
  }

  /// Refuses the state of a quantizer that it would otherwise drop. Each has an array "quantizing".
  FAKEQUANT_LAZY void check_expected(std::string_view array) const {
    const auto cut = [](std::string_view& text, std::string_view end) {
      const bool found = text.size() > end.size() && text.substr(text.size() - end.size()) == end;
      text.remove_suffix(found ? end.size() : 0);
      return found;
    };
    if (!cut(array, ".quantizing")) return;
    if (!contains(array)) cut(array, ".start_observer");
    if (contains(array) && find(array).place_->index == 0) return;
    detail::fail(kName, {"the state has a quantizer named '", detail::printable(array), "', which ",
                         contains(array) ? "shares another's here" : "this set lacks"});
  }

  std::uint64_t seed_ = 0;
  bool committing_ = true;
  bool measuring_ = false;
  std::map<std::string, std::unique_ptr<AnyQuantizer>, std::less<>> by_name_;
  std::vector<AnyQuantizer*> order_;
};

}  // namespace fakequant
