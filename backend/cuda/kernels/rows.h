// Kernels that combine the elements along an axis, a block for each row. They read a row once for each pass,
// which the cache makes cheap, and so take any length.
#pragma once

#include "backend/cuda/kernels/formula.h"

namespace tilefuse::cuda {

HOST_DEVICE float sum_over_block(const Thread& thread, float value) {
  return reduce_block(thread, value, [](float a, float b) { return a + b; });
}

// A tensor's rows, and the formula that takes what is made of them.
struct RowKernel {
  Access input;
  Formula epilogue;

 protected:
  template <class Visit>
  HOST_DEVICE void for_each_strip(const Thread& thread, const Visit& visit) const {
    const int64_t start = input.offset(epilogue.axes, thread.block);
    for (int64_t column = int64_t{kLanes} * thread.index; column < epilogue.columns;
         column += int64_t{kLanes} * thread.count) {
      const Strip strip = Strip::starting(thread.block, column, epilogue.columns);
      visit(input.load<kLanes>(start + column * input.step, strip.count), strip);
    }
  }

  template <class Visit>
  HOST_DEVICE void for_each_value(const Thread& thread, const Visit& visit) const {
    for_each_strip(thread, [&](const Lanes<kLanes>& lanes, const Strip& strip) {
      UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < strip.count) visit(lanes[i], strip.column + i);
      }
    });
  }

  template <class Term>
  HOST_DEVICE float sum_of(const Thread& thread, const Term& term) const {
    float sum = 0;
    for_each_value(thread, [&](float x, int64_t) { sum += term(x); });
    return sum_over_block(thread, sum);
  }

  template <class Transform>
  HOST_DEVICE void finish(const Thread& thread, const Transform& transform) const {
    for_each_strip(thread, [&](Lanes<kLanes> lanes, const Strip& strip) {
      UNROLL for (float& x : lanes.values) x = transform(x);
      epilogue.finish(lanes, strip);
    });
  }
};

struct NormalizeRows : RowKernel {
  static constexpr int kResidentBlocks = 4;
  float epsilon;
  bool is_centered;

  HOST_DEVICE void operator()(const Thread& thread) const {
    const auto length = static_cast<float>(epilogue.columns);
    const float mean = is_centered ? sum_of(thread, [](float x) { return x; }) / length : 0;
    const float variance = sum_of(thread, [&](float x) { return (x - mean) * (x - mean); }) / length;
    const float factor = 1 / std::sqrt(variance + epsilon);
    finish(thread, [&](float x) { return (x - mean) * factor; });
  }
};

struct SoftmaxRows : RowKernel {
  static constexpr int kResidentBlocks = 4;

  HOST_DEVICE void operator()(const Thread& thread) const {
    float largest = -kInfinity;
    for_each_value(thread, [&](float x, int64_t) { largest = larger(largest, x); });
    largest = reduce_block(thread, largest, [](float a, float b) { return larger(a, b); });
    const float factor = 1 / sum_of(thread, [&](float x) { return std::exp(x - largest); });
    finish(thread, [&](float x) { return std::exp(x - largest) * factor; });
  }
};

// A value and its position in one integer, which is larger for what a ranking puts first. NaN is above all
// numbers, and of equal values the first comes first. No key is 0 or UINT64_MAX.
struct RankKey {
  static HOST_DEVICE uint64_t of(float x, int64_t position, bool is_largest_first = true) {
    const uint32_t bits = std::isnan(x) ? to_bits(kNan) : x == 0 ? 0 : to_bits(x);
    const uint32_t rising = (bits & kSign) != 0 ? ~bits : bits | kSign;
    return uint64_t{is_largest_first ? rising : ~rising} << 32 | (~position & UINT32_MAX);
  }
  static HOST_DEVICE int64_t position(uint64_t key) { return static_cast<int64_t>(~key & UINT32_MAX); }
  // Where the largest are first.
  static HOST_DEVICE float value(uint64_t key) {
    const auto rising = static_cast<uint32_t>(key >> 32);
    return from_bits((rising & kSign) != 0 ? rising & ~kSign : ~rising);
  }

 private:
  static constexpr uint32_t kSign = 0x80000000;
};

// Finds a block's largest keys, in one pass for each. `scan(visit)` goes through the calling thread's keys,
// and one thread calls `keep(place, key)`. The key is 0 once none is left.
template <class Scan, class Keep>
HOST_DEVICE void rank_keys(const Thread& thread, int64_t wanted, const Scan& scan, const Keep& keep) {
  uint64_t last = UINT64_MAX;
  for (int64_t place = 0; place < wanted; ++place) {
    uint64_t best = 0;
    scan([&](uint64_t key) {
      if (key < last) best = larger(best, key);
    });
    last = reduce_block(thread, best, [](uint64_t a, uint64_t b) { return larger(a, b); });
    if (thread.index == 0) keep(place, last);
  }
}

// The positions of a row's most extreme values.
struct TopOfRows : RowKernel {
  int64_t wanted;
  bool is_largest;

  HOST_DEVICE void operator()(const Thread& thread) const {
    const auto scan = [&](const auto& visit) {
      for_each_value(thread, [&](float x, int64_t column) { visit(RankKey::of(x, column, is_largest)); });
    };
    rank_keys(thread, wanted, scan, [&](int64_t place, uint64_t key) {
      const Access& output = epilogue.output;
      output.set_code(output.offset(epilogue.axes, thread.block, place), RankKey::position(key));
    });
  }
};

// The largest keys in each slice of each row, so that many blocks share a row as long as a vocabulary. A
// second launch reads those keys, as one slice.
struct TopOfSlices {
  const float* values;  // Either this or the next is null.
  const uint64_t* keys;
  int64_t pitch;
  int64_t columns;
  int64_t slice_columns;
  int64_t slices;
  int64_t wanted;
  uint64_t* largest;  // [rows, slices, wanted]

  HOST_DEVICE void operator()(const Thread& thread) const {
    const int64_t start = thread.block / slices * pitch;
    const int64_t first = thread.block % slices * slice_columns;
    const int64_t end = smaller(first + slice_columns, columns);
    const auto scan = [&](const auto& visit) {
      for (int64_t column = first + thread.index; column < end; column += thread.count)
        visit(keys ? keys[start + column] : RankKey::of(values[start + column], column));
    };
    rank_keys(thread, wanted, scan,
              [&](int64_t place, uint64_t key) { largest[thread.block * wanted + place] = key; });
  }
};

// A block for each element of the result.
struct ReduceAxes {
  RowAxes kept;
  Access input;
  Access output;
  RowAxes reduced;
  Access members;  // The input again, along those axes.
  int64_t member_count;
  Function function;
  float identity;
  float divisor;

  HOST_DEVICE void operator()(const Thread& thread) const {
    const auto combine = [&](float x, float y) {
      if (function == Function::kAdd) return x + y;
      if (function == Function::kMul) return x * y;
      return std::isnan(y) || (function == Function::kMin ? y < x : y > x) ? y : x;
    };
    const int64_t start = input.offset(kept, thread.block);
    float total = identity;
    for (int64_t member = thread.index; member < member_count; member += thread.count)
      total = combine(total, input.get(start + members.offset(reduced, member)));
    total = reduce_block(thread, total, combine);
    if (thread.index == 0) output.set(output.offset(kept, thread.block), total / divisor);
  }
};

}  // namespace tilefuse::cuda
