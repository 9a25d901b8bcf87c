#include "backend/cpu/conv/windows.h"

#include <algorithm>

namespace tilefuse::cpu {

WindowAxis::WindowAxis(const ir::Conv& op, size_t axis)
    : stride_(op.strides[axis]),
      dilation_(op.dilations[axis]),
      is_transposed_(op.transposed),
      taps_(op.window[axis]) {}

void WindowAxis::bind(int64_t input_length, int64_t output_length, int64_t pad, bool repeats) {
  input_length_ = input_length;
  output_length_ = output_length;
  step_ = repeats ? 0 : is_transposed_ ? 1 : stride_;
  period_ = is_transposed_ && !repeats ? stride_ : 1;
  pieces_.extent = ceil_div(output_length, period_);

  int64_t offset = -pad;
  for (Tap& tap : taps_) {
    const int64_t residue = (offset % stride_ + stride_) % stride_;
    tap = is_transposed_ ? Tap{residue, (residue - offset) / stride_} : Tap{0, offset};
    offset += dilation_;
  }
  lowest_ = std::min(taps_.front().shift, taps_.back().shift);
  highest_ = std::max(taps_.front().shift, taps_.back().shift);
}

void WindowAxis::cut(int64_t most_places, int64_t unit, bool in_place) {
  pieces_ = Partition::even(pieces_.extent, most_places, pieces_.extent > most_places ? unit : 1);
  is_by_tap_ = !in_place && std::ssize(taps_) * inputs_per_tap(pieces_.piece) < span(pieces_.piece);
}

Range WindowAxis::with_residue(Range places, int64_t residue) const {
  return {places.begin, std::min(places.size, ceil_div(output_length_ - residue, period_) - places.begin)};
}

int64_t WindowAxis::slot_of_tap(size_t tap) const {
  return is_by_tap_ ? static_cast<int64_t>(tap) * inputs_per_tap(pieces_.piece) : taps_[tap].shift - lowest_;
}

WindowAxis::Run WindowAxis::run(size_t index, Range places) const {
  const Range slots =
      is_by_tap_ ? Range{slot_of_tap(index), inputs_per_tap(places.size)} : Range{0, span(places.size)};
  const int64_t first = places.begin * step_ + (is_by_tap_ ? taps_[index].shift : lowest_);
  const int64_t step = is_by_tap_ ? std::max<int64_t>(step_, 1) : 1;
  const auto slots_before = [&](int64_t input) {
    return std::clamp<int64_t>(ceil_div(input - first, step), 0, slots.size);
  };
  return {slots, first, step, {slots_before(0), slots_before(input_length_) - slots_before(0)}};
}

}  // namespace tilefuse::cpu
