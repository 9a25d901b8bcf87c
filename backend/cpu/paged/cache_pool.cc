#include "backend/cpu/paged/cache_pool.h"

#include <array>
#include <bit>

#include "ir/quantization.h"
#include "ir/rounding.h"

namespace tilefuse::cpu {
namespace {

using Slot = ir::PageTable::Slot;

float scale_at(const std::byte* first, int64_t stride) {
  const auto byte = [&](int index) { return std::to_integer<uint32_t>(first[index * stride]) << 8 * index; };
  return std::bit_cast<float>(byte(0) | byte(1) | byte(2) | byte(3));
}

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
  if (!is_int8()) return simd_.store(row, 0, 1, length_, to);
  if (holds_keys_) {
    // rotate_row divides by the block's size, as the queries need. The keys must not be divided too.
    simd_.integers.rotate_row(row, length_, row);
    simd_.scale(row, length_ - length_ % ir::kRotationBlock, ir::kRotationBlock);
  }
  const auto scale =
      std::bit_cast<ir::PagedAttention::ScaleBytes>(ir::round_to_int8(std::span(row, length_)));
  simd_.store(row, 0, 1, length_, to);
  for (int64_t byte = 0; byte < std::ssize(scale); ++byte) *to.at(0, length_ + byte).data = scale[byte];
}

CachedChunk CachePool::chunk_at(const ChunkSlots& slots, float* scratch) const {
  CachedChunk chunk = is_read_in_place_ ? chunk_in_place(slots)
                      : is_int8()       ? copied_chunk(slots, reinterpret_cast<std::byte*>(scratch))
                                        : converted_chunk(slots, scratch);
  chunk.upcoming = chunk.panels;
  return chunk;
}

CachedChunk CachePool::chunk_in_place(const ChunkSlots& slots) const {
  CachedChunk chunk{first_.type, length_, holds_keys_ ? first_.column_stride : first_.row_stride};
  for (const auto& [slot, position, count] : slots.pieces())
    chunk.panels[position / kPanel] = at(slots.head(), {slot.block, slot.offset - position % kPanel}).data;
  return chunk;
}

CachedChunk CachePool::converted_chunk(const ChunkSlots& slots, float* scratch) const {
  const int64_t length = holds_keys_ ? length_ : padded(length_);
  // Loading pads each row to a whole panel, so one that starts within a panel needs room for two.
  CachedChunk chunk{ElementType::kFloat32, length, holds_keys_ ? 2 * kPanel : length};
  const int64_t panel_floats = chunk.row_stride * (holds_keys_ ? length : kPanel);
  for (const auto& [slot, position, count] : slots.pieces()) {
    float* panel = scratch + position / kPanel * panel_floats;
    chunk.panels[position / kPanel] = reinterpret_cast<std::byte*>(panel);
    const Matrix rows = at(slots.head(), slot);
    if (holds_keys_) {
      simd_.load(rows.transposed(), length_, count, panel + position % kPanel, chunk.row_stride);
    } else {
      simd_.load(rows, count, length_, panel + position % kPanel * length, length);
    }
  }
  return chunk;
}

// Padding stays uninitialised: it is multiplied by zero, or lands in columns that nothing reads.
CachedChunk CachePool::copied_chunk(const ChunkSlots& slots, std::byte* scratch) const {
  const int64_t length = padded(length_);
  CachedChunk chunk{ElementType::kInt8, length, holds_keys_ ? kPanel : length};
  const int64_t position_stride = holds_keys_ ? 1 : length;
  const int64_t channel_stride = holds_keys_ ? kPanel : 1;
  for (const auto& [slot, position, count] : slots.pieces()) {
    std::byte* panel = scratch + position / kPanel * kPanel * length;
    chunk.panels[position / kPanel] = panel;
    const Matrix rows = at(slots.head(), slot);
    for (int64_t i = 0; i < count; ++i) {
      std::byte* own = panel + (position % kPanel + i) * position_stride;
      for (int64_t channel = 0; channel < length_; ++channel)
        own[channel * channel_stride] = rows.data[i * rows.row_stride + channel * rows.column_stride];
    }
  }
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
  std::fill_n(scales, slots.first(), 0.0F);
  std::fill(scales + slots.end(), scales + padded(slots.end()), 0.0F);
  for (const ChunkSlots::Piece& piece : slots.pieces()) {
    const Matrix stored = at(slots.head(), piece.slot).at(0, length_);
    float* own = scales + piece.position;
    // With strides that are known, the loads become whole words, or whole vectors.
    if (stored.column_stride == 1) {
      for (int64_t i = 0; i < piece.count; ++i) own[i] = scale_at(stored.data + i * stored.row_stride, 1);
    } else if (stored.row_stride == 1 && piece.count == kPanel) {
      std::array<float, kPanel> panel;
      for (int64_t i = 0; i < kPanel; ++i) panel[i] = scale_at(stored.data + i, stored.column_stride);
      std::ranges::copy(panel, own);
    } else {
      for (int64_t i = 0; i < piece.count; ++i)
        own[i] = scale_at(stored.data + i * stored.row_stride, stored.column_stride);
    }
  }
}

}  // namespace tilefuse::cpu
