// The tensors of a convolutional network, as pixels by channels.
#pragma once

#include <array>
#include <span>

#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {

// The batch and three spatial axes, of which the leading ones may be 1 long.
inline constexpr size_t kPixelAxes = 4;
inline constexpr size_t kLineAxis = kPixelAxes - 1;
template <class T>
using ByAxis = std::array<T, kPixelAxes>;
using Pixel = ByAxis<int64_t>;
using Box = ByAxis<Range>;

// The pixel axis that stands for an axis of a [batch, channels, spatial...] tensor.
constexpr size_t pixel_axis(size_t axis, size_t rank) { return axis == 0 ? 0 : kPixelAxes + axis - rank; }
constexpr bool is_image_rank(size_t rank) { return rank >= 3 && rank <= kPixelAxes + 1; }

inline int64_t count_of(const Pixel& extents) { return extents[0] * extents[1] * extents[2] * extents[3]; }
inline Pixel corner_of(const Box& box) { return {box[0].begin, box[1].begin, box[2].begin, box[3].begin}; }
inline Pixel extents_of(const Box& box) { return {box[0].size, box[1].size, box[2].size, box[3].size}; }
Pixel extents_of(const ir::TensorView& view);

struct Region {
  Box pixels;
  Range channels;
};

// Where some or all of a tensor's elements lie. Positions are always those of the whole tensor.
struct Image {
  Matrix memory;  // Its columns are the channels.
  Pixel strides;
  int64_t origin;  // Where pixel 0 would lie, in elements.

  static Image of(const ir::TensorView& view);
  // With the channels last, and no memory yet. Floats start each pixel on a cache line.
  static Image dense(ElementType type, const Pixel& extents, int64_t channels);
  // The same strides, for a region that starts at `data`.
  Image holding(const Region& region, float* data) const;

  // Rows along a line.
  Matrix at(const Pixel& pixel, int64_t channel) const {
    return memory.moved(origin + offset_of(pixel, channel));
  }

 private:
  int64_t offset_of(const Pixel& pixel, int64_t channel) const {
    int64_t offset = channel * memory.column_stride;
    for (size_t axis = 0; axis < kPixelAxes; ++axis) offset += pixel[axis] * strides[axis];
    return offset;
  }
};

// A region cut into equal ones, with the channels innermost.
struct RegionGrid {
  Pixel corner{};
  int64_t first_channel = 0;
  ByAxis<Partition> pixels;
  Partition channels;

  // Boxes of whole lines, where so many pixels allow.
  static RegionGrid of(const Pixel& extents, int64_t channels, int64_t most_pixels, int64_t most_channels);
  // Another region, in pieces no larger than these.
  RegionGrid over(const Region& region) const;

  Pixel piece() const { return {pixels[0].piece, pixels[1].piece, pixels[2].piece, pixels[3].piece}; }
  int64_t count() const;
  Region operator[](int64_t index) const;
};

// The pixels of a box in row-major order, cut into runs along which each of some images has a constant
// stride.
class PixelRuns {
 public:
  struct Run {
    Pixel first;
    Range rows;
  };

  // For the pixels `place * period + residue`. The images must outlive it.
  PixelRuns(const Box& places, const Image& output, std::span<const Image> inputs,
            const Pixel& period = {1, 1, 1, 1}, const Pixel& residue = {});

  int64_t count() const { return count_of(extents_of(places_)); }
  // As many of the rows as there are in the first one's run.
  Run first_run(Range rows) const;
  Matrix output(const Run& run, int64_t channel) const { return rows_of(output_, run, channel); }
  void add_inputs(const Run& run, int64_t channel, ProgramInputs& to) const;

  // Runs a program on some rows. If there are `sums`, whose first row is the first of those, they are its
  // input 0.
  void apply(const VectorProgram& program, Range rows, Range channels, const Matrix* sums,
             float* scratch) const;

 private:
  Matrix rows_of(const Image& image, const Run& run, int64_t channel) const;

  Box places_;
  const Image& output_;
  std::span<const Image> inputs_;
  Pixel period_;
  Pixel residue_;
  size_t axis_ = kLineAxis;  // A step along this axis leads from one row to the next,
  int64_t length_ = 1;       // within runs of so many.
};

// Runs a program on a region of images.
inline void apply(const VectorProgram& program, const Region& region, std::span<const Image> inputs,
                  const Image& output, float* scratch) {
  const PixelRuns runs(region.pixels, output, inputs);
  runs.apply(program, {0, runs.count()}, region.channels, nullptr, scratch);
}

}  // namespace tilefuse::cpu
