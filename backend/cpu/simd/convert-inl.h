// Moves blocks between tensors of any type and arrangement, and padded rows of float32.
#if defined(TILEFUSE_SIMD_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CONVERT_INL_H
#undef TILEFUSE_SIMD_CONVERT_INL_H
#else
#define TILEFUSE_SIMD_CONVERT_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/half-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

template <class T>
constexpr bool kIsHalf = hwy::IsSpecialFloat<T>();

// bool stands for a byte that is zero or not. Reading that as a C++ bool would be undefined.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <class T>
HWY_INLINE Vector widen(const Stored<T>* from) {
  if constexpr (std::is_same_v<T, float>) {
    return read(from);
  } else if constexpr (kIsHalf<T>) {
    return from_half<T>(hn::LoadU(Halves<T>(), from));
  } else {
    std::array<float, kLanes> lanes;
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(static_cast<T>(from[i]));
    return read(lanes.data());
  }
}

template <class T>
HWY_INLINE void narrow(Vector value, Stored<T>* to) {
  if constexpr (std::is_same_v<T, float>) {
    write(value, to);
  } else if constexpr (kIsHalf<T>) {
    hn::StoreU(to_half<T>(value), Halves<T>(), to);
  } else {
    const hn::Rebind<uint8_t, Floats> bytes;
    hn::StoreU(hn::DemoteTo(bytes, hn::ConvertTo(kWords, value)), bytes, to);
  }
}

template <class T>
void load_as(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  const int64_t step = from.column_stride;
  const int64_t dense_columns = step == 1 ? columns / kPanel * kPanel : 0;
  const auto* source = reinterpret_cast<const Stored<T>*>(from.data);
  for (int64_t row = 0; row < rows; ++row, source += from.row_stride, to += to_stride) {
    int64_t column = 0;
    for (; column < dense_columns; column += kPanel) {
      for (int64_t i = column; i < column + kPanel; i += kLanes) write(widen<T>(source + i), to + i);
    }
    for (; column < columns; column += kPanel) {
      std::array<Stored<T>, kPanel> gathered{};
      const int64_t count = std::min(kPanel, columns - column);
      for (int64_t i = 0; i < count; ++i) gathered[i] = source[(column + i) * step];
      for (int64_t i = 0; i < kPanel; i += kLanes) write(widen<T>(gathered.data() + i), to + column + i);
    }
  }
}

// The rows of `from` are its dense axis. Every instruction set can transpose 4 x 4.
inline void load_transposed(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  const hn::FixedTag<float, 4> quad;
  const int64_t step = from.column_stride;
  for (int64_t column = 0; column < columns; column += 4) {
    for (int64_t row = 0; row < rows; row += 4) {
      const float* source = from.floats() + column * step + row;
      float* target = to + row * to_stride + column;
      const auto a = hn::LoadU(quad, source);
      const auto b = hn::LoadU(quad, source + step);
      const auto c = hn::LoadU(quad, source + 2 * step);
      const auto d = hn::LoadU(quad, source + 3 * step);
      const auto ac_low = hn::InterleaveLower(quad, a, c);
      const auto bd_low = hn::InterleaveLower(quad, b, d);
      const auto ac_high = hn::InterleaveUpper(quad, a, c);
      const auto bd_high = hn::InterleaveUpper(quad, b, d);
      hn::StoreU(hn::InterleaveLower(quad, ac_low, bd_low), quad, target);
      hn::StoreU(hn::InterleaveUpper(quad, ac_low, bd_low), quad, target + to_stride);
      hn::StoreU(hn::InterleaveLower(quad, ac_high, bd_high), quad, target + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(quad, ac_high, bd_high), quad, target + 3 * to_stride);
    }
  }
}

inline void load_floats(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  if (from.row_stride != 1 || from.column_stride == 1)
    return load_as<float>(from, rows, columns, to, to_stride);
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / kPanel * kPanel;
  load_transposed(from, whole_rows, whole_columns, to, to_stride);
  load_as<float>(from.at(0, whole_columns), whole_rows, columns - whole_columns, to + whole_columns,
                 to_stride);
  load_as<float>(from.at(whole_rows, 0), rows - whole_rows, columns, to + whole_rows * to_stride, to_stride);
}

inline auto loader_of(ElementType type) -> decltype(Primitives::load) {
  switch (type) {
    using enum ElementType;
    case kFloat32: return load_floats;
    case kFloat16: return load_as<hwy::float16_t>;
    case kBfloat16: return load_as<hwy::bfloat16_t>;
    case kFloat64: return load_as<double>;
    case kBool: return load_as<bool>;
    case kInt8: return load_as<int8_t>;
    case kInt16: return load_as<int16_t>;
    case kInt32: return load_as<int32_t>;
    case kInt64: return load_as<int64_t>;
    case kUint8: return load_as<uint8_t>;
    case kUint16: return load_as<uint16_t>;
    case kUint32: return load_as<uint32_t>;
    case kUint64: return load_as<uint64_t>;
  }
  __builtin_trap();
}

inline void load(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  loader_of(from.type)(from, rows, columns, to, to_stride);
}

template <class T>
void store_as(const float* from, int64_t from_stride, int64_t rows, int64_t columns, const Matrix& to) {
  const int64_t step = to.column_stride;
  const int64_t dense_columns = step == 1 ? columns / kPanel * kPanel : 0;
  auto* target = reinterpret_cast<Stored<T>*>(to.data);
  for (int64_t row = 0; row < rows; ++row, from += from_stride, target += to.row_stride) {
    int64_t column = 0;
    for (; column < dense_columns; column += kPanel) {
      for (int64_t i = column; i < column + kPanel; i += kLanes) narrow<T>(read(from + i), target + i);
    }
    for (; column < columns; column += kPanel) {
      std::array<Stored<T>, kPanel> narrowed;
      for (int64_t i = 0; i < kPanel; i += kLanes) narrow<T>(read(from + column + i), narrowed.data() + i);
      const int64_t count = std::min(kPanel, columns - column);
      for (int64_t i = 0; i < count; ++i) target[(column + i) * step] = narrowed[i];
    }
  }
}

inline void store(const float* from, int64_t from_stride, int64_t rows, int64_t columns, const Matrix& to) {
  const auto storer = to.type == ElementType::kFloat32    ? store_as<float>
                      : to.type == ElementType::kFloat16  ? store_as<hwy::float16_t>
                      : to.type == ElementType::kBfloat16 ? store_as<hwy::bfloat16_t>
                                                          : store_as<bool>;
  storer(from, from_stride, rows, columns, to);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
