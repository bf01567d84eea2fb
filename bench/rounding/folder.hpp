// Which files of a model's folder hold its weights.
#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <set>
#include <string>
#include <system_error>
#include <vector>

#include "rounding/log.hpp"
#include "rounding/safetensors.hpp"
#include "rounding/text.hpp"

namespace rounding {

inline constexpr std::size_t kMaxFolderEntries = 100'000;

using Paths = std::vector<std::filesystem::path>;

struct Listing {
  Paths indexes;
  Paths safetensors;
  Paths arrays;
  Paths folders;

  /// A model often comes in several forms, of which only one is to be counted.
  const Paths& weights() const {
    return !indexes.empty() ? indexes : !safetensors.empty() ? safetensors : arrays;
  }
};

/// In the order of the names, and without those that are hidden.
inline Listing list_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    paths.insert(entry.path());
    if (paths.size() > kMaxFolderEntries) {
      fq::detail::fail(folder.c_str(),
                       {"the folder is over the limit of ", kMaxFolderEntries, " entries"});
    }
  }
  if (error) fq::detail::fail(folder.c_str(), {"cannot open the folder: ", error.message()});
  Listing listing;
  for (const std::filesystem::path& path : paths) {
    const std::string name = lower_case(path.filename().string());
    if (name[0] == '.') continue;
    if (std::filesystem::is_directory(path, error)) {
      listing.folders.push_back(path);
    } else if (ends_with(name, ".safetensors.index.json")) {
      listing.indexes.push_back(path);
    } else if (ends_with(name, ".safetensors")) {
      listing.safetensors.push_back(path);
    } else if (ends_with(name, ".npy") || ends_with(name, ".npz")) {
      listing.arrays.push_back(path);
    }
  }
  return listing;
}

/// For a model's folder in a Hugging Face cache, its main or only revision. Otherwise `folder`.
inline std::filesystem::path current_snapshot(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  const fs::path snapshots = folder / "snapshots";
  if (!fs::is_directory(snapshots) || !fs::is_directory(folder / "blobs")) return folder;
  std::string main;
  std::ifstream(folder / "refs" / "main") >> std::setw(256) >> main;
  const Paths revisions = list_folder(snapshots).folders;
  for (const fs::path& revision : revisions) {
    if (revisions.size() == 1 || revision.filename() == main) return revision;
  }
  fq::detail::fail(folder.c_str(), {"it has no main revision; name a folder under snapshots"});
}

/// The weights of one folder. Its other files of tensors are noted.
inline Paths choose_weights(const Listing& listing, Log& log) {
  std::set<std::filesystem::path> read(listing.weights().begin(), listing.weights().end());
  for (const std::filesystem::path& index : listing.indexes) {
    for (const auto& shard : read_index(index)) read.insert(shard.first);
  }
  for (const Paths* paths : {&listing.safetensors, &listing.arrays}) {
    for (const std::filesystem::path& path : *paths) {
      if (read.count(path) == 0) log.skipped(path.string(), "is not among the model's files");
    }
  }
  return listing.weights();
}

/// The weights in a folder; or if it has none, as a pipeline's has not, in its own folders.
inline Paths weights_in(const std::filesystem::path& folder, Log& log) {
  const Listing top = list_folder(current_snapshot(folder));
  if (!top.weights().empty()) return choose_weights(top, log);
  Paths paths;
  for (const std::filesystem::path& part : top.folders) {
    const Paths weights = choose_weights(list_folder(part), log);
    paths.insert(paths.end(), weights.begin(), weights.end());
  }
  if (paths.empty()) {
    fq::detail::fail(folder.c_str(), {"the folder has no .safetensors, .npy or .npz file; a pickle "
                                      "such as pytorch_model.bin is never loaded"});
  }
  return paths;
}

}  // namespace rounding
