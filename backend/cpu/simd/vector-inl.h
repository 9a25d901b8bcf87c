// The vector of float32 that the other files here compute with.
#if defined(TILEFUSE_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_VECTOR_INL_H
#undef TILEFUSE_SIMD_VECTOR_INL_H
#else
#define TILEFUSE_SIMD_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "backend/cpu/simd/vector_loops.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kPanel>;
using Vector = hn::Vec<Floats>;

using WordVector = hn::Vec<hn::RebindToSigned<Floats>>;

inline constexpr Floats kFloats;
inline constexpr hn::RebindToSigned<Floats> kWords;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr int64_t kPanelVectors = kPanel / kLanes;

// An array of vectors. std::array's own members would be compiled for the baseline instruction set.
template <class V, int64_t kCount>
struct Registers {
  HWY_INLINE Registers() {}  // NOLINT(modernize-use-equals-default): so would a defaulted constructor.

  HWY_INLINE V& operator[](int64_t index) { return items[index]; }
  HWY_INLINE const V& operator[](int64_t index) const { return items[index]; }
  HWY_INLINE V* begin() { return items; }
  HWY_INLINE V* end() { return items + kCount; }
  HWY_INLINE void fill(V value) {
    for (V& item : items) item = value;
  }

  V items[kCount];
};

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector read(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void write(Vector value, float* to) { hn::StoreU(value, kFloats, to); }

// The last vector of a row may have fewer values `left`, or none.
HWY_INLINE Vector read_some(const float* from, int64_t left, float padding) {
  return left >= kLanes ? read(from) : hn::LoadNOr(splat(padding), kFloats, from, std::max<int64_t>(left, 0));
}
HWY_INLINE void write_some(Vector value, float* to, int64_t left) {
  left >= kLanes ? write(value, to) : hn::StoreN(value, kFloats, to, std::max<int64_t>(left, 0));
}

// The same where the caller knows at compile time whether the vector is whole.
template <bool kIsWhole, class Tag>
HWY_INLINE hn::Vec<Tag> read_first(Tag tag, const hn::TFromD<Tag>* from, int64_t count) {
  return kIsWhole ? hn::LoadU(tag, from) : hn::LoadN(tag, from, count);
}
template <bool kIsWhole, class Tag>
HWY_INLINE void write_first(hn::Vec<Tag> value, Tag tag, hn::TFromD<Tag>* to, int64_t count) {
  kIsWhole ? hn::StoreU(value, tag, to) : hn::StoreN(value, tag, to, count);
}

// These keep NaN, and their bound is never NaN. x86's instructions give their second operand if they are
// unordered.
HWY_INLINE Vector at_least(Vector x, Vector floor) {
  return HWY_ARCH_X86 ? hn::Max(floor, x) : hn::IfThenElse(hn::Lt(x, floor), floor, x);
}
HWY_INLINE Vector at_most(Vector x, Vector ceiling) {
  return HWY_ARCH_X86 ? hn::Min(ceiling, x) : hn::IfThenElse(hn::Gt(x, ceiling), ceiling, x);
}

// Where vector v of some panels starts, if their lanes are of type Lane.
template <class Lane, class T>
HWY_INLINE const T* vector_at(const T* first, int64_t panel_stride, int64_t v) {
  constexpr auto kVectorStride = static_cast<int64_t>(kLanes * sizeof(Lane) / sizeof(T));
  return first + v / kPanelVectors * panel_stride + v % kPanelVectors * kVectorStride;
}

// With few registers to spare, GCC reorders an unrolled loop until a sum spills. This keeps the order.
template <class V>
HWY_INLINE V pinned(V sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("" : "+v"(sum.raw));
#endif
  return sum;
}

// GCC would compute every row's address ahead of a branch, and then has no registers to keep them in.
template <class T>
HWY_INLINE T* advanced(T* address, int64_t step) {
  address += step;
  asm volatile("" : "+r"(address));
  return address;
}

// GCC likes to give a result the register of an operand that dies with it, and must then move the sum back.
template <class V, int64_t kCount>
HWY_INLINE void keep_until_here([[maybe_unused]] const Registers<V, kCount>& operands) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
#pragma GCC unroll 4
  for (int64_t i = 0; i < kCount; ++i) asm volatile("" : : "v"(operands[i].raw));
#endif
}

// sum + x * y, in order and in the sum's own register. GCC's choice of register costs moves or spills.
HWY_INLINE Vector plus_product(Vector sum, Vector x, Vector y) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(y.raw));
  return sum;
#else
  return hn::MulAdd(x, y, sum);
#endif
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
