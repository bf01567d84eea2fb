// The methods that a name such as "lsq" or "percentile(99.9)" chooses at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <locale>
#include <memory>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fakequant/model/held_quantizer.hpp"
#include "fakequant/observers/abs_max.hpp"
#include "fakequant/observers/fixed_range.hpp"
#include "fakequant/observers/histogram.hpp"
#include "fakequant/observers/min_max.hpp"
#include "fakequant/observers/sliding_window.hpp"
#include "fakequant/quantizers/learned.hpp"
#include "fakequant/quantizers/stateless.hpp"
#include "fakequant/scheme/words.hpp"

namespace fakequant::detail {

/// A quantizer, and for a learned one that has yet to start, any FakeQuantize that calibrates it.
struct MadeQuantizer {
  std::unique_ptr<HeldQuantizer> held;
  std::unique_ptr<HeldQuantizer> calibrator;
};

/// The starts that need no observer, and go by the first tensor.
inline constexpr std::string_view kDefaultStart = "default";
inline constexpr std::string_view kPapersStart = "paper";

namespace FAKEQUANT_ABI {

/// What stood in a method's brackets. A row of the table takes a constructor's default for each
/// number that was left out.
using MethodNumbers = std::vector<double>;

struct MethodRow {
  const char* name;
  const char* brackets;  // for messages
  std::size_t least;     // how many numbers it takes
  std::size_t most;
  std::unique_ptr<HeldQuantizer> (*make)(const Scheme&, const MethodNumbers&);
};

/// Every method takes it, so it serves to check a method's name alone.
inline Scheme trial_scheme() { return symmetric(IntFormat{-2, 1}); }

template <class = void>
std::int64_t whole_setting(double number) {
  if (number < 0 || number > 0x1p53 || !is_whole(number))
    fail("AnyQuantizer", {"a window or a count of bins is a whole number, got ", number});
  return static_cast<std::int64_t>(number);
}

template <class Observer, class... Settings>
std::unique_ptr<HeldQuantizer> observing_method(const Scheme& scheme, Settings... settings) {
  return hold_observer(AnyObserver(Observer(scheme, std::move(settings)...)));
}

using AnyReading = std::function<Interval(const Histogram&, const Scheme&)>;

template <class = void>
std::unique_ptr<HeldQuantizer> histogram_method(const Scheme& scheme, const AnyReading& chosen,
                                                const MethodNumbers& n, std::size_t bins_at) {
  using Observer = HistogramObserver<AnyReading>;
  if (n.size() <= bins_at) return observing_method<Observer>(scheme, chosen);
  return observing_method<Observer>(scheme, chosen, whole_setting(n[bins_at]));
}

/// It is a template, so that only a file that asks for the table compiles what is in it.
template <class = void>
Span<const MethodRow> method_rows() {
  using S = const Scheme&;
  using N = const MethodNumbers&;
  static const MethodRow rows[] = {
      {"float", "", 0, 0, [](S, N) { return hold(FloatLayer()); }},
      {"dynamic", "", 0, 0, [](S s, N) { return hold(DynamicQuantizer(s)); }},
      {"min_max", "", 0, 0, [](S s, N) { return observing_method<MinMaxObserver>(s); }},
      {"abs_max", "", 0, 0, [](S s, N) { return observing_method<AbsMaxObserver>(s); }},
      {"moving_average", "(decay)", 0, 1,
       [](S s, N n) {
         using O = MovingAverageObserver;
         return n.empty() ? observing_method<O>(s) : observing_method<O>(s, n[0]);
       }},
      {"sliding_window", "(window)", 0, 1,
       [](S s, N n) {
         using O = SlidingWindowObserver;
         return n.empty() ? observing_method<O>(s) : observing_method<O>(s, whole_setting(n[0]));
       }},
      {"fixed_range", "(lower, upper)", 2, 2,
       [](S s, N n) { return observing_method<FixedRangeObserver>(s, n[0], n[1]); }},
      {"percentile", "(percent, bins)", 0, 2,
       [](S s, N n) {
         return histogram_method(s, n.empty() ? Percentile() : Percentile(n[0]), n, 1);
       }},
      {"mse", "(bins)", 0, 1, [](S s, N n) { return histogram_method(s, Mse(), n, 0); }},
      {"entropy", "(bins)", 0, 1, [](S s, N n) { return histogram_method(s, Entropy(), n, 0); }},
      {"lsq", "(gradient_scale)", 0, 1,
       [](S s, N n) { return hold(n.empty() ? LsqQuantizer(s) : LsqQuantizer(s, n[0])); }},
      {"tqt", "", 0, 0, [](S s, N) { return hold(TqtQuantizer(s)); }},
      {"pact", "", 0, 0, [](S s, N) { return hold(PactQuantizer(s)); }},
      {"dsq", "(alpha)", 0, 1,
       [](S s, N n) {
         return hold(n.empty() ? DsqQuantizer(s) : DsqQuantizer(s, nearest_float(n[0])));
       }},
      {"pareto", "", 0, 0, [](S s, N) { return hold(ParetoQuantizer(s)); }},
  };
  return {rows, std::size(rows)};
}

/// Reads "1, 2.5)" without its spaces.
template <class = void>
bool read_numbers(const std::string& text, MethodNumbers& numbers) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  char after = ',';
  while (after == ',' && stream >> numbers.emplace_back() >> after) {
  }
  return !stream.fail() && after == ')' && stream.peek() == EOF;
}

}  // namespace FAKEQUANT_ABI

template <class = void>
FAKEQUANT_BOUNDARY std::unique_ptr<HeldQuantizer> make_method_op(const Scheme& scheme,
                                                                 std::string_view text) {
  constexpr const char* kOp = "AnyQuantizer";
  constexpr std::size_t kLongest = 200;
  const StandardFloats floats;
  std::string_view rest = text.size() <= kLongest ? text : "";
  std::string word = take_word(rest);
  std::string more = take_word(rest);
  if (more.rfind('(', 0) == 0) word += std::exchange(more, take_word(rest));
  const std::string name = word.substr(0, word.find('('));
  std::vector<const char*> names;
  for (const MethodRow& row : method_rows()) {
    names.push_back(row.name);
    if (name != row.name) continue;
    MethodNumbers numbers;
    if ((word != name && !read_numbers(word.substr(name.size() + 1), numbers)) || !more.empty() ||
        numbers.size() < row.least || numbers.size() > row.most) {
      fail(kOp, {"the method is written ", name, row.brackets, ", got '", shown(text), "'"});
    }
    return row.make(scheme, numbers);
  }
  fail(kOp, {"unknown method '", shown(text), "'; the methods are ", listed(names)});
}
FAKEQUANT_PREBUILT(make_method_op<>);

/// An empty start is the default one.
template <class = void>
FAKEQUANT_TAGGED MadeQuantizer make_quantizer(const Scheme& scheme, std::string_view method,
                                              std::string_view start) {
  constexpr const char* kOp = "AnyQuantizer";
  MadeQuantizer made{make_method_op(scheme, method), nullptr};
  if (!start.empty() && !made.held->learns())
    fail(kOp, {"the method '", shown(method), "' learns nothing, and so has no start"});
  if (start == kPapersStart) made.held->use_papers_start();
  if (start.empty() || start == kDefaultStart || start == kPapersStart) return made;
  made.calibrator = make_method_op(scheme, start);
  if (made.calibrator->as_observing() == nullptr) {
    fail(kOp, {"a start is 'default', 'paper' or a method that observes, such as 'min_max', got '",
               shown(start), "'"});
  }
  return made;
}

}  // namespace fakequant::detail
