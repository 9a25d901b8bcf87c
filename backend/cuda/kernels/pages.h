#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/advance.h"

namespace tilefuse::cuda {

// The indices of an ir::PagedAttention, each checked as it is read.
struct Pages {
  enum Table { kSlots, kLengths, kTableRows, kTables, kTableCount };

  IndexTable tables[kTableCount];
  int64_t blocks;
  int64_t block_size;
  int64_t longest;
  int64_t window;
  int64_t members;  // The query heads that share one KV head.
  FaultReporter faults;

  // Each is -1 if it is out of range.
  HOST_DEVICE int64_t slot(int64_t token) const {
    return read(kSlots, token, 0, -1, blocks * block_size - 1);
  }
  HOST_DEVICE int64_t length(int64_t token) const { return read(kLengths, token, 0, 0, longest); }
  HOST_DEVICE int64_t sequence(int64_t token) const {
    return read(kTableRows, token, 0, 0, tables[kTables].rows - 1);
  }
  HOST_DEVICE int64_t block(int64_t sequence, int64_t position) const {
    return read(kTables, sequence, position / block_size, 0, blocks - 1);
  }

 private:
  HOST_DEVICE int64_t read(Table table, int64_t row, int64_t column, int64_t least, int64_t most) const {
    const auto value = static_cast<int64_t>(tables[table](row, column));
    if (value >= least && value <= most) return value;
    faults.report({Fault::Kind::kOutOfRange, {table, value, least, most}});
    return -1;
  }
};

// Keys or values: a vector for each position. A paged pool has many blocks of positions, a dense tensor one.
struct Sequence : Access {
  int64_t block_stride;
  int64_t position_stride;
  int width;
};

// Puts each token's key and value in its slot.
struct StoreInPages {
  int64_t count;  // Tokens, by heads, by the widths of a key and a value.
  RowAxes tokens_and_heads;
  Access fresh[2];
  Sequence pools[2];  // Their one axis is the heads.
  Pages pages;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / (pools[0].width + pools[1].width);
    const int64_t column_of_both = item % (pools[0].width + pools[1].width);
    const int which = column_of_both < pools[0].width ? 0 : 1;
    const int64_t column = column_of_both - (which == 0 ? 0 : pools[0].width);
    const int64_t heads = tokens_and_heads.sizes[1];
    const int64_t slot = pages.slot(row / heads);
    if (slot < 0) return;
    const Sequence& pool = pools[which];
    pool.set(row % heads * pool.strides[0] + slot / pages.block_size * pool.block_stride +
                 slot % pages.block_size * pool.position_stride + column * pool.step,
             fresh[which].get(fresh[which].offset(tokens_and_heads, row, column)));
  }
};

}  // namespace tilefuse::cuda
