#include "backend/cpu/conv/patch.h"

#include <algorithm>

namespace tilefuse::cpu {

// A VectorProgram converts its inputs as it reads them, so declaring them as float32 saves the casts.
ir::Program patch_program(const ir::Conv& op) {
  using enum ElementType;
  using enum ir::Function;
  const ir::Encoding& encoding = op.a;
  if (!encoding.has_scale) return op.prologue;
  ir::Program program;
  std::vector<ir::Register> inputs;
  while (inputs.size() <= encoding.parameter_count())
    inputs.push_back(program.input(static_cast<int>(inputs.size()), kFloat32));

  auto [value, scale, zero_point, outer_scale] =
      encoding.parts<ir::Register>(inputs[0], std::span(inputs).subspan(1));
  if (encoding.has_zero_point) value = program.apply(kSub, std::array{value, zero_point}, kFloat32);
  if (encoding.has_outer_scale) scale = program.apply(kMul, std::array{scale, outer_scale}, kFloat32);
  value = program.apply(kMul, std::array{value, scale}, kFloat32);
  for (const ElementType type : {encoding.rounded, encoding.decoded}) {
    if (program.instructions()[value].type != type) value = program.apply(kCast, std::array{value}, type);
  }
  program.splice(op.prologue, std::array{value});
  return program;
}

Patch::Patch(const KernelContext& context, const ir::Conv& op, const ByAxis<WindowAxis>& axes)
    : op_(op), axes_(axes), program_(patch_program(op), context.simd), parameters_(op.a.parameter_count()) {}

void Patch::bind(std::span<const ir::TensorView> inputs, bool must_copy) {
  x_ = by_pixel(inputs[0]);
  for (size_t i = 0; i < parameters_.size(); ++i)
    parameters_[i] = by_pixel(op_.parameters(inputs)[i].broadcast_to(inputs[0].shape));
  const bool has_float_pixels = op_.prologue.empty() && !op_.a.has_scale &&
                                x_.type == ElementType::kFloat32 &&
                                (x_.strides.back() == 1 || x_.shape.back() == 1);
  is_in_place_ = has_float_pixels && !must_copy && std::ranges::none_of(axes_, &WindowAxis::reads_padding);
}

void Patch::lay_out(int64_t channels) {
  floats_ = channels;
  for (size_t axis = kPixelAxes; axis-- > 0;) {
    const WindowAxis& along = axes_[axis];
    slot_strides_[axis] = is_in_place_ ? x_.strides[axis] : floats_;
    // In place, only what the taps read takes room in the cache.
    floats_ *= is_in_place_ ? std::min(along.slots(), along.pieces().piece * std::ssize(along.taps()))
                            : along.slots();
  }
}

int64_t Patch::offset_of_tap(const ir::Extents& tap) const {
  int64_t offset = 0;
  for (size_t axis = 0; axis < kPixelAxes; ++axis)
    offset += axes_[axis].slot_of_tap(tap[axis]) * slot_strides_[axis];
  return offset;
}

std::span<const int64_t> Patch::locate_windows(const Box& places, std::span<int64_t> offsets) const {
  if (std::ranges::contains(places, 0, &Range::size)) return {};
  offsets[0] = 0;
  int64_t count = 1;
  for (size_t axis = kPixelAxes; axis-- > 0;) {
    const int64_t stride = axes_[axis].slots_per_place() * slot_strides_[axis];
    for (int64_t place = 1; place < places[axis].size; ++place) {
      for (int64_t row = 0; row < count; ++row) offsets[place * count + row] = offsets[row] + place * stride;
    }
    count *= places[axis].size;
  }
  return offsets.first(count);
}

const float* Patch::fill(const Box& places, Range channels, float* scratch) const {
  Matrix source = matrix_at(x_, ir::Extents()).at(0, channels.begin);
  if (!is_in_place_) {
    copy(places, 0, source, channels, scratch + offset_, scratch);
    return scratch + offset_;
  }
  for (size_t axis = 0; axis < kPixelAxes; ++axis)
    source = source.moved(axes_[axis].run(0, places[axis]).first * x_.strides[axis]);
  return source.floats();
}

// Fills the slots along `axis` and the axes after it. `source` is the input at position 0 of all those.
void Patch::copy(const Box& places, size_t axis, const Matrix& source, Range channels, float* patch,
                 float* scratch) const {
  const int64_t stride = slot_strides_[axis];
  for (size_t index = 0; index < axes_[axis].run_count(); ++index) {
    const auto [slots, first, step, inside] = axes_[axis].run(index, places[axis]);
    float* start = patch + slots.begin * stride;
    float* to = std::fill_n(start, inside.begin * stride, 0.0F);
    std::fill(to + inside.size * stride, start + slots.size * stride, 0.0F);
    if (inside.size == 0) continue;

    Matrix from = source.moved((first + inside.begin * step) * x_.strides[axis]);
    from.row_stride = step * x_.strides[axis];
    if (axis == kLineAxis) {
      Rectangle line{{from, parameters_, {.columns = channels}},
                     Matrix::of_floats(to, stride),
                     inside.size,
                     channels.size};
      if (channels.size < kPanel && from.row_stride == 1) line.transpose();
      line.run(program_, scratch);
    } else {
      for (int64_t slot = 0; slot < inside.size; ++slot)
        copy(places, axis + 1, from.at(slot, 0), channels, to + slot * stride, scratch);
    }
  }
}

}  // namespace tilefuse::cpu
