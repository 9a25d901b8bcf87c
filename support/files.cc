#include "support/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse {
namespace {

namespace fs = std::filesystem;

std::string last_system_error() { return std::generic_category().message(errno); }

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

}  // namespace

SharedBytes map_file(const fs::path& path) {
  const auto refuse = [&](std::string_view why) {
    fail(ErrorKind::kIo, "cannot read {}: {}", quote(path.string()), why);
  };
  // O_NONBLOCK keeps a named pipe from stalling the open.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status{};
  if (file.number < 0 || fstat(file.number, &status) != 0) refuse(last_system_error());
  if (!S_ISREG(status.st_mode))
    refuse(S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a regular file");

  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (address == MAP_FAILED) refuse(last_system_error());
  madvise(address, size, MADV_HUGEPAGE);
  return {std::shared_ptr<void>(address, [size](void* mapping) { munmap(mapping, size); }),
          {static_cast<const std::byte*>(address), size}};
}

AtomicFile::AtomicFile(const fs::path& path) : name_(quote(path.string())) {
  // Renaming would replace a symlink or a device itself, not what it stands for.
  std::error_code error;
  destination_ = fs::weakly_canonical(path, error);
  if (error) fail(ErrorKind::kIo, "cannot write {}: {}", name_, error.message());
  if (fs::exists(destination_, error) && !fs::is_regular_file(destination_, error)) {
    fail(ErrorKind::kIo, "cannot write {}: it is not a regular file", name_);
  }
  temporary_ = destination_.parent_path() / fmt::format(".tilefuse-{:08x}.part", std::random_device{}());
  file_ = std::fopen(temporary_.c_str(), "wbxe");
  check(file_ != nullptr);
  // Linux caches a file in pieces as large as the writes that made it, and maps whole ones as huge pages.
  constexpr size_t kHugePage = 2 << 20;
  buffer_.resize(kHugePage);
  std::setvbuf(file_, buffer_.data(), _IOFBF, buffer_.size());
}

AtomicFile::~AtomicFile() {
  std::fclose(file_);
  unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  check(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_) == bytes.size());
}

void AtomicFile::commit() {
  check(std::fflush(file_) == 0 && fsync(fileno(file_)) == 0);
  check(std::rename(temporary_.c_str(), destination_.c_str()) == 0);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) fail(ErrorKind::kIo, "cannot write {}: {}", name_, last_system_error());
}

}  // namespace tilefuse
