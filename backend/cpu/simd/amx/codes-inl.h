// Convolutions of codes, in the tiles of AMX.
#if defined(TILEFUSE_SIMD_AMX_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_AMX_CODES_INL_H
#undef TILEFUSE_SIMD_AMX_CODES_INL_H
#else
#define TILEFUSE_SIMD_AMX_CODES_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/amx/tiles.h"
#include "backend/cpu/simd/conv/codes-inl.h"

#if HWY_TARGET == HWY_AVX3_DL
HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::code_tiles {

// A tile's rows lie a constant step apart. So it also takes in the padding between one line's windows and the
// next's, and those sums are dropped.
struct Band {
  HWY_INLINE Band(const CodeProduct& product, int64_t row) : first(row) {
    const std::span<const int64_t> rows = product.words.rows;
    if (row == std::ssize(rows)) return;
    start = product.words.a + rows[row];
    const int64_t last = std::min(amx::kRows, std::ssize(rows) - row) - 1;
    if (rows[row + last] == rows[row] + last * product.row_step) {  // Offsets never fall short of a step.
      count = last + 1;
      places = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      return;
    }
    for (int64_t place = 0; place < amx::kRows && first + count < std::ssize(rows); ++place) {
      places[count] = static_cast<uint8_t>(place);
      count += rows[first + count] == rows[first] + place * product.row_step ? 1 : 0;
    }
  }

  int64_t first;
  int64_t count = 0;
  const float* start = nullptr;
  std::array<uint8_t, amx::kRows> places;  // Of its rows in the tile.
};

template <int kPanels>
HWY_INLINE void finish(const CodeProduct& product, const Band& band, int64_t panel, const int32_t* sums) {
  const bool stays_whole = product.gives_int32 || product.zeros;
  const int64_t c_stride = product.words.c_stride;
  float* c = product.words.c + band.first * c_stride + panel * kPanel;
  Registers<WordVector, kPanels> starts;
  for (int p = 0; p < kPanels; ++p) starts[p] = hn::LoadU(kWords, product.starts + (panel + p) * kPanel);
  for (int64_t row = 0, count = band.count; row < count; ++row, c += c_stride) {
    const int32_t* own = sums + band.places[row] * amx::Sums::kStride;
    for (int p = 0; p < kPanels; ++p)
      write(codes::as_element(hn::Add(hn::Load(kWords, own + p * kPanel), starts[p]), stays_whole),
            c + p * kPanel);
  }
}

// Each step takes `depth` words, and prefetches `fetched` words of each panel from `next` on.
struct Steps {
  int64_t depth;
  const float* next;
  int64_t fetched;
};

template <int kBands, int kPanels>
HWY_NOINLINE void multiply_block(const CodeProduct& product, const Band& upper, const Band& lower,
                                 int64_t panel, const Steps& steps) {
  const GatheredProduct& words = product.words;
  const auto [depth, first_next, fetched] = steps;
  const int64_t b_stride = words.b_stride;
  const int64_t a_bytes = product.row_step * kFloatBytes;
  const float* upper_start = upper.start;
  const float* lower_start = kBands == 2 ? lower.start : upper.start;
  const float* next = first_next + panel * b_stride;
  amx::Sums::start<kBands, kPanels>();
  for (const Segment segment : words.segments) {
    const float* b = words.b + panel * b_stride + segment.b_offset;
    for (int64_t k = segment.a_offset; k < segment.a_offset + segment.depth;
         k += depth, b += depth * kPanel) {
      amx::add_products<kBands, kPanels, false>(upper_start + k, lower_start + k, a_bytes, b, b + b_stride);
      for (int64_t word = 0; word < fetched; word += kPanel) {
        for (int p = 0; p < kPanels; ++p)
          __builtin_prefetch(next + p * b_stride + word, 0, /*to the L2 cache*/ 2);
      }
      next += fetched;
    }
  }
  amx::Sums sums;
  sums.take<kBands, kPanels>();
  finish<kPanels>(product, upper, panel, sums.words.data());
  if constexpr (kBands == 2)
    finish<kPanels>(product, lower, panel, &sums.words[amx::kRows * amx::Sums::kStride]);
}

inline void multiply(const CodeProduct& product) {
  static const auto in_vectors = code_variants().at(HWY_TARGET)->multiply;
  // A tile's product takes as long for any depth, and below these the vectors are faster.
  constexpr int64_t kLeastDepth = 3;
  constexpr int64_t kLeastTotal = 10;
  constexpr int64_t kFewestRows = 4;
  const GatheredProduct& words = product.words;
  const int64_t rows = std::ssize(words.rows);
  int64_t common = 0;
  int64_t total = 0;
  for (const Segment& segment : words.segments) {
    if (segment.depth != common) common = std::gcd(common, segment.depth);
    total += segment.depth;
  }
  int64_t depth = std::min(common, amx::kRowWords);
  while (depth >= kLeastDepth && common % depth != 0) --depth;
  if (depth < kLeastDepth || total < kLeastTotal || rows < kFewestRows) return in_vectors(product);

  amx::configure(depth);
  const int64_t turns = (rows + 2 * amx::kRows - 1) / (2 * amx::kRows) * (total / depth);
  Steps steps{depth, words.next, (words.next_floats + turns - 1) / turns};
  for (int64_t row = 0; row < rows; steps.next += total / depth * steps.fetched) {
    const Band upper(product, row);
    const Band lower(product, row + upper.count);
    for (int64_t panel = 0; panel < words.panels; panel += 2) {
      const bool is_wide = panel + 1 < words.panels;
      const auto block = lower.count > 0 ? (is_wide ? multiply_block<2, 2> : multiply_block<2, 1>)
                                         : (is_wide ? multiply_block<1, 2> : multiply_block<1, 1>);
      block(product, upper, lower, panel, steps);
    }
    row = lower.first + lower.count;
  }
  if (product.zeros) codes::take_off_zeros(product);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::code_tiles
HWY_AFTER_NAMESPACE();
#endif

#endif
