// Between float32 lanes and float16 or bfloat16.
#if defined(TILEFUSE_SIMD_HALF_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_HALF_INL_H
#undef TILEFUSE_SIMD_HALF_INL_H
#else
#define TILEFUSE_SIMD_HALF_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

template <class Half>
using Halves = hn::Rebind<Half, Floats>;

// Where the CPU cannot convert float16, Highway's stand-in has neither infinity nor NaN.
template <class Half>
constexpr bool kConvertsByHand = std::is_same_v<Half, hwy::float16_t> &&
                                 (HWY_TARGET & (HWY_AVX3_DL | HWY_AVX3 | HWY_AVX2 | HWY_ALL_NEON)) == 0;

template <class Half>
HWY_INLINE Vector from_half(hn::Vec<Halves<Half>> half) {
  if constexpr (kConvertsByHand<Half>) {
    const auto bits = hn::PromoteTo(kWords, hn::BitCast(Halves<int16_t>(), half));
    const auto unsigned_bits = hn::And(bits, hn::Set(kWords, 0x7FFF));
    // The product moves the exponent from one bias to the other, and normalises subnormals.
    const Vector finite = hn::Mul(hn::BitCast(kFloats, hn::ShiftLeft<13>(unsigned_bits)), splat(0x1p112F));
    const auto all_ones =
        hn::IfThenElseZero(hn::Gt(unsigned_bits, hn::Set(kWords, 0x7BFF)), hn::Set(kWords, 0x7F800000));
    return hn::CopySignToAbs(hn::Or(finite, hn::BitCast(kFloats, all_ones)), hn::BitCast(kFloats, bits));
  } else {
    return hn::PromoteTo(kFloats, half);
  }
}

template <class Half>
HWY_INLINE hn::Vec<Halves<Half>> to_half(Vector x) {
  if constexpr (kConvertsByHand<Half>) {
    constexpr int32_t kSmallestNormal = 0x38800000;
    const Vector magnitude = hn::Min(hn::Abs(x), splat(65536));  // That one comes out as infinity.
    const auto exponent = hn::Max(hn::And(hn::BitCast(kWords, magnitude), hn::Set(kWords, 0x7F800000)),
                                  hn::Set(kWords, kSmallestNormal));
    // Adding a number 2^13 times as large rounds away all but float16's bits.
    const auto large = hn::Add(exponent, hn::Set(kWords, 13 << 23));
    const auto significand =
        hn::Sub(hn::BitCast(kWords, hn::Add(magnitude, hn::BitCast(kFloats, large))), large);
    const auto number =
        hn::Add(significand, hn::ShiftRight<13>(hn::Sub(exponent, hn::Set(kWords, kSmallestNormal))));
    const auto bits = hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(x)), hn::Set(kWords, 0x7E00), number);
    const auto sign = hn::ShiftLeft<15>(hn::BroadcastSignBit(hn::BitCast(kWords, x)));
    return hn::BitCast(Halves<Half>(), hn::DemoteTo(Halves<int16_t>(), hn::Or(bits, sign)));
  } else {
    return hn::DemoteTo(Halves<Half>(), x);
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
