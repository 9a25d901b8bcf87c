#include "ir/scalar.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "ir/minifloat.h"

namespace tilefuse::ir {
namespace {

template <class T>
T read(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40;  // Rounding could carry a NaN into infinity.
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

}  // namespace

Scalar Scalar::load(ElementType type, const std::byte* address, int bit) {
  switch (type) {
    using enum ElementType;
    case kBool: return integer(read<uint8_t>(address) != 0);
    case kInt3:
    case kInt5:
    case kInt6:
    case kInt8: return integer(read<int8_t>(address));
    case kInt16: return integer(read<int16_t>(address));
    case kInt32: return integer(read<int32_t>(address));
    case kInt64: return integer(read<int64_t>(address));
    case kUint8: return integer(read<uint8_t>(address));
    case kUint16: return integer(read<uint16_t>(address));
    case kUint32: return integer(read<uint32_t>(address));
    case kUint64: return integer(read<uint64_t>(address));
    case kFloat16: return real(static_cast<double>(read<_Float16>(address)));
    case kBfloat16: return real(std::bit_cast<float>(uint32_t{read<uint16_t>(address)} << 16));
    case kFloat32: return real(read<float>(address));
    case kFloat64: return real(read<double>(address));
    case kUint2:
    case kUint4: return integer(read_code(address, bit, bits_of(type)));
    case kInt2: return integer((read_code(address, bit, 2) ^ 2) - 2);
    case kInt4: return integer((read_code(address, bit, 4) ^ 8) - 8);
    default: return real(minifloat_of(type)->decode(read_code(address, bit, bits_of(type))));
  }
}

void Scalar::store(ElementType type, std::byte* address, int bit) const {
  // A wide integer must not be rounded twice, by way of double.
  const auto as_float = [&] {
    return is_real() ? static_cast<float>(as_real()) : static_cast<float>(as_integer());
  };
  switch (type) {
    using enum ElementType;
    case kBool: return write<uint8_t>(address, as_real() != 0);
    case kInt8:
    case kUint8: return write(address, static_cast<uint8_t>(as_integer()));
    case kInt3:
    case kInt5:
    case kInt6: {
      const int spare = 8 - value_bits_of(type);
      return write<int8_t>(address, static_cast<int8_t>(static_cast<int8_t>(as_integer() << spare) >> spare));
    }
    case kInt16:
    case kUint16: return write(address, static_cast<uint16_t>(as_integer()));
    case kInt32:
    case kUint32: return write(address, static_cast<uint32_t>(as_integer()));
    case kInt64:
    case kUint64: return write(address, static_cast<uint64_t>(as_integer()));
    case kFloat16: return write(address, static_cast<_Float16>(as_real()));
    case kBfloat16: return write(address, to_bfloat16(as_float()));
    case kFloat32: return write(address, as_float());
    case kFloat64: return write(address, as_real());
    case kInt2:
    case kInt4:
    case kUint2:
    case kUint4: return write_code(address, bit, bits_of(type), static_cast<uint8_t>(as_integer()));
    default: return write_code(address, bit, bits_of(type), minifloat_of(type)->encode(as_real()));
  }
}

Scalar Scalar::cast(ElementType type) const {
  std::array<std::byte, sizeof(double)> element{};
  store(type, element.data());
  return load(type, element.data());
}

double Scalar::as_real() const {
  return is_real() ? std::get<double>(value_) : static_cast<double>(std::get<Integer>(value_));
}

Integer Scalar::as_integer() const {
  if (!is_real()) return std::get<Integer>(value_);
  // ONNX leaves NaN and values out of range open; C++ makes them undefined behaviour.
  const double value = std::get<double>(value_);
  return std::isnan(value) ? 0 : static_cast<Integer>(std::clamp(value, -0x1p100, 0x1p100));
}

Scalar largest_of(ElementType type) {
  switch (type) {
    using enum ElementType;
    case kBool: return Scalar::integer(1);
    case kFloat16: return Scalar::real(65504);
    case kBfloat16: return Scalar::real(0x1.FEp127);
    case kFloat32: return Scalar::real(std::numeric_limits<float>::max());
    case kFloat64: return Scalar::real(std::numeric_limits<double>::max());
    default:
      if (is_float(type)) return Scalar::real(minifloat_of(type)->largest());
      return Scalar::integer((Integer{1} << (value_bits_of(type) - (is_signed_integer(type) ? 1 : 0))) - 1);
  }
}

Scalar lowest_of(ElementType type) {
  if (type == ElementType::kFloat8E8m0) return Scalar::real(minifloat_of(type)->decode(0));
  if (is_float(type)) return Scalar::real(-largest_of(type).as_real());
  return Scalar::integer(is_signed_integer(type) ? -largest_of(type).as_integer() - 1 : 0);
}

}  // namespace tilefuse::ir
