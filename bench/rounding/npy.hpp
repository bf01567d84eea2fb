// NumPy's .npy files: header versions 1 to 3, either byte order, C or Fortran order.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "fakequant/io/safetensors_header.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

using fq::detail::InputFile;

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
inline constexpr std::int64_t kMaxNpyHeaderBytes = std::int64_t{1} << 20;

struct NpyHeader {
  std::string descr;
  bool fortran_order = false;
  Extents shape;
  std::int64_t data_start = 0;
};

/// The refusal of a sound array that holds something else.
struct NotNumbers : std::invalid_argument {
  NotNumbers(const char* file, const char* what_it_holds, const std::string& cause)
      : std::invalid_argument(file + (": " + cause)), held(what_it_holds) {}

  const char* held;
};

/// Reads the one Python dictionary that a header holds. Nothing in it is evaluated.
class NpyDictionary {
 public:
  NpyDictionary(const char* file, std::string_view text) : file_(file), rest_(text) {}

  NpyHeader parse() {
    NpyHeader header;
    std::set<std::string> keys;
    expect("{");
    parse_items("}", [&] {
      const std::string key = parse_string();
      if (!keys.insert(key).second) damaged("each key once");
      expect(":");
      parse_value(key, header);
    });
    if (keys.size() != 3) damaged("the keys descr, fortran_order and shape");
    skip_space();
    if (!rest_.empty()) damaged("nothing after the dictionary");
    return header;
  }

 private:
  void parse_value(const std::string& key, NpyHeader& header) {
    if (key == "descr") {
      if (accept("[")) {
        throw NotNumbers(file_, "records", "this is a structured array; save each field by itself");
      }
      header.descr = parse_string();
    } else if (key == "fortran_order") {
      header.fortran_order = accept("True");
      if (!header.fortran_order) expect("False");
    } else if (key == "shape") {
      expect("(");
      parse_items(")", [&] { header.shape.push_back(parse_extent()); });
    } else {
      damaged("the keys descr, fortran_order and shape");
    }
  }

  template <class ParseItem>
  void parse_items(const char* close, ParseItem parse_item) {
    while (!accept(close)) {
      parse_item();
      if (!accept(",")) return expect(close);
    }
  }

  std::string parse_string() {
    const char quote = accept("'") ? '\'' : '"';
    const std::size_t end = quote == '\'' || accept("\"") ? rest_.find(quote) : rest_.npos;
    if (end == rest_.npos) damaged("a string");
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::int64_t parse_extent() {
    skip_space();
    std::int64_t extent = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), extent);
    if (error != std::errc()) damaged("a size that fits in 64 bits");
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    accept("L");  // Python 2 marked long integers.
    return extent;
  }

  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool accept(std::string_view token) {
    skip_space();
    if (rest_.substr(0, token.size()) != token) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(const char* token) {
    if (!accept(token)) damaged(token);
  }

  [[noreturn]] void damaged(const char* expected) const {
    fq::detail::fail(file_, {"the .npy header is damaged: expected ", expected});
  }

  const char* file_;
  std::string_view rest_;
};

/// Here and below, a `File` is an `InputFile` or a member of an archive.
template <class File>
bool has_npy_magic(File& file, std::int64_t offset = 0) {
  const auto length = static_cast<std::int64_t>(kNpyMagic.size());
  return file.size() - offset >= length && file.text(offset, length) == kNpyMagic;
}

/// Reads on from the signature.
template <class File>
NpyHeader read_npy_header(File& file) {
  std::uint8_t version[2] = {};
  file.read(6, 2, version);
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    file.refuse({".npy version ", version[0], ".", version[1], " is not one of 1.0, 2.0 and 3.0"});
  }
  const int length_bytes = version[0] == 1 ? 2 : 4;
  std::int64_t length = 0;
  file.read(8, length_bytes, &length);
  if (length > kMaxNpyHeaderBytes) {
    file.refuse({"a header of ", length, " bytes is over the limit of 1 MiB"});
  }
  const std::string text = file.text(8 + length_bytes, length);
  NpyHeader header = NpyDictionary(file.name(), text).parse();
  header.data_start = 8 + length_bytes + length;
  return header;
}

struct NpyType {
  char kind = 0;
  int bytes = 0;
  bool big_endian = false;

  /// NumPy has no name for bfloat16: the arrays of ml_dtypes and JAX are saved as two raw bytes.
  Decoder decode() const {
    using fq::io::DType;
    if (kind == 'V') return bytes == 2 ? decoder(DType::bfloat16) : nullptr;
    if (kind != 'f' || (bytes != 2 && bytes != 4 && bytes != 8)) return nullptr;
    return decoder(bytes == 2 ? DType::float16 : bytes == 4 ? DType::float32 : DType::float64);
  }
};

inline NpyType parse_npy_type(const char* file, const std::string& descr) {
  const std::size_t start = descr.find_first_of("<>|=") == 0 ? 1 : 0;
  NpyType type{descr[start], 0, descr[0] == '>'};
  if (type.kind == 'O') {
    throw NotNumbers(file, "pickled objects",
                     "this array of objects is a pickle, which is never loaded");
  }
  const char* const end = descr.data() + descr.size();
  const bool numeric = std::string_view("biufcV").find(type.kind) != std::string_view::npos;
  if (!numeric || std::from_chars(&descr[start + 1], end, type.bytes).ptr != end ||
      type.bytes < 1 || type.bytes > 32) {
    throw NotNumbers(file, "text or another type",
                     "the dtype " + fq::detail::quoted_name(descr) + " is not a type of number");
  }
  return type;
}

struct NpyArray {
  NpyHeader header;
  NpyType type;
  std::int64_t data_bytes = 0;
  std::int64_t spare_bytes = 0;  ///< after the data, where there should be none
};

/// Reads the header, and checks that the file has room for the data.
template <class File>
NpyArray read_npy_array(File& file) {
  const NpyHeader header = read_npy_header(file);
  const NpyType type = parse_npy_type(file.name(), header.descr);
  const std::optional<std::int64_t> count = fq::detail::stored_elements(header.shape);
  if (!count)
    file.refuse({"the shape is negative or over the limits of 64 axes and 2^56 elements"});
  const std::int64_t bytes = *count * type.bytes;
  const std::int64_t room = file.size() - header.data_start;
  if (bytes > room) {
    file.refuse({"the file is truncated: its shape needs ", bytes, " bytes, ", room, " remain"});
  }
  return {header, type, bytes, room - bytes};
}

template <class File>
[[noreturn]] void refuse_spare_bytes(const File& file, const NpyArray& array) {
  file.refuse({"the file has ", array.spare_bytes, " bytes more than its shape needs"});
}

template <class File>
std::vector<std::uint8_t> read_little_endian(File& file, const NpyArray& array) {
  std::vector<std::uint8_t> bytes(static_cast<std::size_t>(array.data_bytes));
  file.read(array.header.data_start, array.data_bytes, bytes.data());
  if (array.type.big_endian) {
    for (auto at = bytes.begin(); at != bytes.end(); at += array.type.bytes) {
      std::reverse(at, at + array.type.bytes);
    }
  }
  return bytes;
}

template <class File>
std::vector<float> read_npy_values(File& file, const NpyArray& array) {
  std::vector<float> values = array.type.decode()(read_little_endian(file, array));
  if (array.header.fortran_order) return from_column_major(values, array.header.shape);
  return values;
}

inline Source open_npy(const std::filesystem::path& path) {
  InputFile file(path);
  if (!has_npy_magic(file)) {
    fq::detail::refuse_pickles_and_pointers(file);
    file.refuse({"this is not a .npy file: it does not begin with NumPy's signature"});
  }
  const NpyArray array = read_npy_array(file);
  if (has_npy_magic(file, array.header.data_start + array.data_bytes)) {
    file.refuse({"several arrays were saved into this file; save each to a file of its own"});
  }
  if (array.spare_bytes > 0) refuse_spare_bytes(file, array);
  Source source{path.string(), array.header.shape, array.header.descr, nullptr};
  if (array.type.decode() == nullptr) return source;
  source.load = [=] {
    InputFile reopened(path);
    return read_npy_values(reopened, array);
  };
  return source;
}

}  // namespace rounding
