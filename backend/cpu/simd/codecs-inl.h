// One codec for each element type: it turns a panel's 16 elements into float32.
#if defined(TILEFUSE_SIMD_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CODECS_INL_H
#undef TILEFUSE_SIMD_CODECS_INL_H
#else
#define TILEFUSE_SIMD_CODECS_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/half-inl.h"
#include "ir/minifloat.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

using Panel = Registers<Vector, kPanelVectors>;

// A type that C++ or Highway has. bool stands for a byte that is zero or not.
template <class T>
struct Native {
  using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

  static HWY_INLINE Vector widen(const Stored* from) {
    if constexpr (std::is_same_v<T, float>) {
      return read(from);
    } else if constexpr (hwy::IsSpecialFloat<T>()) {
      return from_half<T>(hn::LoadU(Halves<T>(), from));
    } else if constexpr (std::is_same_v<T, int8_t> || std::is_same_v<T, uint8_t>) {
      return hn::ConvertTo(kFloats, hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<T, Floats>(), from)));
    } else {
      std::array<float, kLanes> lanes;
      for (int64_t i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(static_cast<T>(from[i]));
      return read(lanes.data());
    }
  }

  static HWY_INLINE Panel decode(const Stored* from) {
    Panel panel;
    for (int64_t v = 0; v < kPanelVectors; ++v) panel[v] = widen(from + v * kLanes);
    return panel;
  }
};

// The codecs below take one code a byte, in lanes of 16 bits.
using Shorts = hn::CappedTag<int16_t, kPanel>;
using ShortVector = hn::Vec<Shorts>;
inline constexpr Shorts kShorts;

HWY_INLINE ShortVector shorts(int value) { return hn::Set(kShorts, static_cast<int16_t>(value)); }

// table[index], for indices below 16.
HWY_INLINE ShortVector look_up(const std::array<uint8_t, 16>& table, ShortVector index) {
  const hn::Repartition<uint8_t, Shorts> bytes;
  const auto none_in_high_byte = hn::BitCast(bytes, hn::Or(index, shorts(0x8000)));
  return hn::BitCast(kShorts,
                     hn::TableLookupBytesOr0(hn::LoadDup128(bytes, table.data()), none_in_high_byte));
}

HWY_INLINE ShortVector replace_where(ShortVector key, int match, int replacement, ShortVector otherwise) {
  return hn::IfThenElse(hn::Eq(key, shorts(match)), shorts(replacement), otherwise);
}

// A format whose every value is kUnit times a float16 or a bfloat16. kToHalf gets the codes sign-extended.
template <auto kToHalf, class Half, int kUnit = 1>
struct ByWayOfHalf {
  using Stored = uint8_t;

  static HWY_INLINE Panel decode(const uint8_t* from) {
    alignas(32) std::array<Half, kPanel> halves;
    for (size_t i = 0; i < kPanel; i += hn::MaxLanes(kShorts)) {
      const auto codes = hn::LoadU(hn::Rebind<int8_t, Shorts>(), reinterpret_cast<const int8_t*>(from) + i);
      const hn::Rebind<Half, Shorts> tag;
      hn::Store(hn::BitCast(tag, kToHalf(hn::PromoteTo(kShorts, codes))), tag, halves.data() + i);
    }
    Panel panel = Native<Half>::decode(halves.data());
    if constexpr (kUnit != 1) {
      for (Vector& values : panel) values = hn::Mul(values, splat(kUnit));
    }
    return panel;
  }
};

HWY_INLINE ShortVector e5m2_to_half(ShortVector codes) { return hn::ShiftLeft<8>(codes); }
using E5m2 = ByWayOfHalf<e5m2_to_half, hwy::float16_t>;

// The shift leaves the sign in the exponent's top bit too. That bit must be set only for NaN, whose seven
// ones are just what makes the sum carry into it.
HWY_INLINE ShortVector e4m3_to_half(ShortVector codes) {
  const ShortVector shifted = hn::ShiftLeft<7>(codes);
  return hn::Xor(shifted, hn::And(hn::Add(shifted, shorts(0x80)), shorts(0x4000)));
}
using E4m3 = ByWayOfHalf<e4m3_to_half, hwy::float16_t, 256>;

HWY_INLINE ShortVector e2m1_to_half(ShortVector codes) {
  static constexpr std::array<uint8_t, 16> kHighBytes{0x00, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46,
                                                      0x80, 0xB8, 0xBC, 0xBE, 0xC0, 0xC2, 0xC4, 0xC6};
  return hn::ShiftLeft<8>(look_up(kHighBytes, codes));
}
using E2m1 = ByWayOfHalf<e2m1_to_half, hwy::float16_t>;

// A code is bfloat16's exponent field, with two exceptions: 0 is the subnormal 2^-127, and 0xFF is NaN.
HWY_INLINE ShortVector e8m0_to_half(ShortVector codes) {
  const ShortVector power = hn::ShiftLeft<7>(hn::And(codes, shorts(0xFF)));
  return replace_where(codes, -1, 0x7FC0, hn::Max(power, shorts(0x0040)));
}
using E8m0 = ByWayOfHalf<e8m0_to_half, hwy::bfloat16_t>;

// Bits 3 to 6 pick a run of eight codes, whose bfloat16 bits are evenly spaced. Where the exponent is
// negative, its bits among the low three count downwards, and are flipped.
HWY_INLINE ShortVector hifloat8_to_half(ShortVector codes) {
  static constexpr std::array<uint8_t, 16> kLeastExponent{104, 127, 128, 126, 129, 130, 125, 124,
                                                          131, 133, 122, 120, 135, 139, 116, 112};
  static constexpr std::array<uint8_t, 16> kSpacing{128, 16, 16, 16, 16, 16, 16, 16,
                                                    32,  32, 32, 32, 64, 64, 64, 64};
  static constexpr std::array<uint8_t, 16> kFlip{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 0, 0, 6, 6};
  const ShortVector magnitude = hn::And(codes, shorts(0x7F));
  const ShortVector run = hn::ShiftRight<3>(magnitude);
  const ShortVector position = hn::Xor(hn::And(codes, shorts(7)), look_up(kFlip, run));
  const ShortVector finite =
      hn::MulAdd(position, look_up(kSpacing, run), hn::ShiftLeft<7>(look_up(kLeastExponent, run)));
  const ShortVector bits = hn::OrAnd(replace_where(magnitude, 0x6F, 0x7F80, finite), codes, shorts(0x8000));
  // 0x00 is zero, and 0x80, extended to 0xFF80, becomes NaN.
  return hn::IfThenElse(hn::Eq(magnitude, shorts(0)), hn::ShiftRight<1>(codes), bits);
}
using Hifloat8 = ByWayOfHalf<hifloat8_to_half, hwy::bfloat16_t>;

// A signed integer of fewer than 8 bits.
template <int kSignBit>
struct SmallInteger {
  using Stored = uint8_t;

  static HWY_INLINE Panel decode(const uint8_t* from) {
    Panel panel = Native<uint8_t>::decode(from);
    for (Vector& values : panel)
      values = hn::MaskedSubOr(values, hn::Ge(values, splat(kSignBit)), values, splat(2 * kSignBit));
    return panel;
  }
};

// For the formats that are too rare to be worth more.
template <ElementType kType>
struct ByTable {
  using Stored = uint8_t;

  static HWY_INLINE Panel decode(const uint8_t* from) {
    std::array<float, kPanel> values;
    for (int64_t i = 0; i < kPanel; ++i) values[i] = ir::minifloat_of(kType)->decode(from[i]);
    return Native<float>::decode(values.data());
  }
};

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
