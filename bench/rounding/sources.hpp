// Finding the tensors to measure. Every file is checked before any is measured.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "rounding/distributions.hpp"
#include "rounding/folder.hpp"
#include "rounding/log.hpp"
#include "rounding/npy.hpp"
#include "rounding/safetensors.hpp"
#include "rounding/settings.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

/// `open_npz`; or null in a program that does not link libzip, which then refuses archives.
using OpenArchive = std::vector<Source> (*)(const std::filesystem::path&);

/// A file of tensors is read as its content says. Its extension only decides which error it gets,
/// and marks an index.
inline std::vector<Source> open_file(const std::filesystem::path& path,
                                     OpenArchive open_archive = nullptr) {
  InputFile file(path);
  const std::string start = file.text(0, std::min<std::int64_t>(file.size(), 8));
  const std::string extension = lower_case(path.extension().string());
  const bool starts_with_length = ends_with(start, {"\0\0\0\0", 4});
  const bool is_zip =
      (starts_with(start, "PK\3\4") && !starts_with_length) || starts_with(start, "PK\5\6");
  if (is_zip && open_archive != nullptr) return open_archive(path);
  if (starts_with(start, kNpyMagic)) return {open_npy(path)};
  if (!starts_with_length) {
    if (extension == ".npy") return {open_npy(path)};
    if (extension == ".json") return open_index(path);
    if (extension == ".npz") {
      fq::detail::refuse_pickles_and_pointers(file);
      file.refuse({"this is not an .npz file: it does not begin as a zip archive does"});
    }
  }
  return open_safetensors(path);
}

/// The files that were named, and the weights of the folders.
inline Paths input_files(const Settings& settings, Log& log) {
  Paths files;
  for (const std::string& name : settings.files) {
    std::error_code unknown;
    const Paths found =
        std::filesystem::is_directory(name, unknown) ? weights_in(name, log) : Paths{name};
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

inline std::vector<Source> all_sources(const Settings& settings, OpenArchive open_archive,
                                       Log& log) {
  std::vector<Source> sources;
  const Paths files = input_files(settings, log);
  for (const std::filesystem::path& file : files) {
    try {
      for (Source& source : open_file(file, open_archive)) {
        if (files.size() > 1 && source.name != file.string()) source.file = file.string();
        sources.push_back(std::move(source));
      }
    } catch (const std::bad_alloc&) {
      throw std::runtime_error(file.string() + ": there is too little memory to list its tensors");
    }
  }
  if (settings.files.empty()) {
    for (const std::string& name : settings.distributions) {
      sources.push_back(distribution(name, {512, 1024}, settings.seed));
    }
  }
  return sources;
}

inline bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

inline std::vector<Source> select_sources(const Settings& settings, OpenArchive open_archive,
                                          Log& log) {
  std::vector<Source> selected;
  for (Source& source : all_sources(settings, open_archive, log)) {
    const bool included = settings.include.empty() || matches_any(settings.include, source.name);
    if (!included || matches_any(settings.exclude, source.name)) continue;
    if (!source.listed) {
      log.skipped(source.full_name(), "is in a shard but not in the index");
    } else if (!source.load) {
      log.skipped(source.full_name(),
                  "holds " + source.stored_as + ", not floats of 16, 32 or 64 bits");
    } else if (elements(source.shape) == 0) {
      log.skipped(source.full_name(), "is empty");
    } else if (elements(source.shape) > settings.max_values) {
      throw std::invalid_argument(fq::detail::join(
          {source.full_name(), " has ", elements(source.shape), " values, over the limit of ",
           settings.max_values, "; raise --max-values or leave it out with --exclude"}));
    } else {
      selected.push_back(std::move(source));
    }
  }
  if (selected.empty()) {
    log.summarize();
    throw std::invalid_argument(
        "no float tensor is left to measure; --include and --exclude match whole names");
  }
  return selected;
}

}  // namespace rounding
