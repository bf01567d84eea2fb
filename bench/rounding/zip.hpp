// The members of a zip archive, through libzip.
#pragma once

#include <zip.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "fakequant/core/error.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

inline constexpr std::int64_t kMaxZipMembers = 1'000'000;

struct ZipEntry {
  std::string name;
  std::uint64_t index;
  std::int64_t size;
};

[[noreturn]] inline void refuse_zip(const std::string& name, int code) {
  if (code == ZIP_ER_MEMORY) throw std::bad_alloc();
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  fq::detail::fail(name.c_str(), {"the zip archive is truncated or damaged (", cause, ")"});
}

class ZipArchive {
 public:
  explicit ZipArchive(const std::filesystem::path& path) : name_(path.string()) {
    int code = ZIP_ER_OK;
    handle_.reset(zip_open(path.c_str(), ZIP_RDONLY, &code));
    if (!handle_) refuse_zip(name_, code);
  }

  const std::string& name() const { return name_; }
  zip_t* handle() const { return handle_.get(); }

  /// Every member. Together they claim no more data than the file can hold.
  std::vector<ZipEntry> entries() const {
    constexpr std::uint64_t kBestDeflateRatio = 1032;
    const std::int64_t count = zip_get_num_entries(handle(), 0);
    if (count > kMaxZipMembers) refuse({count, " members are over the limit of ", kMaxZipMembers});
    std::uint64_t room = std::filesystem::file_size(name_);
    std::vector<ZipEntry> entries;
    for (std::uint64_t index = 0; index < static_cast<std::uint64_t>(count); ++index) {
      zip_stat_t info;
      if (zip_stat_index(handle(), index, 0, &info) != 0) refuse_last_call();
      if (info.encryption_method != ZIP_EM_NONE) refuse({info.name, " is encrypted"});
      if (info.comp_method != ZIP_CM_STORE && info.comp_method != ZIP_CM_DEFLATE) {
        refuse({info.name, " is neither stored nor deflated; save it again with NumPy"});
      }
      if (info.comp_size > room || info.size / kBestDeflateRatio > info.comp_size) {
        refuse({"the zip archive is damaged: ", info.name, " claims more data than it can hold"});
      }
      room -= info.comp_size;
      entries.push_back({info.name, index, static_cast<std::int64_t>(info.size)});
    }
    return entries;
  }

  [[noreturn]] void refuse_last_call() const {
    refuse_zip(name_, zip_error_code_zip(zip_get_error(handle())));
  }

  [[noreturn]] void refuse(fq::detail::Words words) const {
    fq::detail::fail(name_.c_str(), words);
  }

 private:
  std::string name_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> handle_{nullptr, zip_discard};
};

/// Reads one member as `InputFile` reads a file, but only forward.
class ZipMember {
 public:
  ZipMember(const ZipArchive& archive, const ZipEntry& entry)
      : name_(archive.name() + ":" + entry.name),
        size_(entry.size),
        handle_(zip_fopen_index(archive.handle(), entry.index, 0), zip_fclose) {
    if (!handle_) archive.refuse_last_call();
  }

  const char* name() const { return name_.c_str(); }
  std::int64_t size() const { return size_; }

  void read(std::int64_t offset, std::int64_t bytes, void* out) {
    std::string passed(static_cast<std::size_t>(offset - position_), '\0');
    read_all(offset - position_, passed.data());
    read_all(bytes, static_cast<char*>(out));
  }

  std::string text(std::int64_t offset, std::int64_t bytes) {
    std::string result(static_cast<std::size_t>(bytes), '\0');
    read(offset, bytes, result.data());
    return result;
  }

  /// For a member that has been read to its end: the read after that one compares the checksum.
  void verify_checksum() {
    char extra = 0;
    if (read_some(1, &extra) != 0) refuse({"the member holds more data than the archive says"});
  }

  [[noreturn]] void refuse(fq::detail::Words words) const { fq::detail::fail(name(), words); }

 private:
  std::int64_t read_some(std::int64_t bytes, char* out) {
    const std::int64_t count = zip_fread(handle_.get(), out, static_cast<std::uint64_t>(bytes));
    if (count < 0) refuse_zip(name_, zip_error_code_zip(zip_file_get_error(handle_.get())));
    position_ += count;
    return count;
  }

  /// In pieces, since zlib counts in 32 bits.
  void read_all(std::int64_t bytes, char* out) {
    for (const std::int64_t end = position_ + bytes; position_ < end;) {
      const std::int64_t count = read_some(std::min<std::int64_t>(end - position_, 1 << 30), out);
      if (count == 0) refuse({"the member is truncated before byte ", end});
      out += count;
    }
  }

  std::string name_;
  std::int64_t size_;
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> handle_;
  std::int64_t position_ = 0;
};

}  // namespace rounding
