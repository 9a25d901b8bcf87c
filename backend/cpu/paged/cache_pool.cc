#include "backend/cpu/paged/cache_pool.h"

#include <array>
#include <bit>

#include "ir/quantization.h"
#include "ir/rounding.h"

namespace tilefuse::cpu {
namespace {

using Slot = ir::PageTable::Slot;
using ScaleBytes = std::array<std::byte, ir::PagedAttention::kScaleBytes>;

}  // namespace

ChunkSlots::ChunkSlots(const ir::PageTable& table, int64_t head, int64_t sequence,
                       ir::PageTable::Positions positions)
    : head_(head) {
  for (int64_t position = positions.begin; position < positions.end;) {
    const Slot slot = table.slot_of(sequence, position);
    const int64_t count =
        std::min({table.block_size() - slot.offset, kPanel - position % kPanel, positions.end - position});
    pieces_[count_++] = {slot, position % CachedChunk::kPositions, count};
    position += count;
  }
}

void CachePool::bind(const ir::TensorView& pool, int64_t length) {
  const Matrix block{pool.data, pool.type, bits_of(pool.type), pool.strides[2], pool.strides[3]};
  first_ = holds_keys_ ? block.transposed() : block;
  head_stride_ = pool.strides[0];
  block_stride_ = pool.strides[1];
  length_ = length;
  position_bytes_ = ir::bytes_of(pool.type, pool.shape[holds_keys_ ? 2 : 3]);
  const int64_t block_size = pool.shape[holds_keys_ ? 3 : 2];
  is_read_in_place_ = block_size % kPanel == 0 && (holds_keys_ || length % kPanel == 0) &&
                      block.column_stride == 1 && pool.type != ElementType::kBfloat16;
}

void CachePool::store(float* row, int64_t head, Slot slot) const {
  const Matrix to = at(head, slot);
  if (!has_scales()) return simd_.store(row, 0, 1, length_, to);
  if (holds_keys_) {
    // rotate_row divides by the block's size, as the queries need. The keys must not be divided too.
    simd_.integers.rotate_row(row, length_, row);
    simd_.scale(row, length_ - length_ % ir::kRotationBlock, ir::kRotationBlock);
  }
  const auto scale = std::bit_cast<ScaleBytes>(ir::round_to_int8(std::span(row, length_)));
  simd_.store(row, 0, 1, length_, to);
  for (int64_t byte = 0; byte < std::ssize(scale); ++byte) *to.at(0, length_ + byte).data = scale[byte];
}

CachedChunk CachePool::chunk_at(const ChunkSlots& slots, float* scratch) const {
  CachedChunk chunk{ElementType::kFloat32, holds_keys_ ? length_ : padded(length_)};
  if (is_read_in_place_) {
    chunk.type = first_.type;
    chunk.row_stride = holds_keys_ ? first_.column_stride : first_.row_stride;
    for (const auto& [slot, position, count] : slots.pieces()) {
      chunk.panels[position / kPanel] = at(slots.head(), {slot.block, slot.offset - position % kPanel}).data;
    }
  } else {
    // Loading pads each row to a whole panel, so one that starts within a panel needs room for two.
    chunk.row_stride = holds_keys_ ? 2 * kPanel : chunk.length;
    const int64_t panel_floats = chunk.row_stride * (holds_keys_ ? length_ : kPanel);
    for (const auto& [slot, position, count] : slots.pieces()) {
      float* panel = scratch + position / kPanel * panel_floats;
      chunk.panels[position / kPanel] = reinterpret_cast<std::byte*>(panel);
      const Matrix rows = at(slots.head(), slot);
      if (holds_keys_) {
        simd_.load(rows.transposed(), length_, count, panel + position % kPanel, chunk.row_stride);
      } else {
        simd_.load(rows, count, length_, panel + position % kPanel * chunk.length, chunk.length);
      }
    }
  }
  chunk.upcoming = chunk.panels;
  return chunk;
}

// A block is fetched from front to back, whichever way its positions lie in it.
void CachePool::list_panels(const ChunkSlots& slots, ReadingOrder& order) const {
  if (!is_read_in_place_) return;
  for (const auto& [slot, position, count] : slots.pieces()) {
    order.add(at(slots.head(), {slot.block, 0}).data + (slot.offset - position % kPanel) * position_bytes_);
  }
}

void CachePool::load_scales(const ChunkSlots& slots, float* scales) const {
  for (const ChunkSlots::Piece& piece : slots.pieces()) {
    const Matrix stored = at(slots.head(), piece.slot).at(0, length_);
    const auto gather = [&](int64_t position_stride, int64_t byte_stride) {
#pragma omp simd
      for (int64_t i = 0; i < piece.count; ++i) {
        const auto byte = [&](int index) {
          return std::to_integer<uint32_t>(stored.data[i * position_stride + index * byte_stride])
                 << 8 * index;
        };
        scales[piece.position + i] = std::bit_cast<float>(byte(0) | byte(1) | byte(2) | byte(3));
      }
    };
    // A stride that is known to be 1 makes whole words or whole vectors of these loads.
    if (stored.column_stride == 1) {
      gather(stored.row_stride, 1);
    } else if (stored.row_stride == 1) {
      gather(1, stored.column_stride);
    } else {
      gather(stored.row_stride, stored.column_stride);
    }
  }
}

}  // namespace tilefuse::cpu
