#include "backend/cpu/conv/patch.h"

#include <algorithm>
#include <bit>

namespace tilefuse::cpu {

Patch::Patch(const InstructionSet& simd, const ConvForm& form, const ByAxis<WindowAxis>& axes,
             const InputDecoder& decoder)
    : simd_(simd),
      form_(form),
      axes_(axes),
      decoder_(decoder),
      tap_depth_(form.has_codes ? ceil_div(form.tap_depth, 4) * simd.codes.code_bytes : form.tap_depth) {}

bool Patch::is_in_place() const {
  return !decoder_.is_needed && std::ranges::none_of(axes_, &WindowAxis::reads_padding);
}

void Patch::lay_out(const Pixel& input_strides) {
  is_in_place_ = is_in_place();
  words_ = tap_depth_;
  row_step_ = 0;
  for (size_t axis = kPixelAxes; axis-- > 0;) {
    const WindowAxis& along = axes_[axis];
    slot_strides_[axis] = is_in_place_ ? input_strides[axis] : words_;
    if (row_step_ == 0 && along.longest_piece() > 1)
      row_step_ = along.slots_per_place() * slot_strides_[axis];
    // In place, only what the taps read takes room in the cache.
    words_ *= is_in_place_ ? std::min(along.slots(), along.longest_piece() * std::ssize(along.taps()))
                           : along.slots();
  }
}

void Patch::plan(ScratchLayout& scratch) {
  const int64_t overrun = form_.has_codes ? CodeLoops::kOverrunRows * row_step_ + kPanel : 0;
  offset_ = scratch.take(is_in_place_ ? 0 : words_ + overrun);
}

int64_t Patch::offset_of_tap(const ir::Extents& tap) const {
  int64_t offset = 0;
  for (size_t axis = 0; axis < kPixelAxes; ++axis)
    offset += axes_[axis].slot_of_tap(tap[axis]) * slot_strides_[axis];
  return offset;
}

std::span<const int64_t> Patch::locate_windows(const Box& places, int64_t* offsets) const {
  offsets[0] = 0;
  int64_t count = 1;
  for (size_t axis = kPixelAxes; axis-- > 0;) {
    const int64_t stride = axes_[axis].slots_per_place() * slot_strides_[axis];
    const int64_t all = count * places[axis].size;
    if (count == 1) {
      for (int64_t row = 1; row < all; ++row) offsets[row] = row * stride;
    } else {
      for (int64_t row = count; row < all; ++row) offsets[row] = offsets[row - count] + stride;
    }
    count = all;
  }
  return {offsets, offsets + count};
}

uint8_t Patch::zero(const Image& input) const {
  if (!form_.has_codes) return 0;
  const uint8_t flip = input.memory.type == ElementType::kInt8 ? 0x80 : 0;
  return form_.op.a.has_zero_point ? std::to_integer<uint8_t>(*decoder_.parameters[1].memory.data) ^ flip
                                   : flip;
}

const float* Patch::fill(const Box& places, const Image& input, Range channels, float* scratch) const {
  if (is_in_place_) {
    Pixel corner;
    for (size_t axis = 0; axis < kPixelAxes; ++axis) corner[axis] = axes_[axis].run(0, places[axis]).first;
    return input.at(corner, channels.begin).floats();
  }
  const uint8_t code = zero(input);
  const uint32_t word =
      (code ^ simd_.codes.code_shift) * (simd_.codes.code_bytes == 1 ? 0x01010101U : 0x00010001U);
  copy({places, input, channels, code, std::bit_cast<float>(word), scratch}, 0, {}, scratch + offset_);
  return scratch + offset_;
}

// Fills the slots along `axis` and the axes after it. `pixel` has the positions along those before.
void Patch::copy(const Source& source, size_t axis, Pixel pixel, float* patch) const {
  const int64_t stride = slot_strides_[axis];
  for (size_t index = 0; index < axes_[axis].run_count(); ++index) {
    const auto [slots, first, step, inside] = axes_[axis].run(index, source.places[axis]);
    float* start = patch + slots.begin * stride;
    float* to = std::fill_n(start, inside.begin * stride, source.padding);
    std::fill(to + inside.size * stride, start + slots.size * stride, source.padding);
    if (inside.size == 0) continue;

    pixel[axis] = first + inside.begin * step;
    if (axis == kLineAxis) {
      Matrix from = source.input.at(pixel, source.channels.begin);
      from.row_stride *= step;
      copy_line(source, from, inside.size, to);
      continue;
    }
    for (int64_t slot = 0; slot < inside.size; ++slot, pixel[axis] += step)
      copy(source, axis + 1, pixel, to + slot * stride);
  }
}

void Patch::copy_line(const Source& source, const Matrix& from, int64_t count, float* to) const {
  const int64_t channels = source.channels.size;
  if (form_.has_codes) return simd_.codes.encode_pixels(from, count, channels, source.zero, to);
  const bool is_plain =
      from.type == ElementType::kFloat32 && form_.op.prologue.empty() && !form_.op.a.has_scale;
  if (is_plain && from.row_stride == 1 && channels >= 2 && channels <= 4)
    return simd_.interleave({from.floats(), 0, from.column_stride, channels, to, 0, 1, count});
  if (is_plain && from.column_stride == 1 && from.row_stride == channels) {
    std::copy_n(from.floats(), count * channels, to);
    return;
  }
  ProgramInputs inputs;
  inputs.add(from);
  for (const Image& parameter : decoder_.parameters) inputs.add(parameter.at({}, source.channels.begin));
  const Matrix output = Matrix::of_floats(to, tap_depth_);
  if (channels >= kPanel || from.row_stride != 1)
    return decoder_.program.run(inputs, count, channels, output, source.scratch);
  for (Matrix& input : inputs.matrices())
    input = input.transposed();  // The pixels are dense, and so go in the lanes.
  decoder_.program.run(inputs, channels, count, output.transposed(), source.scratch);
}

}  // namespace tilefuse::cpu
