// An IntegerProduct in the tiles of AMX. They sum each group, and vectors scale it while the next is being
// summed.
#if defined(TILEFUSE_SIMD_AMX_GROUPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_AMX_GROUPS_INL_H
#undef TILEFUSE_SIMD_AMX_GROUPS_INL_H
#else
#define TILEFUSE_SIMD_AMX_GROUPS_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/amx/tiles.h"
#include "backend/cpu/simd/products/integer_loops.h"
#include "backend/cpu/simd/products/quads-inl.h"
#include "backend/cpu/simd/products/tile-inl.h"

#if HWY_TARGET == HWY_AVX3_DL
HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::group_tiles {

// One or two tiles of rows by kPanels panels. A tile always reads 16 rows, so the last may begin with some
// that are done.
template <int kBands, int kPanels>
class Block {
 public:
  HWY_INLINE Block(const IntegerProduct& product, int64_t row, int64_t panel)
      : product_(product),
        row_(row),
        rows_(std::min(kBands * amx::kRows, product.rows - row)),
        panel_(panel),
        cursor_(product.scales, panel) {}

  // Each step takes so many words of k.
  HWY_INLINE void multiply(int64_t step, const std::byte* next, int64_t fetched) {
    const int64_t a_stride = product_.a_stride;
    const int64_t panel_bytes = product_.b.panel_bytes;
    const int64_t next_bytes = product_.next.panel_bytes;
    const int64_t last = (rows_ - amx::kRows) * a_stride;
    const std::byte* a = product_.a + row_ * a_stride;
    const std::byte* b = product_.b.data + panel_ * panel_bytes;
    const std::byte* headers = nullptr;
    int64_t index = 0;
    amx::Sums sums;
    for (int64_t left = product_.depth; left > 0; left -= product_.group) {
      const std::byte* own = std::exchange(a, a + sizeof(GroupHeader));
      amx::Sums::start<kBands, kPanels>();
      for (int64_t k = std::min(left, product_.group); k > 0;
           k -= 4 * step, a += 4 * step, b += step * kWordRowBytes) {
        amx::add_products<kBands, kPanels, true>(kBands == 2 ? a : a + last, a + last, a_stride, b,
                                                 b + panel_bytes);
        for (int64_t byte = 0; byte < fetched; byte += kWordRowBytes) {
          for (int p = 0; p < kPanels; ++p)
            __builtin_prefetch(next + p * next_bytes + byte, 0, /*to the L2 cache*/ 2);
        }
        next += fetched;
      }
      if (headers) scale(sums, headers, index++, false);
      sums.take<kBands, kPanels>();
      headers = own;
    }
    scale(sums, headers, index, true);
  }

 private:
  HWY_INLINE void scale(const amx::Sums& sums, const std::byte* headers, int64_t index, bool is_last) {
    if (cursor_.has_zeros() || product_.column_sums) {
      is_last ? scale_as<true, true>(sums, headers, index) : scale_as<true, false>(sums, headers, index);
    } else {
      is_last ? scale_as<false, true>(sums, headers, index) : scale_as<false, false>(sums, headers, index);
    }
    cursor_.advance(product_.group);
  }

  template <bool kCorrects, bool kIsLast>
  HWY_INLINE void scale_as(const amx::Sums& sums, const std::byte* headers, int64_t index) const {
    const int64_t c_stride = product_.c_stride;
    const int64_t a_stride = product_.a_stride;
    const bool continues = index > 0 || product_.accumulate;
    const PostOps post_ops =
        kIsLast ? product_.post_ops : PostOps();  // A copy, which the stores cannot alias.
    Registers<Vector, kPanels> scales;
    Registers<WordVector, kPanels> zeros;
    Registers<WordVector, kPanels> columns;
    for (int p = 0; p < kPanels; ++p) {
      scales[p] = cursor_.scale(p);
      zeros[p] =
          kCorrects && cursor_.has_zeros() ? hn::ConvertInRangeTo(kWords, cursor_.zero(p)) : hn::Zero(kWords);
      columns[p] = kCorrects && product_.column_sums
                       ? hn::LoadU(kWords, product_.column_sums + index * c_stride + (panel_ + p) * kPanel)
                       : hn::Zero(kWords);
    }
    const int64_t repeated = kBands * amx::kRows - rows_;
    float* c = product_.c + row_ * c_stride + panel_ * kPanel;
    for (int64_t row = 0, rows = rows_; row < rows; ++row, c += c_stride, headers += a_stride) {
      const GroupHeader group = *reinterpret_cast<const GroupHeader*>(headers);
      const int32_t* own =
          &sums.words[(row < (kBands - 1) * amx::kRows ? row : row + repeated) * amx::Sums::kStride];
      Tile<1, kPanels> totals;
      if (continues) totals.load(c, 0);
      for (int p = 0; p < kPanels; ++p) {
        WordVector sum = hn::Add(hn::Load(kWords, own + p * kPanel), hn::Set(kWords, group.start));
        if constexpr (kCorrects) {
          sum = hn::NegMulAdd(zeros[p], hn::Set(kWords, group.sum), sum);
          sum = hn::NegMulAdd(columns[p], hn::Set(kWords, group.zero), sum);
        }
        totals.add_at(0, p, hn::ConvertTo(kFloats, sum), hn::Mul(splat(group.scale), scales[p]));
      }
      kIsLast ? totals.finish(post_ops, row_ + row, panel_, c, 0) : totals.store(c, 0, /*accumulate=*/false);
    }
  }

  const IntegerProduct& product_;
  int64_t row_;
  int64_t rows_;
  int64_t panel_;
  ScaleCursor<kPanels> cursor_;
};

template <int kBands, int kPanels>
HWY_NOINLINE void multiply_block(const IntegerProduct& product, int64_t row, int64_t panel, int64_t step,
                                 const std::byte* next, int64_t fetched) {
  Block<kBands, kPanels>(product, row, panel)
      .multiply(step, next + panel * product.next.panel_bytes, fetched);
}

inline void multiply(const IntegerProduct& product) {
  static const auto in_vectors = integer_variants().at(HWY_TARGET)->multiply;
  const int64_t step = std::gcd(std::gcd(product.group, product.depth) / 4, amx::kRowWords);
  const bool has_bytes = !QuadFormat::of(product.b.type).fits_nibbles();
  // A tile's sums take so long to come out that short groups are faster in vectors.
  if (product.rows < amx::kRows || product.exact || !has_bytes || step < amx::kRowWords / 2 ||
      product.group < 4 * kUsualGroup)
    return in_vectors(product);

  amx::configure(step);
  const int64_t steps = product.depth / 4 / step;
  const int64_t turns = (product.rows + 2 * amx::kRows - 1) / (2 * amx::kRows) * steps;
  const int64_t fetched = (product.next_bytes + turns - 1) / turns;
  const std::byte* next = product.next.data;
  for (int64_t row = 0; row < product.rows; row += 2 * amx::kRows, next += steps * fetched) {
    for (int64_t panel = 0; panel < product.panels; panel += 2) {
      const bool is_wide = panel + 1 < product.panels;
      const auto block = product.rows - row > amx::kRows
                             ? (is_wide ? multiply_block<2, 2> : multiply_block<2, 1>)
                             : (is_wide ? multiply_block<1, 2> : multiply_block<1, 1>);
      block(product, row, panel, step, next, fetched);
    }
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::group_tiles
HWY_AFTER_NAMESPACE();
#endif

#endif
