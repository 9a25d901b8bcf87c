// The vector of float32 that the other files here compute with.
#if defined(TILEFUSE_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_VECTOR_INL_H
#undef TILEFUSE_SIMD_VECTOR_INL_H
#else
#define TILEFUSE_SIMD_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/primitives.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kPanel>;
using Vector = hn::Vec<Floats>;

inline constexpr Floats kFloats;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr int64_t kPanelVectors = kPanel / kLanes;

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector read(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void write(Vector value, float* to) { hn::StoreU(value, kFloats, to); }

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
