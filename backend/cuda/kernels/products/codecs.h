// Turns a record in shared memory into a lane's operands for two multiply_adds. Every code, less its zero
// point, is exact in half precision. Scales multiply the sums, in float32, so nothing is rounded on the way.
#pragma once

#include "backend/cuda/kernels/products/packed.h"

namespace tilefuse::cuda {

inline constexpr int kTableBytes = 256 * sizeof(uint16_t);

// What the product kernel is compiled for.
template <Codec kWhich, class Halves, int kGroupCount = 1, bool kExact = false>
struct Arithmetic {
  using Half = Halves;
  static constexpr Codec kCodec = kWhich;
  static constexpr int kGroups = kGroupCount;  // Of scales, in a record.
  static constexpr bool kIsExact = kExact;     // Sums are in int32.
  static constexpr int kWeightPlanes = kWhich == Codec::kFloat ? kFloatPlanes : 1;
};

template <class A>
struct Fragment {
  using Half = A::Half;

  // A small float's bits, shifted into a half's fields, give its value divided by a power of two. For float16
  // the finished sum is multiplied by that power, kShortfall. A bfloat16 sum would underflow, so there each
  // value is corrected as it is decoded.
  static constexpr int kBias = A::kCodec == Codec::kFloat4   ? 1
                               : A::kCodec == Codec::kFloat8 ? 7
                                                             : Half::kBias;
  static constexpr float kShortfall = 1 << (Half::kIsBfloat ? 0 : Half::kBias - kBias);

  Words steps[A::kWeightPlanes][2];
  Vector<float, 2> scales[A::kGroups];  // Of the lane's two columns.

  // Puts the values of the codes at the start of shared memory, if they are looked up.
  static HOST_DEVICE void fill_table(const Packed& packed, const Thread& thread) {
    if constexpr (A::kCodec == Codec::kTable)
      at<uint16_t>(thread.shared, thread.index) = Half::pair(minifloat(packed.codes).decode(thread.index));
  }

  // Dense lines are `pitch` bytes apart.
  template <ElementType kScales>
  HOST_DEVICE void load(const Packed& packed, std::byte* record, int pitch, int lane, std::byte* table) {
    if constexpr (A::kCodec == Codec::kHalf) {
      UNROLL for (int step = 0; step < 2; ++step) steps[0][step] =
          load_matrices(record + lane % 16 * pitch + lane / 16 * 16 + step * 32);
    } else if constexpr (A::kCodec == Codec::kFloat) {
      UNROLL for (int pair = 0; pair < 8; ++pair) {
        const Place place{lane, pair, 0};
        auto floats = at<Vector<float, 2>>(record + place.column() * pitch + place.k() * 4);
        UNROLL for (auto& plane : steps) plane[pair / 4][pair % 4] = take_plane(floats[0], floats[1]);
      }
    } else {
      const auto words = at<Vector<uint32_t, kBits / 2>>(record, lane);
      uint32_t zero_points[A::kGroups];  // Of two columns, a byte each.
      UNROLL for (int group = 0; group < A::kGroups; ++group) {
        const int index = group * 8 + lane / 4;
        scales[group] = scales_at(kScales, record + kCodeBytes, index);
        zero_points[group] =
            kIsInteger && packed.has_zero_points
                ? at<uint16_t>(record + kCodeBytes +
                                   A::kGroups * kRecordColumns * (kScales == ElementType::kFloat32 ? 4 : 2),
                               index)
                : packed.bias * 0x101;
      }
      UNROLL for (int pair = 0; pair < 8; ++pair) {
        const uint32_t zero_point = zero_points[pair / 4 % A::kGroups] >> (pair % 2 * 8) & 0xFF;
        steps[0][pair / 4][pair % 4] =
            decode(words[pair * kBits / 16], pair % (16 / kBits), zero_point, table);
      }
    }
  }

 private:
  static constexpr int kBits = bits_of(A::kCodec);
  static constexpr int kCodeBytes = kRecordColumns * kRecordDepth * kBits / 8;
  static constexpr bool kIsInteger = A::kCodec == Codec::kInt4 || A::kCodec == Codec::kInt8;
  static constexpr uint32_t kSigns = twice(0x8000);

  static HOST_DEVICE Vector<float, 2> scales_at(ElementType type, std::byte* all, int index) {
    if (type == ElementType::kFloat32) return at<Vector<float, 2>>(all, index);
    const uint32_t pair = at<uint32_t>(all, index);
    if (type == ElementType::kFloat16) return {Float16::low(pair), Float16::high(pair)};
    return {Bfloat16::low(pair), Bfloat16::high(pair)};
  }

  static HOST_DEVICE uint32_t moved(uint32_t word, int from, int to) {
    return to >= from ? word << (to - from) : word >> (from - to);
  }

  static HOST_DEVICE uint32_t rebiased(uint32_t pair) {
    if (!Half::kIsBfloat) return pair;
    return Half::multiply_add(pair, twice(Half::power_of_two(Half::kBias - kBias)), kSigns);
  }

  // The pair of codes in a slot of both halves of a word.
  static HOST_DEVICE uint32_t decode(uint32_t word, int slot, uint32_t zero_point, std::byte* table) {
    const uint32_t codes = word >> (slot * kBits) & twice((1 << kBits) - 1);
    if constexpr (A::kCodec == Codec::kFloat4) {
      constexpr int kLowest = Half::kMantissaBits - 1;
      const int sign = float4_sign_bit(slot);
      const int magnitude = float4_magnitude_bit(slot, Half::kIsBfloat);
      return rebiased((moved(word, sign, 15) & kSigns) |
                      (moved(word, magnitude, kLowest) & twice(7 << kLowest)));
    } else if constexpr (A::kCodec == Codec::kFloat8) {
      constexpr int kLowest = Half::kMantissaBits - 3;
      return rebiased((moved(word, slot * 8 + 7, 15) & kSigns) |
                      (moved(word, slot * 8, kLowest) & twice(0x7F << kLowest)));
    } else if constexpr (A::kCodec == Codec::kTable) {
      return at<uint16_t>(table, codes & 0xFF) | uint32_t{at<uint16_t>(table, codes >> 16)} << 16;
    } else if constexpr (kBits <= Half::kMantissaBits) {
      // In the mantissa of this power of two, an integer counts in units.
      constexpr uint32_t kUnits = Half::power_of_two(Half::kMantissaBits);
      return Half::multiply_add(codes | twice(kUnits), twice(Half::power_of_two(0)),
                                twice(0x8000 | kUnits | zero_point));
    } else {
      constexpr uint32_t kUnits = 0x4B000000;  // The same for float32.
      const float zero = from_bits(kUnits | zero_point);
      return to_bits(from_bits(kUnits | (codes & 0xFF)) - zero) >> 16 |
             to_bits(from_bits(kUnits | codes >> 16) - zero);
    }
  }
};

}  // namespace tilefuse::cuda
