// A convolution's tensors as pixels by channels.
#pragma once

#include <array>
#include <utility>

#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {

// The batch and three spatial axes, of which the leading ones may be 1 long.
inline constexpr size_t kPixelAxes = 4;
inline constexpr size_t kLineAxis = kPixelAxes - 1;
template <class T>
using ByAxis = std::array<T, kPixelAxes>;
using Box = ByAxis<Range>;

// [batch, channels, spatial...] as [pixel axes..., channels].
inline ir::TensorView by_pixel(const ir::TensorView& view) {
  ir::TensorView result = view;
  result.shape = {view.shape[0], 1, 1, 1, view.shape[1]};
  result.strides = {view.strides[0], 0, 0, 0, view.strides[1]};
  for (size_t back = 1; back + 2 <= view.rank(); ++back) {
    result.shape[kPixelAxes - back] = view.shape[view.rank() - back];
    result.strides[kPixelAxes - back] = view.strides[view.rank() - back];
  }
  return result;
}

// Pixels by channels that a program reads and writes.
struct Rectangle {
  ProgramInputs inputs;
  Matrix output;
  int64_t rows;
  int64_t columns;

  // Puts the pixels in the lanes.
  void transpose() {
    for (Matrix& input : inputs.matrices()) input = input.transposed();
    output = output.transposed();
    std::swap(rows, columns);
  }
  void run(const VectorProgram& program, float* scratch) const {
    program.run(inputs, rows, columns, output, scratch);
  }
};

}  // namespace tilefuse::cpu
