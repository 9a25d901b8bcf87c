// MPI only moves bytes here. Its own reductions saturate int8, drop NaN, lack bfloat16, and choose their
// order by the length of the buffer.
#include "runtime/transport.h"

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "backend/mpi/library.h"
#include "backend/mpi/shared_channels.h"

namespace tilefuse::mpi {
namespace {

using namespace std::chrono_literals;

enum Tag { kData, kNotice };

// What may come from any rank at any time. It is short enough to be sent without waiting for the receiver.
struct Notice {
  enum Kind { kPing, kAnswer, kFailure };

  Kind kind;
  int rank;
  std::array<char, 2000> reason{};
};

// A rank on this host.
struct Neighbour {
  int rank;
  cpu_set_t cores;
};

// What a transport needs the other ranks' help to make.
struct Connection {
  MPI_Comm all = MPI_COMM_NULL;
  Neighbour own{};
  std::vector<Neighbour> neighbours;
  std::optional<SharedChannels> channels;
};

void connect(Connection& connection) {
  auto& [all, own, neighbours, channels] = connection;
  MPI_Comm_dup(MPI_COMM_WORLD, &all);
  MPI_Comm_rank(all, &own.rank);
  MPI_Comm host = MPI_COMM_NULL;
  int count = 0;
  MPI_Comm_split_type(all, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_size(host, &count);
  neighbours.resize(count);
  MPI_Allgather(&own, sizeof own, MPI_BYTE, neighbours.data(), sizeof own, MPI_BYTE, host);
  channels = SharedChannels::open(host);
  MPI_Comm_free(&host);
}

class MpiTransport final : public runtime::Transport {
 public:
  MpiTransport(const Connection& connection, Seconds timeout) : all_(connection.all), timeout_(timeout) {
    survey(connection);
    MPI_Comm_set_errhandler(all_, MPI_ERRORS_RETURN);
    for (const auto kind : {Notice::kPing, Notice::kAnswer, Notice::kFailure})
      outgoing_[kind] = {kind, world_.rank};
    const size_t most = size_t{32} * world_.size;  // Enough for any exchange of under 16 GB.
    requests_.reserve(most);
    counters_.reserve(most);
    finished_.reserve(most);
    listen();
  }

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override {
    const std::scoped_lock lock(library().mutex);
    if (!is_usable()) return;
    drop_requests();
    call_blocking(timeout_, "freed their communicator", [all = all_]() mutable { MPI_Comm_free(&all); });
  }

  runtime::World world() const override { return world_; }
  // Just under Open MPI's eager limits, past which it asks the receiver before it sends.
  size_t short_length(int peer) const override {
    const Peer& other = peers_[peer];
    return other.channel ? other.channel->longest_message() : other.is_neighbour ? 4000 : 64000;
  }

  void send(int peer, std::span<const std::byte> bytes) override {
    if (SharedChannel* channel = channel_for(peer, bytes.size())) return channel->send(bytes);
    const std::scoped_lock lock(library().mutex);
    in_pieces(peer, bytes, [&](const std::byte* data, int size) {
      return MPI_Isend(data, size, MPI_BYTE, peer, kData, all_, add_request(peers_[peer].sends));
    });
  }

  void receive(int peer, std::span<std::byte> bytes) override {
    if (SharedChannel* channel = channel_for(peer, bytes.size())) return channel->receive(bytes);
    const std::scoped_lock lock(library().mutex);
    in_pieces(peer, bytes, [&](std::byte* data, int size) {
      return MPI_Irecv(data, size, MPI_BYTE, peer, kData, all_, add_request(peers_[peer].receives));
    });
  }

  std::optional<std::string> poll() override {
    bool has_moved = false;
    for (Peer& peer : peers_) has_moved |= peer.channel && peer.channel->poll();
    if (has_moved) return failure_;  // Any rank that has to wait polls again.
    const std::scoped_lock lock(library().mutex);
    if (!is_usable()) return library().failure.value_or("MPI has been finalized");
    advance();
    return failure_;
  }

  bool is_sending(int peer) const override {
    const Peer& other = peers_[peer];
    return other.sends > 0 || (other.channel && other.channel->is_sending());
  }
  bool is_receiving(int peer) const override {
    const Peer& other = peers_[peer];
    return other.receives > 0 || (other.channel && other.channel->is_receiving());
  }

  void ping_all() override {
    const std::scoped_lock lock(library().mutex);
    for (Peer& peer : peers_) peer.has_answered = false;
    if (is_usable()) tell_all(Notice::kPing);
  }
  bool has_answered(int peer) const override { return peers_[peer].has_answered; }

  // Every rank that learns of a failure repeats it to all. So a rank that has heard it from each of the
  // others knows that they are all about to report it, and need not wait any longer for them.
  void leave(const std::string& reason) override {
    const std::scoped_lock lock(library().mutex);
    if (!is_usable()) return;
    library().failure = reason;
    auto& text = outgoing_[Notice::kFailure].reason;
    reason.copy(text.data(), text.size() - 1);
    tell_all(Notice::kFailure);
    const auto deadline = std::chrono::steady_clock::now() + 1s;
    do {
      advance();
      std::this_thread::sleep_for(100us);
    } while (failures_heard_ + 1 < world_.size && std::chrono::steady_clock::now() < deadline);
    drop_requests();
  }

 private:
  struct Peer {
    int sends = 0;  // Pending, as are the receives.
    int receives = 0;
    bool has_answered = false;
    bool is_neighbour = false;
    std::optional<SharedChannel> channel;
  };

  void survey(const Connection& connection) {
    const auto& [all, own, neighbours, channels] = connection;
    world_.rank = own.rank;
    MPI_Comm_size(all_, &world_.size);
    peers_.resize(world_.size);
    world_.spans_hosts = neighbours.size() < peers_.size();
    for (int local = 0; auto [rank, cores] : neighbours) {
      peers_[rank].is_neighbour = true;
      if (channels && rank != own.rank) peers_[rank].channel.emplace(*channels, local);
      ++local;
      CPU_AND(&cores, &cores, &own.cores);
      if (rank != own.rank && CPU_COUNT(&cores) > 0) ++world_.core_sharers;
    }
  }

  SharedChannel* channel_for(int peer, size_t length) {
    std::optional<SharedChannel>& channel = peers_[peer].channel;
    return channel && length > 0 && length <= channel->longest_message() ? &*channel : nullptr;
  }

  // A few short messages cost less than the round trip of a long one. Beyond that, only MPI's int cuts it up.
  template <class Byte>
  void in_pieces(int peer, std::span<Byte> bytes, const auto& start) {
    const size_t most_short_pieces = peers_[peer].is_neighbour ? 0 : 8;
    const size_t piece =
        bytes.size() <= most_short_pieces * short_length(peer) ? short_length(peer) : 1UZ << 30;
    if (!is_usable()) return;
    for (size_t offset = 0; offset < bytes.size(); offset += piece)
      check(start(bytes.data() + offset, static_cast<int>(std::min(piece, bytes.size() - offset))));
  }

  MPI_Request* add_request(int& counter) {
    ++*counters_.emplace_back(&counter);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  void listen() {
    check(MPI_Irecv(&incoming_, sizeof incoming_, MPI_BYTE, MPI_ANY_SOURCE, kNotice, all_,
                    add_request(listening_)));
  }

  void tell(int peer, Notice::Kind kind) {
    check(MPI_Isend(&outgoing_[kind], sizeof(Notice), MPI_BYTE, peer, kNotice, all_, add_request(telling_)));
  }

  void tell_all(Notice::Kind kind) {
    for (int peer = 0; peer < world_.size; ++peer) {
      if (peer != world_.rank) tell(peer, kind);
    }
  }

  void advance() {
    collect_finished();
    if (listening_ > 0) return;
    switch (incoming_.kind) {
      case Notice::kPing: tell(incoming_.rank, Notice::kAnswer); break;
      case Notice::kAnswer: peers_[incoming_.rank].has_answered = true; break;
      case Notice::kFailure:
        ++failures_heard_;
        if (!failure_) failure_ = incoming_.reason.data();
    }
    listen();
  }

  void collect_finished() {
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
    if (status == MPI_SUCCESS || failure_) return;
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    failure_ = "rank " + std::to_string(world_.rank) + " lost its connection: " + text.data();
  }

  MPI_Comm all_;
  Seconds timeout_;
  runtime::World world_;
  std::vector<Peer> peers_;
  std::optional<std::string> failure_;
  int failures_heard_ = 0;

  Notice incoming_{};
  std::array<Notice, 3> outgoing_{};  // By kind.
  int listening_ = 0;
  int telling_ = 0;

  std::vector<MPI_Request> requests_;
  std::vector<int*> counters_;  // For each request, the one above that counts it.
  std::vector<int> finished_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) runtime::Transport* tilefuse_open_transport_2(
    double timeout_seconds, std::string& error) {
  // Starting and ending take a while even if all is well. The upper bound keeps the clock from overflowing.
  const Seconds timeout(std::clamp(timeout_seconds, 10.0, 1e9));
  const std::scoped_lock lock(library().mutex);
  error = start_up(timeout);
  if (!error.empty()) return nullptr;
  const auto connection = std::make_shared<Connection>();
  sched_getaffinity(0, sizeof(cpu_set_t), &connection->own.cores);
  if (call_blocking(timeout, "made their communicator", [connection] { connect(*connection); }))
    return new MpiTransport(*connection, timeout);
  error = library().failure.value_or("");
  return nullptr;
}

}  // namespace tilefuse::mpi
