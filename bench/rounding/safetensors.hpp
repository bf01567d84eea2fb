// safetensors files, and the index that ties the shards of a model together.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/io/safetensors.hpp"
#include "rounding/tensor.hpp"
#include "rounding/text.hpp"

namespace rounding {

inline constexpr std::int64_t kMaxIndexBytes = std::int64_t{64} << 20;

inline std::vector<Source> open_safetensors(const std::filesystem::path& path) {
  const fq::io::SafetensorsReader reader(path);
  const Reopened<fq::io::SafetensorsReader> later(path);
  std::vector<Source> sources;
  for (const fq::io::TensorInfo& tensor : reader.tensors()) {
    Source source{tensor.name, tensor.shape, fq::io::to_string(tensor.dtype), nullptr};
    if (const Decoder decode = decoder(tensor.dtype)) {
      source.load = [=] {
        const fq::io::TensorInfo& now = later.get().info(tensor.name);
        if (now.shape != tensor.shape || now.dtype != tensor.dtype) {
          fq::detail::fail(path.c_str(), {"the file has changed since its header was read"});
        }
        return decode(later.get().read_bytes(tensor.name));
      };
    }
    sources.push_back(std::move(source));
  }
  return sources;
}

/// The names of the tensors in each shard.
using ShardMap = std::map<std::filesystem::path, std::set<std::string>>;

/// Shards lie beside `path` as it is given: in a Hugging Face cache it is a link to another folder.
inline ShardMap read_index(const std::filesystem::path& path) {
  using fq::detail::quoted_name;
  fq::detail::InputFile file(path);
  if (file.size() > kMaxIndexBytes) {
    file.refuse({"an index of ", file.size(), " bytes is over the limit of 64 MiB"});
  }
  nlohmann::json root;
  try {
    root = nlohmann::json::parse(file.text(0, file.size()));
  } catch (const nlohmann::json::exception& error) {
    fq::detail::refuse_pickles_and_pointers(file);
    file.refuse({"this is not JSON in UTF-8: ", shortened(plain_text(error.what()), 300)});
  }
  const auto weights = root.find("weight_map");
  if (weights == root.end() || !weights->is_object()) {
    file.refuse({"this is not the index of a model: it has no weight_map of tensors to files"});
  }
  ShardMap shards;
  for (const auto& item : weights->items()) {
    const std::string name = item.value().is_string() ? item.value().get<std::string>() : "";
    const std::filesystem::path shard = std::filesystem::path(name).lexically_normal();
    if (name.empty() || name.find('\0') != std::string::npos || shard.is_absolute() ||
        *shard.begin() == "..") {
      file.refuse({"tensor ", quoted_name(item.key()), " needs a file within the index's folder"});
    }
    shards[path.parent_path() / shard].insert(item.key());
  }
  return shards;
}

inline std::vector<Source> open_index(const std::filesystem::path& path) {
  std::vector<Source> sources;
  for (auto& [shard, names] : read_index(path)) {
    for (Source& source : open_safetensors(shard)) {
      source.listed = names.erase(source.name) != 0;
      sources.push_back(std::move(source));
    }
    if (!names.empty()) {
      fq::detail::fail(path.c_str(), {"tensor ", fq::detail::quoted_name(*names.begin()),
                                      " is not in ", shard.string()});
    }
  }
  return sources;
}

}  // namespace rounding
