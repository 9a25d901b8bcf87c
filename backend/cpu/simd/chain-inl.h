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

// Enough vectors to hide the cost of choosing each step, with a few registers to spare.
inline constexpr int64_t kMostVectors = kLanes == kPanel ? 16 : 12;
inline constexpr int64_t kWidestVectors = 4;

// Rows of vectors, from this element on.
struct Chunk {
  int64_t row;
  int64_t column;
  int64_t folded;  // If not 0, its rows are consecutive pieces of one row, each of so many columns.
  int64_t lanes;   // Of its vectors, unless they are whole.
};

template <int64_t kRows, int64_t kVectors, bool kIsWhole>
class Accumulator {
 public:
  HWY_INLINE Accumulator(const ChainOperand* operands, const Chunk& chunk, const ChainStep& first)
      : operands_(operands), chunk_(chunk) {
    load(first);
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
      case kLeakyRelu: return combine<leaky_relu>(step);
      case kRound: return combine_with<round_first>(0);
      case kClamp: return clamp(step);
      case kStoreCodes: return store_codes(step);
    }
    HWY_UNREACHABLE;
  }

 private:
  struct Place {
    std::byte* data;
    int64_t step;
  };

  static HWY_INLINE Vector subtract_from(Vector x, Vector y) { return hn::Sub(y, x); }
  static HWY_INLINE Vector divide_into(Vector x, Vector y) { return hn::Div(y, x); }
  static HWY_INLINE Vector round_first(Vector x, Vector /*y*/) { return hn::Round(x); }

  HWY_INLINE Place place_in(const ChainOperand& operand) const {
    if (operand.is_local) return {operand.data, kVectors * kLanes * kFloatBytes};
    return {operand.data + chunk_.row * operand.row_stride + chunk_.column * operand.column_stride,
            chunk_.folded == 0 ? operand.row_stride : chunk_.folded * operand.column_stride};
  }

  template <class T>
  HWY_INLINE auto read_at(const std::byte* row, int64_t v) const {
    const hn::Rebind<T, Floats> tag;
    const T* from = reinterpret_cast<const T*>(row) + v * kLanes;
    return read_first<kIsWhole>(tag, from, chunk_.lanes);
  }

  template <class V>
  HWY_INLINE void write_at(V value, std::byte* row, int64_t v) const {
    const hn::DFromV<V> tag;
    auto* to = reinterpret_cast<hn::TFromV<V>*>(row) + v * kLanes;
    write_first<kIsWhole>(value, tag, to, chunk_.lanes);
  }

  template <auto kFunction>
  HWY_INLINE void combine_with(float number) {
    const Vector literal = splat(number);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kRows * kVectors; ++i) values_[i] = kFunction(values_[i], literal);
  }

  template <auto kFunction>
  HWY_INLINE void combine(const ChainStep& step) {
    if (step.operand == ChainStep::kLiteral) return combine_with<kFunction>(step.literal);
    auto [data, stride] = place_in(operands_[step.operand]);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      values_[i] = kFunction(values_[i], read_at<float>(data, i % kVectors));
      if (i % kVectors == kVectors - 1) data = advanced(data, stride);
    }
  }

  template <class T>
  HWY_INLINE void load_as(const ChainOperand& operand) {
    auto [data, stride] = place_in(operand);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        values_[i] = read_at<T>(data, i % kVectors);
      } else {
        values_[i] = pinned(hn::ConvertTo(kFloats, hn::PromoteTo(kWords, read_at<T>(data, i % kVectors))));
      }
      if (i % kVectors == kVectors - 1) data = advanced(data, stride);
    }
  }

  HWY_INLINE void load(const ChainStep& step) {
    if (step.operand == ChainStep::kLiteral) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kRows * kVectors; ++i) values_[i] = splat(step.literal);
      return;
    }
    const ChainOperand& operand = operands_[step.operand];
    operand.type == ElementType::kFloat32 ? load_as<float>(operand)
    : operand.type == ElementType::kInt8  ? load_as<int8_t>(operand)
                                          : load_as<uint8_t>(operand);
  }

  HWY_INLINE void clamp(const ChainStep& step) {
    constexpr ChainStep kNone{};
    if (step.low != kNone.low) combine_with<at_least>(step.low);
    if (step.high != kNone.high) combine_with<at_most>(step.high);
  }

  template <auto kConvert>
  HWY_INLINE void store_as(const ChainOperand& operand, WordVector zero) {
    auto [data, stride] = place_in(operand);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      write_at(kConvert(values_[i], zero), data, i % kVectors);
      if (i % kVectors == kVectors - 1) data = advanced(data, stride);
    }
  }

  static HWY_INLINE Vector as_float(Vector x, WordVector /*zero*/) { return x; }
  static HWY_INLINE auto as_byte(Vector x, WordVector /*zero*/) { return low_bytes(x); }
  // Adding 1.5 * 2^23 rounds, and leaves the integer in the lowest bits.
  static HWY_INLINE WordVector code_of(Vector x, WordVector zero) {
    const WordVector rounded = hn::BitCast(kWords, hn::Add(x, splat(0x1.8p23F)));
    return hn::IfThenElseZero(hn::RebindMask(kWords, hn::Eq(x, x)), hn::Add(rounded, zero));
  }
  static HWY_INLINE Vector code_as_float(Vector x, WordVector zero) {
    return hn::ConvertTo(kFloats, hn::And(code_of(x, zero), hn::Set(kWords, 0xFF)));
  }
  static HWY_INLINE auto code_as_byte(Vector x, WordVector zero) {
    return hn::TruncateTo(hn::Rebind<uint8_t, Floats>(),
                          hn::BitCast(hn::RebindToUnsigned<Floats>(), code_of(x, zero)));
  }

  HWY_INLINE void store(const ChainOperand& operand) {
    const WordVector none = hn::Zero(kWords);
    operand.type == ElementType::kFloat32 ? store_as<as_float>(operand, none)
                                          : store_as<as_byte>(operand, none);
  }

  HWY_INLINE void store_codes(const ChainStep& step) {
    combine_with<at_least>(step.low);
    combine_with<at_most>(step.high);
    const ChainOperand& operand = operands_[step.operand];
    const WordVector zero = hn::Set(kWords, static_cast<int32_t>(step.literal));
    operand.type == ElementType::kFloat32 ? store_as<code_as_float>(operand, zero)
                                          : store_as<code_as_byte>(operand, zero);
  }

  const ChainOperand* operands_;
  Chunk chunk_;
  Registers<Vector, kRows * kVectors> values_;
};

// So many rows of a chunk: kRows at a time, then fewer.
template <int64_t kVectors, bool kIsWhole = true, int64_t kRows = kMostVectors / kVectors>
HWY_NOINLINE void run_rows(std::span<const ChainStep> steps, const ChainOperand* operands, Chunk chunk,
                           int64_t rows) {
  for (; rows >= kRows; rows -= kRows) {
    Accumulator<kRows, kVectors, kIsWhole> accumulator(operands, chunk, steps.front());
    for (const ChainStep& step : steps.subspan(1)) accumulator.execute(step);
    chunk.folded == 0 ? chunk.row += kRows : chunk.column += kRows * chunk.folded;
  }
  if constexpr (kRows > 1) {
    if (rows > 0) run_rows<kVectors, kIsWhole, (kRows > 5 ? kRows / 3 : 1)>(steps, operands, chunk, rows);
  }
}

// The first step is a load.
inline void run(std::span<const ChainStep> steps, const ChainOperand* operands, int64_t rows,
                int64_t columns) {
  static constexpr std::array kByWidth{run_rows<1>, run_rows<2>, run_rows<3>, run_rows<kWidestVectors>};
  constexpr int64_t kWidest = kWidestVectors * kLanes;
  constexpr int64_t kFoldedRows = kMostVectors / kWidestVectors;
  const int64_t pieces = columns / kWidest / kFoldedRows * kFoldedRows;
  for (int64_t row = 0; row < rows && pieces > 0; ++row)
    kByWidth.back()(steps, operands, {row, 0, kWidest, kLanes}, pieces);
  const int64_t end = columns / kLanes * kLanes;
  for (int64_t column = pieces * kWidest; column < end; column += kWidest)
    kByWidth[std::min(kWidest, end - column) / kLanes - 1](steps, operands, {0, column, 0, kLanes}, rows);
  // Without masks, part of a vector takes too much code to unroll.
  constexpr int64_t kRaggedRows = kLanes == kPanel ? kMostVectors : 1;
  if (end < columns) run_rows<1, false, kRaggedRows>(steps, operands, {0, end, 0, columns - end}, rows);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::chain
HWY_AFTER_NAMESPACE();

#endif
