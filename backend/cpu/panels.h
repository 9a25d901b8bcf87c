// The layout of a packed matmul weight. [..., K, N] is stored as [..., ceil(N / 16), K, 16] in its own
// element type, padded with zeros. Output columns lie in the lanes and k runs in order, so the same
// bytes serve every vector width, and no sum crosses lanes.
#pragma once

#include <string_view>

#include "backend/cpu/simd/primitives.h"
#include "ir/tensor.h"

namespace tilefuse::cpu {

inline constexpr std::string_view kPanelLayout = "panels16";

int64_t panel_bytes(ElementType type, const ir::Extents& shape);
SharedBytes pack_panels(const ir::TensorView& weight);

// The right operand of a product, packed or not, seen as a row of panels.
struct PanelRow {
  Matrix first;          // [K, 16]
  int64_t panel_stride;  // In elements.

  static PanelRow of_matrix(const Matrix& matrix) { return {matrix, kPanel * matrix.column_stride}; }

  PanelRow at(int64_t k, int64_t column) const {
    PanelRow part{first.at(k, 0), panel_stride};
    part.first.data += column / kPanel * panel_stride * first.element_bytes;
    return part;
  }
  // Converts the leading [depth, columns] to float32 [panels][depth][16].
  void load(const Primitives& simd, int64_t depth, int64_t columns, float* to) const;
};

}  // namespace tilefuse::cpu
