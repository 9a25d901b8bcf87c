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

// Which of two NaNs a sum gives is up to the order in which the compiler has put the operands.
template <class T>
T with_one_nan(T value) {
  if constexpr (std::is_floating_point_v<T>)
    return __builtin_isnan(value) ? std::numeric_limits<T>::quiet_NaN() : value;
  return value;
}

// `out` may be either operand.
template <class T>
void apply(ir::Reduction reduction, const T* left, const T* right, int64_t count, T* out) {
  const auto with = [=](auto function) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = with_one_nan(static_cast<T>(function(left[i], right[i])));
  };
  // NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself, and it wins.
  switch (reduction) {
    case ir::Reduction::kProduct: return with([](Wrapping<T> a, Wrapping<T> b) { return a * b; });
    case ir::Reduction::kMin: return with([](T a, T b) { return ((b < a) | (b != b)) ? b : a; });
    case ir::Reduction::kMax: return with([](T a, T b) { return ((b > a) | (b != b)) ? b : a; });
    default: return with([](Wrapping<T> a, Wrapping<T> b) { return a + b; });
  }
  // NOLINTEND(misc-redundant-expression)
}

template <class T>
void combine_as(ir::Reduction reduction, ElementType type, std::span<const std::byte* const> parts,
                int64_t count, std::byte* result, const InstructionSet& simd) {
  const int64_t element_bytes = ir::bytes_of(type);
  const bool is_half = element_bytes != sizeof(T);
  const auto row_at = [&](const std::byte* data) {
    return Matrix{const_cast<std::byte*>(data), type, 8 * element_bytes, 0, 1};
  };
  alignas(kAlignment) std::array<T, kBlock> total;
  alignas(kAlignment) std::array<T, kBlock> widened;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t size = std::min(kBlock, count - first);
    const auto read = [&](const std::byte* part, T* buffer) -> const T* {
      if (!is_half) return reinterpret_cast<const T*>(part) + first;
      simd.load(row_at(part).at(0, first), 1, size, reinterpret_cast<float*>(buffer), kBlock);
      return buffer;
    };
    const T* so_far = read(parts.front(), total.data());
    for (size_t next = 1; next < parts.size(); ++next) {
      T* out = is_half || next + 1 < parts.size() ? total.data() : reinterpret_cast<T*>(result) + first;
      apply(reduction, so_far, read(parts[next], widened.data()), size, out);
      so_far = out;
    }
    if (is_half)
      simd.store(reinterpret_cast<const float*>(so_far), kBlock, 1, size, row_at(result).at(0, first));
  }
}

}  // namespace

void combine(ir::Reduction reduction, ElementType type, std::span<const std::byte* const> parts,
             int64_t count, std::byte* result, const InstructionSet& simd) {
  const auto typed = type == ElementType::kInt8    ? combine_as<int8_t>
                     : type == ElementType::kInt32 ? combine_as<int32_t>
                     : type == ElementType::kInt64 ? combine_as<int64_t>
                                                   : combine_as<float>;
  typed(reduction, type, parts, count, result, simd);
}

}  // namespace tilefuse::cpu
