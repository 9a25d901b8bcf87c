// float16 and bfloat16, alone in the low bits of a word or as a pair.
#pragma once

#include "backend/cuda/kernels/simt.h"

namespace tilefuse::cuda {

HOST_DEVICE uint32_t to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
HOST_DEVICE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
HOST_DEVICE bool is_finite(float value) { return (to_bits(value) & 0x7FFFFFFF) < 0x7F800000; }

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kNan = __builtin_nanf("");

// The pair that holds one half twice.
HOST_DEVICE constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

template <bool kBfloat>
struct Halves {
  static constexpr bool kIsBfloat = kBfloat;
  static constexpr int kMantissaBits = kBfloat ? 7 : 10;
  static constexpr int kBias = kBfloat ? 127 : 15;

  static HOST_DEVICE constexpr uint32_t power_of_two(int exponent) {
    return (kBias + exponent) << kMantissaBits;
  }

  static HOST_DEVICE float low(uint32_t pair) {
    if (kBfloat) return from_bits(pair << 16);
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair)));
    return value;
#else
    return __builtin_bit_cast(_Float16, static_cast<uint16_t>(pair));
#endif
  }
  static HOST_DEVICE float high(uint32_t pair) {
    return kBfloat ? from_bits(pair & 0xFFFF0000) : low(pair >> 16);
  }

  // Rounds to the nearest.
  static HOST_DEVICE uint32_t pair(float first, float second = 0) {
#ifdef __CUDA_ARCH__
    uint32_t both;
    if (kBfloat) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
    if (!kBfloat) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
    return both;
#else
    const auto round = [](float value) -> uint32_t {
      if (!kBfloat) return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
      return value != value ? 0x7FFF : (to_bits(value) + 0x7FFF + (to_bits(value) >> 16 & 1)) >> 16;
    };
    return round(first) | round(second) << 16;
#endif
  }
  static HOST_DEVICE float rounded(float value) { return low(pair(value)); }

  // a * b + c, for results that are exact.
  static HOST_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
    uint32_t result;
    if (kBfloat) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    if (!kBfloat) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
#else
    return pair(low(a) * low(b) + low(c), high(a) * high(b) + high(c));
#endif
  }
};

using Float16 = Halves<false>;
using Bfloat16 = Halves<true>;

// The 24 bits of a float32 are the exact sum of this many bfloat16 values, from the largest down.
inline constexpr int kFloatPlanes = 3;

// Gives the next plane of two floats, and leaves what remains of them.
HOST_DEVICE uint32_t take_plane(float& first, float& second) {
  const uint32_t plane = Bfloat16::pair(first, second);
  first -= Bfloat16::low(plane);
  second -= Bfloat16::high(plane);
  return plane;
}

}  // namespace tilefuse::cuda
