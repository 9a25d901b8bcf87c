// MPI only moves bytes here. Its own reductions saturate int8, drop NaN, lack bfloat16, and choose their
// order by the length of the buffer.
#include "runtime/transport.h"

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace tilefuse::mpi {
namespace {

using namespace std::chrono_literals;

enum Tag { kData, kNotice };

// The state of MPI in this process. The mutex lets it run at MPI_THREAD_SERIALIZED, which is faster.
struct Library {
  std::mutex mutex;
  bool has_failed = false;
};

Library& library() {
  static Library instance;
  return instance;
}

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

// After a failure MPI_Finalize could wait for ever. mpirun then ends the job as soon as one process exits,
// so the others get a moment to print their messages.
void shut_down() {
  if (library().has_failed) {
    std::this_thread::sleep_for(100ms);
  } else if (!is_finalized()) {
    MPI_Finalize();
  }
}

// Gives what is wrong, if anything. A host program that has started MPI also ends it.
std::string start_up() {
  int is_started = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&is_started);
  if (is_finalized()) return "it has been finalized";
  if (is_started) {
    MPI_Query_thread(&level);
  } else if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level) == MPI_SUCCESS) {
    std::atexit(shut_down);
  } else {
    return "MPI_Init_thread failed";
  }
  return level >= MPI_THREAD_SERIALIZED ? "" : "it must be initialized with at least MPI_THREAD_SERIALIZED";
}

runtime::World survey(MPI_Comm all) {
  runtime::World world;
  MPI_Comm_rank(all, &world.rank);
  MPI_Comm_size(all, &world.size);
  MPI_Comm host = MPI_COMM_NULL;
  int neighbours = 0;
  MPI_Comm_split_type(all, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_size(host, &neighbours);
  world.spans_hosts = neighbours < world.size;

  cpu_set_t own{};
  sched_getaffinity(0, sizeof own, &own);
  std::vector<cpu_set_t> cores(neighbours);
  MPI_Allgather(&own, sizeof own, MPI_BYTE, cores.data(), sizeof own, MPI_BYTE, host);
  MPI_Comm_free(&host);
  const auto overlaps = [&](cpu_set_t other) {
    CPU_AND(&other, &other, &own);
    return CPU_COUNT(&other) > 0;
  };
  world.core_sharers = std::max(1, static_cast<int>(std::ranges::count_if(cores, overlaps)));
  return world;
}

class MpiTransport final : public runtime::Transport {
 public:
  MpiTransport() {
    MPI_Comm_dup(MPI_COMM_WORLD, &all_);
    world_ = survey(all_);
    MPI_Comm_set_errhandler(all_, MPI_ERRORS_RETURN);
    pending_.resize(world_.size);
    const size_t most = world_.size * (kMaxPendingSends + 1) + 1;
    requests_.reserve(most);
    counters_.reserve(most);
    finished_.reserve(most);
    listen();
  }

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override {
    const std::scoped_lock lock(library().mutex);
    if (!is_finalized()) drop_requests();
  }

  runtime::World world() const override { return world_; }

  void send(int peer, std::span<const std::byte> bytes) override {
    const std::scoped_lock lock(library().mutex);
    if (is_finalized()) return;  // A goodbye may outlive the host's MPI.
    in_pieces(bytes, [&](const std::byte* data, int size) {
      return MPI_Isend(data, size, MPI_BYTE, peer, kData, all_, add_request(pending_[peer].sends));
    });
  }

  void receive(int peer, std::span<std::byte> bytes) override {
    const std::scoped_lock lock(library().mutex);
    in_pieces(bytes, [&](std::byte* data, int size) {
      return MPI_Irecv(data, size, MPI_BYTE, peer, kData, all_, add_request(pending_[peer].receives));
    });
  }

  std::optional<std::string> poll() override {
    const std::scoped_lock lock(library().mutex);
    advance();
    if (pending_notices_ == 0) return notice_.data();
    return error_;
  }

  bool is_sending(int peer) const override { return pending_[peer].sends > 0; }
  bool is_receiving(int peer) const override { return pending_[peer].receives > 0; }

  // Every rank that learns of a failure repeats it to all. So a rank that has heard it from each of the
  // others knows that they are all about to report it, and need not wait any longer for them.
  void leave(const std::string& reason) override {
    const std::scoped_lock lock(library().mutex);
    library().has_failed = true;
    reason_ = reason.substr(0, notice_.size() - 1);
    for (int peer = 0; peer < world_.size; ++peer) {
      if (peer == world_.rank) continue;
      MPI_Isend(reason_.c_str(), static_cast<int>(reason_.size() + 1), MPI_CHAR, peer, kNotice, all_,
                add_request(pending_[peer].sends));
    }
    const auto deadline = std::chrono::steady_clock::now() + 1s;
    for (int heard = 0; heard + 1 < world_.size && std::chrono::steady_clock::now() < deadline;) {
      advance();
      if (pending_notices_ > 0) {
        std::this_thread::sleep_for(100us);
      } else if (++heard + 1 < world_.size) {
        listen();
      }
    }
    drop_requests();
  }

 private:
  struct Pending {
    int sends = 0;
    int receives = 0;
  };

  // MPI counts in int.
  template <class Byte>
  void in_pieces(std::span<Byte> bytes, const auto& start) {
    constexpr size_t kLongest = size_t{1} << 30;
    for (size_t offset = 0; offset < bytes.size(); offset += kLongest)
      check(start(bytes.data() + offset, static_cast<int>(std::min(kLongest, bytes.size() - offset))));
  }

  MPI_Request* add_request(int& counter) {
    ++*counters_.emplace_back(&counter);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  void listen() {
    check(MPI_Irecv(notice_.data(), static_cast<int>(notice_.size()), MPI_CHAR, MPI_ANY_SOURCE, kNotice, all_,
                    add_request(pending_notices_)));
  }

  void advance() {
    int count = 0;
    finished_.resize(requests_.size());
    check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, finished_.data(),
                       MPI_STATUSES_IGNORE));
    for (int i = 0; i < count; ++i) --*std::exchange(counters_[finished_[i]], nullptr);
    if (count <= 0) return;
    size_t kept = 0;
    for (size_t i = 0; i < requests_.size(); ++i) {
      if (!counters_[i]) continue;
      requests_[kept] = requests_[i];
      counters_[kept++] = counters_[i];
    }
    requests_.resize(kept);
    counters_.resize(kept);
  }

  // Open MPI cancels receives only, so a last send still goes out.
  void drop_requests() {
    for (MPI_Request& request : requests_) {
      if (request == MPI_REQUEST_NULL) continue;
      MPI_Cancel(&request);
      MPI_Request_free(&request);
    }
    requests_.clear();
    counters_.clear();
  }

  void check(int status) {
    if (status == MPI_SUCCESS || error_) return;
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    error_ = "rank " + std::to_string(world_.rank) + " lost its connection: " + text.data();
  }

  MPI_Comm all_ = MPI_COMM_NULL;
  runtime::World world_;
  std::vector<Pending> pending_;  // For each peer.
  int pending_notices_ = 0;

  std::vector<MPI_Request> requests_;
  std::vector<int*> counters_;  // For each request, the one above that counts it.
  std::vector<int> finished_;

  std::array<char, 2048> notice_{};  // Short enough to be sent without waiting for the receiver.
  std::string reason_;
  std::optional<std::string> error_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) runtime::Transport* tilefuse_open_transport_1(
    std::string& error) {
  const std::scoped_lock lock(library().mutex);
  error = start_up();
  return error.empty() ? new MpiTransport() : nullptr;
}

}  // namespace tilefuse::mpi
