// Memory bounds these loops, so the compiler's own vectors are enough.
#include "backend/cpu/collectives/combine.h"

#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

namespace tilefuse::cpu {
namespace {

constexpr int64_t kBlock = 512;

// Integers compute as unsigned ones, which wrap.
template <class T>
using Wrapping =
    std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::type_identity<T>>::type;

template <class T>
void accumulate(ir::Reduction reduction, T* __restrict total, const T* __restrict next, int64_t count) {
  const auto fold = [&](auto function) {
    for (int64_t i = 0; i < count; ++i) total[i] = static_cast<T>(function(total[i], next[i]));
  };
  // NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself, and it wins.
  switch (reduction) {
    case ir::Reduction::kProduct: return fold([](Wrapping<T> a, Wrapping<T> b) { return a * b; });
    case ir::Reduction::kMin: return fold([](T a, T b) { return (b < a) | (b != b) ? b : a; });
    case ir::Reduction::kMax: return fold([](T a, T b) { return (b > a) | (b != b) ? b : a; });
    default: return fold([](Wrapping<T> a, Wrapping<T> b) { return a + b; });
  }
  // NOLINTEND(misc-redundant-expression)
}

// Which of two NaNs a sum gives is up to the order in which the compiler has put the operands.
void unify_nans(float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    values[i] = __builtin_isnan(values[i]) ? std::numeric_limits<float>::quiet_NaN() : values[i];
}

template <class T>
void combine_as(ir::Reduction reduction, ElementType type, std::span<const std::byte* const> parts,
                int64_t count, std::byte* result, const Primitives& simd) {
  const int64_t element_bytes = ir::bytes_of(type);
  const bool is_half = element_bytes != sizeof(T);
  const auto row_at = [&](const std::byte* data) {
    return Matrix{const_cast<std::byte*>(data), type, 8 * element_bytes, 0, 1};
  };
  alignas(kAlignment) std::array<T, kBlock> total;
  alignas(kAlignment) std::array<T, kBlock> widened;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t size = std::min(kBlock, count - first);
    const auto read = [&](const std::byte* part) {
      if (!is_half) return reinterpret_cast<const T*>(part) + first;
      simd.load(row_at(part).at(0, first), 1, size, reinterpret_cast<float*>(widened.data()), kBlock);
      return static_cast<const T*>(widened.data());
    };
    std::copy_n(read(parts.front()), size, total.data());
    for (const std::byte* part : parts.subspan(1)) accumulate(reduction, total.data(), read(part), size);
    if constexpr (std::is_same_v<T, float>) unify_nans(total.data(), size);
    if (is_half) {
      simd.store(reinterpret_cast<const float*>(total.data()), kBlock, 1, size, row_at(result).at(0, first));
    } else {
      std::copy_n(total.data(), size, reinterpret_cast<T*>(result) + first);
    }
  }
}

}  // namespace

void combine(ir::Reduction reduction, ElementType type, std::span<const std::byte* const> parts,
             int64_t count, std::byte* result, const Primitives& simd) {
  const auto typed = type == ElementType::kInt8    ? combine_as<int8_t>
                     : type == ElementType::kInt32 ? combine_as<int32_t>
                     : type == ElementType::kInt64 ? combine_as<int64_t>
                                                   : combine_as<float>;
  typed(reduction, type, parts, count, result, simd);
}

}  // namespace tilefuse::cpu
