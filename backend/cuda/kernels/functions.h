// The scalar functions of ir/function.h.
#pragma once

#include <cmath>
#include <type_traits>

#include "backend/cuda/kernels/elements.h"
#include "ir/function.h"

namespace tilefuse::cuda {

using ir::Function;

template <class Real>
HOST_DEVICE Real sigmoid(Real x) {
  return 1 / (1 + std::exp(-x));
}

// Calls `use` with one of the functions that are common in epilogues, as a lambda of two reals, so that a
// loop over lanes can lie inside the switch. Gives false for any other.
template <class Real, class Use>
HOST_DEVICE bool with_common_function(Function function, const Use& use) {
  constexpr Real kHalf = 0.5;
  // clang-format off
  switch (function) {
    using enum Function;
    case kAdd: use([](Real x, Real y) { return x + y; }); break;
    case kSub: use([](Real x, Real y) { return x - y; }); break;
    case kMul: use([](Real x, Real y) { return x * y; }); break;
    case kDiv: use([](Real x, Real y) { return x / y; }); break;
    case kMin: use([](Real x, Real y) { return y < x || std::isnan(y) ? y : x; }); break;
    case kMax: use([](Real x, Real y) { return y > x || std::isnan(y) ? y : x; }); break;
    case kLeakyRelu: use([](Real x, Real slope) { return x < 0 ? x * slope : x; }); break;
    case kNeg: use([](Real x, Real) { return -x; }); break;
    case kAbs: use([](Real x, Real) { return std::abs(x); }); break;
    case kRound: use([](Real x, Real) { return std::nearbyint(x); }); break;
    case kSqrt: use([](Real x, Real) { return std::sqrt(x); }); break;
    case kExp: use([](Real x, Real) { return std::exp(x); }); break;
    case kTanh: use([](Real x, Real) { return std::tanh(x); }); break;
    case kSigmoid: use([](Real x, Real) { return sigmoid(x); }); break;
    case kSilu: use([](Real x, Real) { return x * sigmoid(x); }); break;
    case kGelu: use([](Real x, Real) { return kHalf * x * (1 + std::erf(x * Real(0.7071067811865476))); }); break;
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    case kGeluTanh: use([](Real x, Real) { return x * sigmoid(x * (Real(1.5957691216057308) + Real(0.07135481627260025) * x * x)); }); break;
    case kEqual: use([](Real x, Real y) { return Real(x == y); }); break;
    case kLess: use([](Real x, Real y) { return Real(x < y); }); break;
    case kLessOrEqual: use([](Real x, Real y) { return Real(x <= y); }); break;
    case kIsNan: use([](Real x, Real) { return Real(std::isnan(x)); }); break;
    case kNot: use([](Real x, Real) { return Real(x == 0); }); break;
    case kAnd: use([](Real x, Real y) { return Real(x != 0 && y != 0); }); break;
    case kOr: use([](Real x, Real y) { return Real(x != 0 || y != 0); }); break;
    default: return false;
  }
  // clang-format on
  return true;
}

// Turns a remainder, which has the dividend's sign, into a modulus, which has the divisor's.
template <class T>
HOST_DEVICE T to_modulus(T remainder, T y) {
  return remainder != 0 && (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

HOST_DEVICE double apply(Function function, double x, double y) {
  switch (function) {
    using enum Function;
    case kPow: return std::pow(x, y);
    case kMod: return to_modulus(std::fmod(x, y), y);
    case kRemainder: return std::fmod(x, y);
    case kSign: return x > 0 ? 1 : x < 0 ? -1 : x;
    case kFloor: return std::floor(x);
    case kCeil: return std::ceil(x);
    case kLog: return std::log(x);
    case kSin: return std::sin(x);
    case kCos: return std::cos(x);
    case kErf: return std::erf(x);
    case kExpm1: return std::expm1(x);
    case kTan: return std::tan(x);
    case kAsin: return std::asin(x);
    case kAcos: return std::acos(x);
    case kAtan: return std::atan(x);
    case kSinh: return std::sinh(x);
    case kCosh: return std::cosh(x);
    case kAsinh: return std::asinh(x);
    case kAcosh: return std::acosh(x);
    case kAtanh: return std::atanh(x);
    case kSoftplus: return (x < 0 ? 0 : x) + std::log1p(std::exp(-std::abs(x)));
    default: with_common_function<double>(function, [&](const auto& common) { x = common(x, y); }); return x;
  }
}

HOST_DEVICE uint64_t wrapping_multiply(Integer x, Integer y) {
  return static_cast<uint64_t>(x) * static_cast<uint64_t>(y);
}

HOST_DEVICE Integer integer_power(Integer base, Integer exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Integer result = 1;
  for (auto rest = static_cast<uint64_t>(exponent < 0 ? -exponent : exponent); rest > 0; rest /= 2) {
    if (rest % 2 == 1) result = wrapping_multiply(result, base);
    base = wrapping_multiply(base, base);
  }
  return result;
}

HOST_DEVICE bool divides(Function function) {
  return function == Function::kDiv || function == Function::kMod || function == Function::kRemainder;
}

// A divisor must not be zero.
HOST_DEVICE Integer apply(Function function, Integer x, Integer y) {
  const int shift = y < 0 || y > 64 ? 64 : static_cast<int>(y);
  switch (function) {
    using enum Function;
    case kAdd: return x + y;
    case kSub: return x - y;
    case kMul: return wrapping_multiply(x, y);
    case kDiv: return x / y;
    case kPow: return integer_power(x, y);
    case kMod: return to_modulus(x % y, y);
    case kRemainder: return x % y;
    case kMin: return smaller(x, y);
    case kMax: return larger(x, y);
    case kNeg: return -x;
    case kAbs: return x < 0 ? -x : x;
    case kSign: return x > 0 ? 1 : x < 0 ? -1 : 0;
    case kBitAnd: return x & y;
    case kBitOr: return x | y;
    case kBitXor: return x ^ y;
    case kBitNot: return ~x;
    case kShiftLeft: return wrapping_multiply(x, Integer{1} << shift);
    case kShiftRight: return x >> shift;
    case kLeakyRelu: return x < 0 ? wrapping_multiply(x, y) : x;
    case kEqual: return x == y;
    case kLess: return x < y;
    case kLessOrEqual: return x <= y;
    case kNot: return x == 0;
    case kAnd: return x != 0 && y != 0;
    case kOr: return x != 0 || y != 0;
    case kXor: return (x != 0) != (y != 0);
    default: return 0;  // No integer is NaN.
  }
}

}  // namespace tilefuse::cuda
