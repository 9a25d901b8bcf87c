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
    : table(table),
      head(head),
      sequence(sequence),
      start(positions.begin - positions.begin % CachedChunk::kPositions),
      first(positions.begin - start),
      end(std::min(positions.end - start, CachedChunk::kPositions)) {}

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
    // Its factor is the queries', which this takes off again.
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
    slots.for_each_piece([&](Slot slot, int64_t position, int64_t /*count*/) {
      chunk.panels[position / kPanel] = at(slots.head, {slot.block, slot.offset - position % kPanel}).data;
    });
  } else {
    // Loading pads each row to a whole panel, so one that starts within a panel needs room for two.
    chunk.row_stride = holds_keys_ ? 2 * kPanel : chunk.length;
    const int64_t panel_floats = chunk.row_stride * (holds_keys_ ? length_ : kPanel);
    slots.for_each_piece([&](Slot slot, int64_t position, int64_t count) {
      float* panel = scratch + position / kPanel * panel_floats;
      chunk.panels[position / kPanel] = reinterpret_cast<std::byte*>(panel);
      const Matrix rows = at(slots.head, slot);
      holds_keys_ ? simd_.load(rows.transposed(), length_, count, panel + position % kPanel, chunk.row_stride)
                  : simd_.load(rows, count, length_, panel + position % kPanel * chunk.length, chunk.length);
    });
  }
  chunk.upcoming = chunk.panels;
  return chunk;
}

// A block is fetched from front to back, whichever way its positions lie in it.
void CachePool::fetch_during(CachedChunk& other, const ChunkSlots& slots) const {
  if (!is_read_in_place_) return;
  slots.for_each_piece([&](Slot slot, int64_t position, int64_t /*count*/) {
    other.upcoming[position / kPanel] =
        at(slots.head, {slot.block, 0}).data + (slot.offset - position % kPanel) * position_bytes_;
  });
}

void CachePool::load_scales(const ChunkSlots& slots, float* scales) const {
  slots.for_each_piece([&](Slot slot, int64_t position, int64_t count) {
    const Matrix stored = at(slots.head, slot).at(0, length_);
    const auto gather = [&](int64_t position_stride, int64_t byte_stride) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const auto byte = [&](int index) {
          return std::to_integer<uint32_t>(stored.data[i * position_stride + index * byte_stride])
                 << 8 * index;
        };
        scales[position + i] = std::bit_cast<float>(byte(0) | byte(1) | byte(2) | byte(3));
      }
    };
    // A stride that is known to be 1 makes whole words or whole vectors of these loads.
    stored.column_stride == 1 ? gather(stored.row_stride, 1)
    : stored.row_stride == 1  ? gather(1, stored.column_stride)
                              : gather(stored.row_stride, stored.column_stride);
  });
}

}  // namespace tilefuse::cpu
