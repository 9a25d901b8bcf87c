// Transcendental functions, to a few units in the last place over all of float32, with NaN and infinity.
// The coefficients are minimax fits of the relative error, by Lawson's algorithm, unless they are fractions:
// those are the terms of a series.
#if defined(TILEFUSE_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_MATH_INL_H
#undef TILEFUSE_SIMD_MATH_INL_H
#else
#define TILEFUSE_SIMD_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>

#include "backend/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

// c0 + c1 x + c2 x^2 + ...
template <class... Higher>
HWY_INLINE Vector polynomial(Vector x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return hn::MulAdd(polynomial(x, higher...), x, splat(lowest));
  }
}

// Unlike hn::Clamp, it keeps NaN on every target.
HWY_INLINE Vector clamp(Vector x, float low, float high) {
  const Vector above_low = hn::IfThenElse(hn::Lt(x, splat(low)), splat(low), x);
  return hn::IfThenElse(hn::Gt(x, splat(high)), splat(high), above_low);
}

// Adding this to a float rounds it to a whole number n, and leaves n + 127 in the sum's lowest bits.
inline constexpr float kExponentMaker = 0x1.8p23F + 127;

// 2^n, from n + kExponentMaker.
HWY_INLINE Vector power_of_two(Vector marked) {
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), marked)));
}

// Splits exp(x) into 2^n, given as n + kExponentMaker, and the factor that it returns.
HWY_INLINE Vector reduced_exp(Vector x, Vector& marked) {
  marked = hn::MulAdd(x, splat(1.44269502F), splat(kExponentMaker));
  const Vector n = hn::Sub(marked, splat(kExponentMaker));
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Vector r = hn::NegMulAdd(n, splat(1.42860677e-6F), hn::NegMulAdd(n, splat(0.693145752F), x));
  return polynomial(r, 1.0F, 1.0F, 0.499992311F, 0.166671157F, 0.041890271F, 0.00831250753F);
}

// For x <= 0. What would be subnormal is 0, which also spares later products their slow path.
HWY_INLINE Vector exp_of_nonpositive(Vector x) {
  Vector marked;
  const Vector factor = reduced_exp(x, marked);
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87.3F)), hn::Mul(factor, power_of_two(marked)));
}

HWY_INLINE Vector exp(Vector x) {
  Vector marked;
  const Vector factor = reduced_exp(clamp(x, -105, 89), marked);
  // 2^n in two halves, since by itself it may overflow or be subnormal.
  const Vector n = hn::Sub(marked, splat(kExponentMaker));
  const Vector half = hn::MulAdd(n, splat(0.5F), splat(kExponentMaker));
  const Vector rest = hn::Sub(marked, hn::Sub(half, splat(kExponentMaker)));
  return hn::Mul(hn::Mul(factor, power_of_two(half)), power_of_two(rest));
}

// Near 0, exp(x) - 1 would lose its digits.
HWY_INLINE Vector expm1(Vector x) {
  const Vector series = polynomial(x, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720,
                                   1.0F / 5040, 1.0F / 40320, 1.0F / 362880);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0.7F)), hn::Mul(x, series), hn::Sub(exp(x), splat(1)));
}

// log(1 + f) is 2 atanh(f / (2 + f)), whose series is short for f from -0.3 to 0.5.
HWY_INLINE Vector log_near_one(Vector f) {
  const Vector s = hn::Div(f, hn::Add(f, splat(2)));
  const Vector t = hn::Mul(s, s);
  const Vector tail = hn::Mul(t, polynomial(t, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9));
  return hn::NegMulAdd(s, hn::Sub(f, tail), f);  // 2s is f - sf, which leaves the largest term exact.
}

inline constexpr float kLn2 = 0.693147182F;

HWY_INLINE Vector log(Vector x) {
  const auto is_subnormal = hn::Lt(x, splat(0x1p-126F));
  const Vector normal = hn::IfThenElse(is_subnormal, hn::Mul(x, splat(0x1p23F)), x);
  // It is 2^n * m, with m from the square root of 1/2 to that of 2.
  const WordVector bits = hn::BitCast(kWords, hn::Abs(normal));
  const WordVector n = hn::ShiftRight<23>(hn::Sub(bits, hn::BitCast(kWords, splat(0.707106769F))));
  const Vector m = hn::BitCast(kFloats, hn::Sub(bits, hn::ShiftLeft<23>(n)));
  const Vector exponent = hn::Sub(hn::ConvertTo(kFloats, n), hn::IfThenElseZero(is_subnormal, splat(23)));
  const Vector usual = hn::MulAdd(exponent, splat(kLn2), log_near_one(hn::Sub(m, splat(1))));

  const Vector finite = hn::IfThenElse(hn::IsFinite(x), usual, x);
  const Vector not_positive = hn::IfThenElse(hn::Eq(x, splat(0)), splat(-INFINITY), splat(NAN));
  return hn::IfThenElse(hn::Gt(x, splat(0)), finite, not_positive);
}

// max(x, 0) + log(1 + e), where e is exp(-|x|). For a large e, 1 + e is taken as 2 * (1 + (e - 1) / 2).
HWY_INLINE Vector softplus(Vector x) {
  const Vector e = exp(hn::Neg(hn::Abs(x)));
  const auto is_large = hn::Gt(e, splat(0.414213568F));
  const Vector f = hn::IfThenElse(is_large, hn::MulSub(e, splat(0.5F), splat(0.5F)), e);
  const Vector logarithm = hn::Add(log_near_one(f), hn::IfThenElseZero(is_large, splat(kLn2)));
  return hn::Add(hn::IfThenZeroElse(hn::Lt(x, splat(0)), x), logarithm);
}

// Below this, the number of quarter turns in an angle has at most 12 bits.
inline constexpr float kLargeAngle = 6400;

// sin(x + quarters * pi / 2), where 0 <= x < kLargeAngle.
HWY_INLINE Vector shifted_sine(Vector x, int quarters) {
  const Vector marked = hn::MulAdd(x, splat(0.636619747F), splat(0x1.8p23F));
  const Vector n = hn::Sub(marked, splat(0x1.8p23F));
  // pi / 2 in four parts, all but the last so short that their products with n are exact.
  Vector r = hn::NegMulAdd(n, splat(0x1.922p0F), x);
  r = hn::NegMulAdd(n, splat(-0x1.2aep-18F), r);
  r = hn::NegMulAdd(n, splat(-0x1.deap-31F), r);
  r = hn::NegMulAdd(n, splat(0x1.18469ap-44F), r);
  const Vector t = hn::Mul(r, r);
  const Vector sine =
      hn::MulAdd(hn::Mul(r, t), polynomial(t, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880), r);
  const Vector cosine = polynomial(t, 1.0F, -1.0F / 2, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800);

  const WordVector quadrant = hn::Add(hn::BitCast(kWords, marked), hn::Set(kWords, quarters));
  const auto is_odd = hn::RebindMask(kFloats, hn::TestBit(quadrant, hn::Set(kWords, 1)));
  const Vector sign = hn::BitCast(kFloats, hn::ShiftLeft<31>(hn::ShiftRight<1>(quadrant)));
  return hn::Xor(hn::IfThenElse(is_odd, cosine, sine), sign);
}

// Large angles are rare, so they are left to the C library, lane by lane.
HWY_INLINE Vector with_large_angles(Vector x, Vector usual, double (*exact)(double)) {
  if (hn::AllFalse(kFloats, hn::Ge(hn::Abs(x), splat(kLargeAngle)))) return usual;
  float angles[kLanes];
  float results[kLanes];
  write(x, angles);
  write(usual, results);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (std::abs(angles[i]) >= kLargeAngle) results[i] = static_cast<float>(exact(angles[i]));
  }
  return read(results);
}

HWY_INLINE Vector sin(Vector x) {
  return with_large_angles(x, hn::Xor(shifted_sine(hn::Abs(x), 0), hn::And(x, splat(-0.0F))), ::sin);
}

HWY_INLINE Vector cos(Vector x) { return with_large_angles(x, shifted_sine(hn::Abs(x), 1), ::cos); }

// `inner` where |x| < limit, and exactly 1 or -1 beyond. Whatever `inner` holds there is dropped.
HWY_INLINE Vector saturate(Vector x, float limit, Vector inner) {
  return hn::IfThenElse(hn::Ge(hn::Abs(x), splat(limit)), hn::CopySignToAbs(splat(1), x), inner);
}

HWY_INLINE Vector erf(Vector x) {
  const Vector t = hn::Mul(x, x);
  const Vector p = polynomial(t, 1.12837911F, 0.189667463F, 0.0526681691F, 0.00373837422F, 0.000285062997F,
                              2.06647087e-6F);
  const Vector q =
      polynomial(t, 1.0F, 0.501421213F, 0.113819219F, 0.0149143329F, 0.00115738332F, 3.82700382e-5F);
  return saturate(x, 3.9F, hn::Div(hn::Mul(x, p), q));
}

HWY_INLINE Vector tanh(Vector x) {
  const Vector t = hn::Mul(x, x);
  const Vector p = polynomial(t, 1.0F, 0.133810267F, 0.00349559006F, 2.06091136e-5F, 1.33547005e-8F);
  const Vector q = polynomial(t, 1.0F, 0.467143416F, 0.0258769896F, 0.000328563794F, 7.77657533e-7F);
  return saturate(x, 9.0F, hn::Div(hn::Mul(x, p), q));
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector small = exp_of_nonpositive(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(splat(1), small));
}

HWY_INLINE Vector gelu(Vector x) {
  const Vector half = hn::Mul(x, splat(0.5F));
  return hn::MulAdd(half, erf(hn::Mul(x, splat(0.707106769F))), half);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
HWY_INLINE Vector gelu_tanh(Vector x) {
  return hn::Mul(x, sigmoid(hn::Mul(x, polynomial(hn::Mul(x, x), 1.59576917F, 0.0713548139F))));
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
