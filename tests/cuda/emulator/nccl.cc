// NCCL between the threads of one process. Unlike the real one, it refuses lengths that do not match.
// TILEFUSE_EMULATED_STALL lists the calls that never return: connect, exchange, close or abort.
#include "backend/cuda/driver/nccl.h"

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <thread>

#include "support/error.h"
#include "tests/cuda/emulator/streams.h"

namespace tilefuse::cuda {
namespace {

struct End {
  std::string id;
  int rank;
};

class Post {
 public:
  void send(const End& from, int to, std::span<const std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    letters_[{from.id, from.rank, to}].emplace_back(bytes.begin(), bytes.end());
    has_changed_.notify_all();
  }

  void receive(const End& at, int from, std::span<std::byte> bytes) {
    constexpr std::chrono::seconds kHang{60};
    std::unique_lock lock(mutex_);
    auto& waiting = letters_[{at.id, from, at.rank}];
    if (!has_changed_.wait_for(lock, kHang, [&] { return !waiting.empty(); }) ||
        waiting.front().size() != bytes.size())
      fail(ErrorKind::kInternal, "rank {} does not send what rank {} expects", from, at.rank);
    std::ranges::copy(waiting.front(), bytes.begin());
    waiting.pop_front();
  }

 private:
  std::mutex mutex_;
  std::condition_variable has_changed_;
  std::map<std::tuple<std::string, int, int>, std::deque<std::vector<std::byte>>> letters_;
};

Post& post() {
  static Post& shared = *new Post;  // A thread may still be waiting in it when the process exits.
  return shared;
}

void stall_if_asked(std::string_view call) {
  const char* asked = std::getenv("TILEFUSE_EMULATED_STALL");
  if (asked && std::string_view(asked).contains(call)) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

std::string Nccl::make_id() {
  static std::atomic<int> count = 0;
  return std::to_string(++count);
}

Nccl::Nccl(const std::string& id, const runtime::World& world)
    : handle_(new End{id, world.rank}, [](void* end) {
        stall_if_asked("abort");
        delete static_cast<End*>(end);
      }) {
  stall_if_asked("connect");
}

void Nccl::exchange(std::span<const runtime::Transfer> transfers, const Stream& /*stream*/) const {
  stall_if_asked("exchange");
  emulator::enqueue(
      [end = *static_cast<End*>(handle_.get()), all = std::vector(transfers.begin(), transfers.end())] {
        for (int peer = 0; peer < std::ssize(all); ++peer) {
          if (!all[peer].out.empty()) post().send(end, peer, all[peer].out);
        }
        for (int peer = 0; peer < std::ssize(all); ++peer) {
          if (!all[peer].in.empty()) post().receive(end, peer, all[peer].in);
        }
      });
}

void Nccl::check() const {}

void Nccl::close() {
  stall_if_asked("close");
  delete static_cast<End*>(handle_.release());
}

}  // namespace tilefuse::cuda
