// The floats of 8 bits and fewer. Each is a table of its values, from which the encoding follows.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "tilefuse/element_type.h"

namespace tilefuse::ir {

class Minifloat {
 public:
  enum class Rounding { kTiesToEven, kTiesAway, kUp };

  struct Traits {
    int count;  // Of codes.
    int sign_bit;
    int nan;               // The code that NaN becomes. Only the formats of 8 bits can give it back.
    int overflow;          // The code for what rounds past the largest value.
    float beyond_largest;  // The value that would come next.
    Rounding rounding = Rounding::kTiesToEven;
  };

  // `magnitude` gives the value of each code whose sign bit is clear.
  template <class Magnitude>
  constexpr Minifloat(const Traits& traits, const Magnitude& magnitude) : traits_(traits) {
    for (int code = 0; code < traits.count; ++code) {
      const bool is_negative = (code & traits.sign_bit) != 0;
      const float value =
          code == traits.nan && traits.count == 256 ? kNan : magnitude(code & ~traits.sign_bit);
      values_[code] = is_negative ? -value : value;
      if (!is_negative && value == value && value < kInfinity) ladder_[rungs_++] = code;
    }
    std::sort(ladder_.begin(), ladder_.begin() + rungs_,
              [&](int a, int b) { return values_[a] < values_[b]; });
    ladder_[rungs_] = traits.overflow;
    for (int rung = 0; rung < rungs_; ++rung) {
      const double low = values_[ladder_[rung]];
      const double high = rung + 1 < rungs_ ? values_[ladder_[rung + 1]] : traits.beyond_largest;
      limits_[rung] = traits.rounding == Rounding::kUp ? low : (low + high) / 2;
    }
  }

  constexpr float decode(uint8_t code) const { return values_[code]; }
  constexpr float largest() const { return values_[ladder_[rungs_ - 1]]; }

  constexpr uint8_t encode(double value) const {
    if (std::isnan(value) || (std::isinf(value) && traits_.sign_bit == 0)) return traits_.nan;
    const double magnitude = std::abs(value);
    int rung = 0;  // Becomes the number of limits below the magnitude, with no branch to mispredict.
    for (int left = rungs_; left > 1; left -= left / 2)
      rung += limits_[rung + left / 2 - 1] < magnitude ? left / 2 : 0;
    rung += limits_[rung] < magnitude ? 1 : 0;
    if (rung < rungs_ && limits_[rung] == magnitude && rounds_tie_up(ladder_[rung])) ++rung;
    const int code = ladder_[rung] | (std::signbit(value) ? traits_.sign_bit : 0);
    return rung == 0 && std::isnan(values_[code]) ? 0 : code;  // Some formats spend -0 on NaN.
  }

  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

 private:
  constexpr bool rounds_tie_up(int lower_code) const {
    return traits_.rounding == Rounding::kTiesToEven ? lower_code % 2 == 1
                                                     : traits_.rounding == Rounding::kTiesAway;
  }

  Traits traits_;
  std::array<float, 256> values_{};
  std::array<uint8_t, 256> ladder_{};  // The finite codes by magnitude, and then the one for overflow.
  std::array<double, 256> limits_{};   // Where each of them gives way to the next.
  int rungs_ = 0;
};

namespace minifloats {

constexpr float power_of_two(int exponent) {
  double power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return static_cast<float>(power);
}

// IEEE 754's layout, with subnormals, up to the code `last`. Above it come `next`, and then NaN.
constexpr auto ieee(int mantissa_bits, int bias, int last, float next = Minifloat::kNan) {
  return [=](int code) {
    if (code > last) return code == last + 1 ? next : Minifloat::kNan;
    const int exponent = code >> mantissa_bits;
    const int significand = code - (std::max(exponent - 1, 0) << mantissa_bits);
    return static_cast<float>(significand) * power_of_two(std::max(exponent, 1) - bias - mantissa_bits);
  };
}

// A prefix gives the width of the exponent, which is a sign and then a magnitude with a hidden 1.
constexpr float hifloat8(int code) {
  if (code == 0x6F) return Minifloat::kInfinity;
  if (code < 8) return code == 0 ? 0 : power_of_two(code - 23);
  const int exponent_bits = code >= 0x20 ? (code >> 5) + 1 : code >> 4;
  const int mantissa_bits = std::min(3, 5 - exponent_bits);
  const int hidden = 1 << exponent_bits >> 1;
  const int field = code >> mantissa_bits;
  const int exponent = (hidden + (field & std::max(hidden - 1, 0))) * ((field & hidden) != 0 ? -1 : 1);
  const int significand = (1 << mantissa_bits) + (code & ((1 << mantissa_bits) - 1));
  return static_cast<float>(significand) * power_of_two(exponent - mantissa_bits);
}

constexpr float e8m0(int code) { return power_of_two(code - 127); }

using enum Minifloat::Rounding;
inline constexpr Minifloat kE2m1{{16, 0x08, 0x08, 0x07, 8}, ieee(1, 1, 0x07)};
inline constexpr Minifloat kE4m3{{256, 0x80, 0x7F, 0x7F, 480}, ieee(3, 7, 0x7E)};
inline constexpr Minifloat kE4m3Fnuz{{256, 0x80, 0x80, 0x80, 256}, ieee(3, 8, 0x7F)};
inline constexpr Minifloat kE5m2{{256, 0x80, 0x7E, 0x7C, 65536}, ieee(2, 15, 0x7B, Minifloat::kInfinity)};
inline constexpr Minifloat kE5m2Fnuz{{256, 0x80, 0x80, 0x80, 65536}, ieee(2, 16, 0x7F)};
inline constexpr Minifloat kE8m0{{256, 0, 0xFF, 0xFE, 0, kUp}, e8m0};
inline constexpr Minifloat kHifloat8{{256, 0x80, 0x80, 0x6F, 49152, kTiesAway}, hifloat8};

}  // namespace minifloats

// Null for any other type.
constexpr const Minifloat* minifloat_of(ElementType type) {
  switch (type) {
    using enum ElementType;
    case kFloat4E2m1: return &minifloats::kE2m1;
    case kFloat8E4m3fn: return &minifloats::kE4m3;
    case kFloat8E4m3fnuz: return &minifloats::kE4m3Fnuz;
    case kFloat8E5m2: return &minifloats::kE5m2;
    case kFloat8E5m2fnuz: return &minifloats::kE5m2Fnuz;
    case kFloat8E8m0: return &minifloats::kE8m0;
    case kHifloat8: return &minifloats::kHifloat8;
    default: return nullptr;
  }
}

}  // namespace tilefuse::ir
