#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "support/memory.h"

namespace tilefuse {

// Maps a whole file read-only. Pages are read when they are first touched.
SharedBytes map_file(const std::filesystem::path& path);

// A file that appears whole or not at all: it is written beside its destination and renamed over it.
// Whoever has the old file mapped keeps the old contents.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }

  // Publishes the file. Without this call nothing changes on disk.
  void commit();

 private:
  void check(bool succeeded) const;

  std::string name_;
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  std::string buffer_;
  std::FILE* file_ = nullptr;
};

}  // namespace tilefuse
