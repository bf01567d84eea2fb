// From text to a scheme: the reverse of `to_string`, with shorter spellings too.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "fakequant/scheme/scheme.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/scheme/reader.hpp"
#endif

namespace fakequant {
namespace detail {

inline constexpr std::size_t kLongestSchemeText = 8192;

namespace FAKEQUANT_ABI {
template <class Text>
class SchemeReader;
}  // namespace FAKEQUANT_ABI

template <class Text = std::string>
FAKEQUANT_BOUNDARY Scheme parse_scheme_op(std::string_view text) {
  if (text.size() > kLongestSchemeText)
    fail("parse_scheme", {"takes at most ", kLongestSchemeText, " bytes, got ", text.size()});
  const StandardFloats floats;
  return SchemeReader<Text>().read(text);
}
FAKEQUANT_PREBUILT(parse_scheme_op<>);

}  // namespace detail

/// The scheme that `to_string` wrote, or that words such as "gguf:q4_k" or "int4 group:64" name.
FAKEQUANT_LAZY Scheme parse_scheme(std::string_view text) { return detail::parse_scheme_op(text); }

}  // namespace fakequant
