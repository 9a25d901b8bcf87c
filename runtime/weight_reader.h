#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/plan.h"
#include "support/files.h"
#include "support/forks.h"

namespace tilefuse::runtime {

// The checksums of a file's weights, which are cut into blocks of one size.
struct BlockChecksums {
  uint64_t block_bytes;
  std::vector<uint64_t> values;
};

// Copies the weights of a plan file into private memory, and checks them there. So what runs is what was
// checked, whatever becomes of the file. It reads only the blocks that it is asked for, and each only once.
class WeightReader {
 public:
  // The weights are the end of the file. `memory` is as long, and comes from `reserve_addresses`.
  WeightReader(InputFile file, SharedBytes memory, BlockChecksums checksums);

  // Makes the weights of these plans usable, which must lie in the memory. Any thread may call it. With
  // `threads` at 0 it chooses their number. Throws kInvalidPlan if they are damaged, and kIo if the file has
  // changed.
  void read(std::span<const Plan> plans, int threads = 0);

 private:
  std::vector<size_t> missing_blocks(std::span<const Plan> plans) const;
  std::span<std::byte> memory_of(size_t block) const;
  void read_block(const InputFile& file, size_t block) const;

  SharedBytes memory_;
  BlockChecksums checksums_;

  ForkSafeMutex mutex_;
  std::optional<InputFile> file_;  // Until all of it has been read.
  std::vector<bool> is_read_;      // For each block.
};

}  // namespace tilefuse::runtime
