#pragma once

#include <future>
#include <memory>
#include <span>

#include "backend/cuda/driver/nccl.h"
#include "runtime/device.h"

namespace tilefuse::cuda {

// How one queue reaches the other ranks. Their host communicator agrees on each run, passes NCCL's id and
// tells of failures. The bytes go over NCCL, unless some ranks share a GPU, which it refuses: then they go by
// the host. No call waits for another rank past the timeout.
class ProcessGroup {
 public:
  ProcessGroup(const Gpu& gpu, const runtime::QueueOptions& options);
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();

  const runtime::World& world() const { return communicator_->world(); }

  // Returns once every rank is about to run the same collectives. Gives whether they must first connect.
  bool rendezvous(std::string_view collectives, std::string_view place);
  // No graph may still use the last connection, here or in `disconnect`.
  void connect();
  // Stops all transfers, after a failure.
  void disconnect();

  bool can_be_captured() const { return connection_ != nullptr; }
  // There is a transfer for each rank, in the GPU's memory, and this rank's own is ignored.
  void exchange(std::span<const runtime::Transfer> transfers, const Stream& stream);
  // Waits for the stream, but neither past the timeout nor for a rank that has failed.
  void finish(const Stream& stream);

 private:
  struct Connection;

  void connect_nccl(const std::string& id);
  bool ends_in_time(const std::future<void>& calls) const;
  void exchange_by_host(std::span<const runtime::Transfer> transfers, const Stream& stream);

  const Gpu& gpu_;
  std::shared_ptr<runtime::Communicator> communicator_;
  uint64_t plan_checksum_;
  std::string place_;
  std::vector<std::byte> are_connected_;  // For each rank.
  std::vector<runtime::Transfer> transfers_;
  std::shared_ptr<Connection> connection_;  // If the bytes go over NCCL.
  GrowingBuffer staging_;
};

}  // namespace tilefuse::cuda
