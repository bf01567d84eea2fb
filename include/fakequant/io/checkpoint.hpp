// Saving and loading the state of observers and quantizers. Needs nlohmann_json.
#pragma once

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <string>
#include <variant>
#include <vector>

#include "fakequant/core/error.hpp"
#include "fakequant/core/state.hpp"
#include "fakequant/io/safetensors.hpp"

namespace fakequant::detail {

inline constexpr int kCheckpointVersion = 1;
inline constexpr const char* kVersionKey = "fakequant.version";
inline constexpr const char* kChecksumKey = "fakequant.checksum";

/// The 64-bit FNV-1a hash of a sequence of fields, each preceded by its length.
class Checksum {
 public:
  void add_field(const void* data, std::uint64_t bytes) {
    add(&bytes, sizeof bytes);
    add(data, bytes);
  }

  std::string str() const { return std::to_string(hash_); }

 private:
  void add(const void* data, std::uint64_t bytes) {
    const auto* first = static_cast<const unsigned char*>(data);
    for (std::uint64_t i = 0; i < bytes; ++i) hash_ = (hash_ ^ first[i]) * 0x100000001b3U;
  }

  std::uint64_t hash_ = 0xcbf29ce484222325U;
};

template <class T>
void add_array(Checksum& checksum, const std::vector<T>& values) {
  const std::string dtype = io::to_string(stored_dtype<T>());
  checksum.add_field(dtype.data(), dtype.size());
  checksum.add_field(values.data(), values.size() * sizeof(T));
}

inline std::string state_checksum(const State& state) {
  Checksum checksum;
  for (const auto& [name, array] : state) {
    checksum.add_field(name.data(), name.size());
    std::visit([&](const auto& values) { add_array(checksum, values); }, array);
  }
  return checksum.str();
}

inline void check_checkpoint_version(const char* path, const io::Metadata& metadata) {
  const auto found = metadata.find(kVersionKey);
  if (found == metadata.end()) {
    fail(path, {"this is not a fakequant checkpoint: its metadata has no ", kVersionKey});
  }
  const std::string& text = found->second;
  int version = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, version).ptr != end || version < 1) {
    fail(path, {"the checkpoint is damaged: its version is ", quoted_name(text)});
  }
  if (version > kCheckpointVersion) {
    fail(path, {"the checkpoint has format version ", version,
                ", which needs a newer fakequant; this one reads up to ", kCheckpointVersion});
  }
}

inline StateArray read_state_array(const char* path, io::SafetensorsReader& reader,
                                   const io::TensorInfo& tensor) {
  if (tensor.shape.size() == 1) {
    if (tensor.dtype == io::DType::float32) return reader.read<float>(tensor.name);
    if (tensor.dtype == io::DType::float64) return reader.read<double>(tensor.name);
    if (tensor.dtype == io::DType::int64) return reader.read<std::int64_t>(tensor.name);
  }
  fail(path, {"the checkpoint is damaged: ", quoted_name(tensor.name),
              " is not a flat array of F32, F64 or I64"});
}

}  // namespace fakequant::detail

namespace fakequant::io {

/// Writes `state` as safetensors. If that fails or is interrupted, the previous file stays whole.
inline void save_checkpoint(const std::filesystem::path& path, const State& state) {
  SafetensorsWriter writer;
  writer.set_metadata(detail::kVersionKey, std::to_string(detail::kCheckpointVersion));
  writer.set_metadata(detail::kChecksumKey, detail::state_checksum(state));
  for (const auto& entry : state) {
    std::visit([&](const auto& values) { writer.add(entry.first, values); }, entry.second);
  }
  writer.save(path);
}

/// Reads what `save_checkpoint` wrote. A damaged or newer file is refused with the cause.
inline State load_checkpoint(const std::filesystem::path& path) {
  SafetensorsReader reader(path);
  detail::check_checkpoint_version(path.c_str(), reader.metadata());
  State state;
  for (const TensorInfo& tensor : reader.tensors()) {
    state[tensor.name] = detail::read_state_array(path.c_str(), reader, tensor);
  }
  const auto checksum = reader.metadata().find(detail::kChecksumKey);
  if (checksum == reader.metadata().end() || checksum->second != detail::state_checksum(state)) {
    detail::fail(path.c_str(), {"the checkpoint is damaged: its arrays do not match its checksum"});
  }
  return state;
}

}  // namespace fakequant::io
