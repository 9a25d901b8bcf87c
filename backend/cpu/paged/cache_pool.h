// One of the two pools of a PagedAttention, as its kernel writes and reads it.
#pragma once

#include <algorithm>

#include "backend/cpu/simd/instruction_set.h"
#include "ir/ops/paged_attention.h"

namespace tilefuse::cpu {

// Where one head of one sequence keeps some positions of a chunk.
struct ChunkSlots {
  ChunkSlots(const ir::PageTable& table, int64_t head, int64_t sequence, ir::PageTable::Positions positions);

  // Calls `visit(slot, position, count)` for each run of them that lies in one block and one panel. Its
  // position counts from the start of the chunk.
  void for_each_piece(const auto& visit) const {
    for (int64_t position = first; position < end;) {
      const ir::PageTable::Slot slot = table.slot_of(sequence, start + position);
      const int64_t count =
          std::min({table.block_size() - slot.offset, kPanel - position % kPanel, end - position});
      visit(slot, position, count);
      position += count;
    }
  }

  const ir::PageTable& table;
  int64_t head;
  int64_t sequence;
  int64_t start;  // Of the chunk, in the sequence. The next two count from there.
  int64_t first;
  int64_t end;
};

class CachePool {
 public:
  CachePool(const InstructionSet& simd, bool holds_keys) : simd_(simd), holds_keys_(holds_keys) {}

  void bind(const ir::TensorView& pool, int64_t length);
  // Whether the keys or values are codes, which must be multiplied by their scales.
  bool has_scales() const { return first_.type == ElementType::kInt8; }
  int64_t scratch_floats() const {
    return is_read_in_place_ ? 0 : 2 * CachedChunk::kPositions * padded(length_);
  }

  // It may change the row.
  void store(float* row, int64_t head, ir::PageTable::Slot slot) const;

  // The chunk as the inner loops read it. It fetches nothing ahead.
  CachedChunk chunk_at(const ChunkSlots& slots, float* scratch) const;
  // Has the reader of a chunk of the other pool fetch these positions along the way.
  void fetch_during(CachedChunk& other, const ChunkSlots& slots) const;
  // Writes one for each position, where it counts from the start of the chunk.
  void load_scales(const ChunkSlots& slots, float* scales) const;

 private:
  // From a slot on, as [positions, length].
  Matrix at(int64_t head, ir::PageTable::Slot slot) const {
    return first_.moved(head * head_stride_ + slot.block * block_stride_ + slot.offset * first_.row_stride);
  }

  const InstructionSet& simd_;
  bool holds_keys_;
  Matrix first_{};
  int64_t head_stride_ = 0;
  int64_t block_stride_ = 0;
  int64_t length_ = 0;
  int64_t position_bytes_ = 0;
  // The inner loops take whole panels of a few types. Any other pool is converted as it is read.
  bool is_read_in_place_ = false;
};

}  // namespace tilefuse::cpu
