// A sender only shows where its bytes are, and the receiver copies them.
#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "runtime/transports.h"
#include "support/error.h"
#include "support/memory.h"

namespace tilefuse::runtime {
namespace {

// From one rank to another.
struct alignas(kAlignment) Channel {
  std::array<std::span<const std::byte>, Transport::kMaxPendingSends> messages;
  std::atomic<uint64_t> sent;
  std::atomic<uint64_t> taken;
  std::mutex copying;  // Keeps a sender from leaving while its bytes are read.

  bool has_message() const { return sent.load() != taken.load(); }
};

struct alignas(kAlignment) Presence {
  std::atomic<bool> has_answered;
  std::atomic<bool> has_finished;
};

struct Switchboard {
  explicit Switchboard(size_t count) : channels(count * count), ranks(count) {}

  std::vector<Channel> channels;
  std::vector<Presence> ranks;
  std::once_flag first_to_leave;
  std::string reason;
  std::atomic<bool> is_broken;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Switchboard> board, int rank, int size)
      : board_(std::move(board)), rank_(rank), size_(size), targets_(size) {}
  ThreadTransport(const ThreadTransport&) = delete;
  ThreadTransport& operator=(const ThreadTransport&) = delete;
  ~ThreadTransport() override { board_->ranks[rank_].has_finished = true; }

  World world() const override { return {.rank = rank_, .size = size_, .core_sharers = size_}; }
  size_t short_length(int /*peer*/) const override { return 1024; }

  void send(int peer, std::span<const std::byte> bytes) override {
    Channel& out = channel(rank_, peer);
    out.messages[out.sent % kMaxPendingSends] = bytes;
    ++out.sent;
  }

  void receive(int peer, std::span<std::byte> bytes) override { targets_[peer] = bytes; }

  std::optional<std::string> poll() override {
    board_->ranks[rank_].has_answered.store(true, std::memory_order_relaxed);
    for (int peer = 0; peer < size_; ++peer) {
      Channel& in = channel(peer, rank_);
      std::optional<std::span<std::byte>>& target = targets_[peer];
      // A rank that was ended by a failure has announced it first.
      if (target && board_->ranks[peer].has_finished && !board_->is_broken)
        return fmt::format("rank {} has finished, but rank {} still waits for it", peer, rank_);
      if (!target || !in.has_message()) continue;
      const std::scoped_lock lock(in.copying);
      if (board_->is_broken) break;
      const std::span<const std::byte> message = in.messages[in.taken % kMaxPendingSends];
      if (message.size() > target->size())
        return fmt::format("rank {} sent {} bytes in place of {}", peer, message.size(), target->size());
      std::ranges::copy(message, target->begin());
      target.reset();
      ++in.taken;
    }
    return board_->is_broken ? std::optional(board_->reason) : std::nullopt;
  }

  bool is_sending(int peer) const override { return channel(rank_, peer).has_message(); }
  bool is_receiving(int peer) const override { return targets_[peer].has_value(); }

  void ping_all() override {
    for (Presence& rank : board_->ranks) rank.has_answered = false;
  }
  bool has_answered(int peer) const override { return board_->ranks[peer].has_answered; }

  void leave(const std::string& reason) override {
    std::call_once(board_->first_to_leave, [&] {
      board_->reason = reason;
      board_->is_broken = true;
    });
    for (int peer = 0; peer < size_; ++peer) const std::scoped_lock wait(channel(rank_, peer).copying);
  }

 private:
  Channel& channel(int from, int to) const { return board_->channels[from * size_ + to]; }

  std::shared_ptr<Switchboard> board_;
  int rank_;
  int size_;
  std::vector<std::optional<std::span<std::byte>>> targets_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> connect_threads(int ranks) {
  const auto board = std::make_shared<Switchboard>(ranks);
  std::vector<std::unique_ptr<Transport>> ends;
  for (int rank = 0; rank < ranks; ++rank)
    ends.push_back(std::make_unique<ThreadTransport>(board, rank, ranks));
  return ends;
}

}  // namespace tilefuse::runtime
