// Reading files that another process may rewrite at any time.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string_view>
#include <utility>

#include "support/memory.h"

namespace tilefuse {

// Owns a file descriptor. A negative one stands for a call that has failed.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

 private:
  int number_;
};

// A regular file, open for reading. It stays the same file if its name is deleted or given to another.
// Everything here throws kIo.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_.number(); }
  // These two are as it was opened.
  const struct stat& status() const { return status_; }
  uint64_t size() const { return status_.st_size; }

  // Fills `bytes`, or throws. Any number of threads may read at once.
  void read(uint64_t offset, std::span<std::byte> bytes) const;
  SharedBytes read(uint64_t offset, uint64_t size) const;
  // Throws if it has been written to since it was opened.
  void check_unchanged() const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  struct stat status_{};
};

// A copy of the whole file, and never a mix of two versions of it.
SharedBytes read_file(const std::filesystem::path& path);

// Gives the bytes of a file, as `read_file` does.
using FileOpener = std::function<SharedBytes(const std::filesystem::path& path)>;

bool file_starts_with(const std::filesystem::path& path, std::string_view prefix);

// Throws kIo. The cause is by default that of the last system call.
[[noreturn]] void fail_to_read(const std::filesystem::path& path, std::string_view cause = {});

}  // namespace tilefuse
