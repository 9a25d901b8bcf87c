// exp, erf and tanh, to a few units in the last place over all of float32, with NaN and infinity.
// The coefficients are minimax fits of the relative error, by Lawson's algorithm.
#if defined(TILEFUSE_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_MATH_INL_H
#undef TILEFUSE_SIMD_MATH_INL_H
#else
#define TILEFUSE_SIMD_MATH_INL_H
#endif

#include <hwy/highway.h>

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
