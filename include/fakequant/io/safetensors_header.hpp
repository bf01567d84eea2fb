// Parsing and checking the header of a safetensors file.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "fakequant/core/error.hpp"
#include "fakequant/io/dtype.hpp"
#include "fakequant/io/file.hpp"

namespace fakequant::io {

/// The free text of a file's header.
using Metadata = std::map<std::string, std::string>;

/// What a file's header says of one tensor. Its elements are stored row-major.
struct TensorInfo {
  std::string name;
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape;
};

}  // namespace fakequant::io

namespace fakequant::detail {

inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;  // as in the safetensors library
inline constexpr std::size_t kMaxStoredRank = 64;
inline constexpr std::int64_t kMaxStoredElements = std::int64_t{1} << 56;
inline constexpr std::int64_t kHeaderLengthBytes = 8;
inline constexpr const char* kMetadataKey = "__metadata__";

/// A name from a file as it can stand in a message: quoted, short, and without control characters.
inline std::string quoted_name(const std::string& name) {
  constexpr std::size_t kLongest = 200;
  const nlohmann::json text = name.size() > kLongest ? name.substr(0, kLongest) + "..." : name;
  return text.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

/// The product of `shape`, unless an extent is negative or the tensor is past the limits.
inline std::optional<std::int64_t> stored_elements(const std::vector<std::int64_t>& shape) {
  if (shape.size() > kMaxStoredRank) return std::nullopt;
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || extent > kMaxStoredElements / count) return std::nullopt;
    count *= std::max<std::int64_t>(extent, 1);
  }
  return std::find(shape.begin(), shape.end(), 0) == shape.end() ? count : 0;
}

inline std::int64_t stored_bytes(const char* op, const io::TensorInfo& tensor) {
  const std::optional<std::int64_t> count = stored_elements(tensor.shape);
  if (!count) {
    fail(op, {"the shape of tensor ", quoted_name(tensor.name),
              " is negative or over the limits of 64 axes and 2^56 elements"});
  }
  const std::int64_t bits = *count * stored_type(tensor.dtype).bits;
  if (bits % 8 != 0) fail(op, {"tensor ", quoted_name(tensor.name), " does not fill whole bytes"});
  return bits / 8;
}

/// Refuses, by name, the files that are most often given in place of an array file.
inline void refuse_pickles_and_pointers(InputFile& file) {
  const std::string start = file.text(0, std::min<std::int64_t>(file.size(), 32));
  if (start.empty()) file.refuse({"the file is empty"});
  if (start.rfind("PK\3\4", 0) == 0) {
    file.refuse({"this is a zip archive (a PyTorch pickle or an .npz); save it as safetensors"});
  }
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    file.refuse({"this is a Python pickle, which is never loaded; save it as safetensors"});
  }
  if (start.rfind("version https://git-lfs", 0) == 0) {
    file.refuse({"this is a Git LFS pointer; fetch the file itself with git lfs pull"});
  }
}

struct StoredTensor {
  io::TensorInfo info;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

struct SafetensorsHeader {
  io::Metadata metadata;
  std::vector<StoredTensor> tensors;
  std::int64_t data_start = 0;
};

inline std::string read_header_text(InputFile& file) {
  const std::int64_t room = file.size() - kHeaderLengthBytes;
  std::uint64_t length = 0;
  if (room > 0) file.read(0, kHeaderLengthBytes, &length);
  const std::string first = room > 0 ? file.text(kHeaderLengthBytes, 1) : "";
  // JSON may begin with white space. So may other files, whose first bytes are then no length.
  const bool is_padded =
      first.find_first_of(" \t\n\r") == 0 && length <= static_cast<std::uint64_t>(kMaxHeaderBytes);
  if (first != "{" && !is_padded) {
    refuse_pickles_and_pointers(file);
    if (room <= 0) file.refuse({"the file is truncated: it ends before its header"});
    file.refuse({"this is not a safetensors file: no JSON header follows the first 8 bytes"});
  }
  if (length > static_cast<std::uint64_t>(kMaxHeaderBytes)) {
    file.refuse({"a header of ", std::to_string(length), " bytes is over the limit of 100 MB"});
  }
  if (static_cast<std::int64_t>(length) > room) {
    file.refuse({"the file is truncated: its header needs ", length, " bytes, ", room, " remain"});
  }
  return file.text(kHeaderLengthBytes, static_cast<std::int64_t>(length));
}

/// A pass that keeps nothing: the tree would hide a repeated name, and grow with deep nesting.
inline void check_header_outline(const InputFile& file, const std::string& text) {
  using Event = nlohmann::json::parse_event_t;
  constexpr int kMaxDepth = 8;
  std::set<std::string> names;
  const auto check = [&](int depth, Event event, nlohmann::json& value) {
    if (depth > kMaxDepth) file.refuse({"the header is nested too deeply"});
    if (event == Event::key && depth == 1 && !names.insert(value.get<std::string>()).second) {
      file.refuse({"the header names ", quoted_name(value.get<std::string>()), " twice"});
    }
    return false;
  };
  std::ignore = nlohmann::json::parse(text, check, /*allow_exceptions=*/false);
}

inline io::Metadata parse_metadata(const InputFile& file, const nlohmann::json& entry) {
  const auto is_text = [](const nlohmann::json& value) { return value.is_string(); };
  if (entry.is_null()) return {};
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_text)) {
    file.refuse({"the header's metadata must map text to text"});
  }
  return entry.get<io::Metadata>();
}

inline std::vector<std::int64_t> parse_sizes(const InputFile& file, const std::string& name,
                                             const nlohmann::json& entry, const char* key) {
  const auto is_size = [](const nlohmann::json& value) {
    return value.is_number_unsigned() && value.get<std::uint64_t>() >> 63 == 0;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    file.refuse({"tensor ", quoted_name(name), " needs '", key, "' as a list of sizes"});
  }
  return list->get<std::vector<std::int64_t>>();
}

inline io::DType parse_dtype(const InputFile& file, const std::string& name,
                             const nlohmann::json& entry) {
  const auto found = entry.find("dtype");
  if (found == entry.end() || !found->is_string()) {
    file.refuse({"tensor ", quoted_name(name), " has no dtype"});
  }
  const auto dtype = found->get<std::string>();
  for (std::size_t index = 0; index < kStoredTypes.size(); ++index) {
    if (dtype == kStoredTypes[index].name) return static_cast<io::DType>(index);
  }
  file.refuse({"tensor ", quoted_name(name), " has the unknown dtype ", quoted_name(dtype)});
}

inline StoredTensor parse_tensor(const InputFile& file, const std::string& name,
                                 const nlohmann::json& entry) {
  const io::TensorInfo info{name, parse_dtype(file, name, entry),
                            parse_sizes(file, name, entry, "shape")};
  const std::vector<std::int64_t> offsets = parse_sizes(file, name, entry, "data_offsets");
  if (offsets.size() != 2) file.refuse({"tensor ", quoted_name(name), " needs two data_offsets"});
  const std::int64_t bytes = stored_bytes(file.name(), info);
  if (offsets[1] - offsets[0] != bytes) {
    file.refuse({"the shape and dtype of tensor ", quoted_name(name), " need ", bytes,
                 " bytes, but its offsets span ", offsets[1] - offsets[0]});
  }
  return {info, offsets[0], offsets[1]};
}

/// The tensors, sorted by offset, must cover the rest of the file exactly once.
inline void check_coverage(const InputFile& file, const SafetensorsHeader& header) {
  std::int64_t end = 0;
  for (const StoredTensor& tensor : header.tensors) {
    if (tensor.begin != end) {
      file.refuse({"tensor ", quoted_name(tensor.info.name),
                   tensor.begin < end ? " overlaps another" : " follows a gap in the data"});
    }
    end = tensor.end;
  }
  const std::int64_t room = file.size() - header.data_start;
  if (end > room) {
    file.refuse({"the file is truncated: its tensors need ", end, " bytes, ", room, " remain"});
  }
  if (end < room) file.refuse({"the file has ", room - end, " bytes after its last tensor"});
}

inline SafetensorsHeader read_safetensors_header(InputFile& file) {
  const std::string text = read_header_text(file);
  check_header_outline(file, text);
  const auto root = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  // The parser takes a NUL for the end of its input.
  if (!root.is_object() || text.find('\0') != std::string::npos) {
    file.refuse({"the header is damaged: it is not valid JSON"});
  }

  SafetensorsHeader header;
  header.data_start = kHeaderLengthBytes + static_cast<std::int64_t>(text.size());
  for (const auto& item : root.items()) {
    if (item.key() == kMetadataKey) {
      header.metadata = parse_metadata(file, item.value());
    } else {
      header.tensors.push_back(parse_tensor(file, item.key(), item.value()));
    }
  }
  std::sort(header.tensors.begin(), header.tensors.end(), [](const auto& a, const auto& b) {
    return std::tie(a.begin, a.end, a.info.name) < std::tie(b.begin, b.end, b.info.name);
  });
  check_coverage(file, header);
  return header;
}

}  // namespace fakequant::detail
