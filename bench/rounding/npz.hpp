// NumPy's .npz files: zip archives of .npy files.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "rounding/npy.hpp"
#include "rounding/tensor.hpp"
#include "rounding/text.hpp"
#include "rounding/zip.hpp"

namespace rounding {

/// Members that are not arrays of numbers cannot be loaded, so the others can still be measured.
inline Source open_npz_member(const ZipArchive& archive, const ZipEntry& entry,
                              const Reopened<ZipArchive>& later) {
  const std::string name =
      entry.name.substr(0, entry.name.size() - (ends_with(entry.name, ".npy") ? 4 : 0));
  ZipMember member(archive, entry);
  if (!has_npy_magic(member)) {
    if (name != entry.name) member.refuse({"it does not begin with NumPy's signature"});
    return {name, {}, "no array", nullptr};
  }
  try {
    const NpyArray array = read_npy_array(member);
    if (array.spare_bytes > 0) refuse_spare_bytes(member, array);
    Source source{name, array.header.shape, array.header.descr, nullptr};
    if (array.type.decode() == nullptr) return source;
    source.load = [=] {
      ZipMember reopened(later.get(), entry);
      std::vector<float> values = read_npy_values(reopened, array);
      reopened.verify_checksum();
      return values;
    };
    return source;
  } catch (const NotNumbers& other) {
    return {name, {}, other.held, nullptr};
  }
}

inline std::vector<Source> open_npz(const std::filesystem::path& path) {
  const ZipArchive archive(path);
  const std::vector<ZipEntry> entries = archive.entries();
  for (const ZipEntry& entry : entries) {
    if (ends_with(entry.name, ".pkl")) {
      archive.refuse({"this is a PyTorch pickle, which is never loaded; save it as safetensors"});
    }
  }
  const Reopened<ZipArchive> later(path);
  std::vector<Source> sources;
  for (const ZipEntry& entry : entries) {
    if (!ends_with(entry.name, "/")) sources.push_back(open_npz_member(archive, entry, later));
  }
  return sources;
}

}  // namespace rounding
