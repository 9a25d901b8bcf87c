// Kernels that move elements without looking at them, or make them from nothing.
#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/fault.h"

namespace tilefuse::cuda {

// Every copy and gather: the source is a strided view, moved along some axes by a tuple of indices.
struct Move {
  static constexpr int kResidentBlocks = 6;

  struct IndexedAxis {
    int64_t size;
    int64_t stride;
  };

  int64_t count;  // Of elements, or of bytes if those hold several. Then `to` is dense.
  int64_t elements;
  int64_t columns;
  RowAxes axes;
  Access from;
  Access to;
  Access indices;
  int64_t tuple_step;
  int tuple_length;
  IndexedAxis indexed[kMaxAxes];
  FaultReporter faults;

  HOST_DEVICE void operator()(int64_t item) const {
    const int bits = to.format.bits;
    if (bits >= 8) return to.set_code(to.offset(axes, item / columns, item % columns), fetch(item));
    const int64_t first = item * 8 / bits;
    uint64_t codes = 0;
    for (int i = 0; i < 8 / bits && first + i < elements; ++i) codes |= fetch(first + i) << (i * bits);
    at<uint8_t>(to.data, item) = codes;
  }

 private:
  HOST_DEVICE uint64_t fetch(int64_t element) const {
    const int64_t row = element / columns;
    const int64_t column = element % columns;
    int64_t offset = from.offset(axes, row, column);
    for (int i = 0; i < tuple_length; ++i) {
      const Integer index = indices.integer(indices.offset(axes, row, column) + i * tuple_step);
      offset += faults.resolve(index, indexed[i].size) * indexed[i].stride;
      if (indexed[i].size == 0) return 0;
    }
    return from.code(offset);
  }
};

// Copies whole 16-byte words. For a small transfer it starts much sooner than a copy engine does.
struct MoveWords {
  int64_t count;
  const Words* from;
  Words* to;

  HOST_DEVICE void operator()(int64_t item) const { to[item] = from[item]; }
};

// The listed integers, or else 0, 1, 2 and so on.
struct Enumerate {
  static constexpr int kMaxListed = 64;

  int64_t count;
  Elements output;
  bool is_listed;
  int64_t listed[kMaxListed];

  HOST_DEVICE void operator()(int64_t item) const {
    output.set_code(item, output.format.code_of(Integer{is_listed ? listed[item] : item}));
  }
};

}  // namespace tilefuse::cuda
