#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "ir/scalar.h"

namespace tilefuse::ir {

// A function of one to three scalars. Each is defined by one row of the table in function.cc.
enum class Function : uint8_t {
  // clang-format off
  kCast, kSelect,
  kAdd, kSub, kMul, kDiv, kPow, kMod, kRemainder, kMin, kMax, kNeg, kAbs, kSign,
  kFloor, kCeil, kRound, kSqrt, kExp, kLog, kSin, kCos, kTanh, kErf,
  kExpm1, kTan, kAsin, kAcos, kAtan, kSinh, kCosh, kAsinh, kAcosh, kAtanh,
  kBitAnd, kBitOr, kBitXor, kBitNot, kShiftLeft, kShiftRight,
  kLeakyRelu, kSigmoid, kSilu, kSoftplus, kGelu, kGeluTanh,
  kEqual, kLess, kLessOrEqual, kIsNan,
  kNot, kAnd, kOr, kXor,
  // clang-format on
};

inline constexpr size_t kMaxArity = 3;
using Arguments = std::array<Scalar, kMaxArity>;

std::string_view format_as(Function function);
std::optional<Function> function_named(std::string_view name);
size_t arity(Function function);
bool is_commutative(Function function);

// The type of the result; `target` counts only for kCast. Throws if the operands do not suit.
ElementType result_type(Function function, std::span<const ElementType> operands, ElementType target);

// The exact definition, in double or in 128-bit integers. The caller rounds or wraps the result.
Scalar apply(Function function, const Arguments& arguments);
[[noreturn]] void refuse_division_by_zero();

}  // namespace tilefuse::ir
