#pragma once

#include <span>
#include <string>

#include "backend/cuda/driver/gpu.h"
#include "runtime/communicator.h"

namespace tilefuse::cuda {

// One rank's end of NCCL, which only moves bytes. No graph that uses it may outlive it.
//
// These may wait for the other ranks, with no timeout: the constructor, the first exchange with each rank,
// `close`, and the destructor, which stops whatever is under way.
class Nccl {
 public:
  // NCCL's unique id. Rank 0 makes it, and all the ranks connect with it.
  static std::string make_id();

  Nccl(const std::string& id, const runtime::World& world);

  // There is a transfer for each rank, in the GPU's memory. This rank's own must be empty.
  void exchange(std::span<const runtime::Transfer> transfers, const Stream& stream) const;
  // Throws if a transfer has failed meanwhile.
  void check() const;
  // Lets the last bytes reach the others. It is the last call.
  void close();

 private:
  std::unique_ptr<void, void (*)(void*)> handle_{nullptr, nullptr};
};

}  // namespace tilefuse::cuda
