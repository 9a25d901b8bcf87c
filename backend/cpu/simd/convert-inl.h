// Moves blocks between tensors of any type and arrangement, and padded rows of float32.
#if defined(TILEFUSE_SIMD_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CONVERT_INL_H
#undef TILEFUSE_SIMD_CONVERT_INL_H
#else
#define TILEFUSE_SIMD_CONVERT_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/codecs-inl.h"
#include "ir/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

// Reads a panel's elements from a row of a matrix, in the form that a codec takes.
template <class Stored, int kBits>
class RowReader {
 public:
  using Elements = std::array<Stored, kPanel>;

  explicit RowReader(const Matrix& row) : row_(row) {}

  bool is_dense() const { return row_.column_stride == 1 && (kBits >= 8 || (kBits == 4 && row_.bit == 0)); }

  HWY_INLINE const Stored* dense(int64_t column, Elements& spare) const {
    if constexpr (kBits >= 8) {
      return reinterpret_cast<const Stored*>(row_.data) + column;
    } else {
      const hn::Full128<uint16_t> pairs;
      const auto bytes = hn::PromoteTo(
          pairs, hn::LoadU(hn::Full64<uint8_t>(), reinterpret_cast<const uint8_t*>(row_.data) + column / 2));
      const auto nibbles = hn::And(hn::Or(bytes, hn::ShiftLeft<4>(bytes)), hn::Set(pairs, 0x0F0F));
      hn::StoreU(hn::BitCast(hn::Full128<uint8_t>(), nibbles), hn::Full128<uint8_t>(), spare.data());
      return spare.data();
    }
  }

  HWY_INLINE Stored at(int64_t column) const {
    if constexpr (kBits >= 8) {
      return reinterpret_cast<const Stored*>(row_.data)[column * row_.column_stride];
    } else {
      const Matrix element = row_.at(0, column);
      return ir::read_code(element.data, element.bit, kBits);
    }
  }

 private:
  Matrix row_;
};

template <class Codec, int kBits = 8 * sizeof(typename Codec::Stored)>
void load_as(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  using Reader = RowReader<typename Codec::Stored, kBits>;
  const Matrix source = from;  // A copy, which the stores cannot alias.
  for (int64_t row = 0; row < rows; ++row, to += to_stride) {
    const Reader reader(source.at(row, 0));
    int64_t column = 0;
    for (typename Reader::Elements spare; reader.is_dense() && column + kPanel <= columns; column += kPanel) {
      const Panel panel = Codec::decode(reader.dense(column, spare));
      for (int64_t v = 0; v < kPanelVectors; ++v) write(panel[v], to + column + v * kLanes);
    }
    for (; column < columns; column += kPanel) {
      typename Reader::Elements gathered{};
      const int64_t count = std::min(kPanel, columns - column);
      for (int64_t i = 0; i < count; ++i) gathered[i] = reader.at(column + i);
      const Panel panel = Codec::decode(gathered.data());
      for (int64_t v = 0; v < kPanelVectors; ++v) {
        const auto is_inside = hn::FirstN(kFloats, std::max<int64_t>(count - v * kLanes, 0));
        write(hn::IfThenElseZero(is_inside, panel[v]), to + column + v * kLanes);
      }
    }
  }
}

// Four floats from each of the places `step` apart, in the vector's blocks of 128 bits.
template <int kBlock = kLanes / 4 - 1>
HWY_INLINE Vector read_blocks(const float* from, int64_t step) {
  const auto last = hn::LoadU(hn::FixedTag<float, 4>(), from + kBlock * step);
  if constexpr (kBlock == 0) {
    return hn::ResizeBitCast(kFloats, last);
  } else {
    return hn::InsertBlock<kBlock>(read_blocks<kBlock - 1>(from, step), last);
  }
}

// One panel, of which `from` has dense columns. Every instruction set can transpose 4 x 4 within each block.
inline void load_transposed(const Matrix& from, int64_t rows, float* to, int64_t to_stride) {
  const int64_t step = from.column_stride;
  for (int64_t column = 0; column < kPanel; column += kLanes) {
    const float* source = from.floats() + column * step;
    float* target = to + column;
    for (int64_t row = 0; row < rows; row += 4, source += 4, target += 4 * to_stride) {
      const Vector a = read_blocks(source, 4 * step);
      const Vector b = read_blocks(source + step, 4 * step);
      const Vector c = read_blocks(source + 2 * step, 4 * step);
      const Vector d = read_blocks(source + 3 * step, 4 * step);
      const Vector ac_low = hn::InterleaveLower(kFloats, a, c);
      const Vector bd_low = hn::InterleaveLower(kFloats, b, d);
      const Vector ac_high = hn::InterleaveUpper(kFloats, a, c);
      const Vector bd_high = hn::InterleaveUpper(kFloats, b, d);
      write(hn::InterleaveLower(kFloats, ac_low, bd_low), target);
      write(hn::InterleaveUpper(kFloats, ac_low, bd_low), target + to_stride);
      write(hn::InterleaveLower(kFloats, ac_high, bd_high), target + 2 * to_stride);
      write(hn::InterleaveUpper(kFloats, ac_high, bd_high), target + 3 * to_stride);
    }
  }
}

// The commonest case, which needs none of a RowReader's work for each row.
inline void copy_panels(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  const int64_t from_stride = from.row_stride;
  for (const float* row = from.floats(); rows > 0; --rows, row += from_stride, to += to_stride) {
    // Pinned, or it becomes a call of memmove for each row.
    for (int64_t column = 0; column < columns; column += kLanes)
      write(pinned(read(row + column)), to + column);
  }
}

// The same for rows that end inside a panel. Going through an array would stall each load on its stores.
inline void copy_ragged(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  const int64_t from_stride = from.row_stride;
  for (const float* row = from.floats(); rows > 0; --rows, row += from_stride, to += to_stride) {
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) write(pinned(read(row + column)), to + column);
    for (; column < padded(columns); column += kLanes)
      write(column < columns ? hn::LoadN(kFloats, row + column, columns - column) : splat(0), to + column);
  }
}

inline void repeat_columns(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  const int64_t from_stride = from.row_stride;
  for (const float* row = from.floats(); rows > 0; --rows, row += from_stride, to += to_stride) {
    for (int64_t column = 0; column < columns; column += kLanes) write(splat(*row), to + column);
  }
}

template <int64_t kPlanes>
void interleave_as(const Interleaving& given) {
  const auto [first, from_stride, step, planes, target, to_stride, rows, columns] = given;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t next = 0; next < columns && columns >= kLanes; next += kLanes) {
      const int64_t column = std::min(next, columns - kLanes);  // The last vector overlaps the one before.
      const float* from = first + row * from_stride + column;
      float* to = target + row * to_stride + column * kPlanes;
      if constexpr (kPlanes == 2) {
        hn::StoreInterleaved2(read(from), read(from + step), kFloats, to);
      } else if constexpr (kPlanes == 3) {
        hn::StoreInterleaved3(read(from), read(from + step), read(from + 2 * step), kFloats, to);
      } else {
        hn::StoreInterleaved4(read(from), read(from + step), read(from + 2 * step), read(from + 3 * step),
                              kFloats, to);
      }
    }
    for (int64_t i = 0; i < columns * kPlanes && columns < kLanes; ++i)
      target[row * to_stride + i] = first[row * from_stride + i % kPlanes * step + i / kPlanes];
  }
}

inline void interleave(const Interleaving& planes) {
  (planes.planes == 2 ? interleave_as<2> : planes.planes == 3 ? interleave_as<3> : interleave_as<4>)(planes);
}

inline auto loader_of(ElementType type) -> decltype(VectorLoops::load) {
  switch (type) {
    using enum ElementType;
    case kFloat64: return load_as<Native<double>>;
    case kFloat32: return load_as<Native<float>>;
    case kFloat16: return load_as<Native<hwy::float16_t>>;
    case kBfloat16: return load_as<Native<hwy::bfloat16_t>>;
    case kFloat8E4m3fn: return load_as<E4m3>;
    case kFloat8E4m3fnuz: return load_as<ByTable<kFloat8E4m3fnuz>>;
    case kFloat8E5m2: return load_as<E5m2>;
    case kFloat8E5m2fnuz: return load_as<ByTable<kFloat8E5m2fnuz>>;
    case kFloat8E8m0: return load_as<E8m0>;
    case kHifloat8: return load_as<Hifloat8>;
    case kFloat4E2m1: return load_as<E2m1, 4>;
    case kBool: return load_as<Native<bool>>;
    case kInt2: return load_as<SmallInteger<2>, 2>;
    case kInt4: return load_as<SmallInteger<8>, 4>;
    case kInt3:
    case kInt5:
    case kInt6:
    case kInt8: return load_as<Native<int8_t>>;
    case kInt16: return load_as<Native<int16_t>>;
    case kInt32: return load_as<Native<int32_t>>;
    case kInt64: return load_as<Native<int64_t>>;
    case kUint2: return load_as<Native<uint8_t>, 2>;
    case kUint4: return load_as<Native<uint8_t>, 4>;
    case kUint8: return load_as<Native<uint8_t>>;
    case kUint16: return load_as<Native<uint16_t>>;
    case kUint32: return load_as<Native<uint32_t>>;
    case kUint64: return load_as<Native<uint64_t>>;
  }
  __builtin_trap();
}

inline void load(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  if (from.has_float_rows() && columns % kPanel == 0) return copy_panels(from, rows, columns, to, to_stride);
  if (from.type == ElementType::kFloat32 && from.column_stride == 0 && columns % kPanel == 0)
    return repeat_columns(from, rows, columns, to, to_stride);
  const auto load_rows = loader_of(from.type);
  // A packed panel is as good as one long row.
  if (from.column_stride == 1 && from.row_stride == columns && to_stride == columns)
    return load_rows(from, 1, rows * columns, to, 0);
  if (from.has_float_rows()) return copy_ragged(from, rows, columns, to, to_stride);
  if (from.row_stride != 1 || from.column_stride == 1) return load_rows(from, rows, columns, to, to_stride);

  // The columns are the dense axis. Other types than float32 are decoded along it first, a piece at a time.
  constexpr int64_t kPieceRows = 128;
  alignas(64) std::array<float, kPanel * kPieceRows> decoded;
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / kPanel * kPanel;
  for (int64_t column = 0; column < whole_columns; column += kPanel) {
    for (int64_t row = 0; row < whole_rows; row += kPieceRows) {
      const int64_t count = std::min(kPieceRows, whole_rows - row);
      Matrix piece = from.at(row, column).transposed();
      if (piece.type != ElementType::kFloat32) {
        load_rows(piece, kPanel, count, decoded.data(), kPieceRows);
        piece = Matrix::of_floats(decoded.data(), kPieceRows);
      }
      load_transposed(piece.transposed(), count, to + row * to_stride + column, to_stride);
    }
  }
  if (whole_columns < columns)
    load_rows(from.at(0, whole_columns), whole_rows, columns - whole_columns, to + whole_columns, to_stride);
  load_rows(from.at(whole_rows, 0), rows - whole_rows, columns, to + whole_rows * to_stride, to_stride);
}

// The low byte of each lane's whole part. What is too large to convert is a multiple of 256.
HWY_INLINE auto low_bytes(Vector value) {
  const auto whole =
      hn::ConvertInRangeTo(kWords, hn::IfThenElseZero(hn::Lt(hn::Abs(value), splat(0x1p31F)), value));
  return hn::TruncateTo(hn::Rebind<uint8_t, Floats>(), hn::BitCast(hn::RebindToUnsigned<Floats>(), whole));
}

// uint8_t stands for both integers of 8 bits, which wrap alike, and for bool.
template <class T>
HWY_INLINE void narrow(Vector value, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    write(value, to);
  } else if constexpr (hwy::IsSpecialFloat<T>()) {
    hn::StoreU(to_half<T>(value), Halves<T>(), to);
  } else {
    hn::StoreU(low_bytes(value), hn::Rebind<uint8_t, Floats>(), to);
  }
}

template <class T>
void store_as(const float* from, int64_t from_stride, int64_t rows, int64_t columns, const Matrix& to) {
  const int64_t step = to.column_stride;
  const int64_t dense_columns = step == 1 ? columns / kPanel * kPanel : 0;
  auto* target = reinterpret_cast<T*>(to.data);
  for (int64_t row = 0; row < rows; ++row, from += from_stride, target += to.row_stride) {
    int64_t column = 0;
    for (; column < dense_columns; column += kPanel) {
      for (int64_t i = column; i < column + kPanel; i += kLanes) narrow(read(from + i), target + i);
    }
    if constexpr (std::is_same_v<T, float>) {
      for (; step == 1 && column < columns; column += kLanes)
        hn::StoreN(read(from + column), kFloats, target + column, columns - column);
    }
    for (; column < columns; column += kPanel) {
      std::array<T, kPanel> narrowed;
      for (int64_t i = 0; i < kPanel; i += kLanes) narrow(read(from + column + i), narrowed.data() + i);
      const int64_t count = std::min(kPanel, columns - column);
      for (int64_t i = 0; i < count; ++i) target[(column + i) * step] = narrowed[i];
    }
  }
}

inline void store_minifloats(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                             const Matrix& to) {
  const ir::Minifloat& format = *ir::minifloat_of(to.type);
  for (int64_t row = 0; row < rows; ++row, from += from_stride) {
    for (int64_t column = 0; column < columns; ++column)
      *to.at(row, column).data = std::byte{format.encode(from[column])};
  }
}

inline void store(const float* from, int64_t from_stride, int64_t rows, int64_t columns, const Matrix& to) {
  const auto storer = to.type == ElementType::kFloat32    ? store_as<float>
                      : to.type == ElementType::kFloat16  ? store_as<hwy::float16_t>
                      : to.type == ElementType::kBfloat16 ? store_as<hwy::bfloat16_t>
                      : ir::minifloat_of(to.type)         ? store_minifloats
                                                          : store_as<uint8_t>;
  storer(from, from_stride, rows, columns, to);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
