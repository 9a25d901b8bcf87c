#include "backend/cpu/image/image.h"

#include <algorithm>

namespace tilefuse::cpu {

Pixel extents_of(const ir::TensorView& view) {
  Pixel extents{view.shape[0], 1, 1, 1};
  for (size_t axis = 2; axis < view.rank(); ++axis) extents[pixel_axis(axis, view.rank())] = view.shape[axis];
  return extents;
}

Image Image::of(const ir::TensorView& view) {
  Pixel strides{view.strides[0]};
  for (size_t axis = 2; axis < view.rank(); ++axis)
    strides[pixel_axis(axis, view.rank())] = view.strides[axis];
  // A stride that is never taken may as well be the convenient one.
  const int64_t channel_stride = view.shape[1] == 1 ? 1 : view.strides[1];
  return {
      {view.data, view.type, bits_of(view.type), strides[kLineAxis], channel_stride, view.bit}, strides, 0};
}

Image Image::dense(ElementType type, const Pixel& extents, int64_t channels) {
  Pixel strides;
  int64_t stride = type == ElementType::kFloat32 && channels > kPanel ? padded(channels) : channels;
  for (size_t axis = kPixelAxes; axis-- > 0; stride *= extents[axis]) strides[axis] = stride;
  return {{nullptr, type, bits_of(type), strides[kLineAxis], 1}, strides, 0};
}

Image Image::holding(const Region& region, float* data) const {
  Image image{memory, strides, -offset_of(corner_of(region.pixels), region.channels.begin)};
  image.memory.data = reinterpret_cast<std::byte*>(data);
  return image;
}

RegionGrid RegionGrid::of(const Pixel& extents, int64_t channels, int64_t most_pixels,
                          int64_t most_channels) {
  RegionGrid grid{.channels = Partition::even(channels, most_channels, kPanel)};
  for (size_t axis = kPixelAxes; axis-- > 0;) {
    const Partition& along = grid.pixels[axis] = Partition::even(extents[axis], most_pixels);
    most_pixels = along.count() == 1 ? most_pixels / along.piece : 1;
  }
  return grid;
}

RegionGrid RegionGrid::over(const Region& region) const {
  RegionGrid grid{corner_of(region.pixels), region.channels.begin};
  for (size_t axis = 0; axis < kPixelAxes; ++axis)
    grid.pixels[axis] = Partition::even(region.pixels[axis].size, pixels[axis].piece);
  grid.channels = Partition::even(region.channels.size, channels.piece, kPanel);
  return grid;
}

int64_t RegionGrid::count() const {
  return std::ranges::fold_left(pixels, channels.count(),
                                [](int64_t count, const Partition& along) { return count * along.count(); });
}

Region RegionGrid::operator[](int64_t index) const {
  const auto take = [&](const Partition& along, int64_t first) {
    const int64_t count = along.count();
    const Range piece = along[index % count];
    index /= count;
    return Range{first + piece.begin, piece.size};
  };
  Region region{.channels = take(channels, first_channel)};
  for (size_t axis = kPixelAxes; axis-- > 0;) region.pixels[axis] = take(pixels[axis], corner[axis]);
  return region;
}

PixelRuns::PixelRuns(const Box& places, const Image& output, std::span<const Image> inputs,
                     const Pixel& period, const Pixel& residue)
    : places_(places), output_(output), inputs_(inputs), period_(period), residue_(residue) {
  for (size_t axis = kPixelAxes; axis-- > 0;) {
    if (length_ == 1) axis_ = axis;
    const auto continues = [&](const Image& image) {
      return image.strides[axis] * period[axis] == length_ * image.strides[axis_] * period[axis_];
    };
    if (places[axis].size > 1 && !(continues(output) && std::ranges::all_of(inputs, continues))) break;
    length_ *= places[axis].size;
  }
}

PixelRuns::Run PixelRuns::first_run(Range rows) const {
  Run run{.rows = {rows.begin, std::min(rows.size, length_ - rows.begin % length_)}};
  int64_t row = rows.begin;
  for (size_t axis = kPixelAxes; axis-- > 0;) {
    const auto [begin, size] = places_[axis];
    const int64_t outer = row < size ? 0 : row / size;
    run.first[axis] = (begin + std::exchange(row, outer) - outer * size) * period_[axis] + residue_[axis];
  }
  return run;
}

Matrix PixelRuns::rows_of(const Image& image, const Run& run, int64_t channel) const {
  Matrix rows = image.at(run.first, channel);
  rows.row_stride = image.strides[axis_] * period_[axis_];
  return rows;
}

void PixelRuns::add_inputs(const Run& run, int64_t channel, ProgramInputs& to) const {
  for (const Image& input : inputs_) to.add(rows_of(input, run, channel));
}

void PixelRuns::apply(const VectorProgram& program, Range rows, Range channels, const Matrix* sums,
                      float* scratch) const {
  for (int64_t done = 0; done < rows.size;) {
    const Run run = first_run({rows.begin + done, rows.size - done});
    ProgramInputs inputs;
    if (sums) inputs.add(sums->at(done, 0));
    add_inputs(run, channels.begin, inputs);
    const Matrix to = output(run, channels.begin);
    if (to.row_stride == 1 && run.rows.size > 1) {  // The pixels are dense, and so go in the lanes.
      for (Matrix& input : inputs.matrices()) input = input.transposed();
      program.run(inputs, channels.size, run.rows.size, to.transposed(), scratch);
    } else {
      program.run(inputs, run.rows.size, channels.size, to, scratch);
    }
    done += run.rows.size;
  }
}

}  // namespace tilefuse::cpu
