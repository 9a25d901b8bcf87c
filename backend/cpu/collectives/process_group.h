#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/cpu/simd/instruction_set.h"
#include "ir/ops/reductions.h"
#include "runtime/communicator.h"
#include "runtime/stream.h"

namespace tilefuse::cpu {

// Identifies a collective: `handshake` is what the ranks must agree on, and `place` is for error messages.
struct Collective {
  runtime::Handshake handshake;
  std::string place;
  std::function<void()> idle;  // What this rank does while it waits for the others, if anything.
};

// The collectives on dense host memory, for all the steps of one queue. They allocate nothing.
class ProcessGroup {
 public:
  ProcessGroup(std::shared_ptr<runtime::Communicator> communicator, uint64_t plan_checksum,
               const InstructionSet& simd);

  const runtime::World& world() const { return communicator_->world(); }
  runtime::Communicator& communicator() const { return *communicator_; }
  uint64_t plan_checksum() const { return plan_checksum_; }
  // The communication queue. Its thread starts with the first call.
  runtime::Stream& queue();

  // Enough room for what arrives while at most this many elements are reduced.
  int64_t inbox_bytes(ElementType type, int64_t count) const;
  // `result` may be `own`.
  void all_reduce(const Collective& collective, ir::Reduction reduction, const ir::TensorView& own,
                  std::byte* result, std::byte* inbox);
  // Fills each of `parts`, but this rank's, with what that rank gives as `own`.
  void all_gather(const Collective& collective, std::span<const std::byte> own,
                  std::span<const std::span<std::byte>> parts);

 private:
  bool sends_whole(int64_t bytes) const;

  std::shared_ptr<runtime::Communicator> communicator_;
  uint64_t plan_checksum_;
  const InstructionSet& simd_;
  std::vector<runtime::Transfer> transfers_;
  std::vector<const std::byte*> parts_;
  std::optional<runtime::Stream> queue_;
};

}  // namespace tilefuse::cpu
