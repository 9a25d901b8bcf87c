// The transforms evaluate polynomials at 0, ±5/8, ±3/2 and infinity, and interpolate their product. These
// points lose less than the usual ±1 and ±2, whose powers lie further apart. Interpolation's divisors are
// left to the last transform, so that the weights', which runs most often, is the cheapest.
#if defined(TILEFUSE_SIMD_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_WINOGRAD_INL_H
#undef TILEFUSE_SIMD_WINOGRAD_INL_H
#else
#define TILEFUSE_SIMD_WINOGRAD_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/conv/conv_loops.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::cells {

using winograd::Block;
using winograd::Cells;
using winograd::kColumns;
using winograd::kDepth;
using winograd::kOutputSide;
using winograd::kSide;
using winograd::Upcoming;
using winograd::Weights;
using Terms = Registers<Vector, kSide>;

inline constexpr float kNear = 0.625F;
inline constexpr float kFar = 1.5F;
inline constexpr float kNear2 = kNear * kNear;
inline constexpr float kFar2 = kFar * kFar;

HWY_INLINE Vector plus(Vector sum, float factor, Vector x) { return hn::MulAdd(splat(factor), x, sum); }
HWY_INLINE Vector scaled(float factor, Vector x) { return hn::Mul(splat(factor), x); }

// The terms at +point and -point, from the even and the odd part.
HWY_INLINE void set_pair(Terms& terms, int64_t first, Vector even, float point, Vector odd) {
  terms[first] = plus(even, point, odd);
  terms[first + 1] = hn::NegMulAdd(splat(point), odd, even);
}

HWY_INLINE Terms terms_of_inputs(const Terms& d) {
  Terms terms;
  terms[0] = plus(plus(d[4], -(kNear2 + kFar2), d[2]), kNear2 * kFar2, d[0]);
  set_pair(terms, 1, plus(d[4], -kFar2, d[2]), kNear, plus(d[3], -kFar2, d[1]));
  set_pair(terms, 3, plus(d[4], -kNear2, d[2]), kFar, plus(d[3], -kNear2, d[1]));
  terms[5] = plus(plus(d[5], -(kNear2 + kFar2), d[3]), kNear2 * kFar2, d[1]);
  return terms;
}

HWY_INLINE Terms terms_of_weights(const Registers<Vector, 3>& g) {
  Terms terms;
  terms[0] = g[0];
  set_pair(terms, 1, plus(g[0], kNear2, g[2]), kNear, g[1]);
  set_pair(terms, 3, plus(g[0], kFar2, g[2]), kFar, g[1]);
  terms[5] = g[2];
  return terms;
}

HWY_INLINE Registers<Vector, kOutputSide> outputs_of(const Terms& m) {
  constexpr float kAtZero = 1 / (kNear2 * kFar2);
  constexpr float kAtNear = 1 / (2 * kNear2 * (kNear2 - kFar2));
  constexpr float kAtFar = 1 / (2 * kFar2 * (kFar2 - kNear2));
  const Vector near_even = scaled(kAtNear, hn::Add(m[1], m[2]));
  const Vector far_even = scaled(kAtFar, hn::Add(m[3], m[4]));
  const Vector near_odd = scaled(kAtNear * kNear, hn::Sub(m[1], m[2]));
  const Vector far_odd = scaled(kAtFar * kFar, hn::Sub(m[3], m[4]));
  Registers<Vector, kOutputSide> outputs;
  outputs[0] = plus(hn::Add(near_even, far_even), kAtZero, m[0]);
  outputs[1] = hn::Add(near_odd, far_odd);
  outputs[2] = plus(scaled(kNear2, near_even), kFar2, far_even);
  outputs[3] = plus(plus(m[5], kNear2, near_odd), kFar2, far_odd);
  return outputs;
}

HWY_INLINE bool is_inside(const Cells& cells, int64_t line, int64_t pixel) {
  return line >= 0 && line < cells.lines && pixel >= 0 && pixel < cells.pixels;
}

template <bool kChecks, bool kIsWhole>
HWY_INLINE void transform_cell(const Cells& cells, int64_t left, int64_t channel, float* to,
                               int64_t term_stride) {
  const int64_t line_stride = cells.line_stride;
  const float* corner = cells.data + cells.top * line_stride + left * cells.pixel_stride + channel;
  Registers<Terms, kSide> columns;
#pragma GCC unroll 6
  for (int64_t x = 0; x < kSide; ++x, corner += cells.pixel_stride) {
    Terms inputs;
#pragma GCC unroll 6
    for (int64_t y = 0; y < kSide; ++y) {
      inputs[y] = !kChecks || is_inside(cells, cells.top + y, left + x)
                      ? read_first<kIsWhole>(kFloats, corner + y * line_stride, cells.channels - channel)
                      : splat(0);
    }
    columns[x] = terms_of_inputs(inputs);
  }
#pragma GCC unroll 6
  for (int64_t y = 0; y < kSide; ++y) {
    Terms row;
#pragma GCC unroll 6
    for (int64_t x = 0; x < kSide; ++x) row[x] = columns[x][y];
    const Terms terms = terms_of_inputs(row);
#pragma GCC unroll 6
    for (int64_t x = 0; x < kSide; ++x, to += term_stride) write(terms[x], to);
  }
}

inline void transform_inputs(const Cells& given, float* terms, int64_t term_stride) {
  const Cells cells = given;  // A copy, which the stores cannot alias.
  for (int64_t cell = 0; cell < cells.count; ++cell, terms += kDepth) {
    const int64_t left = cells.left + cell * kOutputSide;
    const bool is_interior =
        is_inside(cells, cells.top, left) && is_inside(cells, cells.top + kSide - 1, left + kSide - 1);
    for (int64_t channel = 0; channel < cells.channels; channel += kLanes) {
      float* to = terms + channel / kDepth * winograd::kTerms * term_stride + channel % kDepth;
      if (channel + kLanes > cells.channels) {
        transform_cell<true, false>(cells, left, channel, to, term_stride);
      } else if (is_interior) {
        transform_cell<false, true>(cells, left, channel, to, term_stride);
      } else {
        transform_cell<true, true>(cells, left, channel, to, term_stride);
      }
    }
  }
}

inline constexpr std::array<float, kSide> kPoints{0, kNear, -kNear, kFar, -kFar, 0};

// The first and the last row of the terms come from one line of the window alone.
HWY_INLINE const float* first_tap(const Weights& weights, int64_t panel, int64_t row) {
  return weights.data + panel * weights.panel_stride + (row == kSide - 1 ? 6 * weights.tap_stride : 0);
}

HWY_INLINE Terms row_of_terms(const float* taps, int64_t stride, float point) {
  Registers<Vector, 3> line;
#pragma GCC unroll 3
  for (int64_t x = 0; x < 3; ++x, taps += stride) {
    line[x] = point == 0
                  ? read(taps)
                  : plus(read(taps), point, plus(read(taps + 3 * stride), point, read(taps + 6 * stride)));
  }
  return terms_of_weights(line);
}

// Writes one row of the terms, as [kSide][panels][kDepth][kPanel].
inline void transform_weights(const Weights& weights, int64_t depth, int64_t row, float* terms) {
  const float point = kPoints[row];
  const int64_t stride = weights.tap_stride;
  for (int64_t panel = 0; panel < weights.panels; ++panel) {
    const float* from = first_tap(weights, panel, row);
    float* to = terms + panel * kDepth * kPanel;
    for (int64_t i = 0; i < depth * kPanel; i += kLanes) {
      const Terms own = row_of_terms(from + i, stride, point);
#pragma GCC unroll 6
      for (int64_t x = 0; x < kSide; ++x) write(own[x], to + x * kDepth * kColumns + i);
    }
  }
}

inline constexpr int64_t kBandPanels = kLanes == kPanel ? 2 : 1;
inline constexpr int64_t kBandRows = kLanes == kPanel ? 12 : kTileRows;
inline constexpr int64_t kTurn = 2;

// Where a band prefetches: from `next` on, `step` bytes further at each turn.
struct Fetch {
  const std::byte* next;
  int64_t step;
};

// Hands out upcoming memory in equal shares, none of which crosses from one run to the next.
class Fetcher {
 public:
  HWY_INLINE Fetcher(const Upcoming& upcoming, int64_t shares, int64_t turns, const void* idle)
      : left_(upcoming), turns_(turns), idle_{static_cast<const std::byte*>(idle), 0} {
    const int64_t run_turns = std::max<int64_t>(shares / std::max<int64_t>(upcoming.runs, 1) * turns, 1);
    step_ = std::min<int64_t>((upcoming.run_bytes + run_turns - 1) / run_turns, 64);
  }

  HWY_INLINE Fetch take() {
    if (left_.runs == 0) return idle_;
    const Fetch fetch{left_.data + done_, step_};
    done_ += step_ * turns_;
    if (done_ >= left_.run_bytes) {
      done_ = 0;
      left_.data += left_.run_stride;
      --left_.runs;
    }
    return fetch;
  }

 private:
  Upcoming left_;
  int64_t turns_;
  Fetch idle_;
  int64_t step_;
  int64_t done_ = 0;
};

template <int64_t kRows, int64_t kPanels>
HWY_NOINLINE void multiply_band(const Block& block, const float* a, const float* b, float* c, Fetch first,
                                Fetch second) {
  Tile<kRows, kPanels> tile;
  if (block.continues) tile.load(c, kColumns);
  // The next band's inputs and sums follow these, and would each come from L2 when they are first needed.
  constexpr int64_t kFetched = kRows * kTurn;
  const float* next_a = a + kRows * kDepth;
  const float* next_c = c + kRows * kColumns;
  int64_t depth = block.depth;
  for (; depth >= kTurn; depth -= kTurn, a += kTurn, b += kTurn * kPanel) {
    __builtin_prefetch(std::exchange(first.next, first.next + first.step), 0, /*to the L2 cache*/ 2);
    __builtin_prefetch(std::exchange(second.next, second.next + second.step), 0, 2);
    for (int64_t i = 0; i < kFetched; i += kPanel) {
      __builtin_prefetch(next_a + i);
      __builtin_prefetch(next_c + i);
    }
    next_a += kFetched;
    next_c += kFetched;
#pragma GCC unroll 2
    for (int64_t k = 0; k < kTurn; ++k) tile.add(a + k, kDepth, b + k * kPanel, kDepth * kPanel);
  }
  if (depth > 0) tile.add(a, kDepth, b, kDepth * kPanel);
  tile.store(c, kColumns, /*accumulate=*/false);
}

template <int64_t kPanels, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_band<kRowsLessOne + 1, kPanels>...};
}

// With so few cells, a row of terms has all its sums in registers, and its weights never pass through memory.
inline constexpr int64_t kFewCells = kLanes == kPanel ? 4 : 0;

template <int64_t kCells>
HWY_NOINLINE void multiply_few(const Block& block, int64_t panel, int64_t row, Fetcher& fetcher) {
  const int64_t term_stride = block.term_stride;
  const int64_t tap_stride = block.weights.tap_stride;
  const float point = kPoints[row];
  const float* taps = first_tap(block.weights, panel, row);
  const float* a = block.inputs + row * kSide * term_stride;
  float* c = block.sums + row * kSide * term_stride + panel * kPanel;
  Registers<Tile<kCells, 1>, kSide> tiles;
#pragma GCC unroll 6
  for (int64_t x = 0; x < kSide; ++x) {
    if (block.continues) tiles[x].load(c + x * term_stride, kColumns);
  }
  std::array fetches{fetcher.take(), fetcher.take()};
  for (const float* end = a + block.depth; a < end; ++a, taps += kPanel) {
    for (Fetch& fetch : fetches) __builtin_prefetch(std::exchange(fetch.next, fetch.next + fetch.step), 0, 2);
    const Terms terms = row_of_terms(taps, tap_stride, point);
    const float* inputs = a;
#pragma GCC unroll 6
    for (int64_t x = 0; x < kSide; ++x, inputs = advanced(inputs, term_stride)) {
#pragma GCC unroll 4
      for (int64_t cell = 0; cell < kCells; ++cell)
        tiles[x].add_at(cell, 0, splat(inputs[cell * kDepth]), terms[x]);
    }
  }
#pragma GCC unroll 6
  for (int64_t x = 0; x < kSide; ++x) tiles[x].store(c + x * term_stride, kColumns, /*accumulate=*/false);
}

template <int64_t kCells = kFewCells>
void multiply_few_cells(const Block& block) {
  if constexpr (kCells > 0) {
    if (block.cells < kCells) return multiply_few_cells<kCells - 1>(block);
    Fetcher fetcher(block.upcoming[0], 2 * kSide * block.weights.panels, block.depth, block.scratch);
    for (int64_t panel = 0; panel < block.weights.panels; ++panel) {
      for (int64_t row = 0; row < kSide; ++row) multiply_few<kCells>(block, panel, row, fetcher);
    }
  }
}

inline void multiply_terms(const Block& block) {
  if (block.cells <= kFewCells) return multiply_few_cells(block);
  static constexpr auto kWide = by_row_count<kBandPanels>(std::make_index_sequence<kBandRows>());
  static constexpr auto kNarrow = by_row_count<1>(std::make_index_sequence<kBandRows>());
  const int64_t panels = block.weights.panels;
  const auto& by_rows = panels < kBandPanels ? kNarrow : kWide;
  const EvenBands bands(block.cells, kBandRows);
  const int64_t shares = winograd::kTerms * bands.count * ((panels + kBandPanels - 1) / kBandPanels);
  Fetcher first(block.upcoming[0], shares, block.depth / kTurn, block.scratch);
  Fetcher second(block.upcoming[1], shares, block.depth / kTurn, block.scratch);
  for (int64_t term = 0; term < winograd::kTerms; ++term) {
    if (term % kSide == 0) transform_weights(block.weights, block.depth, term / kSide, block.scratch);
    const float* a = block.inputs + term * block.term_stride;
    const float* b = block.scratch + term % kSide * kDepth * kColumns;
    float* c = block.sums + term * block.term_stride;
    for (int64_t index = 0; index < bands.count; ++index) {
      const int64_t rows = bands.height(index);
      for (int64_t panel = 0; panel < panels; panel += kBandPanels)
        by_rows[rows - 1](block, a, b + panel * kDepth * kPanel, c + panel * kPanel, first.take(),
                          second.take());
      a += rows * kDepth;
      c += rows * kColumns;
    }
  }
}

// One vector of one cell's outputs, by their definition.
HWY_NOINLINE inline void sum_taps(const Cells& cells, int64_t left, const Weights& weights, int64_t column,
                                  int64_t width, float* outputs, int64_t line_stride) {
  const float* first = weights.data + column / kPanel * weights.panel_stride + column % kPanel;
  for (int64_t output = 0; output < kOutputSide * width; ++output) {
    const int64_t y = output / width;
    const int64_t x = output % width;
    Vector total = splat(0);
    for (int64_t tap = 0; tap < 9; ++tap) {
      const int64_t line = cells.top + y + tap / 3;
      const int64_t pixel = left + x + tap % 3;
      if (!is_inside(cells, line, pixel)) continue;
      const float* inputs = cells.data + line * cells.line_stride + pixel * cells.pixel_stride;
      Vector sum = splat(0);
      for (int64_t k = 0; k < cells.channels; ++k)
        sum = plus(sum, inputs[k], read(first + tap * weights.tap_stride + k * kPanel));
      total = hn::Add(total, sum);
    }
    write(total, outputs + y * line_stride + x * kColumns);
  }
}

inline void transform_sums(const float* sums, int64_t term_stride, const Cells& cells, const Weights& weights,
                           float* outputs, int64_t width) {
  const int64_t line_stride = width * kColumns;
  for (int64_t cell = 0; cell < cells.count; ++cell, sums += kColumns, outputs += kOutputSide * kColumns) {
    const int64_t own_width = std::min(kOutputSide, width - cell * kOutputSide);
    for (int64_t column = 0; column < weights.panels * kPanel; column += kLanes) {
      const float* from = sums + column;
      Registers<Registers<Vector, kOutputSide>, kSide> rows;
#pragma GCC unroll 6
      for (int64_t y = 0; y < kSide; ++y) {
        Terms terms;
#pragma GCC unroll 6
        for (int64_t x = 0; x < kSide; ++x, from += term_stride) terms[x] = read(from);
        rows[y] = outputs_of(terms);
      }
      Vector total = splat(0);  // Not finite if any output is not.
#pragma GCC unroll 4
      for (int64_t x = 0; x < kOutputSide; ++x) {
        if (x == own_width) break;
        Terms terms;
#pragma GCC unroll 6
        for (int64_t y = 0; y < kSide; ++y) terms[y] = rows[y][x];
        const Registers<Vector, kOutputSide> own = outputs_of(terms);
#pragma GCC unroll 4
        for (int64_t y = 0; y < kOutputSide; ++y)
          write(own[y], outputs + y * line_stride + x * kColumns + column);
        total = hn::Add(total, hn::Add(hn::Add(own[0], own[1]), hn::Add(own[2], own[3])));
      }
      if (!hn::AllTrue(kFloats, hn::IsFinite(total)))
        sum_taps(cells, cells.left + cell * kOutputSide, weights, column, own_width, outputs + column,
                 line_stride);
    }
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::cells
HWY_AFTER_NAMESPACE();

#endif
