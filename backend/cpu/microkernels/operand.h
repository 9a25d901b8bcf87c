// An input that may be quantized, packed or both, as kernels read it: a block at a time, as float32.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "backend/cpu/microkernels/panels.h"
#include "backend/cpu/tiled_kernel.h"
#include "backend/cpu/tiling.h"
#include "ir/quantization.h"

namespace tilefuse::cpu {

class OperandMatrix;

class Operand {
 public:
  Operand(const KernelContext& context, const ir::Encoding& encoding,
          const ir::QuantizedTensor<runtime::ValueId>& ids);

  // The tensors must have at least two axes.
  void bind(const ir::QuantizedTensor<ir::TensorView>& tensors);
  // The codes, then the scale and the zero point, if there is one of those for each block. A kernel may
  // rearrange all but their last axis, as long as it keeps `block_rows` true.
  std::span<ir::TensorView> views() { return std::span(views_).first(view_count_); }
  int64_t block_rows;

  // Where blocks span the batch, the parameters have an index of their own.
  OperandMatrix at(const ir::Extents& batch, const ir::Extents& parameter_batch) const;
  OperandMatrix at(const ir::Extents& batch) const;

  const ir::Encoding& encoding() const { return encoding_; }
  ElementType codes() const { return codes_; }
  int64_t block_columns() const { return block_columns_; }
  std::string_view layout() const { return layouts_[kCodes]; }
  bool is_packed() const { return layout() != runtime::kRowMajor; }
  // Whether the values are float32 in memory as they are.
  bool is_plain_float() const { return !encoding_.has_scale && codes_ == ElementType::kFloat32; }
  // Whether zero points must be read for each block. If not, all codes share one, which may be 0.
  bool has_zeros() const { return view_count_ > kZero; }
  int32_t shared_zero() const;
  // The type of the scales, if they are packed and need no outer one.
  std::optional<ElementType> packed_scale_type() const;

  // The bytes of a packed matrix's codes and scales, from the panel of this column to the last.
  WeightStreams streams_from(int64_t column) const;

  // What OperandMatrix needs as scratch memory, for blocks of up to this size.
  int64_t decode_scratch_floats(int64_t columns) const;
  int64_t scales_scratch_floats(int64_t depth, int64_t columns) const;

 private:
  friend class OperandMatrix;
  enum Part : size_t { kCodes, kScale, kZero };

  const InstructionSet& simd_;
  const ir::Encoding& encoding_;
  ElementType codes_;
  int64_t block_columns_;
  std::array<std::string_view, 3> layouts_{};
  size_t view_count_;

  std::array<ir::TensorView, 3> views_;
  std::array<int64_t, 3> packed_rows_{};
  ir::QuantizedTensor<ir::TensorView> tensors_;
};

// One matrix of an operand's batch.
class OperandMatrix {
 public:
  // Writes the decoded values, padded with arbitrary lanes to whole panels. If the operand is packed,
  // `columns` must lie in one panel. If it is in quads, `columns` must also start that panel, `rows` must
  // start at a multiple of the codes' run, and `to` needs room for the rows rounded up to kStep.
  void decode(Range rows, Range columns, float* to, int64_t to_stride, float* scratch) const;
  // The values of a whole row of an operand that is not packed: where they lie, or else written to `to`.
  const float* row(int64_t index, int64_t length, float* to, float* scratch) const;
  // `decode` for whole panels, as [panels][panel_stride].
  void decode_panels(Range rows, Range columns, float* to, int64_t panel_stride, float* scratch) const;

  // The scales for some rows and whole panels, in place where they are float32 already.
  Scales scales(Range rows, Range columns, float* scratch) const;
  // The same for multiply_mxfp4_row, if the operand and these scales suit it.
  std::optional<Scales> exponent_drops(Range rows, Range columns, float* scratch) const;
  // The parameters of some blocks as they are, with one lane for each.
  void load_scales(Range row_blocks, Range column_blocks, float* to, int64_t to_stride) const;
  void load_zeros(Range row_blocks, Range column_blocks, float* to, int64_t to_stride) const;

  // The same, but with these floats in place of the codes of every row.
  OperandMatrix with_codes(const float* row) const {
    OperandMatrix other = *this;
    other.parts_[Operand::kCodes] = PanelRow::of_matrix(Matrix::of_floats(row, 0));
    return other;
  }

  const PanelRow& codes() const { return parts_[Operand::kCodes]; }
  // For a packed operand: its panels from this row and column on, and the bytes that `depth` rows of one
  // take.
  PackedCodes packed(int64_t k, int64_t column) const;
  int64_t packed_bytes(int64_t depth) const;
  // A packed right operand's scales, from a row and a whole panel on.
  PackedCodes packed_scales(int64_t k, int64_t column) const;

 private:
  friend class Operand;
  using Part = Operand::Part;

  explicit OperandMatrix(const Operand& operand) : operand_(operand) {}

  void load(Part part, const Matrix& stored, int64_t rows, int64_t columns, float* to,
            int64_t to_stride) const;
  void load(Part part, Range row_blocks, Range column_blocks, float* to, int64_t to_stride) const;
  // The same with one lane for each column. It may write a panel too far, and needs as much scratch.
  void spread(Part part, Range row_blocks, Range columns, float* to, int64_t to_stride, float* scratch) const;
  Scales scales_from(int64_t row, int64_t row_stride) const;
  Scales panel_scales_from(Range rows, Range columns) const;

  const Operand& operand_;
  std::array<PanelRow, 3> parts_;
  float outer_scale_ = 1;
};

// An extent that no axis reaches, which makes a whole axis one block like any other.
inline constexpr int64_t kEndless = int64_t{1} << 60;
inline int64_t extent_of(int64_t block) { return block == ir::Encoding::kWhole ? kEndless : block; }

// The blocks of this extent that a range touches.
inline Range blocks_in(Range range, int64_t extent) {
  const int64_t first = range.begin / extent;
  return {first, ceil_div(range.begin + range.size, extent) - first};
}

}  // namespace tilefuse::cpu
