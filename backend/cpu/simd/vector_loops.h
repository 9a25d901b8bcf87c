// The inner loops that convert, map and reduce rows. They compute on blocks of float32 whose rows are padded
// to a multiple of kPanel, so only `load` and `store` ever meet another element type or a stride between
// columns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "backend/cpu/simd/variants.h"
#include "ir/function.h"
#include "tilefuse/element_type.h"

namespace tilefuse::cpu {

// The columns in a panel: one cache line, and a whole number of vectors on every instruction set.
inline constexpr int64_t kPanel = 16;

inline constexpr int64_t kFloatBytes = sizeof(float);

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
  static Matrix of_bytes(const std::byte* data, int64_t row_stride) {
    return {const_cast<std::byte*>(data), ElementType::kUint8, 8, row_stride, 1};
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

// A chain is a program for a machine with one accumulator, which holds several vectors. So a run of cheap
// functions costs one pass over its operands, and choosing each instruction costs little for each element.
struct ChainStep {
  enum class Code : uint8_t {
    // clang-format off
    kLoad, kStore, kAdd, kSub, kSubFrom, kMul, kDiv, kDivInto, kMin, kMax, kLeakyRelu, kRound,
    kClamp,       // Between `low` and `high`, which are not NaN.
    kStoreCodes,  // Clamps, rounds, and adds `literal`, which gives integers of 8 bits. NaN gives 0.
    // clang-format on
  };
  static constexpr int kLiteral = -1;

  Code code;
  int operand = kLiteral;
  float literal = 0;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

// Rows of float32 or, for loads and stores alone, of integers of 8 bits. Strides count bytes. Columns are
// dense, or with a stride of 0 repeat the first kRepeated.
struct ChainOperand {
  static constexpr int64_t kRepeated = 4 * kPanel;
  static constexpr int64_t kLocalFloats = 16 * kPanel;

  std::byte* data;
  int64_t row_stride;
  int64_t column_stride;
  ElementType type;
  bool is_local;  // It has no rows, and only keeps what the accumulator holds for a later step of the same
                  // chain.
};

// Row by row, to[column * planes + plane] = from[plane * plane_stride + column], for two to four planes.
struct Interleaving {
  const float* from;
  int64_t from_stride;
  int64_t plane_stride;
  int64_t planes;
  float* to;
  int64_t to_stride;
  int64_t rows;
  int64_t columns;
};

// Each row of `to` combines `taps` rows of the input: that of `from`, and those `tap_stride` elements apart.
// Both have dense columns of one type.
struct PooledRows {
  Matrix from;
  Matrix to;
  int64_t rows;
  int64_t columns;
  int64_t taps;
  int64_t tap_stride;
  float factor;                    // Of a sum.
  const float* weights = nullptr;  // Of its taps, for `blend`.
};
using PoolLoop = void (*)(const PooledRows& pooled);

// One token of ir::LinearAttention, for a strip of its state. All are dense.
struct StateUpdate {
  static constexpr int64_t kWidth = 2 * kPanel;

  float* state;  // [depth, kWidth]
  int64_t depth;
  const float* key;
  const float* decays;
  const float* value;
  const float* rate;     // Null without the delta rule.
  const float* queries;  // [members, padded(depth)]
  int64_t members;
  float* outputs;  // [members, kWidth]
};

// Combines `count` floats into one. `identity` is what changes nothing when it is combined with them.
using Fold = float (*)(const float* values, int64_t count, float identity);

struct VectorLoops {
  // Converts to float32, and pads each row with zeros.
  void (*load)(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride);
  // Converts to float32, float16, bfloat16 or a type of 8 bits.
  void (*store)(const float* from, int64_t from_stride, int64_t rows, int64_t columns, const Matrix& to);
  // Null for a function that has no vector form. `result` matters only to kCast, which rounds to it.
  Loop (*find_loop)(ir::Function function, ElementType result);
  void (*run_chain)(std::span<const ChainStep> steps, const ChainOperand* operands, int64_t rows,
                    int64_t columns);
  // For kAdd of float32, and kMax of that or of integers of 8 bits. Null for any other.
  PoolLoop (*find_pool)(ir::Function function, ElementType type);
  PoolLoop blend;
  void (*interleave)(const Interleaving& planes);
  // For the function of a reduction.
  Fold (*find_fold)(ir::Function function);

  // One step of an online softmax. Raises `largest` to each row's largest x, where NaN may be ignored, writes
  // exp(x - largest), and gives each row's sum. While `largest` is -infinity the weights are 0 and not NaN,
  // since later keys may be unmasked.
  void (*exponentiate)(const RowBlock& block, float* largest, float* totals);
  void (*softmax)(const RowBlock& block);
  // ir::Normalize without its epilogue.
  void (*normalize)(const RowBlock& block, float epsilon, bool centered);
  void (*scale)(float* row, int64_t count, float factor);
  void (*update_state)(const StateUpdate& update);
};

Variants<VectorLoops> vector_variants();

}  // namespace tilefuse::cpu
