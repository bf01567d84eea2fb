// Finding the tensors to measure. Every file is checked before any is measured.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/io/safetensors.hpp"
#include "rounding/distributions.hpp"
#include "rounding/log.hpp"
#include "rounding/npy.hpp"
#include "rounding/settings.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

inline std::vector<Source> open_safetensors(const std::filesystem::path& path) {
  const auto reader = std::make_shared<fq::io::SafetensorsReader>(path);
  std::vector<Source> sources;
  for (const fq::io::TensorInfo& tensor : reader->tensors()) {
    Source source{tensor.name, tensor.shape, fq::io::to_string(tensor.dtype), nullptr};
    if (const Decoder decode = decoder(tensor.dtype)) {
      source.load = [=, name = tensor.name] { return decode(reader->read_bytes(name)); };
    }
    sources.push_back(std::move(source));
  }
  return sources;
}

/// A file's content decides how it is read. Its extension only decides which error it gets.
inline std::vector<Source> open_file(const std::filesystem::path& path) {
  InputFile file(path);
  if (has_npy_magic(file) || path.extension() == ".npy") return {open_npy(path)};
  return open_safetensors(path);
}

inline std::vector<Source> all_sources(const Settings& settings) {
  std::vector<Source> sources;
  for (const std::string& file : settings.files) {
    for (Source& source : open_file(file)) {
      if (settings.files.size() > 1 && source.name != file) source.file = file;
      sources.push_back(std::move(source));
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

inline std::vector<Source> select_sources(const Settings& settings, Log& log) {
  std::vector<Source> selected;
  for (Source& source : all_sources(settings)) {
    const bool included = settings.include.empty() || matches_any(settings.include, source.name);
    if (!included || matches_any(settings.exclude, source.name)) continue;
    if (!source.load) {
      log.note("skipped " + source.full_name() + ": it holds " + source.stored_as +
               ", not floats of 16, 32 or 64 bits");
    } else if (elements(source.shape) == 0) {
      log.note("skipped " + source.full_name() + ": it is empty");
    } else if (elements(source.shape) > settings.max_values) {
      throw std::invalid_argument(fq::detail::join(
          {source.full_name(), " has ", elements(source.shape), " values, over the limit of ",
           settings.max_values, "; raise --max-values or leave it out with --exclude"}));
    } else {
      selected.push_back(std::move(source));
    }
  }
  if (selected.empty())
    throw std::invalid_argument(
        "no float tensor is left to measure; --include and --exclude match whole names");
  return selected;
}

}  // namespace rounding
