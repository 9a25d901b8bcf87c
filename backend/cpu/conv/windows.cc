#include "backend/cpu/conv/windows.h"

#include <algorithm>

#include "ir/ops/spatial.h"

namespace tilefuse::cpu {

WindowAxis::WindowAxis(const ir::Conv& op, size_t axis)
    : stride_(op.strides[axis]),
      dilation_(op.dilations[axis]),
      is_transposed_(op.transposed),
      taps_(op.window[axis]) {}

void WindowAxis::bind(int64_t input_length, int64_t output_length, int64_t pad, bool repeats) {
  input_length_ = input_length;
  step_ = repeats ? 0 : is_transposed_ ? 1 : stride_;
  period_ = is_transposed_ && !repeats ? stride_ : 1;
  places_ = ceil_div(output_length, period_);
  skips_padding_ = false;
  zones_.clear();
  for (int64_t residue = 0; residue < std::min(period_, output_length); ++residue)
    zones_.push_back({{0, ceil_div(output_length - residue, period_)}, residue});

  int64_t offset = -pad;
  for (Tap& tap : taps_) {
    const int64_t residue = (offset % stride_ + stride_) % stride_;
    tap = is_transposed_ ? Tap{residue, (residue - offset) / stride_} : Tap{0, offset};
    offset += dilation_;
  }
  lowest_ = std::min(taps_.front().shift, taps_.back().shift);
  highest_ = std::max(taps_.front().shift, taps_.back().shift);
}

Range WindowAxis::inside(const Tap& tap) const {
  if (step_ == 0) return {0, tap.shift >= 0 && tap.shift < input_length_ ? places_ : 0};
  const ir::Interval places = ir::steps_within(input_length_, tap.shift, step_, places_);
  return {places.begin, places.size()};
}

bool WindowAxis::sums(const Zone& zone, size_t tap) const {
  return taps_[tap].residue == zone.residue &&
         (!skips_padding_ || overlap(zone.places, inside(taps_[tap])).size > 0);
}

std::pair<double, int64_t> WindowAxis::gain_from_skipping() {
  int64_t useful = 0;
  borders_ = {0, places_};
  for (const Tap& tap : taps_) {
    const auto [begin, size] = inside(tap);
    useful += size;
    if (size > 0) borders_.insert(borders_.end(), {begin, begin + size});
  }
  std::ranges::sort(borders_);
  borders_.erase(std::ranges::unique(borders_).begin(), borders_.end());
  return {static_cast<double>(useful) / static_cast<double>(places_ * std::ssize(taps_)),
          std::ssize(borders_) - 1};
}

void WindowAxis::skip_padding() {
  skips_padding_ = true;
  zones_.clear();
  for (size_t i = 1; i < borders_.size(); ++i)
    zones_.push_back({{borders_[i - 1], borders_[i] - borders_[i - 1]}, 0});
}

void WindowAxis::cut(int64_t most_places, int64_t unit, bool in_place) {
  pieces_.clear();
  longest_piece_ = 1;
  for (const auto& [places, residue] : zones_) {
    if (residue > 0) break;  // The first has all the places.
    const Partition parts = Partition::even(places.size, most_places, places.size > most_places ? unit : 1);
    for (int64_t index = 0; index < parts.count(); ++index)
      pieces_.push_back({places.begin + parts[index].begin, parts[index].size});
    longest_piece_ = std::max(longest_piece_, parts.piece);
  }
  is_by_tap_ = !in_place && std::ssize(taps_) * inputs_per_tap(longest_piece_) < span(longest_piece_);
}

int64_t WindowAxis::slot_of_tap(size_t tap) const {
  return is_by_tap_ ? static_cast<int64_t>(tap) * inputs_per_tap(longest_piece_) : taps_[tap].shift - lowest_;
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
