#pragma once

#include <cstddef>

#include "ir/tensor.h"
#include "ir/type.h"

namespace tilefuse::ir {

// Where a value's elements lie in a buffer, counted in elements: the symbolic form of a TensorView.
struct Layout {
  Size offset;
  std::vector<Size> strides;

  static Layout row_major(const Shape& shape);
  // Dense, with `order` listing the axes from the outermost to the innermost.
  static Layout in_order(const Shape& shape, const Axes& order);

  // Whether the elements follow each other in row-major order, from `offset` on.
  bool is_dense(const Shape& shape) const;
  TensorView bind(const Type& type, Bindings symbols, const std::byte* buffer) const;
};

}  // namespace tilefuse::ir
