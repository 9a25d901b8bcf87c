// Runs a chain of ChainSteps, with the accumulator in registers.
#if defined(TILEFUSE_SIMD_CHAIN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CHAIN_INL_H
#undef TILEFUSE_SIMD_CHAIN_INL_H
#else
#define TILEFUSE_SIMD_CHAIN_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/convert-inl.h"
#include "backend/cpu/simd/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::chain {

// Enough vectors to hide the latency of each step, with registers to spare on every target.
inline constexpr int64_t kChunk = 8;

// Vectors that follow each other down the rows or along one row, from this element on.
struct Chunk {
  int64_t row;
  int64_t column;
  bool goes_down;
  int64_t lanes = kLanes;
};

template <int64_t kCount, bool kIsWhole>
class Accumulator {
 public:
  HWY_INLINE Accumulator(const ChainOperand* operands, const Chunk& chunk)
      : operands_(operands), chunk_(chunk) {
    values_.fill(splat(0));
  }

  HWY_INLINE void execute(const ChainStep& step) {
    switch (step.code) {
      using enum ChainStep::Code;
      case kLoad: return load(step);
      case kStore: return store(operands_[step.operand]);
      case kAdd: return combine<add>(step);
      case kSub: return combine<subtract>(step);
      case kSubFrom: return combine<subtract_from>(step);
      case kMul: return combine<times>(step);
      case kDiv: return combine<divide>(step);
      case kDivInto: return combine<divide_into>(step);
      case kMin: return combine<minimum>(step);
      case kMax: return combine<maximum>(step);
      case kAtMost: return combine_with_literal<at_most>(step);
      case kAtLeast: return combine_with_literal<at_least>(step);
      case kLeakyRelu: return combine<leaky_relu>(step);
      case kRound: return combine_with_literal<round_first>(step);
    }
  }

 private:
  struct Place {
    std::byte* data;
    int64_t step;
  };

  static HWY_INLINE Vector second(Vector /*x*/, Vector y) { return y; }
  static HWY_INLINE Vector subtract_from(Vector x, Vector y) { return hn::Sub(y, x); }
  static HWY_INLINE Vector divide_into(Vector x, Vector y) { return hn::Div(y, x); }
  static HWY_INLINE Vector round_first(Vector x, Vector /*y*/) { return hn::Round(x); }

  HWY_INLINE Place place_in(const ChainOperand& operand) const {
    return {operand.data + chunk_.row * operand.row_stride + chunk_.column * operand.column_stride,
            chunk_.goes_down ? operand.row_stride : kLanes * operand.column_stride};
  }

  template <auto kFunction>
  HWY_INLINE void combine_with_literal(const ChainStep& step) {
    const Vector literal = splat(step.literal);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount; ++i) values_[i] = kFunction(values_[i], literal);
  }

  template <auto kFunction>
  HWY_INLINE void combine(const ChainStep& step) {
    if (step.operand == ChainStep::kLiteral) return combine_with_literal<kFunction>(step);
    auto [data, stride] = place_in(operands_[step.operand]);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount; ++i, data += stride)
      values_[i] =
          kFunction(values_[i], read_first<kIsWhole>(kFloats, reinterpret_cast<float*>(data), chunk_.lanes));
  }

  template <class Code>
  HWY_INLINE void load_codes(const ChainOperand& operand) {
    auto [data, stride] = place_in(operand);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount; ++i, data += stride) {
      const auto codes =
          read_first<kIsWhole>(hn::Rebind<Code, Floats>(), reinterpret_cast<Code*>(data), chunk_.lanes);
      values_[i] = hn::ConvertTo(kFloats, hn::PromoteTo(kWords, codes));
    }
  }

  HWY_INLINE void load(const ChainStep& step) {
    if (step.operand == ChainStep::kLiteral || operands_[step.operand].type == ElementType::kFloat32)
      return combine<second>(step);
    const ChainOperand& operand = operands_[step.operand];
    operand.type == ElementType::kInt8 ? load_codes<int8_t>(operand) : load_codes<uint8_t>(operand);
  }

  HWY_INLINE void store(const ChainOperand& operand) {
    auto [data, stride] = place_in(operand);
    if (operand.type == ElementType::kFloat32) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < kCount; ++i, data += stride)
        write_first<kIsWhole>(values_[i], kFloats, reinterpret_cast<float*>(data), chunk_.lanes);
      return;
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount; ++i, data += stride) {
      write_first<kIsWhole>(low_bytes(values_[i]), hn::Rebind<uint8_t, Floats>(),
                            reinterpret_cast<uint8_t*>(data), chunk_.lanes);
    }
  }

  const ChainOperand* operands_;
  Chunk chunk_;
  Registers<Vector, kCount> values_;
};

template <int64_t kCount, bool kIsWhole>
HWY_INLINE void run_chunk(std::span<const ChainStep> steps, const ChainOperand* operands,
                          const Chunk& chunk) {
  Accumulator<kCount, kIsWhole> accumulator(operands, chunk);
  for (const ChainStep& step : steps) accumulator.execute(step);
}

// The rows from `row` on, of the columns from `begin` on: kCount rows at a time, then fewer.
template <bool kIsWhole, int64_t kCount = kChunk>
HWY_NOINLINE void run_down(std::span<const ChainStep> steps, const ChainOperand* operands, int64_t row,
                           int64_t rows, int64_t begin, int64_t end) {
  for (; row + kCount <= rows; row += kCount) {
    for (int64_t column = begin; column < end; column += kLanes)
      run_chunk<kCount, kIsWhole>(steps, operands, {row, column, true, end - column});
  }
  if constexpr (kCount > 1) {
    if (row < rows) run_down<kIsWhole, kCount == kChunk ? 3 : 1>(steps, operands, row, rows, begin, end);
  }
}

inline void run(std::span<const ChainStep> steps, const ChainOperand* operands, int64_t rows,
                int64_t columns) {
  constexpr int64_t kChunkColumns = kChunk * kLanes;
  const int64_t along = columns / kChunkColumns * kChunkColumns;
  const int64_t whole = columns / kLanes * kLanes;
  for (int64_t row = 0; row < rows && along > 0; ++row) {
    for (int64_t column = 0; column < along; column += kChunkColumns)
      run_chunk<kChunk, true>(steps, operands, {row, column, false});
  }
  if (along < whole) run_down<true>(steps, operands, 0, rows, along, whole);
  // Without masks, a part of a vector takes too much code to unroll.
  if (whole < columns)
    run_down<false, kLanes == kPanel ? kChunk : 1>(steps, operands, 0, rows, whole, columns);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::chain
HWY_AFTER_NAMESPACE();

#endif
