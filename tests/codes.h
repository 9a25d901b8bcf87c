// What each code of a small type is worth, worked out from the formats' definitions and from nothing in
// tilefuse.
#pragma once

#include <array>
#include <bitset>
#include <cmath>
#include <limits>
#include <string>

#include "tilefuse/element_type.h"

namespace tilefuse::test {

struct CodeType {
  ElementType type;
  int bits;

  int count() const { return 1 << bits; }
  // In a tensor, codes that do not divide a byte have one each, with the sign extended.
  int stored_bits() const { return 8 % bits == 0 ? bits : 8; }
  int stored(int code) const {
    return stored_bits() > bits && code >= count() / 2 ? code - count() + 256 : code;
  }
};

inline constexpr std::array<CodeType, 7> kIntegerProductTypes{{{ElementType::kInt8, 8},
                                                               {ElementType::kUint8, 8},
                                                               {ElementType::kInt4, 4},
                                                               {ElementType::kUint4, 4},
                                                               {ElementType::kInt2, 2},
                                                               {ElementType::kUint2, 2},
                                                               {ElementType::kFloat4E2m1, 4}}};
// Only quantizing makes these. ONNX has no such types.
inline constexpr std::array<CodeType, 3> kOddWidthTypes{
    {{ElementType::kInt3, 3}, {ElementType::kInt5, 5}, {ElementType::kInt6, 6}}};
inline constexpr std::array<CodeType, 6> kFloat8Types{{{ElementType::kFloat8E4m3fn, 8},
                                                       {ElementType::kFloat8E4m3fnuz, 8},
                                                       {ElementType::kFloat8E5m2, 8},
                                                       {ElementType::kFloat8E5m2fnuz, 8},
                                                       {ElementType::kFloat8E8m0, 8},
                                                       {ElementType::kHifloat8, 8}}};

inline double hifloat8_magnitude(int code) {
  const std::string bits = std::bitset<7>(code).to_string();
  const auto number = [](const std::string& digits) { return std::stoi("0" + digits, nullptr, 2); };
  size_t width = 4;
  for (const std::string prefix : {"11", "10", "01", "001", "0001"}) {
    if (bits.starts_with(prefix)) {
      const std::string field = bits.substr(prefix.size(), width);
      const std::string mantissa = bits.substr(prefix.size() + width);
      const int exponent = width == 0 ? 0 : (field[0] == '1' ? -1 : 1) * number("1" + field.substr(1));
      return std::ldexp(number("1" + mantissa), exponent - static_cast<int>(mantissa.size()));
    }
    --width;
  }
  return code == 0 ? 0 : std::ldexp(1, code - 23);
}

inline double value_of_code(ElementType type, int code) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const int low = code & 0x7F;
  const double sign = code >= 0x80 ? -1 : 1;
  const auto ordinary = [&](int mantissa_bits, int bias) {
    const int exponent = low >> mantissa_bits;
    const double fraction = std::ldexp(low % (1 << mantissa_bits), -mantissa_bits);
    return sign *
           (exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias));
  };
  switch (type) {
    using enum ElementType;
    case kInt8: return code < 128 ? code : code - 256;
    case kInt6: return code < 32 ? code : code - 64;
    case kInt5: return code < 16 ? code : code - 32;
    case kInt3: return code < 4 ? code : code - 8;
    case kInt4: return code < 8 ? code : code - 16;
    case kInt2: return code < 2 ? code : code - 4;
    case kFloat4E2m1:
      return std::array{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}[code % 8] * (code < 8 ? 1 : -1);
    case kFloat8E4m3fn: return low == 0x7F ? kNan : ordinary(3, 7);
    case kFloat8E4m3fnuz: return code == 0x80 ? kNan : ordinary(3, 8);
    case kFloat8E5m2: return low > 0x7C ? kNan : low == 0x7C ? sign * kInfinity : ordinary(2, 15);
    case kFloat8E5m2fnuz: return code == 0x80 ? kNan : ordinary(2, 16);
    case kFloat8E8m0: return code == 255 ? kNan : std::ldexp(1, code - 127);
    case kHifloat8: return code == 0x80 ? kNan : sign * (low == 0x6F ? kInfinity : hifloat8_magnitude(low));
    default: return code;
  }
}

inline bool same_number(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace tilefuse::test
