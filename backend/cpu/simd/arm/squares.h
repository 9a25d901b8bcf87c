// An IntegerProduct with usmmla, which multiplies one step of two columns by that of two rows: twice the work
// of a dot product. Its result is a square, whose lanes are
//
//   column 0 row 0,  column 0 row 1,  column 1 row 0,  column 1 row 1
//
// Sums are corrected and scaled in that order, and become rows only when a tile is done.
#pragma once

#include <algorithm>
#include <array>

#include "backend/cpu/simd/products/integer_loops.h"
#include "backend/cpu/simd/products/quads-inl.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::squares {

// Across a panel.
inline constexpr int64_t kSquares = kPanel / 2;
// Of rows. Their sums take 16 of the 32 registers, and most of their totals fit in the rest.
inline constexpr int64_t kMostPairs = 2;

// x and y have a lane for each of four columns, and so serve an even square and the next.
template <class V>
HWY_INLINE V interleave(V x, V y, int64_t square) {
  return square % 2 == 0 ? hn::InterleaveLower(x, y) : hn::InterleaveUpper(hn::DFromV<V>(), x, y);
}

// Each of these gives one step of the two columns of a square, as 16 unsigned bytes. The step is so many
// after `run`, which starts one.
template <class Kind>
struct FromQuads : Kind {
  static HWY_INLINE WordVector columns(const std::byte* run, int64_t square, int64_t step = 0) {
    const std::byte* four_columns = vector_at<uint32_t>(run, 0, square / 2);
    return interleave(hn::BitCast(kWords, Kind::quad(four_columns, 2 * step)),
                      hn::BitCast(kWords, Kind::quad(four_columns, 2 * step + 1)), square);
  }
};

struct Widened {
  static constexpr int64_t kStepBytes = kStep * kPanel;

  static HWY_INLINE WordVector columns(const std::byte* step, int64_t square) {
    return hn::BitCast(kWords,
                       hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(step) + square * 2 * kStep));
  }
};

template <class Kind>
void widen_as(const std::byte* run, int64_t depth, std::byte* to) {
  constexpr int64_t kSteps = Kind::kRun / kStep;
  for (; depth > 0; run += kSteps * Kind::kStepBytes) {
    prefetch_step<1, kSteps * Kind::kStepBytes>(run, 0);
#pragma GCC unroll 4
    for (int64_t step = 0; step < kSteps; ++step, depth -= kStep) {
      if (depth <= 0) break;
      Registers<WordVector, kSquares> weights;
      for (int64_t square = 0; square < kSquares; ++square)
        weights[square] = FromQuads<Kind>::columns(run, square, step);
      for (const WordVector columns : weights) {
        hn::StoreU(hn::BitCast(kBytes, columns), kBytes, reinterpret_cast<uint8_t*>(to));
        to += sizeof columns;
      }
    }
  }
}

// It also leaves the weights in the order of the squares, so that many rows share that work too.
inline void widen_quads(const PackedCodes& codes, int64_t depth, std::byte* to) {
  if (codes.type == ElementType::kFloat4E2m1) return widen_as<Fp4Quads>(codes.data, depth, to);
  with_quads(codes.type, []<class Kind>(Kind) { return widen_as<Kind>; })(codes.data, depth, to);
}

// Some pairs of rows by one panel. If the product's last row has no partner, it is paired with itself.
template <class Weights, int64_t kPairs>
class Block {
 public:
  HWY_INLINE Block(const IntegerProduct& product, int64_t row, int64_t panel)
      : product_(product),
        panel_(panel),
        shift_(QuadFormat::of(product.b.type).fits_nibbles() ? 0 : kByteShift),
        b_(product.b.data + panel * product.b.panel_bytes),
        cursor_(product.scales, panel) {
    for (int64_t i = 0; i < 2 * kPairs; ++i) {
      rows_[i] = std::min(row + i, product.rows - 1);
      a_[i] = product.a + rows_[i] * product.a_stride;
    }
  }

  // Each step fetches the line at `next`, and moves that on.
  HWY_INLINE void multiply(const std::byte* next, int64_t next_step) {
    Squares<Vector> totals = first_totals();
    for (int64_t index = 0, left = product_.depth; left > 0; ++index, left -= product_.group) {
      const Headers headers = take_headers();
      Squares<WordVector> sums = starts(headers);
#pragma GCC unroll 1
      for (int64_t k = std::min(left, product_.group); k > 0; k -= kStep, next += next_step) {
        __builtin_prefetch(next, 0, /*to the L2 cache*/ 2);
        add_step(sums);
      }
      if (cursor_.has_zeros() || product_.column_sums) take_off_zeros(sums, headers, index);
      product_.exact ? store_exact(sums, index) : scale_into(totals, sums, headers);
      cursor_.advance(product_.group);
    }
    if (!product_.exact) finish(totals);
  }

 private:
  template <class V>
  using Squares = Registers<Registers<V, kSquares>, kPairs>;
  using Headers = std::array<const GroupHeader*, 2 * kPairs>;

  template <class T>
  static HWY_INLINE auto of_rows(const Headers& headers, int64_t pair, T GroupHeader::* field) {
    const hn::Rebind<T, Floats> tag;
    return interleave(hn::Set(tag, headers[2 * pair]->*field), hn::Set(tag, headers[2 * pair + 1]->*field),
                      0);
  }
  template <class V>
  static HWY_INLINE V of_columns(V four_columns, int64_t square) {
    return interleave(four_columns, four_columns, square);
  }
  // Vector v of a row.
  template <class V>
  static HWY_INLINE V of_row(const Squares<V>& all, int64_t row, int64_t v) {
    const V left = all[row / 2][2 * v], right = all[row / 2][2 * v + 1];
    return row % 2 == 0 ? hn::ConcatEven(hn::DFromV<V>(), right, left)
                        : hn::ConcatOdd(hn::DFromV<V>(), right, left);
  }

  HWY_INLINE int64_t offset_of(int64_t row) const { return row * product_.c_stride + panel_ * kPanel; }

  HWY_INLINE Squares<Vector> first_totals() const {
    const bool continues = product_.accumulate && !product_.exact;
    Squares<Vector> totals;
    for (int64_t pair = 0; pair < kPairs; ++pair) {
      totals[pair].fill(splat(0));
      if (!continues) continue;
      const float* first = product_.c + offset_of(rows_[2 * pair]);
      const float* second = product_.c + offset_of(rows_[2 * pair + 1]);
      for (int64_t square = 0; square < kSquares; ++square)
        totals[pair][square] =
            interleave(read(first + square / 2 * kLanes), read(second + square / 2 * kLanes), square);
    }
    return totals;
  }

  HWY_INLINE Headers take_headers() {
    Headers headers;
    for (int64_t i = 0; i < 2 * kPairs; ++i)
      headers[i] = reinterpret_cast<const GroupHeader*>(a_[i] + a_offset_);
    a_offset_ += sizeof(GroupHeader);
    return headers;
  }

  // A header's start is for the dot product, which shifts bytes. Here they stay unsigned.
  HWY_INLINE Squares<WordVector> starts(const Headers& headers) const {
    Squares<WordVector> sums;
    for (int64_t pair = 0; pair < kPairs; ++pair) {
      sums[pair].fill(hn::NegMulAdd(of_rows(headers, pair, &GroupHeader::sum), hn::Set(kWords, shift_),
                                    of_rows(headers, pair, &GroupHeader::start)));
    }
    return sums;
  }

  HWY_INLINE void add_step(Squares<WordVector>& sums) {
    prefetch_step<1, Weights::kStepBytes>(b_, 0);
    Registers<int8x16_t, kPairs> activations;
    for (int64_t pair = 0; pair < kPairs; ++pair) {
      activations[pair] = vcombine_s8(vld1_s8(reinterpret_cast<const int8_t*>(a_[2 * pair] + a_offset_)),
                                      vld1_s8(reinterpret_cast<const int8_t*>(a_[2 * pair + 1] + a_offset_)));
    }
#pragma GCC unroll 8
    for (int64_t square = 0; square < kSquares; ++square) {
      const uint8x16_t weights = vreinterpretq_u8_s32(Weights::columns(b_, square).raw);
      for (int64_t pair = 0; pair < kPairs; ++pair)
        sums[pair][square].raw = vusmmlaq_s32(sums[pair][square].raw, weights, activations[pair]);
    }
    a_offset_ += kStep;
    b_ += Weights::kStepBytes;
  }

  HWY_INLINE void take_off_zeros(Squares<WordVector>& sums, const Headers& headers, int64_t index) const {
#pragma GCC unroll 8
    for (int64_t square = 0; square < kSquares; ++square) {
      const int64_t v = square / 2;
      const WordVector zeros =
          cursor_.has_zeros() ? hn::ConvertInRangeTo(kWords, cursor_.zero(v)) : hn::Zero(kWords);
      const WordVector column_sums =
          product_.column_sums ? hn::LoadU(kWords, product_.column_sums + offset_of(index) + v * kLanes)
                               : hn::Zero(kWords);
      for (int64_t pair = 0; pair < kPairs; ++pair) {
        WordVector& sum = sums[pair][square];
        sum = hn::NegMulAdd(of_columns(zeros, square), of_rows(headers, pair, &GroupHeader::sum), sum);
        sum = hn::NegMulAdd(of_columns(column_sums, square), of_rows(headers, pair, &GroupHeader::zero), sum);
      }
    }
  }

  HWY_INLINE void store_exact(const Squares<WordVector>& sums, int64_t index) const {
#pragma GCC unroll 4
    for (int64_t i = 0; i < 2 * kPairs; ++i) {
      int32_t* to = product_.exact + offset_of(index * product_.rows + rows_[i]);
      for (int64_t v = 0; v < kPanelVectors; ++v) hn::StoreU(of_row(sums, i, v), kWords, to + v * kLanes);
    }
  }

  HWY_INLINE void scale_into(Squares<Vector>& totals, const Squares<WordVector>& sums,
                             const Headers& headers) const {
#pragma GCC unroll 8
    for (int64_t square = 0; square < kSquares; ++square) {
      const Vector columns = of_columns(cursor_.scale(square / 2), square);
      for (int64_t pair = 0; pair < kPairs; ++pair) {
        totals[pair][square] = plus_product(totals[pair][square], hn::ConvertTo(kFloats, sums[pair][square]),
                                            hn::Mul(of_rows(headers, pair, &GroupHeader::scale), columns));
      }
    }
  }

  HWY_INLINE void finish(const Squares<Vector>& totals) const {
    std::array<float, 2 * kPairs * kPanel> in_rows;
#pragma GCC unroll 4
    for (int64_t i = 0; i < 2 * kPairs; ++i) {
      for (int64_t v = 0; v < kPanelVectors; ++v)
        write(of_row(totals, i, v), &in_rows[i * kPanel + v * kLanes]);
    }
    const int64_t first = rows_.front(), last = rows_.back();
#pragma GCC unroll 1
    for (int64_t row = first; row <= last; ++row) {
      Tile<1, 1> tile;
      tile.load(&in_rows[(row - first) * kPanel], 0);
      tile.finish(product_.post_ops, row, panel_, product_.c + offset_of(row), 0);
    }
  }

  const IntegerProduct& product_;
  int64_t panel_;
  int32_t shift_;
  std::array<int64_t, 2 * kPairs> rows_;
  std::array<const std::byte*, 2 * kPairs> a_;
  int64_t a_offset_ = 0;
  const std::byte* b_;
  ScaleCursor<1> cursor_;
};

template <class Weights, int64_t kPairs>
HWY_NOINLINE void multiply_block(const IntegerProduct& product, int64_t row, int64_t panel,
                                 const std::byte* next, int64_t next_step) {
  Block<Weights, kPairs>(product, row, panel).multiply(next, next_step);
}

// A panel stays in the cache while all the rows pass by.
template <class Weights>
void multiply_with(const IntegerProduct& product) {
  const EvenBands bands((product.rows + 1) / 2, kMostPairs);
  const int64_t steps = product.depth / kStep;
  const int64_t next_step = bands.fetch_step(product.next_bytes, steps);
  for (int64_t panel = 0; panel < product.panels; ++panel) {
    const std::byte* next = product.next.data + panel * product.next.panel_bytes;
    for (int64_t index = 0, row = 0; index < bands.count; row += 2 * bands.height(index++)) {
      const auto block = bands.height(index) == 1 ? multiply_block<Weights, 1> : multiply_block<Weights, 2>;
      block(product, row, panel, next + index * steps * next_step, next_step);
    }
  }
}

inline void multiply(const IntegerProduct& product) {
  const auto chosen = product.is_b_widened                             ? multiply_with<Widened>
                      : !QuadFormat::of(product.b.type).fits_nibbles() ? multiply_with<FromQuads<ByteQuads>>
                      : product.b.type == ElementType::kFloat4E2m1 ? multiply_with<FromQuads<Fp4Quads>>
                                                                   : multiply_with<FromQuads<NibbleQuads>>;
  chosen(product);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::squares
HWY_AFTER_NAMESPACE();
