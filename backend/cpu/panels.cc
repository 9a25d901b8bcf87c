#include "backend/cpu/panels.h"

#include <cstring>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cpu {
namespace {

ir::Extents padded_shape(ir::Extents shape) {
  if (shape.size() < 2)
    fail(ErrorKind::kInvalidPlan, "a weight of shape {} cannot be in panels", format_list(shape));
  shape.back() = padded(shape.back());
  return shape;
}

}  // namespace

int64_t panel_bytes(ElementType type, const ir::Extents& shape) {
  return ir::byte_count(type, padded_shape(shape));
}

SharedBytes pack_panels(const ir::TensorView& weight) {
  const ir::Tensor packed = ir::Tensor::allocate(weight.type, padded_shape(weight.shape));
  if (packed.count() == 0) return packed.dense_bytes();
  const size_t k_axis = weight.rank() - 2;
  const int64_t depth = weight.shape[k_axis];
  const int64_t columns = weight.shape.back();
  const int64_t bytes_per_panel = depth * kPanel * ir::bytes_of(weight.type);

  std::byte* panel = packed.data;
  ir::for_each_index(weight.shape.first(k_axis), [&](const ir::Extents& batch) {
    const ir::TensorView matrix{weight.type,
                                {depth, columns},
                                {weight.strides[k_axis], weight.strides.back()},
                                weight.address(batch)};
    for (int64_t column = 0; column < columns; column += kPanel, panel += bytes_per_panel) {
      const int64_t width = std::min(kPanel, columns - column);
      if (width < kPanel) std::memset(panel, 0, bytes_per_panel);
      ir::copy_elements(matrix.narrowed(1, column, width), {weight.type, {depth, width}, {kPanel, 1}, panel});
    }
  });
  return packed.dense_bytes();
}

void PanelRow::load(const Primitives& simd, int64_t depth, int64_t columns, float* to) const {
  for (int64_t column = 0; column < columns; column += kPanel, to += depth * kPanel) {
    simd.load(at(0, column).first, depth, std::min(kPanel, columns - column), to, kPanel);
  }
}

}  // namespace tilefuse::cpu
