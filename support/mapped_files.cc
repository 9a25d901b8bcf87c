#include "support/mapped_files.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <map>
#include <mutex>
#include <tuple>

#include "support/files.h"

namespace tilefuse {

namespace fs = std::filesystem;

// It keeps no descriptor, since a model may have a file for each of thousands of tensors.
struct MappedFiles::File {
  fs::path path;
  struct stat status;
  std::atomic<bool> has_faulted = false;
};

namespace {

// Keeps a fault in any of the mappings from ending the process. Its handler may lock the mutex: a fault comes
// to the thread that touched the page, and no thread touches one while it has the lock.
class FaultGuard {
 public:
  static FaultGuard& instance() {
    static FaultGuard& guard = *new FaultGuard;  // The handler outlives all static objects.
    return guard;
  }

  void add(std::byte* address, std::shared_ptr<MappedFiles::File> file) {
    const std::scoped_lock lock(mutex_);
    files_.emplace(address, std::move(file));
  }

  void remove(std::byte* address) {
    const std::scoped_lock lock(mutex_);
    files_.erase(address);
  }

  void drop_pages() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [start, file] : files_) madvise(start, file->status.st_size, MADV_DONTNEED);
  }

  static inline std::atomic<bool> is_installed = false;

 private:
  FaultGuard() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    action.sa_sigaction = [](int number, siginfo_t* info, void* context) {
      if (info->si_code != BUS_ADRERR || !instance().replace_by_zeros(static_cast<std::byte*>(info->si_addr)))
        instance().pass_on(number, info, context);
    };
    sigaction(SIGBUS, &action, &previous_);
    is_installed = true;
  }

  // The whole mapping goes at once, since the job's result is lost in any case.
  bool replace_by_zeros(std::byte* address) {
    const std::scoped_lock lock(mutex_);
    const auto next = files_.upper_bound(address);
    if (next == files_.begin()) return false;
    const auto& [start, file] = *std::prev(next);
    if (address >= start + file->status.st_size) return false;
    file->has_faulted = true;
    return mmap(start, file->status.st_size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
           MAP_FAILED;
  }

  void pass_on(int number, siginfo_t* info, void* context) const {
    if (previous_.sa_handler == SIG_DFL || previous_.sa_handler == SIG_IGN) {
      sigaction(number, &previous_, nullptr);
      raise(number);
    } else if (previous_.sa_flags & SA_SIGINFO) {
      previous_.sa_sigaction(number, info, context);
    } else {
      previous_.sa_handler(number);
    }
  }

  std::mutex mutex_;
  std::map<std::byte*, std::shared_ptr<MappedFiles::File>> files_;
  struct sigaction previous_{};
};

// Unlike the time of the last write, that of the last change cannot be set back, as `cp -p` would.
auto version_of(const struct stat& status) {
  return std::tuple(status.st_dev, status.st_ino, status.st_size, status.st_ctim.tv_sec,
                    status.st_ctim.tv_nsec);
}

}  // namespace

void note_copied_weight(int64_t bytes) {
  constexpr int64_t kMostBytes = 64 << 20;
  static std::atomic<int64_t> copied = 0;
  copied += bytes;
  if (copied < kMostBytes || !FaultGuard::is_installed) return;
  copied = 0;
  FaultGuard::instance().drop_pages();
}

SharedBytes MappedFiles::map(const fs::path& path) {
  const InputFile input(path);
  const auto file = std::make_shared<File>(fs::absolute(path), input.status());
  files_.push_back(file);
  const size_t size = input.size();
  if (size == 0) return {};

  auto* address = static_cast<std::byte*>(mmap(nullptr, size, PROT_READ, MAP_PRIVATE, input.descriptor(), 0));
  if (address == MAP_FAILED) fail_to_read(path);
  const std::shared_ptr<std::byte> mapping(address, [size](std::byte* start) {
    FaultGuard::instance().remove(start);
    munmap(start, size);
  });
  madvise(address, size, MADV_HUGEPAGE);
  FaultGuard::instance().add(address, file);
  return {mapping, {address, size}};
}

std::vector<fs::path> MappedFiles::paths() const {
  std::vector<fs::path> all;
  for (const auto& file : files_) all.push_back(file->path);
  return all;
}

void MappedFiles::check_unchanged() const {
  for (const auto& file : files_) {
    struct stat now{};
    if (stat(file->path.c_str(), &now) != 0 || version_of(now) != version_of(file->status))
      fail_to_read(file->path, "it has changed since it was opened");
    if (file->has_faulted) fail_to_read(file->path, "its device has failed");
  }
}

}  // namespace tilefuse
