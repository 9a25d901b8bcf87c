// The element types that C++ has types for.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tilefuse/element_type.h"

namespace tilefuse::cpu {

// Calls `visit` with a value of the C++ type. Gives false if int64 cannot hold all of the type's values.
bool with_integer_type(ElementType type, const auto& visit) {
  switch (type) {
    using enum ElementType;
    case kBool: return visit(bool{}), true;
    case kInt8: return visit(int8_t{}), true;
    case kInt16: return visit(int16_t{}), true;
    case kInt32: return visit(int32_t{}), true;
    case kInt64: return visit(int64_t{}), true;
    case kUint8: return visit(uint8_t{}), true;
    case kUint16: return visit(uint16_t{}), true;
    case kUint32: return visit(uint32_t{}), true;
    default: return false;
  }
}

// A caller's bool may be any byte.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

}  // namespace tilefuse::cpu
