#pragma once

#include "backend/cuda/kernels/elements.h"
#include "backend/cuda/kernels/fault.h"

namespace tilefuse::cuda {

// A vector or a matrix of integers.
struct IndexTable : Elements {
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  HOST_DEVICE Integer operator()(int64_t row, int64_t column = 0) const {
    return integer(row * row_stride + column * column_stride);
  }
};

// ir::AdvanceStep, a thread for each row.
struct Advance {
  static constexpr int kOutputs = 4;

  int64_t count;
  int64_t block_size;
  bool is_strided;
  bool has_drafts;
  IndexTable sampled;
  IndexTable positions;
  IndexTable lengths;
  IndexTable tables;
  IndexTable drafts;
  IndexTable accepted;
  Elements outputs[kOutputs];
  FaultReporter faults;

  HOST_DEVICE void operator()(int64_t row) const {
    if (has_drafts) {
      const int64_t sequence = row / sampled.columns;
      const int64_t draft = row % sampled.columns - 1;
      const Integer position = positions(row) + accepted(sequence) + 1;
      const Integer token = draft < 0 ? last_sampled(sequence) : drafts(sequence, draft);
      set_row(row, {token, position, position + 1, slot_of(sequence, position)});
    } else if (const Integer length = lengths(row); row < sampled.rows) {
      set_row(row, {sampled(row), length, length + 1, slot_of(row, length)});
    } else {
      set_row(row, {0, 0, length, -1});
    }
  }

 private:
  HOST_DEVICE Integer last_sampled(int64_t sequence) const {
    int64_t last = 0;
    while (last + 1 < sampled.columns && sampled(sequence, last + 1) != -1) ++last;
    return sampled(sequence, last);
  }

  HOST_DEVICE Integer slot_of(int64_t sequence, Integer position) const {
    const auto narrow = static_cast<int64_t>(position);
    if (position < 0 || position >= Integer{tables.columns} * block_size) {
      faults.report({Fault::Kind::kBeyondTable, {sequence, narrow, tables.columns, block_size}});
      return -1;
    }
    const Integer block = is_strided ? tables(0, narrow / block_size) + Integer{sequence} * tables.columns
                                     : tables(sequence, narrow / block_size);
    return block * block_size + narrow % block_size;
  }

  HOST_DEVICE void set_row(int64_t row, const Integer (&values)[kOutputs]) const {
    for (int i = 0; i < kOutputs; ++i) {
      const auto code = static_cast<uint64_t>(values[i]);
      outputs[i].set_code(row, code);
      if (outputs[i].format.integer_of(code) != values[i])
        faults.report({Fault::Kind::kOverflow,
                       {row, i, static_cast<int64_t>(values[i] >> 64), static_cast<int64_t>(code)}});
    }
  }
};

}  // namespace tilefuse::cuda
