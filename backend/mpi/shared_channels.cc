#include "backend/mpi/shared_channels.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <format>
#include <random>

namespace tilefuse::mpi {
namespace {

constexpr size_t kLineBytes = 64;
// A rank may start its next exchange before its peer has read the last.
constexpr size_t kSlots = 2;

// A row of a decoder and a handshake, or less where the ranks are so many that this would take much memory.
size_t longest_message_among(int ranks) {
  return std::max<size_t>((64 << 10) / ranks / kLineBytes * kLineBytes, 4 << 10) + 4 * kLineBytes;
}

size_t channel_bytes(size_t longest_message) { return kSlots * (kLineBytes + longest_message); }

// The space is taken at once, since a write to a full /dev/shm would kill the process.
std::shared_ptr<std::byte> map(const std::string& name, size_t bytes, bool creates) {
  const int file = shm_open(name.c_str(), O_RDWR | (creates ? O_CREAT | O_EXCL : 0), S_IRUSR | S_IWUSR);
  if (file < 0) return nullptr;
  void* address = posix_fallocate(file, 0, static_cast<off_t>(bytes)) == 0
                      ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                      : MAP_FAILED;
  close(file);
  if (address == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(address), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace

// MPI's own shared windows could only be freed by all ranks together, which a failure rules out.
std::optional<SharedChannels> SharedChannels::open(MPI_Comm host) {
  SharedChannels all{};
  MPI_Comm_size(host, &all.ranks);
  MPI_Comm_rank(host, &all.own);
  if (all.ranks == 1) return std::nullopt;
  all.longest_message = longest_message_among(all.ranks);
  const size_t bytes = channel_bytes(all.longest_message) * all.ranks * all.ranks;

  std::random_device random;
  uint64_t key = std::uniform_int_distribution<uint64_t>()(random);
  const auto name = [&] { return std::format("/tilefuse-{:x}", key); };
  if (all.own == 0) all.memory = map(name(), bytes, /*creates=*/true);
  MPI_Bcast(&key, 1, MPI_UINT64_T, 0, host);
  if (all.own != 0) all.memory = map(name(), bytes, /*creates=*/false);
  int is_mapped = all.memory ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &is_mapped, 1, MPI_INT, MPI_LAND, host);
  if (all.own == 0) shm_unlink(name().c_str());
  return is_mapped != 0 ? std::optional(all) : std::nullopt;
}

// The message follows it.
struct alignas(kLineBytes) SharedChannel::Slot {
  std::atomic<size_t> length;  // It is 0 while the slot is the sender's.

  std::byte* message() { return reinterpret_cast<std::byte*>(this + 1); }
};

SharedChannel::SharedChannel(const SharedChannels& all, int peer)
    : memory_(all.memory),
      longest_message_(all.longest_message),
      out_(memory_.get() + channel_bytes(longest_message_) * (all.own * all.ranks + peer)),
      in_(memory_.get() + channel_bytes(longest_message_) * (peer * all.ranks + all.own)) {}

SharedChannel::Slot& SharedChannel::slot_at(std::byte* channel, uint64_t message) const {
  return *reinterpret_cast<Slot*>(channel + message % kSlots * (sizeof(Slot) + longest_message_));
}

void SharedChannel::send(std::span<const std::byte> bytes) {
  queue_[queued_++ % queue_.size()] = bytes;
  flush();
}

bool SharedChannel::flush() {
  const uint64_t before = sent_;
  for (; is_sending() && slot_at(out_, sent_).length.load(std::memory_order_acquire) == 0; ++sent_) {
    Slot& slot = slot_at(out_, sent_);
    const std::span<const std::byte> bytes = queue_[sent_ % queue_.size()];
    std::ranges::copy(bytes, slot.message());
    slot.length.store(bytes.size(), std::memory_order_release);
  }
  return sent_ > before;
}

bool SharedChannel::poll() {
  const bool has_sent = flush();
  Slot& slot = slot_at(in_, received_);
  const size_t length = is_receiving() ? slot.length.load(std::memory_order_acquire) : 0;
  if (length == 0) return has_sent;
  std::copy_n(slot.message(), std::min(length, target_.size()), target_.data());
  slot.length.store(0, std::memory_order_release);
  target_ = {};
  ++received_;
  return true;
}

}  // namespace tilefuse::mpi
