// One of the two pools of a PagedAttention, as its kernel writes and reads it.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "backend/cpu/simd/instruction_set.h"
#include "ir/ops/paged_attention.h"

namespace tilefuse::cpu {

// Where one head of one sequence keeps some positions, of which there are at most a chunk.
class ChunkSlots {
 public:
  // Positions that lie in one block and in one panel. They count from the start of the chunk.
  struct Piece {
    ir::PageTable::Slot slot;
    int64_t position;
    int64_t count;
  };

  ChunkSlots(const ir::PageTable& table, int64_t head, int64_t sequence, ir::PageTable::Positions positions);

  int64_t head() const { return head_; }
  std::span<const Piece> pieces() const { return std::span(pieces_).first(count_); }
  // The range that the pieces cover. There must be one.
  int64_t first() const { return pieces().front().position; }
  int64_t end() const { return pieces().back().position + pieces().back().count; }

 private:
  int64_t head_;
  size_t count_ = 0;
  std::array<Piece, CachedChunk::kPositions> pieces_;
};

// The panels that a thread will read: the keys of a chunk, its values, and the first keys of the next.
class ReadingOrder {
 public:
  // Each panel is fetched while the one `lead` places before it is read. That is at most a chunk's panels.
  explicit ReadingOrder(int64_t lead) : lead_(lead) {}

  int64_t lead() const { return lead_; }
  // A cache has small pages. Touching all at once overlaps their misses in the TLB.
  void add(const std::byte* panel) {
    __builtin_prefetch(panel, 0, /*to the L2 cache*/ 2);
    panels_[count_++] = panel;
  }
  // For the next chunk in this order.
  void set_upcoming(CachedChunk& chunk, const ChunkSlots& slots) {
    for (int64_t panel = slots.first() / kPanel; panel * kPanel < slots.end(); ++panel, ++read_) {
      if (read_ + lead_ < count_) chunk.upcoming[panel] = panels_[read_ + lead_];
    }
  }

 private:
  std::array<const std::byte*, 3 * CachedChunk::kPanels> panels_{};
  int64_t lead_;
  int64_t count_ = 0;
  int64_t read_ = 0;
};

class CachePool {
 public:
  CachePool(const InstructionSet& simd, bool holds_keys) : simd_(simd), holds_keys_(holds_keys) {}

  void bind(const ir::TensorView& pool, int64_t length);
  // Its keys or values are then codes, which must be multiplied by their scales.
  bool is_int8() const { return first_.type == ElementType::kInt8; }
  // How many panels ahead to fetch. The scales of int8 are read for a whole chunk before its codes are.
  int64_t lead(const ChunkSlots& slots) const {
    return std::max(CachedChunk::kGroup,
                    is_int8() ? ceil_div(slots.end(), kPanel) - slots.first() / kPanel : 0);
  }
  int64_t scratch_floats() const {
    return is_read_in_place_ ? 0 : 2 * CachedChunk::kPositions * padded(length_);
  }

  // Uses `row` as scratch.
  void store(float* row, int64_t head, ir::PageTable::Slot slot) const;

  // The chunk as the inner loops read it. It fetches nothing ahead.
  CachedChunk chunk_at(const ChunkSlots& slots, float* scratch) const;
  // Adds where to fetch each panel of those positions from.
  void list_panels(const ChunkSlots& slots, ReadingOrder& order) const;
  // Writes a scale for each position of the chunk, up to the end of a panel. It is 0 outside `slots`.
  void load_scales(const ChunkSlots& slots, float* scales) const;

 private:
  // From a slot on, as [positions, length].
  Matrix at(int64_t head, ir::PageTable::Slot slot) const {
    return first_.moved(head * head_stride_ + slot.block * block_stride_ + slot.offset * first_.row_stride);
  }

  CachedChunk chunk_in_place(const ChunkSlots& slots) const;
  CachedChunk converted_chunk(const ChunkSlots& slots, float* scratch) const;
  CachedChunk copied_chunk(const ChunkSlots& slots, std::byte* scratch) const;

  const InstructionSet& simd_;
  bool holds_keys_;
  Matrix first_{};
  int64_t head_stride_ = 0;
  int64_t block_stride_ = 0;
  int64_t length_ = 0;
  int64_t position_bytes_ = 0;
  // The inner loops take whole panels of a few types. Any other pool is converted or copied as it is read.
  bool is_read_in_place_ = false;
};

}  // namespace tilefuse::cpu
