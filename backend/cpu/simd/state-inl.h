// The recurrence of linear attention.
#if defined(TILEFUSE_SIMD_STATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_STATE_INL_H
#undef TILEFUSE_SIMD_STATE_INL_H
#else
#define TILEFUSE_SIMD_STATE_INL_H
#endif

#include "backend/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

inline constexpr int64_t kStripVectors = StateUpdate::kWidth / kLanes;
using StripRow = Registers<Vector, kStripVectors>;

// The sum of factors[i] * decays[i] * state[i]. Even and odd rows have sums of their own, to hide the
// latency.
HWY_INLINE StripRow combine_rows(const StateUpdate& update, const float* factors, const float* decays) {
  StripRow even;
  StripRow odd;
  even.fill(splat(0));
  odd.fill(splat(0));
  const auto add_row = [&](int64_t i, StripRow& sums) HWY_ATTR {
    const Vector factor = splat(decays ? factors[i] * decays[i] : factors[i]);
    for (int64_t j = 0; j < kStripVectors; ++j)
      sums[j] = hn::MulAdd(read(update.state + i * StateUpdate::kWidth + j * kLanes), factor, sums[j]);
  };
  for (int64_t i = 0; i < update.depth; i += 2) {
    add_row(i, even);
    if (i + 1 < update.depth) add_row(i + 1, odd);
  }
  for (int64_t j = 0; j < kStripVectors; ++j) even[j] = hn::Add(even[j], odd[j]);
  return even;
}

inline void update_state(const StateUpdate& given) {
  const StateUpdate update = given;  // Stores to the state could not change this one.
  StripRow written;
  for (int64_t j = 0; j < kStripVectors; ++j) written[j] = read(update.value + j * kLanes);
  if (update.rate) {
    // Decaying the key in place of the state saves a pass over the state.
    const StripRow recalled = combine_rows(update, update.key, update.decays);
    for (int64_t j = 0; j < kStripVectors; ++j)
      written[j] = hn::Mul(hn::Sub(written[j], recalled[j]), splat(*update.rate));
  }

  // The first query reads each row as it is written.
  StripRow sums;
  sums.fill(splat(0));
  for (int64_t i = 0; i < update.depth; ++i) {
    const Vector decay = splat(update.decays[i]);
    const Vector key = splat(update.key[i]);
    const Vector query = splat(update.members > 0 ? update.queries[i] : 0);
    for (int64_t j = 0; j < kStripVectors; ++j) {
      float* place = update.state + i * StateUpdate::kWidth + j * kLanes;
      const Vector next = hn::MulAdd(written[j], key, hn::Mul(read(place), decay));
      write(next, place);
      sums[j] = hn::MulAdd(next, query, sums[j]);
    }
  }
  for (int64_t member = 0; member < update.members; ++member) {
    if (member > 0) sums = combine_rows(update, update.queries + member * padded(update.depth), nullptr);
    for (int64_t j = 0; j < kStripVectors; ++j)
      write(sums[j], update.outputs + member * StateUpdate::kWidth + j * kLanes);
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
