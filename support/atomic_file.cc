#include "support/atomic_file.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "support/error.h"
#include "support/extension.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse {
namespace {

namespace fs = std::filesystem;

// An unnamed file gets its name through this folder.
constexpr const char* kOpenFiles = "/proc/self/fd";

// Renaming would replace a symlink or a device itself, not what it stands for.
fs::path destination_of(const fs::path& path) {
  std::error_code error;
  fs::path destination = fs::absolute(path, error);
  if (!error) destination = fs::weakly_canonical(destination, error);
  if (error) fail(ErrorKind::kIo, "cannot write {}: {}", quote(path.string()), error.message());
  if (fs::exists(destination, error) && !fs::is_regular_file(destination, error))
    fail(ErrorKind::kIo, "cannot write {}: it is not a regular file", quote(path.string()));
  return destination;
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path)
    : name_(quote(path.string())),
      destination_(destination_of(path)),
      temporary_(destination_.parent_path() / fmt::format(".tilefuse-{:08x}.part", std::random_device{}())) {
  // Few large writes are quicker, and Linux caches the file in pieces as large, which are quicker to read.
  constexpr size_t kBufferBytes = 2 << 20;
  buffer_.resize(kBufferBytes);
  // One that replaces another is private until it has that one's permissions.
  const mode_t mode = access(destination_.c_str(), F_OK) == 0 ? 0600 : 0666;
  int descriptor = access(kOpenFiles, F_OK) == 0
                       ? open(destination_.parent_path().c_str(), O_WRONLY | O_CLOEXEC | O_TMPFILE, mode)
                       : -1;
  is_unnamed_ = descriptor >= 0;
  if (!is_unnamed_) descriptor = open(temporary_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, mode);
  check(descriptor >= 0);
  file_ = {fdopen(descriptor, "wb"), std::fclose};
  check(file_ != nullptr);
  std::setvbuf(file_.get(), buffer_.data(), _IOFBF, buffer_.size());
}

AtomicFile::~AtomicFile() { unlink(temporary_.c_str()); }

void AtomicFile::write(std::span<const std::byte> bytes) {
  check(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

void AtomicFile::commit() {
  check(std::fflush(file_.get()) == 0);
  inherit_permissions();
  check(fsync(fileno(file_.get())) == 0);
  // A link cannot replace a file, so that takes the temporary name for an instant.
  if (!is_unnamed_ || !link_as(destination_)) {
    check(!is_unnamed_ || link_as(temporary_));
    check(std::rename(temporary_.c_str(), destination_.c_str()) == 0);
  }
  sync_folder();
}

void AtomicFile::inherit_permissions() const {
  struct stat old{};
  if (stat(destination_.c_str(), &old) != 0) return;
  const int file = fileno(file_.get());

  constexpr const char* kAccessList = "system.posix_acl_access";
  std::string list(XATTR_SIZE_MAX, '\0');
  if (const ssize_t size = getxattr(destination_.c_str(), kAccessList, list.data(), list.size()); size > 0) {
    check(fsetxattr(file, kAccessList, list.data(), size, 0) == 0);
  } else {
    fremovexattr(file, kAccessList);  // The folder may have given it one.
  }

  // Only root can give a file away. If the group cannot stay either, the new one gets no more than anyone.
  const bool has_group = fchown(file, old.st_uid, old.st_gid) == 0 || fchown(file, -1, old.st_gid) == 0;
  const mode_t allowed = has_group ? ACCESSPERMS : S_IRWXU | (old.st_mode & S_IRWXO) << 3 | S_IRWXO;
  check(fchmod(file, old.st_mode & allowed) == 0 || errno == EPERM || errno == ENOTSUP);  // FAT has no modes.
}

bool AtomicFile::link_as(const fs::path& path) const {
  const std::string self = fmt::format("{}/{}", kOpenFiles, fileno(file_.get()));
  return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

// A folder that may only be written to cannot be synced, and neither can those of some file systems.
void AtomicFile::sync_folder() const {
  const Descriptor folder(open(destination_.parent_path().c_str(), O_RDONLY | O_CLOEXEC | O_DIRECTORY));
  check(folder.number() < 0 ? errno == EACCES : fsync(folder.number()) == 0 || errno == EINVAL);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) fail(ErrorKind::kIo, "cannot write {}: {}", name_, std::generic_category().message(errno));
}

void check_replaceable(const fs::path& path, const FileKind& kind, std::span<const fs::path> sources) {
  const fs::path destination = destination_of(path);
  std::error_code ignored;
  if (!fs::exists(destination, ignored)) return;
  if (!has_extension(destination, kind.extension) && !fs::is_empty(destination, ignored) &&
      (kind.magic.empty() || !file_starts_with(destination, kind.magic))) {
    fail(ErrorKind::kInvalidArgument, "will not overwrite {}, which is not {}", quote(path.string()),
         kind.name);
  }
  for (const fs::path& source : sources) {
    if (!fs::equivalent(destination, source, ignored)) continue;
    fail(ErrorKind::kInvalidArgument, "will not overwrite {} with {}: it is one of the files that were read",
         quote(path.string()), kind.name);
  }
}

}  // namespace tilefuse
