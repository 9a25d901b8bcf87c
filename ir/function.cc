#include "ir/function.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

// Which types a function takes, and gives.
enum class Typing {
  kOwn,         // Cast and Select, which result_type spells out.
  kNumeric,     // Floats or integers, to the same type.
  kFloat,       // Floats, to the same type.
  kInteger,     // Integers, to the same type.
  kComparison,  // Any type, to bool.
  kLogic,       // Bools, to bool.
};

struct Definition {
  Function function;
  std::string_view name;
  size_t arity;
  Typing typing;
  double (*real)(double, double) = nullptr;
  Integer (*integer)(Integer, Integer) = nullptr;
};

// One lambda serves both floats and integers where their arithmetic is spelled alike.
template <class Lambda>
constexpr Definition generic(Function function, std::string_view name, size_t arity, Typing typing, Lambda) {
  return {function,
          name,
          arity,
          typing,
          [](double x, double y) -> double { return Lambda()(x, y); },
          [](Integer x, Integer y) -> Integer { return Lambda()(x, y); }};
}

Integer wrapping_multiply(Integer x, Integer y) {
  const uint64_t product = static_cast<uint64_t>(x) * static_cast<uint64_t>(y);
  return product;
}

Integer divisor(Integer y) {
  if (y == 0) refuse_division_by_zero();
  return y;
}

// Any count that is out of range shifts all the bits out.
int shift(Integer count) { return count < 0 || count > 64 ? 64 : static_cast<int>(count); }

Integer integer_power(Integer base, Integer exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? integer_power(base, -exponent) : 0;
  Integer result = 1;
  for (; exponent > 0; exponent /= 2, base = wrapping_multiply(base, base)) {
    if (exponent % 2 == 1) result = wrapping_multiply(result, base);
  }
  return result;
}

// Turns a remainder, which has the dividend's sign, into a modulus, which has the divisor's.
template <class T>
T to_modulus(T remainder, T y) {
  return remainder != 0 && (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double gelu_tanh(double x) {
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

using enum Function;
using enum Typing;

// clang-format off
constexpr std::array kDefinitions{
    Definition{kCast, "cast", 1, kOwn},
    Definition{kSelect, "select", 3, kOwn},
    generic(kAdd, "add", 2, kNumeric, [](auto x, auto y) { return x + y; }),
    generic(kSub, "sub", 2, kNumeric, [](auto x, auto y) { return x - y; }),
    Definition{kMul, "mul", 2, kNumeric, [](double x, double y) { return x * y; }, wrapping_multiply},
    Definition{kDiv, "div", 2, kNumeric, [](double x, double y) { return x / y; },
               [](Integer x, Integer y) { return x / divisor(y); }},
    Definition{kPow, "pow", 2, kNumeric, [](double x, double y) { return std::pow(x, y); }, integer_power},
    Definition{kMod, "mod", 2, kNumeric, [](double x, double y) { return to_modulus(std::fmod(x, y), y); },
               [](Integer x, Integer y) { return to_modulus(x % divisor(y), y); }},
    Definition{kRemainder, "remainder", 2, kNumeric, [](double x, double y) { return std::fmod(x, y); },
               [](Integer x, Integer y) { return x % divisor(y); }},
    Definition{kMin, "min", 2, kNumeric, [](double x, double y) { return std::isnan(y) ? y : std::min(x, y); },
               [](Integer x, Integer y) { return std::min(x, y); }},
    Definition{kMax, "max", 2, kNumeric, [](double x, double y) { return std::isnan(y) ? y : std::max(x, y); },
               [](Integer x, Integer y) { return std::max(x, y); }},
    generic(kNeg, "neg", 1, kNumeric, [](auto x, auto) { return -x; }),
    generic(kAbs, "abs", 1, kNumeric, [](auto x, auto) { return x <= 0 ? 0 - x : x; }),
    generic(kSign, "sign", 1, kNumeric, [](auto x, auto) { return x > 0 ? 1 : x < 0 ? -1 : x; }),
    Definition{kFloor, "floor", 1, kFloat, [](double x, double) { return std::floor(x); }},
    Definition{kCeil, "ceil", 1, kFloat, [](double x, double) { return std::ceil(x); }},
    Definition{kRound, "round", 1, kFloat, [](double x, double) { return std::nearbyint(x); }},
    Definition{kSqrt, "sqrt", 1, kFloat, [](double x, double) { return std::sqrt(x); }},
    Definition{kExp, "exp", 1, kFloat, [](double x, double) { return std::exp(x); }},
    Definition{kLog, "log", 1, kFloat, [](double x, double) { return std::log(x); }},
    Definition{kSin, "sin", 1, kFloat, [](double x, double) { return std::sin(x); }},
    Definition{kCos, "cos", 1, kFloat, [](double x, double) { return std::cos(x); }},
    Definition{kTanh, "tanh", 1, kFloat, [](double x, double) { return std::tanh(x); }},
    Definition{kErf, "erf", 1, kFloat, [](double x, double) { return std::erf(x); }},
    Definition{kExpm1, "expm1", 1, kFloat, [](double x, double) { return std::expm1(x); }},
    Definition{kTan, "tan", 1, kFloat, [](double x, double) { return std::tan(x); }},
    Definition{kAsin, "asin", 1, kFloat, [](double x, double) { return std::asin(x); }},
    Definition{kAcos, "acos", 1, kFloat, [](double x, double) { return std::acos(x); }},
    Definition{kAtan, "atan", 1, kFloat, [](double x, double) { return std::atan(x); }},
    Definition{kSinh, "sinh", 1, kFloat, [](double x, double) { return std::sinh(x); }},
    Definition{kCosh, "cosh", 1, kFloat, [](double x, double) { return std::cosh(x); }},
    Definition{kAsinh, "asinh", 1, kFloat, [](double x, double) { return std::asinh(x); }},
    Definition{kAcosh, "acosh", 1, kFloat, [](double x, double) { return std::acosh(x); }},
    Definition{kAtanh, "atanh", 1, kFloat, [](double x, double) { return std::atanh(x); }},
    Definition{kBitAnd, "bit_and", 2, kInteger, nullptr, [](Integer x, Integer y) { return x & y; }},
    Definition{kBitOr, "bit_or", 2, kInteger, nullptr, [](Integer x, Integer y) { return x | y; }},
    Definition{kBitXor, "bit_xor", 2, kInteger, nullptr, [](Integer x, Integer y) { return x ^ y; }},
    Definition{kBitNot, "bit_not", 1, kInteger, nullptr, [](Integer x, Integer) { return ~x; }},
    Definition{kShiftLeft, "shift_left", 2, kInteger, nullptr,
               [](Integer x, Integer y) { return wrapping_multiply(x, Integer{1} << shift(y)); }},
    Definition{kShiftRight, "shift_right", 2, kInteger, nullptr, [](Integer x, Integer y) { return x >> shift(y); }},
    Definition{kLeakyRelu, "leaky_relu", 2, kNumeric, [](double x, double slope) { return x < 0 ? x * slope : x; },
               [](Integer x, Integer slope) { return x < 0 ? wrapping_multiply(x, slope) : x; }},
    Definition{kSigmoid, "sigmoid", 1, kFloat, [](double x, double) { return sigmoid(x); }},
    Definition{kSilu, "silu", 1, kFloat, [](double x, double) { return x * sigmoid(x); }},
    Definition{kSoftplus, "softplus", 1, kFloat,
               [](double x, double) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }},
    Definition{kGelu, "gelu", 1, kFloat,
               [](double x, double) { return 0.5 * x * (1 + std::erf(x / std::numbers::sqrt2)); }},
    Definition{kGeluTanh, "gelu_tanh", 1, kFloat, [](double x, double) { return gelu_tanh(x); }},
    generic(kEqual, "equal", 2, kComparison, [](auto x, auto y) { return x == y; }),
    generic(kLess, "less", 2, kComparison, [](auto x, auto y) { return x < y; }),
    generic(kLessOrEqual, "less_or_equal", 2, kComparison, [](auto x, auto y) { return x <= y; }),
    generic(kIsNan, "is_nan", 1, kComparison, [](auto x, auto) { return std::isnan(static_cast<double>(x)); }),
    generic(kNot, "not", 1, kLogic, [](auto x, auto) { return x == 0; }),
    generic(kAnd, "and", 2, kLogic, [](auto x, auto y) { return x != 0 && y != 0; }),
    generic(kOr, "or", 2, kLogic, [](auto x, auto y) { return x != 0 || y != 0; }),
    generic(kXor, "xor", 2, kLogic, [](auto x, auto y) { return x != y; }),
};
// clang-format on

static_assert(std::ranges::is_sorted(kDefinitions, {}, &Definition::function) &&
                  kDefinitions.size() == static_cast<size_t>(kXor) + 1,
              "the table is indexed by Function");

const Definition& definition_of(Function function) { return kDefinitions[static_cast<size_t>(function)]; }

bool accepts(Typing typing, ElementType type) {
  switch (typing) {
    case kNumeric: return type != ElementType::kBool;
    case kFloat: return is_float(type);
    case kInteger: return is_integer(type);
    case kLogic: return type == ElementType::kBool;
    default: return true;
  }
}

}  // namespace

std::string_view format_as(Function function) { return definition_of(function).name; }

std::optional<Function> function_named(std::string_view name) {
  const auto* found = std::ranges::find(kDefinitions, name, &Definition::name);
  return found == kDefinitions.end() ? std::nullopt : std::optional(found->function);
}

size_t arity(Function function) { return definition_of(function).arity; }

bool is_commutative(Function function) {
  return std::ranges::contains(
      std::array{kAdd, kMul, kMin, kMax, kEqual, kAnd, kOr, kXor, kBitAnd, kBitOr, kBitXor}, function);
}

ElementType result_type(Function function, std::span<const ElementType> operands, ElementType target) {
  const Definition& definition = definition_of(function);
  if (operands.size() != definition.arity) {
    fail(ErrorKind::kInvalidModel, "{} takes {} operands, not {}", function, definition.arity,
         operands.size());
  }
  if (function == kCast) return target;
  if (function == kSelect) {
    if (operands[0] != ElementType::kBool) {
      fail(ErrorKind::kInvalidModel, "the condition is {}, not bool", operands[0]);
    }
    operands = operands.subspan(1);
  }
  const ElementType type = operands.front();
  if (operands.back() != type) {
    fail(ErrorKind::kInvalidModel, "the operands' types differ: {} and {}", type, operands.back());
  }
  if (!accepts(definition.typing, type))
    fail(ErrorKind::kInvalidModel, "{} does not take {}", function, type);
  return definition.typing == kComparison ? ElementType::kBool : type;
}

void refuse_division_by_zero() { fail(ErrorKind::kInvalidArgument, "integer division by zero"); }

Scalar apply(Function function, const Arguments& arguments) {
  const auto& [x, y, z] = arguments;
  if (function == kCast) return x;
  if (function == kSelect) return x.as_real() != 0 ? y : z;
  const Definition& definition = definition_of(function);
  return x.is_real() ? Scalar::real(definition.real(x.as_real(), y.as_real()))
                     : Scalar::integer(definition.integer(x.as_integer(), y.as_integer()));
}

}  // namespace tilefuse::ir
