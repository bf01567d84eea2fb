// Reading and writing safetensors files. Needs nlohmann_json.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fakequant/core/error.hpp"
#include "fakequant/io/dtype.hpp"
#include "fakequant/io/file.hpp"
#include "fakequant/io/safetensors_header.hpp"

namespace fakequant::io {

/// The name of `dtype` in a safetensors header, such as "BF16".
inline std::string to_string(DType dtype) { return detail::stored_type(dtype).name; }

/// Checks a file's whole header when it opens, and then reads one tensor at a time.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path) : file_(path) {
    detail::SafetensorsHeader header = detail::read_safetensors_header(file_);
    metadata_ = std::move(header.metadata);
    for (detail::StoredTensor& tensor : header.tensors) {
      places_[tensor.info.name] = {tensors_.size(), header.data_start + tensor.begin,
                                   tensor.end - tensor.begin};
      tensors_.push_back(std::move(tensor.info));
    }
  }

  const Metadata& metadata() const { return metadata_; }

  /// Every tensor, in the order of its data in the file.
  const std::vector<TensorInfo>& tensors() const { return tensors_; }

  bool contains(const std::string& name) const { return places_.count(name) != 0; }

  const TensorInfo& info(const std::string& name) const { return tensors_[find(name).index]; }

  /// The elements, row-major. `T` must be the stored type: nothing is converted.
  template <class T>
  std::vector<T> read(const std::string& name) {
    constexpr DType kWanted = detail::stored_dtype<T>();
    if (info(name).dtype != kWanted) {
      file_.refuse({"tensor ", detail::quoted_name(name), " holds ", to_string(info(name).dtype),
                    ", not ", to_string(kWanted)});
    }
    return read_place<T>(find(name));
  }

  /// The bytes as they are stored, for any dtype.
  std::vector<std::uint8_t> read_bytes(const std::string& name) {
    return read_place<std::uint8_t>(find(name));
  }

 private:
  struct Place {
    std::size_t index;
    std::int64_t offset;
    std::int64_t bytes;
  };

  const Place& find(const std::string& name) const {
    const auto found = places_.find(name);
    if (found == places_.end()) file_.refuse({"no tensor is named ", detail::quoted_name(name)});
    return found->second;
  }

  template <class T>
  std::vector<T> read_place(const Place& place) {
    std::vector<T> values(static_cast<std::size_t>(place.bytes) / sizeof(T));
    file_.read(place.offset, place.bytes, values.data());
    return values;
  }

  detail::InputFile file_;
  Metadata metadata_;
  std::vector<TensorInfo> tensors_;
  std::map<std::string, Place> places_;
};

/// Collects copies of named arrays, and saves them as one file.
class SafetensorsWriter {
 public:
  /// Adds a tensor of any dtype from the `size` bytes that store it.
  void add_bytes(const TensorInfo& tensor, const void* bytes, std::size_t size) {
    const std::string& name = tensor.name;
    check_text(name);
    if (name == detail::kMetadataKey || entries_.count(name) != 0) {
      detail::fail(kOp, {"the name ", detail::quoted_name(name), " is already taken"});
    }
    const std::int64_t needed = detail::stored_bytes(kOp, tensor);
    if (size != static_cast<std::size_t>(needed)) {
      detail::fail(kOp, {"the shape and dtype of tensor ", detail::quoted_name(name), " need ",
                         needed, " bytes, got ", size});
    }
    if (size != 0 && bytes == nullptr) {
      detail::fail(kOp, {"the data of tensor ", detail::quoted_name(name), " is a null pointer"});
    }
    const auto* first = static_cast<const char*>(bytes);
    entries_[name] = {tensor, std::string(first, first + size)};
  }

  /// Adds the row-major tensor at `values`. A scalar has the shape `{}`.
  template <class T>
  void add(const std::string& name, const T* values, const std::vector<std::int64_t>& shape) {
    const TensorInfo tensor{name, detail::stored_dtype<T>(), shape};
    add_bytes(tensor, values, static_cast<std::size_t>(detail::stored_bytes(kOp, tensor)));
  }

  /// Adds a row-major tensor, whose shape must account for all of `values`.
  template <class T>
  void add(const std::string& name, const std::vector<T>& values,
           const std::vector<std::int64_t>& shape) {
    add_bytes({name, detail::stored_dtype<T>(), shape}, values.data(), values.size() * sizeof(T));
  }

  /// Adds a tensor with one axis.
  template <class T>
  void add(const std::string& name, const std::vector<T>& values) {
    add(name, values, {static_cast<std::int64_t>(values.size())});
  }

  void set_metadata(const std::string& key, const std::string& value) {
    check_text(key);
    check_text(value);
    metadata_.insert_or_assign(key, value);
  }

  /// Writes the file. If that fails or is interrupted, the file that was there stays whole.
  void save(const std::filesystem::path& path) const {
    const std::vector<const Entry*> order = widest_first();
    const std::string header = header_text(order);
    const std::uint64_t length = header.size();
    if (length > static_cast<std::uint64_t>(detail::kMaxHeaderBytes)) {
      detail::fail(kOp, {"a header of ", length, " bytes is over the limit of 100 MB"});
    }
    std::vector<std::string_view> pieces{{reinterpret_cast<const char*>(&length), sizeof length},
                                         header};
    for (const Entry* entry : order) pieces.emplace_back(entry->bytes);
    detail::replace_file(path, pieces);
  }

 private:
  static constexpr const char* kOp = "SafetensorsWriter";

  struct Entry {
    TensorInfo info;
    std::string bytes;
  };

  static void check_text(const std::string& text) {
    using OnError = nlohmann::json::error_handler_t;
    const nlohmann::json value = text;
    if (value.dump(-1, ' ', false, OnError::replace) !=
        value.dump(-1, ' ', false, OnError::ignore)) {
      detail::fail(kOp, {detail::quoted_name(text), " is not valid UTF-8"});
    }
  }

  /// This order, after a header padded to 8 bytes, aligns every tensor for readers that map it.
  std::vector<const Entry*> widest_first() const {
    std::vector<const Entry*> order;
    order.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) order.push_back(&entry);
    std::stable_sort(order.begin(), order.end(), [](const Entry* a, const Entry* b) {
      return detail::stored_type(a->info.dtype).bits > detail::stored_type(b->info.dtype).bits;
    });
    return order;
  }

  std::string header_text(const std::vector<const Entry*>& order) const {
    nlohmann::json root = nlohmann::json::object();
    if (!metadata_.empty()) root[detail::kMetadataKey] = metadata_;
    std::size_t offset = 0;
    for (const Entry* entry : order) {
      root[entry->info.name] = {{"dtype", to_string(entry->info.dtype)},
                                {"shape", entry->info.shape},
                                {"data_offsets", {offset, offset + entry->bytes.size()}}};
      offset += entry->bytes.size();
    }
    std::string text = root.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    return text;
  }

  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

}  // namespace fakequant::io
