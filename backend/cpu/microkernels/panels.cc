#include "backend/cpu/microkernels/panels.h"

#include <array>
#include <cstring>

#include "backend/cpu/tiling.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cpu {
namespace {

ir::Extents with_whole_panels(ir::Extents shape) {
  shape.back() = padded(shape.back());
  return shape;
}

void copy_panel(const ir::TensorView& columns, const ir::TensorView& panel) {
  if (columns.shape[1] < kPanel)
    std::memset(panel.data, 0, ir::bytes_of(panel.type, panel.shape[0] * kPanel));
  ir::copy_elements(columns, panel.narrowed(1, 0, columns.shape[1]));
}

}  // namespace

ir::TensorView panel_view(std::string_view layout, ElementType type, const ir::Extents& shape,
                          const std::byte* data) {
  const bool is_known =
      layout == kPanelLayout || (layout == kQuadLayout && ir::has_integer_products(type)) ||
      (layout == kSignedQuadLayout && (type == ElementType::kInt8 || type == ElementType::kUint8));
  if (!is_known || shape.size() < 2) {
    fail(ErrorKind::kInvalidPlan, "the CPU has no layout {} for {}{}", quote(layout), type,
         format_list(shape));
  }
  ir::TensorView view = ir::TensorView::dense(type, shape, data);
  const size_t k_axis = shape.size() - 2;
  if (layout != kPanelLayout) {
    view.type = ElementType::kUint32;
    view.shape[k_axis] =
        layout == kQuadLayout ? quad_rows(type, shape[k_axis]) : 1 + ceil_div(shape[k_axis], 4);
  }
  view.strides = ir::row_major_strides(with_whole_panels(view.shape));
  view.strides[k_axis] = kPanel;
  return view;
}

int64_t packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape) {
  const ir::TensorView view = panel_view(layout, type, shape, nullptr);
  return ir::byte_count(view.type, with_whole_panels(view.shape));
}

SharedBytes pack(std::string_view layout, const ir::TensorView& weight, const InstructionSet& simd) {
  const ir::Tensor bytes =
      ir::Tensor::allocate(ElementType::kUint8, {packed_bytes(layout, weight.type, weight.shape)});
  if (bytes.count() == 0) return bytes.dense_bytes();
  const ir::TensorView packed = panel_view(layout, weight.type, weight.shape, bytes.data);
  ir::for_each_index(weight.shape.first(weight.rank() - 2), [&](const ir::Extents& batch) {
    const ir::TensorView matrix = weight.at(batch);
    const ir::TensorView panels = packed.at(batch);
    for (int64_t column = 0; column < matrix.shape[1]; column += kPanel) {
      const ir::TensorView columns = matrix.narrowed(1, column, std::min(kPanel, matrix.shape[1] - column));
      const ir::TensorView panel = panels.moved(column * panels.shape[0]);
      if (layout == kPanelLayout) {
        copy_panel(columns, panel);
      } else if (layout == kSignedQuadLayout) {
        pack_signed_panel(matrix_at(columns, ir::Extents()), columns.shape[0], columns.shape[0],
                          columns.shape[1], panel.data);
      } else {
        pack_quad_panel(simd, matrix_at(columns, ir::Extents()), columns.shape[0], columns.shape[1],
                        reinterpret_cast<uint32_t*>(panel.data));
      }
    }
  });
  return bytes.dense_bytes();
}

void PanelRow::load(const InstructionSet& simd, int64_t depth, int64_t columns, float* to) const {
  for (int64_t column = 0; column < columns; column += kPanel, to += depth * kPanel) {
    simd.load(at(0, column), depth, std::min(kPanel, columns - column), to, kPanel);
  }
}

void pack_signed_panel(const Matrix& codes, int64_t depth, int64_t run_depth, int64_t columns,
                       std::byte* to) {
  constexpr int64_t kRowBytes = 4 * kPanel;
  const std::byte flip{static_cast<uint8_t>(codes.type == ElementType::kUint8 ? 0x80 : 0)};
  std::array<uint32_t, kPanel> sums{};
  std::byte* row = to;
  for (int64_t run = 0; run < depth; run += run_depth) {
    for (int64_t k = 0; k < run_depth; ++k) {
      if (k % 4 == 0) std::memset(row += kRowBytes, 0, kRowBytes);
      const std::byte* from = codes.at(run + k, 0).data;
      for (int64_t column = 0, step = codes.column_stride; column < columns; ++column) {
        const std::byte code = row[4 * column + k % 4] = from[column * step] ^ flip;
        sums[column] += static_cast<uint32_t>(std::to_integer<int8_t>(code));
      }
    }
  }
  std::memcpy(to, sums.data(), sizeof sums);
}

void pack_quad_panel(const InstructionSet& simd, const Matrix& codes, int64_t depth, int64_t columns,
                     uint32_t* to) {
  constexpr int64_t kPieceDepth = 128;
  alignas(kAlignment) std::array<float, kPieceDepth * kPanel> numbers;
  Matrix raw = codes;
  raw.type = codes.element_bits == 8   ? ElementType::kUint8
             : codes.element_bits == 4 ? ElementType::kUint4
                                       : ElementType::kUint2;
  for (int64_t k = 0; k < depth; k += kPieceDepth) {
    const int64_t count = std::min(kPieceDepth, depth - k);
    simd.load(raw.at(k, 0), count, columns, numbers.data(), kPanel);
    std::fill(numbers.begin() + count * kPanel,
              numbers.begin() + round_up(count, QuadFormat::of(codes.type).run()) * kPanel, 0);
    simd.decoding.pack_quads(numbers.data(), count, codes.type, to + quad_rows(codes.type, k) * kPanel);
  }
}

}  // namespace tilefuse::cpu
