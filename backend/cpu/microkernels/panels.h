// The layouts of a product's packed weights. Output columns lie in the lanes and k runs in order, so the same
// bytes serve every vector width, and no sum crosses lanes.
#pragma once

#include <string_view>

#include "backend/cpu/simd/instruction_set.h"
#include "ir/element_type.h"
#include "ir/tensor.h"

namespace tilefuse::cpu {

// [..., K, N] is stored as [..., ceil(N / 16), K, 16] in its own element type, padded with zeros.
inline constexpr std::string_view kPanelLayout = "panels16";
// The same, of the 32-bit words that QuadFormat describes. K is padded to a multiple of its run.
inline constexpr std::string_view kQuadLayout = "quads16";
// Codes of 8 bits as [ceil(N / 16), 1 + ceil(K / 4), 16] words. The first row has the sums of the columns.
// The others hold four consecutive k each, as int8, to which uint8 is moved by taking off 128.
inline constexpr std::string_view kSignedQuadLayout = "signed_quads16";

// The layout of a MatMul's weight that is fastest to read.
inline std::string_view dense_layout(ElementType codes) {
  return ir::has_integer_products(codes) ? kQuadLayout : kPanelLayout;
}

// A tensor of this type and shape, as `layout` holds it at `data`: its strides are those within a panel.
// Throws kInvalidPlan if the layout cannot hold it.
ir::TensorView panel_view(std::string_view layout, ElementType type, const ir::Extents& shape,
                          const std::byte* data);
int64_t packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape);
SharedBytes pack(std::string_view layout, const ir::TensorView& weight, const InstructionSet& simd);

// The right operand of a product, packed or not, seen as a row of panels.
struct PanelRow {
  Matrix first;          // [K, 16]
  int64_t panel_stride;  // In elements.

  static PanelRow of_matrix(const Matrix& matrix) { return {matrix, kPanel * matrix.column_stride}; }

  // The matrix that starts at an element. It ends with that element's panel, unless nothing is packed.
  Matrix at(int64_t k, int64_t column) const {
    return first.moved(column / kPanel * panel_stride).at(k, column % kPanel);
  }
  // Converts the leading [depth, columns] to float32 [panels][depth][16].
  void load(const InstructionSet& simd, int64_t depth, int64_t columns, float* to) const;
};

// Packs [depth, columns] of codes with integer products into one panel of quads.
void pack_quad_panel(const InstructionSet& simd, const Matrix& codes, int64_t depth, int64_t columns,
                     uint32_t* to);
// The same into a panel of signed quads, with each run of `run_depth` rows padded to whole quads.
void pack_signed_panel(const Matrix& codes, int64_t depth, int64_t run_depth, int64_t columns, std::byte* to);
inline int64_t quad_rows(ElementType codes, int64_t depth) { return QuadFormat::of(codes).words(depth); }

}  // namespace tilefuse::cpu
