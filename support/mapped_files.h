#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "support/files.h"

namespace tilefuse {

// The files that one job maps because they may be larger than the memory. Another process may rewrite them
// meanwhile, so the job must copy what it keeps, and trust its result only after `check_unchanged`.
//
// A page that cannot be read, as past the end of a file that was cut short, reads as zeros. For that, the
// first mapping installs a handler of SIGBUS, which passes every other fault on to the one before it.
class MappedFiles {
 public:
  struct File;

  // Maps a whole file read-only. Throws kIo.
  SharedBytes map(const std::filesystem::path& path);
  FileOpener opener() { return std::bind_front(&MappedFiles::map, this); }

  // These are absolute.
  std::vector<std::filesystem::path> paths() const;
  // Throws kIo if any has been changed, replaced or deleted since it was mapped, or could not be read.
  void check_unchanged() const;

 private:
  std::vector<std::shared_ptr<const File>> files_;
};

// Says that so many bytes have been copied, perhaps from such files. Now and then, all their pages then leave
// the process, so that a weight does not count twice. They are read again if they are needed.
void note_copied_weight(int64_t bytes);

}  // namespace tilefuse
