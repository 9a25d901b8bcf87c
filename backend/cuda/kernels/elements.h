// How a kernel reads and writes one element of any type. The rules are those of ir/scalar.h.
#pragma once

#include <cmath>

#include "backend/cuda/kernels/halves.h"
#include "ir/minifloat.h"

namespace tilefuse::cuda {

using Integer = __int128;

// The IR's own tables of the small floats, so that they are defined once.
#ifdef __CUDACC__
__device__
#endif
    constexpr ir::Minifloat kMinifloats[] = {
        ir::minifloats::kE2m1,     ir::minifloats::kE4m3, ir::minifloats::kE4m3Fnuz, ir::minifloats::kE5m2,
        ir::minifloats::kE5m2Fnuz, ir::minifloats::kE8m0, ir::minifloats::kHifloat8};

HOST_DEVICE const ir::Minifloat& minifloat(ElementType type) {
  switch (type) {
    using enum ElementType;
    case kFloat4E2m1: return kMinifloats[0];
    case kFloat8E4m3fn: return kMinifloats[1];
    case kFloat8E4m3fnuz: return kMinifloats[2];
    case kFloat8E5m2: return kMinifloats[3];
    case kFloat8E5m2fnuz: return kMinifloats[4];
    case kFloat8E8m0: return kMinifloats[5];
    default: return kMinifloats[6];
  }
}

// An element type, with what kernels would otherwise look up.
struct Format {
  enum class Kind : uint8_t { kReal, kSigned, kUnsigned, kBool };

  ElementType type;
  Kind kind;
  uint8_t bits;

  HOST_DEVICE bool is_real() const { return kind == Kind::kReal; }

  // An element's raw bits are its code.
  HOST_DEVICE Integer integer_of(uint64_t code) const {
    const int unused = 64 - bits;
    if (kind == Kind::kSigned) return static_cast<int64_t>(code << unused) >> unused;
    return kind == Kind::kBool ? code != 0 : code << unused >> unused;
  }

  template <class Real>
  HOST_DEVICE Real real_of(uint64_t code) const {
    if (kind == Kind::kSigned) return static_cast<Real>(static_cast<int64_t>(integer_of(code)));
    if (!is_real()) return static_cast<Real>(static_cast<uint64_t>(integer_of(code)));
    if (bits <= 8) return minifloat(type).decode(code);
    if (bits == 16) return type == ElementType::kFloat16 ? Float16::low(code) : Bfloat16::low(code);
    return bits == 32 ? from_bits(code) : static_cast<Real>(__builtin_bit_cast(double, code));
  }

  HOST_DEVICE uint64_t code_of(double value) const {
    if (kind == Kind::kBool) return value != 0;
    if (!is_real()) {
      if (std::abs(value) < 0x1p63) return static_cast<int64_t>(value);
      const double wrapped = std::abs(value) < 0x1p100 ? value - 0x1p64 * std::floor(value * 0x1p-64) : 0;
      return static_cast<uint64_t>(wrapped);
    }
    if (bits <= 8) return minifloat(type).encode(value);
    if (bits == 64) return __builtin_bit_cast(uint64_t, value);
    const auto single = static_cast<float>(value);
    if (bits == 32) return to_bits(single);
    if (type == ElementType::kBfloat16) return Bfloat16::pair(single);
    // Rounding to odd first, so that the two roundings give what one would.
    const bool is_exact = single == value || !is_finite(single);
    const uint32_t odd = (to_bits(single) - (std::abs(single) > std::abs(value) ? 1 : 0)) | 1;
    return Float16::pair(is_exact ? single : from_bits(odd));
  }

  HOST_DEVICE uint64_t code_of(Integer value) const {
    if (!is_real()) return kind == Kind::kBool ? value != 0 : static_cast<uint64_t>(value);
    const auto magnitude = static_cast<uint64_t>(value < 0 ? -value : value);
    const double real = bits == 64 ? static_cast<double>(magnitude) : static_cast<float>(magnitude);
    return code_of(value < 0 ? -real : real);
  }
};

struct Elements {
  std::byte* data;
  Format format;
  int first_bit;  // Of element 0, in its byte.

  HOST_DEVICE uint64_t code(int64_t offset) const {
    if (format.bits == 32) return at<uint32_t>(data, offset);
    if (format.bits == 16) return at<uint16_t>(data, offset);
    if (format.bits == 64) return at<uint64_t>(data, offset);
    const int64_t bit = first_bit + offset * format.bits;
    return at<uint8_t>(data, bit >> 3) >> (bit & 7) & ((1 << format.bits) - 1);
  }
  // Only for whole bytes.
  HOST_DEVICE void set_code(int64_t offset, uint64_t value) const {
    switch (format.bits) {
      case 8: at<uint8_t>(data, offset) = value; break;
      case 16: at<uint16_t>(data, offset) = value; break;
      case 32: at<uint32_t>(data, offset) = value; break;
      default: at<uint64_t>(data, offset) = value;
    }
  }

  HOST_DEVICE Integer integer(int64_t offset) const { return format.integer_of(code(offset)); }
  HOST_DEVICE_APART float get(int64_t offset) const { return format.real_of<float>(code(offset)); }
  HOST_DEVICE_APART void set(int64_t offset, float value) const {
    set_code(offset, format.type == ElementType::kFloat32 ? to_bits(value) : format.code_of(double{value}));
  }
};

}  // namespace tilefuse::cuda
