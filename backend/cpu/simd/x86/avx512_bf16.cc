// Products of bfloat16, two terms to an instruction.
#ifdef __x86_64__
#include "backend/cpu/simd/x86/x86.h"

#define TILEFUSE_EXTENSION N_AVX512_BF16
#define TILEFUSE_EXTENSION_BASE HWY_AVX3
#define TILEFUSE_EXTENSION_FEATURES "avx512bf16"
#include "backend/cpu/simd/extension.h"

#include "backend/cpu/simd/products/dense-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Repartition<uint16_t, Floats> kHalves;

// The instruction is two fused multiply-adds, of which the one on the high halves comes first. So a word has
// its earlier k there, and the sums are those of float32.
struct PairedTerms {
  static constexpr int64_t kPerWord = Bfloat16Loops::kPerWord;

  // Interleaves two rows of a panel.
  static HWY_INLINE Vector weights(const float* rows) {
    const auto column = hn::ShiftRight<1>(hn::Iota(kHalves, 0));
    const auto order = hn::OddEven(column, hn::Add(column, hn::Set(kHalves, kPanel)));
    return hn::BitCast(
        kFloats, hn::TableLookupLanes(hn::BitCast(kHalves, read(rows)), hn::IndicesFromVec(kHalves, order)));
  }
  static HWY_INLINE Vector add(Vector sum, Vector x, Vector y) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(y.raw));
    return sum;
  }
};

void pair_row(const float* from, int64_t depth, float* to) {
  const hn::Half<decltype(kWords)> words;
  for (int64_t k = 0; k < depth; k += kLanes) {
    const __m256bh halves = _mm512_cvtneps_pbh(read_some(from + k, depth - k, 0).raw);
    const hn::Vec<decltype(words)> pairs{reinterpret_cast<__m256i>(halves)};
    hn::StoreU(hn::RotateRight<16>(pairs), words, reinterpret_cast<int32_t*>(to + k / PairedTerms::kPerWord));
  }
}

}  // namespace
}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace tilefuse::cpu {

std::optional<InstructionSet> with_avx512_bf16(InstructionSet base) {
  if (!__builtin_cpu_supports("avx512bf16")) return std::nullopt;
  base.name = "avx512bf16";
  base.bfloat16 = {N_AVX512_BF16::pair_row, N_AVX512_BF16::dense::multiply<N_AVX512_BF16::PairedTerms>};
  return base;
}

}  // namespace tilefuse::cpu
#endif
