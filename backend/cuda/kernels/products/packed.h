// A matmul's operands as the tensor cores want them. Plans hold weights row-major, and they are packed on the
// GPU, so this layout is free to change.
//
// The weights are the 16x16 operand of each multiply_add, so that one row of activations wastes only 7/8 of
// the other. A record is 16 columns by 32 values of k:
//
//   codes         for each lane in turn, the eight pairs that it holds in two multiply_adds
//   scales        for each group of 16 or 32 values of k, those of the columns g and g + 8, for each g
//   zero points   the same, a byte each, if there are any
//
// Dense weights are just transposed, so that cuBLASLt can read the same copy. The matrices of a stack lie
// side by side, each padded to whole records.
#pragma once

#include "backend/cuda/kernels/coded.h"

namespace tilefuse::cuda {

inline constexpr int kRecordColumns = 16;
inline constexpr int kRecordDepth = 32;

HOST_DEVICE int64_t padded_columns(int64_t columns) {
  return (columns + kRecordColumns - 1) / kRecordColumns * kRecordColumns;
}

enum class Codec : uint8_t { kInt4, kFloat4, kInt8, kFloat8, kTable, kHalf, kFloat };

HOST_DEVICE constexpr bool is_dense(Codec codec) { return codec >= Codec::kHalf; }
HOST_DEVICE constexpr int bits_of(Codec codec) {
  return codec <= Codec::kFloat4 ? 4 : codec <= Codec::kTable ? 8 : codec == Codec::kHalf ? 16 : 32;
}

// Where the four FP4 codes in 16 bits have their signs, and their other three bits. For two of them, one
// shift brings both to where the half-precision type has its sign and its smallest numbers.
HOST_DEVICE constexpr int float4_sign_bit(int slot) { return slot == 1 ? 12 : slot == 0 ? 15 : 16 - slot; }
HOST_DEVICE constexpr int float4_magnitude_bit(int slot, bool is_bfloat) {
  return 9 - 3 * (is_bfloat && slot < 3 ? (slot + 1) % 3 : slot);
}

// Where one code lies in its record.
struct Place {
  int lane;
  int pair;
  int half;

  static HOST_DEVICE Place of(int column, int k) {
    return {column % 8 * 4 + k % 8 / 2, k / 8 * 2 + column / 8, k % 2};
  }
  HOST_DEVICE int column() const { return lane / 4 + pair % 2 * 8; }
  HOST_DEVICE int k() const { return pair / 2 * 8 + lane % 4 * 2 + half; }
};

struct Packed {
  // After the last line, so that a block may read a whole stage where only part of one is left.
  static constexpr int kSlackBytes = 64 << 10;

  std::byte* data;
  int64_t line_bytes;  // A line is a column if the weights are dense, and otherwise the records of 16.
  int record_bytes;    // In a line.
  int records;
  Codec codec;
  bool is_bfloat;  // What the codes are decoded to, or else float16.
  bool has_zero_points;
  int groups;
  int bias;  // Makes integer codes and zero points unsigned.
  ElementType codes;
  Format scales;
  float* outer_scale;  // Or null.

  HOST_DEVICE int code_bytes() const { return kRecordColumns * kRecordDepth * bits_of(codec) / 8; }
  HOST_DEVICE int zero_point_offset() const {
    return code_bytes() + groups * kRecordColumns * scales.bits / 8;
  }
  static HOST_DEVICE int parameter_index(int group, int column) {
    return group * kRecordColumns + column % 8 * 2 + column / 8;
  }

  HOST_DEVICE std::byte* record(int64_t column, int64_t k) const {
    return data + column / kRecordColumns * line_bytes + k / kRecordDepth * record_bytes;
  }
  // Which of the record's 16-bit halves holds a code, and the code as that holds it.
  HOST_DEVICE int half_index(const Place& place) const {
    return (place.lane * bits_of(codec) / 2 + place.pair * bits_of(codec) / 16) * 2 + place.half;
  }
  HOST_DEVICE uint32_t placed(uint32_t code, int pair) const {
    const int slot = pair % (16 / bits_of(codec));
    if (codec != Codec::kFloat4) return code << (slot * bits_of(codec));
    return code >> 3 << float4_sign_bit(slot) | (code & 7) << float4_magnitude_bit(slot, is_bfloat);
  }
  HOST_DEVICE uint32_t code_in(uint32_t half, int pair) const {
    const int slot = pair % (16 / bits_of(codec));
    if (codec != Codec::kFloat4) return half >> (slot * bits_of(codec)) & ((1 << bits_of(codec)) - 1);
    return (half >> float4_sign_bit(slot) & 1) << 3 | (half >> float4_magnitude_bit(slot, is_bfloat) & 7);
  }

  // Slow access to single weights, with the same interface as Coded.
  static HOST_DEVICE int64_t locate(int64_t column) { return column; }
  HOST_DEVICE_APART float value(int64_t column, int64_t k) const {
    if (codec == Codec::kFloat) return at<float>(data + column * line_bytes, k);
    if (codec == Codec::kHalf) {
      const uint16_t half = at<uint16_t>(data + column * line_bytes, k);
      return is_bfloat ? Bfloat16::low(half) : Float16::low(half);
    }
    std::byte* const bytes = record(column, k);
    const Place place =
        Place::of(static_cast<int>(column % kRecordColumns), static_cast<int>(k % kRecordDepth));
    const int parameter = parameter_index(place.k() * groups / kRecordDepth, place.column());
    const auto code = static_cast<int>(code_in(at<uint16_t>(bytes, half_index(place)), place.pair));
    const int zero_point = has_zero_points ? at<uint8_t>(bytes + zero_point_offset(), parameter) : bias;
    const bool is_integer = codec == Codec::kInt4 || codec == Codec::kInt8;
    const float scale =
        Elements{bytes + code_bytes(), scales}.get(parameter) * (outer_scale ? *outer_scale : 1);
    return (is_integer ? static_cast<float>(code - zero_point) : minifloat(codes).decode(code)) * scale;
  }
};

// The rows of `source` are the weight's columns. A thread fills one lane's part of a record.
struct PackWeights {
  int64_t count;
  int64_t columns;  // Of each matrix.
  int64_t depth;
  Coded source;
  Packed target;

  HOST_DEVICE void operator()(int64_t item) const {
    const auto lane = static_cast<int>(item % kWarp);
    const int64_t first_k = item / kWarp % target.records * kRecordDepth;
    const int64_t first_column = item / kWarp / target.records * kRecordColumns;
    const Coded::Row rows[] = {row_of(first_column + lane / 4), row_of(first_column + lane / 4 + 8)};
    std::byte* const record = target.record(first_column, first_k);
    uint32_t halves[2] = {};
    for (int pair = 0; pair < 8; ++pair) {
      for (int half = 0; half < 2; ++half) {
        const Place place{lane, pair, half};
        const int64_t k = first_k + place.k();
        if (is_dense(target.codec)) {
          pack_value(rows[pair % 2], first_column + place.column(), k);
          continue;
        }
        const uint32_t code = k < depth ? code_at(rows[pair % 2], k) : 0;
        halves[half] =
            (pair % (16 / bits_of(target.codec)) == 0 ? 0 : halves[half]) | target.placed(code, pair);
        at<uint16_t>(record, target.half_index(place)) = halves[half];
      }
    }
    if (is_dense(target.codec)) return;
    if (lane < target.groups * kRecordColumns) pack_parameters(record, first_column, first_k, lane);
    if (item == 0 && target.outer_scale) *target.outer_scale = source.outer_scale.get(0);
  }

 private:
  // The padding repeats the last column.
  HOST_DEVICE Coded::Row row_of(int64_t column) const {
    const int64_t padded = padded_columns(columns);
    return source.locate(column / padded * columns + smaller(column % padded, columns - 1));
  }

  HOST_DEVICE uint32_t code_at(const Coded::Row& row, int64_t k) const {
    const uint64_t code = source.codes.code(source.code_offset(row, k));
    return source.codes.format.is_real()
               ? code
               : static_cast<int>(source.codes.format.integer_of(code)) + target.bias;
  }

  HOST_DEVICE void pack_value(const Coded::Row& row, int64_t column, int64_t k) const {
    const Format format{target.codes, Format::Kind::kReal, static_cast<uint8_t>(bits_of(target.codec))};
    const Elements line{target.data + column * target.line_bytes, format};
    if (k < depth && source.scales.data) return line.set(k, static_cast<float>(source.value(row, k)));
    line.set_code(k, k < depth ? code_at(row, k) : 0);
  }

  HOST_DEVICE void pack_parameters(std::byte* record, int64_t first_column, int64_t first_k,
                                   int number) const {
    const int group = number / kRecordColumns;
    const int column = number % kRecordColumns;
    const Coded::Row row = row_of(first_column + column);
    const int64_t k = smaller(first_k + group * kRecordDepth / target.groups, depth - 1);
    float scale = source.scale(row, k);
    // The quick decoding of E4M3 reads its NaN as a number. A scale of NaN has the same effect on the sum.
    for (int64_t next = k; target.codec == Codec::kFloat8 && next < smaller(k + kRecordDepth, depth);
         ++next) {
      if ((code_at(row, next) & 0x7F) == 0x7F) scale = kNan;
    }
    const int index = Packed::parameter_index(group, column);
    Elements{record + target.code_bytes(), target.scales}.set(index, scale);
    if (target.has_zero_points)
      at<uint8_t>(record + target.zero_point_offset(), index) =
          static_cast<int>(source.zero_point(row, k)) + target.bias;
  }
};

// Activations as the sum of one or three matrices of halves, whose rows are padded to whole records.
struct Planes {
  std::byte* data;
  int64_t line_bytes;  // A line is one plane of one row.
  int count;
  bool is_bfloat;

  HOST_DEVICE std::byte* line(int64_t row, int plane) const {
    return data + (row * count + plane) * line_bytes;
  }

  static HOST_DEVICE int64_t locate(int64_t row) { return row; }
  HOST_DEVICE float value(int64_t row, int64_t k) const {
    float sum = 0;
    for (int plane = count - 1; plane >= 0; --plane) {
      const uint16_t half = at<uint16_t>(line(row, plane), k);
      sum += is_bfloat ? Bfloat16::low(half) : Float16::low(half);
    }
    return sum;
  }
};

struct SplitIntoPlanes {
  static constexpr int kResidentBlocks = 4;
  static constexpr int kRotationBlock = 32;

  int64_t count;  // Of strips, with the padding.
  int64_t depth;
  bool rotates;  // As ir::rotate_blocks does.
  Coded source;
  Planes target;
  const int* source_rows;  // For each of the target's, or null if they are the same.

  HOST_DEVICE void operator()(int64_t item) const {
    const Strip strip = Strip::numbered(item, target.line_bytes / 2);
    const int64_t row = source_rows ? source_rows[strip.row] : strip.row;
    Lanes<kLanes> values = strip.column < depth ? read(row, strip.column) : Lanes<kLanes>{};
    for (int plane = 0; plane < target.count; ++plane) {
      Words pairs;
      UNROLL for (int i = 0; i < kLanes / 2; ++i) {
        pairs[i] = target.count > 1   ? take(values[2 * i]) | take(values[2 * i + 1]) << 16
                   : target.is_bfloat ? Bfloat16::pair(values[2 * i], values[2 * i + 1])
                                      : Float16::pair(values[2 * i], values[2 * i + 1]);
      }
      at<Words>(target.line(strip.row, plane) + strip.column * 2) = pairs;
    }
  }

 private:
  // As take_plane, but the planes of the very largest floats, of infinity and of NaN add up too.
  static HOST_DEVICE uint32_t take(float& value) {
    uint32_t half = Bfloat16::pair(value);
    if (is_finite(value) && !is_finite(Bfloat16::low(half))) --half;
    value = is_finite(value) ? value - Bfloat16::low(half) : 0;
    return half;
  }

  HOST_DEVICE Lanes<kLanes> read(int64_t row, int64_t k) const {
    const int64_t block = k / kRotationBlock * kRotationBlock;
    if (!rotates || block + kRotationBlock > depth) return read_plainly(row, k);
    Lanes<kLanes> sums{};
    NO_UNROLL for (int other = 0; other < kRotationBlock; other += kLanes) {
      const Lanes<kLanes> part = read_plainly(row, block + other);
      const int shared_bits = other & static_cast<int>(k);
      const float factor = ((shared_bits >> 3 ^ shared_bits >> 4) & 1 ? -1.0F : 1.0F) / kRotationBlock;
      UNROLL for (int i = 0; i < kLanes; ++i) sums[i] += part[i] * factor;
    }
    UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
      const Lanes<kLanes> before = sums;
      UNROLL for (int i = 0; i < kLanes; ++i) sums[i] =
          before[i ^ distance] + ((i & distance) == 0 ? before[i] : -before[i]);
    }
    return sums;
  }

  HOST_DEVICE Lanes<kLanes> read_plainly(int64_t row, int64_t k) const {
    const int present = Strip::starting(row, k, depth).count;
    Lanes<kLanes> values;
    if (source.scales.data) {
      const Coded::Row start = source.locate(row);
      UNROLL for (int i = 0; i < kLanes; ++i) values[i] =
          i < present ? static_cast<float>(source.value(start, k + i)) : 0;
      return values;
    }
    values = source.codes.load<kLanes>(source.codes.offset(source.axes, row, k), present);
    UNROLL for (int i = 0; i < kLanes; ++i) values[i] = i < present ? values[i] : 0;
    return values;
  }
};

}  // namespace tilefuse::cuda
