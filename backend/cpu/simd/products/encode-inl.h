// Turns rows of float32 into the groups of int8 that integer_loops.cc multiplies.
#if defined(TILEFUSE_SIMD_ENCODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_ENCODE_INL_H
#undef TILEFUSE_SIMD_ENCODE_INL_H
#else
#define TILEFUSE_SIMD_ENCODE_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/products/integer_loops.h"
#include "backend/cpu/simd/products/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

// Without a dot product, codes of more than 4 bits are multiplied in 16.
inline bool is_wide(ElementType weights) { return !kHasDot && !QuadFormat::of(weights).fits_nibbles(); }

inline int64_t group_bytes(int64_t group, ElementType weights) {
  return static_cast<int64_t>(sizeof(GroupHeader)) + group * (is_wide(weights) ? 2 : 1);
}

// Of each two lanes kDistance apart, the first gets their sum and the second their difference.
template <int kDistance>
HWY_INLINE Vector butterfly(Vector own, Vector partner) {
  const auto is_second =
      hn::RebindMask(kFloats, hn::TestBit(hn::Iota(kWords, 0), hn::Set(kWords, kDistance)));
  return hn::MulAdd(own, hn::IfThenElse(is_second, splat(-1), splat(1)), partner);
}

HWY_INLINE Vector rotate_lanes(Vector x) {
  x = butterfly<1>(x, hn::Reverse2(kFloats, x));
  x = butterfly<2>(x, hn::Per4LaneBlockShuffle<1, 0, 3, 2>(x));
  if constexpr (kLanes > 4) x = butterfly<4>(x, hn::SwapAdjacentBlocks(x));
  if constexpr (kLanes > 8) x = butterfly<8>(x, hn::ConcatLowerUpper(kFloats, x, x));
  return x;
}

// Encodes a batch of groups, as many as a vector of type D has lanes. Each per-group value, such as the
// scale, is then one lane of a vector.
template <bool kIsWide, class D>
class BatchEncoder {
 public:
  static constexpr int64_t kCount = hn::MaxLanes(D());

  HWY_INLINE explicit BatchEncoder(const RowEncoding& encoding)
      : encoding_(encoding),
        stride_(group_bytes(encoding.group, encoding.weights)),
        unit_(QuadFormat::of(encoding.weights).unit),
        offset_(QuadFormat::of(encoding.weights).offset + encoding.weight_zero -
                (QuadFormat::of(encoding.weights).fits_nibbles() ? 0 : kByteShift)) {}

  // Each group has `length` values. Moves `values` and `to` past them.
  HWY_INLINE void encode(const float*& values, int64_t groups, int64_t length, std::byte*& to) const {
    for (; groups > 0; groups -= kCount) {
      const int64_t count = std::min(groups, kCount);
      encode_batch(values, count, length, to);
      values += count * length;
      to += count * stride_;
    }
  }

 private:
  static constexpr D kReals{};
  static constexpr hn::RebindToSigned<D> kIntegers{};
  using Reals = hn::Vec<D>;
  using Integers = hn::Vec<hn::RebindToSigned<D>>;
  using Batch = Registers<Integers, kCount>;

  static HWY_INLINE Integers larger(Integers x, Integers y) { return hn::Max(x, y); }
  static HWY_INLINE Integers sum(Integers x, Integers y) { return hn::Add(x, y); }

  // Lane i of the result combines all the lanes of vector i.
  template <auto kCombine, int64_t kVectors = kCount>
  static HWY_INLINE Integers fold_each(const Batch& batch, int64_t first = 0) {
    if constexpr (kVectors == 1) {
      return batch[first];
    } else {
      const Integers low = fold_each<kCombine, kVectors / 2>(batch, first);
      const Integers high = fold_each<kCombine, kVectors / 2>(batch, first + kVectors / 2);
      return kCombine(hn::ConcatEven(kIntegers, high, low), hn::ConcatOdd(kIntegers, high, low));
    }
  }

  // Gives NaN for a group that holds NaN or an infinity. As integers, their bits exceed any finite value's.
  static HWY_INLINE Reals largest_magnitudes(const float* values, int64_t groups, int64_t length) {
    Batch batch;
    batch.fill(hn::Zero(kIntegers));
    for (int64_t i = 0; i < groups; ++i, values += length) {
      Integers bits = hn::Zero(kIntegers);
      for (int64_t k = 0; k < length; k += kCount)
        bits = hn::Max(bits, hn::BitCast(kIntegers, hn::Abs(load(values + k, length - k, 0))));
      batch[i] = bits;
    }
    const Reals largest = hn::BitCast(kReals, fold_each<larger>(batch));
    return hn::IfThenElse(hn::IsFinite(largest), largest, hn::Set(kReals, NAN));
  }

  // The codes are x * lift * factor - shift, rounded. Gives their sums, lane by lane.
  HWY_INLINE Integers write_codes(const float* values, int64_t length, float lift, float factor,
                                  std::byte* to) const {
    Integers sums = hn::Zero(kIntegers);
    for (int64_t k = 0; k < length || k % kStep != 0; k += kCount) {
      const Reals x = hn::Mul(load(values + k, length - k, encoding_.shift), hn::Set(kReals, lift));
      const Integers codes =
          hn::NearestInt(hn::MulSub(x, hn::Set(kReals, factor), hn::Set(kReals, encoding_.shift)));
      sums = hn::Add(sums, codes);
      store(codes, to, k);
    }
    return sums;
  }

  // Each group's GroupHeader::start, which cancels the weights' offset. Where nibble products are summed in
  // two 16-bit halves of a lane, each half gets its own start.
  HWY_INLINE Integers starts_of(Batch& sums, Integers totals) const {
    const Integers factor = hn::Set(kIntegers, -offset_);
    if constexpr (kHasDot || kIsWide) return hn::Mul(totals, factor);
    const auto in_second_pair = hn::TestBit(hn::Iota(kIntegers, 0), hn::Set(kIntegers, 2));
    for (Integers& lanes : sums) lanes = hn::IfThenElseZero(in_second_pair, lanes);
    const Integers second = fold_each<sum>(sums);
    return hn::Or(hn::And(hn::Mul(hn::Sub(totals, second), factor), hn::Set(kIntegers, 0xFFFF)),
                  hn::ShiftLeft<16>(hn::Mul(second, factor)));
  }

  HWY_INLINE void encode_batch(const float* values, int64_t groups, int64_t length, std::byte* to) const {
    Reals lift = hn::Set(kReals, 1);
    Reals factor = hn::Set(kReals, encoding_.factor);
    Reals scale = hn::Set(kReals, 1 / encoding_.factor);
    if (encoding_.rounds) {
      const Reals largest = largest_magnitudes(values, groups, length);
      // A tiny number's reciprocal would overflow.
      lift = hn::IfThenElse(hn::Lt(largest, hn::Set(kReals, 0x1p-64F)), hn::Set(kReals, 0x1p64F), lift);
      factor = hn::IfThenElseZero(hn::Gt(largest, hn::Zero(kReals)),
                                  hn::Div(hn::Set(kReals, 127), hn::Mul(largest, lift)));
      scale = hn::Div(largest, hn::Set(kReals, 127));
    }
    const auto lifts = lanes_of(lift, kReals);
    const auto factors = lanes_of(factor, kReals);
    Batch batch;
    batch.fill(hn::Zero(kIntegers));
    for (int64_t i = 0; i < groups; ++i)
      batch[i] = write_codes(values + i * length, length, lifts[i], factors[i],
                             to + i * stride_ + sizeof(GroupHeader));

    const Integers totals = fold_each<sum>(batch);
    const auto starts = lanes_of(starts_of(batch, totals), kIntegers);
    const auto sums = lanes_of(totals, kIntegers);
    const auto scales = lanes_of(hn::Mul(scale, hn::Set(kReals, unit_)), kReals);
    for (int64_t i = 0; i < groups; ++i)
      *reinterpret_cast<GroupHeader*>(to + i * stride_) = {starts[i], sums[i], 0, scales[i]};
  }

  template <class Tag>
  static HWY_INLINE std::array<hn::TFromD<Tag>, kCount> lanes_of(hn::Vec<Tag> vector, Tag tag) {
    std::array<hn::TFromD<Tag>, kCount> lanes;
    hn::StoreU(vector, tag, lanes.data());
    return lanes;
  }
  static HWY_INLINE Reals load(const float* values, int64_t left, float padding) {
    return left >= kCount ? hn::LoadU(kReals, values)
                          : hn::LoadNOr(hn::Set(kReals, padding), kReals, values, std::max<int64_t>(left, 0));
  }
  static HWY_INLINE void store(Integers codes, std::byte* to, int64_t k) {
    using Code = std::conditional_t<kIsWide, uint16_t, uint8_t>;
    if constexpr (kIsWide) codes = hn::Per4LaneBlockShuffle<3, 1, 2, 0>(codes);
    const hn::Rebind<Code, D> tag;
    hn::StoreU(hn::TruncateTo(tag, hn::BitCast(hn::RebindToUnsigned<D>(), codes)), tag,
               reinterpret_cast<Code*>(to) + k);
  }

  RowEncoding encoding_;
  int64_t stride_;
  float unit_;
  int32_t offset_;
};

template <bool kIsWide, class D>
void encode_groups(const float* row, int64_t depth, const RowEncoding& encoding, std::byte* to) {
  const BatchEncoder<kIsWide, D> encoder(encoding);
  const int64_t group = encoding.group;
  if (group == kUsualGroup) {
    encoder.encode(row, depth / kUsualGroup, kUsualGroup, to);
  } else {
    encoder.encode(row, depth / group, group, to);
  }
  if (depth % group != 0) encoder.encode(row, 1, depth % group, to);
}

// A vector must not reach from one group into the next.
template <bool kIsWide>
void encode_as(const float* row, int64_t depth, const RowEncoding& encoding, std::byte* to) {
  (encoding.group % kLanes == 0
       ? encode_groups<kIsWide, Floats>
       : encode_groups<kIsWide, hn::CappedTag<float, kStep>>)(row, depth, encoding, to);
}

inline void rotate_row(const float* from, int64_t depth, float* to) {
  constexpr int64_t kBlock = 32;
  constexpr int64_t kVectors = kBlock / kLanes;
  for (; depth >= kBlock; depth -= kBlock, from += kBlock, to += kBlock) {
    Registers<Vector, kVectors> block;
    for (int64_t v = 0; v < kVectors; ++v)
      block[v] = rotate_lanes(hn::Mul(read(from + v * kLanes), splat(1.0F / kBlock)));
#pragma GCC unroll 4
    for (int64_t distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 8
      for (int64_t v = 0; v < kVectors; ++v) {
        if ((v & distance) != 0) continue;
        const auto difference = hn::Sub(block[v], block[v + distance]);
        block[v] = hn::Add(block[v], block[v + distance]);
        block[v + distance] = difference;
      }
    }
    for (int64_t v = 0; v < kVectors; ++v) write(block[v], to + v * kLanes);
  }
  std::memmove(to, from, depth * sizeof(float));
}

inline void encode_row(const float* row, int64_t depth, const RowEncoding& encoding, std::byte* to) {
  if (is_wide(encoding.weights)) return encode_as<!kHasDot>(row, depth, encoding, to);
  encode_as<false>(row, depth, encoding, to);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
