#include "backend/cuda/peers.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>
#include <thread>

namespace tilefuse::cuda {

using runtime::Agenda;

Peers::Peers(const Gpu& gpu, const runtime::QueueOptions& options)
    : gpu_(gpu),
      communicator_(options.communicator),
      plan_checksum_(options.plan_checksum),
      are_connected_(world().size),
      transfers_(world().size) {}

// A rank may have failed and let go of the connection after the others had finished, so each says how it
// stands.
bool Peers::meet(std::string_view collectives, std::string_view place) {
  place_ = place;
  for (auto [transfer, flag] : std::views::zip(transfers_, are_connected_))
    transfer = {{&are_connected_[world().rank], 1}, {&flag, 1}};
  communicator_->exchange(Agenda::of(plan_checksum_, "{}", collectives), transfers_, place);
  return std::ranges::contains(are_connected_, std::byte{0});
}

void Peers::connect(const Stream& stream) {
  disconnect();
  const Agenda agenda = Agenda::of(plan_checksum_, "connecting its GPU");
  // NCCL takes ranks with different host ids to be on different GPUs.
  const char* host = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> gpus = communicator_->all_gather(agenda, gpu_.uuid + (host ? host : ""));
  if (std::set(gpus.begin(), gpus.end()).size() == gpus.size()) {
    const Memory bytes = gpu_.allocate(1 + world().size);
    nccl_.emplace(communicator_->all_gather(agenda, world().rank == 0 ? Nccl::make_id() : "").front(),
                  world());
    // The first exchange with a rank blocks until that comes too, with no timeout. Now it is sure to.
    std::vector<runtime::Transfer> greetings;
    for (int peer = 0; peer < world().size; ++peer)
      greetings.push_back({{bytes.get(), 1}, {bytes.get() + 1 + peer, 1}});
    exchange(greetings, stream);
    finish(stream);
  }
  are_connected_[world().rank] = std::byte{1};
}

void Peers::disconnect() {
  are_connected_[world().rank] = std::byte{0};
  if (nccl_) nccl_->abort();
  nccl_.reset();
}

void Peers::exchange(std::span<const runtime::Transfer> transfers, const Stream& stream) {
  if (!nccl_) return exchange_by_host(transfers, stream);
  std::ranges::copy(transfers, transfers_.begin());
  transfers_[world().rank] = {};
  nccl_->exchange(transfers_, stream);
}

void Peers::exchange_by_host(std::span<const runtime::Transfer> transfers, const Stream& stream) {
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
  communicator_->exchange(Agenda::of(plan_checksum_, "passing on its GPU's data"), transfers_, place_);
  for (const int peer : others)
    stream.copy(transfers[peer].in.data(), transfers_[peer].in.data(), std::ssize(transfers[peer].in));
  stream.finish();
}

void Peers::finish(const Stream& stream) {
  if (!nccl_) return stream.finish();
  const auto start = std::chrono::steady_clock::now();
  while (!stream.is_idle()) {
    nccl_->check();
    communicator_->check(std::chrono::steady_clock::now() - start, place_);
    std::this_thread::yield();
  }
}

}  // namespace tilefuse::cuda
