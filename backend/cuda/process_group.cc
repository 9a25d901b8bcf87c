#include "backend/cuda/process_group.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>
#include <thread>

#include "support/error.h"

namespace tilefuse::cuda {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using runtime::Handshake;

// For the calls of NCCL that have no timeout. They get a thread of their own, which the caller can abandon,
// so `calls` must own all that it uses.
std::future<void> start_blocking(const Gpu& gpu, std::function<void()> calls) {
  std::packaged_task<void()> task([gpu, calls = std::move(calls)]() mutable {
    const Gpu::Scope scope(gpu);
    std::exchange(calls, {})();
  });
  std::future<void> result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace

struct ProcessGroup::Connection {
  // The first exchange with a rank blocks too, so it is made here.
  Connection(const Gpu& own, const std::string& id, const runtime::World& world)
      : gpu(own), greetings(gpu.allocate(1 + world.size)), nccl(id, world) {
    std::vector<runtime::Transfer> transfers(world.size);
    for (int peer = 0; peer < world.size; ++peer) {
      if (peer != world.rank) transfers[peer] = {{greetings.get(), 1}, {greetings.get() + 1 + peer, 1}};
    }
    nccl.exchange(transfers, stream);
  }

  const Gpu gpu;
  const Stream stream{gpu};
  const Memory greetings;  // Freeing it would wait for a transfer that is stuck, so NCCL must stop first.
  Nccl nccl;
};

ProcessGroup::ProcessGroup(const Gpu& gpu, const runtime::QueueOptions& options)
    : gpu_(gpu),
      communicator_(options.communicator),
      plan_checksum_(options.plan_checksum),
      are_connected_(world().size),
      transfers_(world().size) {}

ProcessGroup::~ProcessGroup() {
  if (!connection_) return;
  try {
    ends_in_time(start_blocking(gpu_, [connection = std::move(connection_)] { connection->nccl.close(); }));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): with no thread, it has been aborted.
  }
}

// A rank may have failed and let go of the connection after the others had finished, so each says how it
// stands.
bool ProcessGroup::rendezvous(std::string_view collectives, std::string_view place) {
  place_ = place;
  for (auto [transfer, flag] : std::views::zip(transfers_, are_connected_))
    transfer = {{&are_connected_[world().rank], 1}, {&flag, 1}};
  communicator_->exchange(Handshake::of(plan_checksum_, "{}", collectives), transfers_, place);
  return std::ranges::contains(are_connected_, std::byte{0});
}

void ProcessGroup::connect() {
  disconnect();
  const Handshake handshake = Handshake::of(plan_checksum_, "connecting its GPU");
  // NCCL takes ranks with different host ids to be on different GPUs.
  const char* host = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> gpus = communicator_->all_gather(handshake, gpu_.uuid + (host ? host : ""));
  if (std::set(gpus.begin(), gpus.end()).size() == gpus.size())
    connect_nccl(communicator_->all_gather(handshake, world().rank == 0 ? Nccl::make_id() : "").front());
  are_connected_[world().rank] = std::byte{1};
}

void ProcessGroup::connect_nccl(const std::string& id) {
  const auto made = std::make_shared<std::shared_ptr<Connection>>();
  std::future<void> connecting = start_blocking(gpu_, [made, id, gpu = gpu_, world = world()] {
    *made = std::make_shared<Connection>(gpu, id, world);
  });
  const Clock::time_point start = Clock::now();
  while (connecting.wait_for(1ms) != std::future_status::ready)
    communicator_->check(Clock::now() - start, "connecting the GPUs");
  connecting.get();
  connection_ = std::move(*made);
  finish(connection_->stream);
}

void ProcessGroup::disconnect() {
  are_connected_[world().rank] = std::byte{0};
  if (connection_ && !ends_in_time(start_blocking(gpu_, [last_owner = std::move(connection_)] {})))
    fail(ErrorKind::kRankFailure, "NCCL has not stopped within the timeout");
}

bool ProcessGroup::ends_in_time(const std::future<void>& calls) const {
  // The timeout may be infinite, which a single wait cannot be.
  const Clock::time_point start = Clock::now();
  while (calls.wait_for(10ms) != std::future_status::ready) {
    if (Clock::now() - start > communicator_->timeout()) return false;
  }
  return true;
}

void ProcessGroup::exchange(std::span<const runtime::Transfer> transfers, const Stream& stream) {
  if (!connection_) return exchange_by_host(transfers, stream);
  std::ranges::copy(transfers, transfers_.begin());
  transfers_[world().rank] = {};
  connection_->nccl.exchange(transfers_, stream);
}

void ProcessGroup::exchange_by_host(std::span<const runtime::Transfer> transfers, const Stream& stream) {
  auto others =
      std::views::iota(0, world().size) | std::views::filter([&](int peer) { return peer != world().rank; });
  int64_t bytes = 0;
  for (const int peer : others) bytes += std::ssize(transfers[peer].out) + std::ssize(transfers[peer].in);
  std::byte* next = staging_.reserve(bytes, [&](int64_t size) { return gpu_.allocate_pinned(size); });
  for (const int peer : others) {
    const auto [out, in] = transfers[peer];
    stream.copy(next, out.data(), std::ssize(out));
    transfers_[peer] = {{next, out.size()}, {next + out.size(), in.size()}};
    next += out.size() + in.size();
  }
  stream.finish();
  communicator_->exchange(Handshake::of(plan_checksum_, "passing on its GPU's data"), transfers_, place_);
  for (const int peer : others)
    stream.copy(transfers[peer].in.data(), transfers_[peer].in.data(), std::ssize(transfers[peer].in));
  stream.finish();
}

void ProcessGroup::finish(const Stream& stream) {
  if (!connection_) return stream.finish();
  const Clock::time_point start = Clock::now();
  while (!stream.is_idle()) {
    connection_->nccl.check();
    communicator_->check(Clock::now() - start, place_);
    std::this_thread::yield();
  }
}

}  // namespace tilefuse::cuda
