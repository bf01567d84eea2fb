// The words of a scheme's text, and what each sets.
#pragma once

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fakequant/scheme/names.hpp"
#include "fakequant/scheme/scheme.hpp"
#include "fakequant/scheme/words.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Reads words into a scheme. Each sets one part of it, and no part is set twice. It is a template
/// so that only the files that parse compile it.
template <class Text>
class SchemeReader {
 public:
  static constexpr const char* kOp = "parse_scheme";

  /// A short name can be the first word, and the words after it replace its parts.
  Scheme read(std::string_view text) {
    std::string_view rest = text;
    if (read_short_name(take_word(rest))) text = rest;
    read_words(text);
    if (!has_format_) fail(kOp, {"'", shown(text), "' names no format, such as int4 or gguf:q4_0"});
    if (floating_) scheme_.format = FloatFormat{*floating_};
    return check_scheme(kOp, scheme_);
  }

 private:
  using Self = SchemeReader;

  /// A word that has numbers in it, or that stands for some.
  struct Spelling {
    const char* part;
    const char* pattern;
    const char* example;
    void (*set)(Self&);
  };

  static constexpr const char* kFormat = "format";
  static constexpr const char* kGranularity = "granularity";
  static constexpr const char* kSymmetry = "symmetry";

  static const auto& spellings() {
    using Specials = FloatSpecials;
    static constexpr Spelling kAll[] = {
        {kFormat, "int#", "int4", [](Self& s) { s.set(qint(s.small(0))); }},
        {kFormat, "uint#", "uint4", [](Self& s) { s.set_unsigned(); }},
        {kFormat, "int[#,#]", "int[-8,7]",
         [](Self& s) {
           s.set(IntFormat{s.whole(0), s.whole(1)});
         }},
        {kFormat, "e#m#", "e5m2", [](Self& s) { s.set_float(Specials::ieee); }},
        {kFormat, "e#m#fn", "e4m3fn",
         [](Self& s) { s.set_float(fn_specials(s.small(0), s.small(1))); }},
        {kFormat, "e#m#nan", "e2m1nan", [](Self& s) { s.set_float(Specials::nan_all_ones); }},
        {kFormat, "e#m#finite", "e4m3finite", [](Self& s) { s.set_float(Specials::none); }},
        {kFormat, "e#m#fnuz", "e4m3fnuz",
         [](Self& s) { s.set_float(Specials::nan_negative_zero); }},
        {kFormat, "nf4", "nf4", [](Self& s) { s.set(nf4); }},
        {kFormat, "codebook[16]:nf4", "codebook[16]:nf4", [](Self& s) { s.set(nf4); }},
        {kFormat, "codebook[#]{%*,}", "codebook[2]{-1,1}", [](Self& s) { s.set_codebook(); }},
        {"bias", "bias #", "bias 7", [](Self& s) { s.set_bias(); }},
        {kGranularity, "tensor", "tensor", [](Self& s) { s.cut(per_tensor()); }},
        {kGranularity, "channel", "channel", [](Self& s) { s.cut(per_channel(0)); }},
        {kGranularity, "column", "column", [](Self& s) { s.cut(per_channel(1)); }},
        {kGranularity, "token", "token", [](Self& s) { s.cut(per_token()); }},
        {kGranularity, "group:#", "group:32", [](Self& s) { s.cut(per_group(-1, s.whole(0))); }},
        {kGranularity, "block:#*x", "block:128x128",
         [](Self& s) { s.cut(per_block(s.numbers_.wholes)); }},
        {kGranularity, "per_tensor()", "per_tensor()", [](Self& s) { s.cut(per_tensor()); }},
        {kGranularity, "per_channel(#)", "per_channel(0)",
         [](Self& s) { s.cut(per_channel(s.small(0))); }},
        {kGranularity, "per_token()", "per_token()", [](Self& s) { s.cut(per_token()); }},
        {kGranularity, "per_group(#,#)", "per_group(-1, 32)",
         [](Self& s) { s.cut(per_group(s.small(0), s.whole(1))); }},
        {kGranularity, "per_block(#*x)", "per_block(128x128)",
         [](Self& s) { s.cut(per_block(s.numbers_.wholes)); }},
        {"least scale", "least_scale %", "least_scale 1e-9",
         [](Self& s) { s.scheme_.least_scale = s.numbers_.reals[0]; }},
        {"tensor scale", "tensor_scale %", "tensor_scale 0.01",
         [](Self& s) { s.scheme_.tensor_scale = s.numbers_.reals[0]; }},
        {"sign of scales", "signed_scales", "signed_scales",
         [](Self& s) { s.scheme_.signed_scales = true; }},
        {"sign of scales", "positive_scales", "positive_scales",
         [](Self& s) { s.scheme_.signed_scales = false; }},
        {"nesting", "nested(#,int[#,#])", "nested(8, int[0,63])",
         [](Self& s) {
           s.scheme_.nested = NestedScales{s.small(0), {s.whole(1), s.whole(2)}};
         }},
    };
    return kAll;
  }

  /// An MX name may end with its rule, as in mxfp4:ceil.
  bool read_short_name(const Text& word) {
    const std::size_t colon = word.rfind("mx", 0) == 0 ? word.find(':') : Text::npos;
    for (const ShortName& row : kShortNames) {
      if (word.substr(0, colon) != row.name) continue;
      read_words(row.words);
      if (colon != Text::npos) read_words("mx_" + word.substr(colon + 1));
      return true;
    }
    return false;
  }

  void read_words(std::string_view text) {
    parts_.clear();
    for (word_ = take_word(text); !word_.empty(); word_ = take_word(text)) {
      for (const char* key : {"bias", "least_scale", "tensor_scale", "scale_type"}) {
        if (word_ == key) word_ += " " + take_word(text);
      }
      if (!read_word()) refuse_word();
    }
  }

  bool read_word() {
    for (const Spelling& spelling : spellings()) {
      if (!matches(word_, spelling.pattern, numbers_)) continue;
      claim(spelling.part);
      spelling.set(*this);
      return true;
    }
    return read_name<Symmetry>(kSymmetry, "", kSymmetries, scheme_.symmetry) ||
           read_name<ScaleRule>("scale rule", "", kScaleRules, scheme_.scale_rule) ||
           read_name<Rounding>("rounding", "", kRoundings, scheme_.rounding) ||
           read_name<Convention>("convention", "", ConventionRow::kRows, scheme_.convention) ||
           read_name<ScaleType>("scale type", "scale_type ", kScaleTypes, scheme_.scale_type);
  }

  /// It notes the names that it passes, for `refuse_word`.
  template <class Enum, class Rows, class Field>
  bool read_name(const char* part, const Text& key, const Rows& rows, Field& field) {
    int number = 0;
    for (const auto& row : rows) {
      if (word_ == key + row.name) {
        claim(part);
        field = static_cast<Enum>(number);
        passed_.clear();
        return true;
      }
      passed_.push_back(key + row.name);
      ++number;
    }
    return false;
  }

  [[noreturn]] void refuse_word() const {
    std::vector<const char*> names;
    for (const ShortName& row : kShortNames) {
      if (word_ == row.name) fail(kOp, {"the short name '", word_, "' must be the first word"});
      names.push_back(row.name);
    }
    for (const Spelling& spelling : spellings()) names.push_back(spelling.example);
    for (const Text& name : passed_) names.push_back(name.c_str());
    names.insert(names.end(), {"int8", "uint8", "int2", "uint2"});
    Text nearest = nearest_names(shown(word_), names);
    for (const ShortName& row : kVagueNames) {
      if (word_ == row.name) nearest = row.words;
    }
    fail(kOp, {"'", shown(word_), "' is no known word; the nearest are ", nearest});
  }

  bool has(std::string_view part) const {
    return std::find(parts_.begin(), parts_.end(), part) != parts_.end();
  }

  void claim(const char* part) {
    if (has(part)) fail(kOp, {"'", shown(word_), "' gives the ", part, " a second time"});
    parts_.push_back(part);
  }

  std::int64_t whole(std::size_t i) const { return numbers_.wholes[i]; }

  int small(std::size_t i) const {
    if (whole(i) < SHRT_MIN || whole(i) > SHRT_MAX)
      fail(kOp, {"the number ", whole(i), " in '", shown(word_), "' is too large"});
    return static_cast<int>(whole(i));
  }

  void cut(const Granularity& granularity) { scheme_.granularity = granularity; }

  void set(const Format& format) {
    scheme_.format = format;
    floating_.reset();
    has_format_ = true;
  }

  /// An unsigned format is affine, unless another word says otherwise.
  void set_unsigned() {
    set(quint(small(0)));
    if (!has(kSymmetry) && scheme_.symmetry == Symmetry::symmetric)
      scheme_.symmetry = Symmetry::affine;
  }

  void set_float(FloatSpecials specials) {
    floating_ = FloatFormat{small(0), small(1), specials};
    has_format_ = true;
  }

  void set_bias() {
    if (!floating_) fail(kOp, {"'", word_, "' must come after a small float, such as e4m3fn"});
    floating_->bias = small(0);
  }

  void set_codebook() {
    const std::size_t levels = numbers_.reals.size();
    if (whole(0) != static_cast<std::int64_t>(levels))
      fail(kOp, {"codebook[", whole(0), "] needs as many levels, got ", levels});
    set(Codebook(numbers_.reals));
  }

  Scheme scheme_;
  std::optional<FloatFormat> floating_;  // it is checked last, as a bias may follow it
  bool has_format_ = false;
  Text word_;
  WordNumbers numbers_;
  std::vector<const char*> parts_;
  std::vector<Text> passed_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
