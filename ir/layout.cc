#include "ir/layout.h"

#include <ranges>

namespace tilefuse::ir {

Layout Layout::row_major(const Shape& shape) { return in_order(shape, all_axes(shape.size())); }

Layout Layout::in_order(const Shape& shape, const Axes& order) {
  Layout layout{0, std::vector<Size>(shape.size())};
  Size stride = 1;
  for (const int64_t axis : std::views::reverse(order)) {
    layout.strides[axis] = stride;
    stride = stride * shape[axis];
  }
  return layout;
}

bool Layout::is_dense(const Shape& shape) const {
  const Layout dense = row_major(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && strides[axis] != dense.strides[axis]) return false;
  }
  return true;
}

TensorView Layout::bind(const Type& type, Bindings symbols, const std::byte* buffer) const {
  TensorView view{type.element, evaluate(type.shape, symbols), evaluate(strides, symbols),
                  const_cast<std::byte*>(buffer)};
  // The offset of an empty view need not lie inside the buffer.
  return view.count() == 0 ? view : view.moved(offset.evaluate(symbols));
}

}  // namespace tilefuse::ir
