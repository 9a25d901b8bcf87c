// The vector form of each scalar function that has one.
#if defined(TILEFUSE_SIMD_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_FUNCTIONS_INL_H
#undef TILEFUSE_SIMD_FUNCTIONS_INL_H
#else
#define TILEFUSE_SIMD_FUNCTIONS_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/half-inl.h"
#include "backend/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

template <auto kFunction>
void loop(const Lanes& first, const Lanes& second, const Lanes& third, int64_t rows, int64_t padded_columns,
          float* out, int64_t out_stride) {
  constexpr bool kIsUnary = std::is_invocable_v<decltype(kFunction), Vector>;
  constexpr bool kIsBinary = std::is_invocable_v<decltype(kFunction), Vector, Vector>;
  Lanes x = first;
  Lanes y = kIsUnary ? first : second;
  Lanes z = kIsUnary || kIsBinary ? first : third;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < padded_columns; column += kPanel) {
      const float* xs = x.data + (column & x.column_mask);
      const float* ys = y.data + (column & y.column_mask);
      const float* zs = z.data + (column & z.column_mask);
      for (int64_t i = 0; i < kPanel; i += kLanes) {
        if constexpr (kIsUnary) {
          write(kFunction(read(xs + i)), out + column + i);
        } else if constexpr (kIsBinary) {
          write(kFunction(read(xs + i), read(ys + i)), out + column + i);
        } else {
          write(kFunction(read(xs + i), read(ys + i), read(zs + i)), out + column + i);
        }
      }
    }
    x.data += x.row_stride;
    y.data += y.row_stride;
    z.data += z.row_stride;
    out += out_stride;
  }
}

// Named functions, because lambdas do not inherit the target's instruction set on every compiler.
HWY_INLINE Vector truth(hn::Mask<Floats> mask) { return hn::IfThenElseZero(mask, splat(1)); }
HWY_INLINE Vector keep_nan(Vector x, Vector y, Vector otherwise) {
  return hn::IfThenElse(hn::IsEitherNaN(x, y), hn::Add(x, y), otherwise);
}

HWY_INLINE Vector identity(Vector x) { return x; }
HWY_INLINE Vector add(Vector x, Vector y) { return hn::Add(x, y); }
HWY_INLINE Vector subtract(Vector x, Vector y) { return hn::Sub(x, y); }
HWY_INLINE Vector times(Vector x, Vector y) { return hn::Mul(x, y); }
HWY_INLINE Vector divide(Vector x, Vector y) { return hn::Div(x, y); }
HWY_INLINE Vector minimum(Vector x, Vector y) { return keep_nan(x, y, hn::Min(y, x)); }
HWY_INLINE Vector maximum(Vector x, Vector y) { return keep_nan(x, y, hn::Max(y, x)); }
HWY_INLINE Vector negate(Vector x) { return hn::Neg(x); }
HWY_INLINE Vector magnitude(Vector x) { return hn::Abs(x); }
HWY_INLINE Vector floor(Vector x) { return hn::Floor(x); }
HWY_INLINE Vector ceil(Vector x) { return hn::Ceil(x); }
HWY_INLINE Vector round(Vector x) { return hn::Round(x); }
HWY_INLINE Vector sqrt(Vector x) { return hn::Sqrt(x); }
HWY_INLINE Vector silu(Vector x) { return hn::Mul(x, sigmoid(x)); }
HWY_INLINE Vector leaky_relu(Vector x, Vector slope) {
  return hn::IfThenElse(hn::Lt(x, splat(0)), hn::Mul(x, slope), x);
}
HWY_INLINE Vector equal(Vector x, Vector y) { return truth(hn::Eq(x, y)); }
HWY_INLINE Vector differ(Vector x, Vector y) { return truth(hn::Not(hn::Eq(x, y))); }
HWY_INLINE Vector less(Vector x, Vector y) { return truth(hn::Lt(x, y)); }
HWY_INLINE Vector less_or_equal(Vector x, Vector y) { return truth(hn::Le(x, y)); }
HWY_INLINE Vector is_nan(Vector x) { return truth(hn::IsNaN(x)); }
HWY_INLINE Vector is_zero(Vector x) { return equal(x, splat(0)); }
HWY_INLINE Vector is_nonzero(Vector x) { return differ(x, splat(0)); }
HWY_INLINE Vector select(Vector condition, Vector x, Vector y) {
  return hn::IfThenElse(hn::Eq(condition, splat(0)), y, x);
}

template <class Half>
HWY_INLINE Vector round_to(Vector x) {
  return from_half<Half>(to_half<Half>(x));
}

inline Loop find_cast(ElementType result) {
  switch (result) {
    case ElementType::kFloat16: return loop<round_to<hwy::float16_t>>;
    case ElementType::kBfloat16: return loop<round_to<hwy::bfloat16_t>>;
    case ElementType::kBool: return loop<is_nonzero>;
    default: return loop<identity>;
  }
}

inline Loop find_loop(ir::Function function, ElementType result) {
  switch (function) {
    using enum ir::Function;
    case kCast: return find_cast(result);
    case kSelect: return loop<select>;
    case kAdd: return loop<add>;
    case kSub: return loop<subtract>;
    case kMul:
    case kAnd: return loop<times>;
    case kDiv: return loop<divide>;
    case kMin: return loop<minimum>;
    case kMax:
    case kOr: return loop<maximum>;
    case kNeg: return loop<negate>;
    case kAbs: return loop<magnitude>;
    case kFloor: return loop<floor>;
    case kCeil: return loop<ceil>;
    case kRound: return loop<round>;
    case kSqrt: return loop<sqrt>;
    case kExp: return loop<exp>;
    case kExpm1: return loop<expm1>;
    case kLog: return loop<log>;
    case kSin: return loop<sin>;
    case kCos: return loop<cos>;
    case kTanh: return loop<tanh>;
    case kErf: return loop<erf>;
    case kLeakyRelu: return loop<leaky_relu>;
    case kSigmoid: return loop<sigmoid>;
    case kSilu: return loop<silu>;
    case kSoftplus: return loop<softplus>;
    case kGelu: return loop<gelu>;
    case kGeluTanh: return loop<gelu_tanh>;
    case kEqual: return loop<equal>;
    case kLess: return loop<less>;
    case kLessOrEqual: return loop<less_or_equal>;
    case kIsNan: return loop<is_nan>;
    case kNot: return loop<is_zero>;
    case kXor: return loop<differ>;
    default: return nullptr;
  }
}

template <auto kCombine>
float fold(const float* values, int64_t count, float identity) {
  constexpr int64_t kChains = 4;  // Enough to hide the latency of each.
  Registers<Vector, kChains> parts;
  parts.fill(splat(identity));
  for (; count >= kChains * kLanes; count -= kChains * kLanes) {
    for (int64_t i = 0; i < kChains; ++i, values += kLanes) parts[i] = kCombine(parts[i], read(values));
  }
  Vector all = kCombine(kCombine(parts[0], parts[1]), kCombine(parts[2], parts[3]));
  for (; count > 0; count -= kLanes, values += kLanes)
    all = kCombine(all, read_some(values, count, identity));
  for (int64_t lanes = kLanes; lanes > 1; lanes /= 2)
    all = kCombine(hn::ConcatEven(kFloats, all, all), hn::ConcatOdd(kFloats, all, all));
  return hn::GetLane(all);
}

inline Fold find_fold(ir::Function function) {
  switch (function) {
    using enum ir::Function;
    case kAdd: return fold<add>;
    case kMul: return fold<times>;
    case kMin: return fold<minimum>;
    case kMax: return fold<maximum>;
    default: return nullptr;
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
