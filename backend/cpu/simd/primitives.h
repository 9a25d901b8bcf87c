// The inner loops, as a table of function pointers for each instruction set. Everything above them
// (tiles, batches, programs) is written once, in ordinary C++.
//
// They compute on blocks of float32 whose rows are padded to a multiple of kPanel, so only `load` and
// `store` ever meet another element type or a stride between columns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "backend/cpu/simd/packed.h"
#include "ir/function.h"
#include "tilefuse/element_type.h"

namespace tilefuse::cpu {

// The columns in a panel: one cache line, and a whole number of vectors on every instruction set.
inline constexpr int64_t kPanel = 16;

constexpr int64_t padded(int64_t columns) { return (columns + kPanel - 1) / kPanel * kPanel; }

// Elements of any type, in any arrangement. Strides count elements.
struct Matrix {
  std::byte* data;
  ElementType type = ElementType::kFloat32;
  int64_t element_bits;
  int64_t row_stride;
  int64_t column_stride;
  int bit = 0;  // Where the first element starts in its byte.

  static Matrix of_floats(const float* data, int64_t row_stride) {
    return {reinterpret_cast<std::byte*>(const_cast<float*>(data)), ElementType::kFloat32, 32, row_stride, 1};
  }
  Matrix moved(int64_t elements) const {
    const int64_t bits = bit + elements * element_bits;
    return {data + (bits >> 3), type, element_bits, row_stride, column_stride, static_cast<int>(bits & 7)};
  }
  Matrix at(int64_t row, int64_t column) const { return moved(row * row_stride + column * column_stride); }
  Matrix transposed() const { return {data, type, element_bits, column_stride, row_stride, bit}; }
  // Whether each row is an array of floats already.
  bool has_float_rows() const { return type == ElementType::kFloat32 && column_stride == 1; }
  float* floats() const { return reinterpret_cast<float*>(data); }
};

// Terms are summed one by one in runs of this many, and the runs' sums are then added in order. One long
// sum would lose several times as much to rounding.
inline constexpr int64_t kSumLength = 128;

// c = a · b, or c += a · b. The bits of c depend neither on the instruction set's tile nor on how the
// caller divides the work, as long as it divides the depth at multiples of kSumLength.
struct Product {
  int64_t rows;
  int64_t panels;
  int64_t depth;
  const float* a;  // [rows][depth]
  int64_t a_stride;
  const float* b;  // [panels][depth][kPanel]
  int64_t b_stride;
  float* c;  // [rows][panels * kPanel]
  int64_t c_stride;
  bool accumulate;
  // Weights to fetch into the cache along the way: `next_bytes` of each panel.
  PackedCodes next{};
  int64_t next_bytes = 0;
  Delivery delivery{};
  bool fetches_a = false;  // For the first reader of these rows, which may not find them in the cache.
};

// The same product, with b decoded in registers: for at most kFewRows rows, and a depth and blocks that
// are positive multiples of kStep.
using PackedMultiply = void (*)(const Product& product, const PackedCodes& b, const Scales& scales);
inline constexpr int64_t kFewRows = 4;

// c = a · b, where b is whole panels of float32 or float16 with dense rows. Each element is one running sum
// along the depth, so its bits do not depend on where the depth is divided.
struct CachedProduct {
  int64_t rows;
  int64_t panels;
  int64_t depth;
  const float* a;
  int64_t a_stride;
  Matrix b;
  float* c;
  int64_t c_stride;
  bool continues;         // From the sums in c.
  const std::byte* next;  // As much as b is fetched from here into the cache along the way.
};

// Consecutive terms of a GatheredProduct: where they start in each row of a, and in each panel of b.
struct Segment {
  int64_t a_offset;
  int64_t b_offset;
  int64_t depth;
};

// c = a · b, or c += a · b, where the rows of a start anywhere and may overlap, as a convolution's windows
// do. Each element is one running sum over all the segments, so its bits do not depend on where they are cut.
struct GatheredProduct {
  const float* a;
  std::span<const int64_t> rows;  // Offsets into a.
  std::span<const Segment> segments;
  int64_t panels;
  const float* b;  // [panels][depth][kPanel]
  int64_t b_stride;
  float* c;  // [rows][panels * kPanel]
  int64_t c_stride;
  bool accumulate;
  // Weights to fetch into the cache along the way: `next_floats` of each panel, which lie as those of b do.
  const float* next;
  int64_t next_floats;
  Delivery delivery{};
};

// Rows of float32 that need no padding, and the place for their results, which may be the same.
struct RowBlock {
  static constexpr int64_t kMostRows = 32;  // For softmax and normalize.

  int64_t rows;
  int64_t columns;
  const float* from;
  int64_t from_stride;
  float* to;
  int64_t to_stride;

  static RowBlock in_place(int64_t rows, int64_t columns, float* data, int64_t stride) {
    return {rows, columns, data, stride, data, stride};
  }
};

// An operand of a Loop. A row stride of 0 repeats one row; a column mask of 0 repeats one panel.
struct Lanes {
  static constexpr int64_t kAllColumns = -1;
  const float* data;
  int64_t row_stride;
  int64_t column_mask;

  static Lanes of(const float* data, int64_t row_stride) { return {data, row_stride, kAllColumns}; }
};

// One scalar function over a block. Bools are 0 and 1. Operands that the function lacks are not read,
// and `out` may be one of the others.
using Loop = void (*)(const Lanes& x, const Lanes& y, const Lanes& z, int64_t rows, int64_t padded_columns,
                      float* out, int64_t out_stride);

// Combines `count` floats into one. `identity` is what changes nothing when it is combined with them.
using Fold = float (*)(const float* values, int64_t count, float identity);

struct Primitives {
  std::string_view name;

  void (*multiply)(const Product& product);
  void (*multiply_cached)(const CachedProduct& product);
  void (*multiply_gathered)(const GatheredProduct& product);
  // The same where each column has its own lane of a, and each segment is one term.
  void (*multiply_depthwise)(const GatheredProduct& product);
  // Converts to float32, and pads each row with zeros.
  void (*load)(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride);
  // Converts to float32, float16, bfloat16 or a type of 8 bits.
  void (*store)(const float* from, int64_t from_stride, int64_t rows, int64_t columns, const Matrix& to);
  // Null for a function that has no vector form. `result` matters only to kCast, which rounds to it.
  Loop (*find_loop)(ir::Function function, ElementType result);
  // For the function of a reduction.
  Fold (*find_fold)(ir::Function function);

  // Raises `largest` to each row's largest x, where NaN may be ignored, writes exp(x - largest), and gives
  // each row's sum. While all is -infinity the weights are 0, since later keys may not be masked.
  void (*exponentiate)(const RowBlock& block, float* largest, float* totals);
  void (*softmax)(const RowBlock& block);
  // ir::Normalize without its epilogue.
  void (*normalize)(const RowBlock& block, float epsilon, bool centered);
  void (*scale)(float* row, int64_t count, float factor);

  // Between one panel of quads and [depth][kPanel] of float32, where the depth is rounded up to kStep. The
  // first takes the codes' bits as numbers, and the second gives their values.
  void (*pack_quads)(const float* numbers, int64_t depth, ElementType codes, uint32_t* to);
  void (*unpack_quads)(const PackedCodes& codes, int64_t depth, float* to);
  void (*apply_scales)(float* values, int64_t rows, int64_t padded_columns, int64_t stride,
                       const Scales& scales);
  // Null for codes that are only decoded into scratch memory.
  PackedMultiply (*find_packed_multiply)(ElementType codes, bool has_zeros);
  // A faster way to the same bits for one row and MXFP4. The first turns E8M0 scales into what the second
  // takes in their place, unless one of them is at an end of its range.
  bool (*load_exponent_drops)(const std::byte* e8m0, int64_t count, float* to);
  PackedMultiply multiply_mxfp4_row;

  // The length of an encoded group, with its header.
  int64_t (*group_bytes)(int64_t group, ElementType weights);
  // ir::rotate_blocks with a factor of 1/32, bit for bit. `to` may be `from`.
  void (*rotate_row)(const float* from, int64_t depth, float* to);
  void (*encode_row)(const float* row, int64_t depth, const RowEncoding& encoding, std::byte* to);
  // Gives each nibble of one panel a byte, which saves work where many rows will read it.
  void (*widen_nibbles)(const PackedCodes& codes, int64_t depth, std::byte* to);
  RowStream (*find_row_stream)(ElementType codes, ElementType scales);  // It may give null.
  void (*multiply_integers)(const IntegerProduct& product);
};

// The tables that this CPU can run, from the fastest to the baseline.
std::span<const Primitives* const> supported_primitives();

}  // namespace tilefuse::cpu
