// A kernel sees any tensor as rows and columns: a row is one index of all the axes but the last.
#pragma once

#include "backend/cuda/kernels/elements.h"

namespace tilefuse::cuda {

inline constexpr int kMaxAxes = 12;

// The axes that a row's number spans, which all the tensors of a kernel share. There is at least one.
struct RowAxes {
  int rank;
  int64_t sizes[kMaxAxes];
};

// The values of a few neighbouring columns.
template <int kCount>
using Lanes = Vector<float, kCount>;

struct Access : Elements {
  int64_t step;  // From one column to the next.
  int64_t strides[kMaxAxes];

  HOST_DEVICE int64_t offset(const RowAxes& axes, int64_t row, int64_t column = 0) const {
    int64_t total = column * step;
    NO_UNROLL for (int axis = axes.rank - 1; axis > 0; --axis) {
      const int64_t outer = row / axes.sizes[axis];
      total += (row - outer * axes.sizes[axis]) * strides[axis];
      row = outer;
    }
    return total + row * strides[0];
  }

  // The first `count` lanes come from the columns at `first`. The others hold anything.
  template <int kCount>
  HOST_DEVICE Lanes<kCount> load(int64_t first, int count) const {
    Lanes<kCount> lanes;
    if (is_vector<float, kCount>(ElementType::kFloat32, first, count)) {
      lanes = at<Lanes<kCount>>(data + first * 4);
    } else if (is_vector<uint16_t, kCount>(ElementType::kFloat16, first, count)) {
      lanes = widen<Float16, kCount>(first);
    } else if (is_vector<uint16_t, kCount>(ElementType::kBfloat16, first, count)) {
      lanes = widen<Bfloat16, kCount>(first);
    } else {
      lanes[0] = get(first);
      UNROLL for (int i = 1; i < kCount; ++i) lanes[i] =
          step != 0 && i < count ? get(first + i * step) : lanes[0];
    }
    return lanes;
  }

  template <int kCount>
  HOST_DEVICE void store(int64_t first, int count, const Lanes<kCount>& lanes) const {
    if (is_vector<float, kCount>(ElementType::kFloat32, first, count)) {
      at<Lanes<kCount>>(data + first * 4) = lanes;
    } else if (is_vector<uint16_t, kCount>(ElementType::kFloat16, first, count)) {
      narrow<Float16>(first, lanes);
    } else if (is_vector<uint16_t, kCount>(ElementType::kBfloat16, first, count)) {
      narrow<Bfloat16>(first, lanes);
    } else {
      UNROLL for (int i = 0; i < kCount; ++i) {
        if (i < count) set(first + i * step, lanes[i]);
      }
    }
  }

 private:
  template <class Code, int kCount>
  HOST_DEVICE bool is_vector(ElementType type, int64_t first, int count) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(data) + first * sizeof(Code);
    return format.type == type && step == 1 && count == kCount &&
           address % alignof(Vector<Code, kCount>) == 0;
  }

  template <class Half, int kCount>
  HOST_DEVICE Lanes<kCount> widen(int64_t first) const {
    const auto pairs = at<Vector<uint32_t, kCount / 2>>(data + first * 2);
    Lanes<kCount> lanes;
    UNROLL for (int i = 0; i < kCount; ++i) lanes[i] =
        i % 2 == 0 ? Half::low(pairs[i / 2]) : Half::high(pairs[i / 2]);
    return lanes;
  }

  template <class Half, int kCount>
  HOST_DEVICE void narrow(int64_t first, const Lanes<kCount>& lanes) const {
    Vector<uint32_t, kCount / 2> pairs;
    UNROLL for (int i = 0; i < kCount / 2; ++i) pairs[i] = Half::pair(lanes[2 * i], lanes[2 * i + 1]);
    at<Vector<uint32_t, kCount / 2>>(data + first * 2) = pairs;
  }
};

// 16 bytes of halves.
inline constexpr int kLanes = 8;

// Up to kLanes neighbouring columns of one row.
struct Strip {
  int64_t row;
  int64_t column;
  int count;

  static HOST_DEVICE int64_t per_row(int64_t columns) { return (columns + kLanes - 1) / kLanes; }
  static HOST_DEVICE Strip starting(int64_t row, int64_t column, int64_t columns) {
    return {row, column, static_cast<int>(smaller<int64_t>(kLanes, columns - column))};
  }
  static HOST_DEVICE Strip numbered(int64_t number, int64_t columns) {
    const int64_t row = number / per_row(columns);
    return starting(row, (number - row * per_row(columns)) * kLanes, columns);
  }
};

}  // namespace tilefuse::cuda
