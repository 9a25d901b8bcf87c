#include "support/files.h"

#include <fcntl.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse {

namespace fs = std::filesystem;

// O_NONBLOCK keeps a named pipe from stalling the open.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor() < 0 || fstat(descriptor(), &status_) != 0) fail_to_read(path_);
  if (!S_ISREG(status_.st_mode))
    fail_to_read(path_, S_ISDIR(status_.st_mode) ? "it is a folder" : "it is not a regular file");
}

void InputFile::read(uint64_t offset, std::span<std::byte> bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(descriptor(), bytes.data() + done, bytes.size() - done, static_cast<off_t>(offset + done)));
    if (count < 0) fail_to_read(path_);
    if (count == 0) fail_to_read(path_, "it has been cut short since it was opened");
    done += count;
  }
}

SharedBytes InputFile::read(uint64_t offset, uint64_t size) const {
  const std::shared_ptr<std::byte> memory = allocate_bytes(static_cast<int64_t>(size));
  read(offset, {memory.get(), size});
  return {memory, {memory.get(), size}};
}

void InputFile::check_unchanged() const {
  struct stat now{};
  if (fstat(descriptor(), &now) != 0) fail_to_read(path_);
  if (now.st_size != status_.st_size || now.st_mtim.tv_sec != status_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != status_.st_mtim.tv_nsec) {
    fail_to_read(path_, "it has changed since it was opened");
  }
}

SharedBytes read_file(const fs::path& path) {
  const InputFile file(path);
  SharedBytes contents = file.read(0, file.size());
  file.check_unchanged();
  return contents;
}

bool file_starts_with(const fs::path& path, std::string_view prefix) {
  const InputFile file(path);
  return file.size() >= prefix.size() && file.read(0, prefix.size()).text() == prefix;
}

void fail_to_read(const fs::path& path, std::string_view cause) {
  const std::string text = cause.empty() ? std::generic_category().message(errno) : std::string(cause);
  fail(ErrorKind::kIo, "cannot read {}: {}", quote(path.string()), text);
}

}  // namespace tilefuse
