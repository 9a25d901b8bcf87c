#include "backend/cpu/microkernels/operand.h"

#include <algorithm>

#include "backend/cpu/prefetch.h"

namespace tilefuse::cpu {
namespace {

// Values are scaled a strip of about this many at a time, while they are in L1.
constexpr int64_t kStripFloats = 4096;

constexpr auto kOnes = [] {
  std::array<float, kPanel> ones;
  ones.fill(1);
  return ones;
}();

int64_t strip_rows(int64_t columns) { return std::max<int64_t>(kStripFloats / padded(columns), 1); }

}  // namespace

Operand::Operand(const KernelContext& context, const ir::Encoding& encoding,
                 const ir::QuantizedTensor<runtime::ValueId>& ids)
    : block_rows(kEndless),
      simd_(context.simd),
      encoding_(encoding),
      codes_(context.plan.values[ids.codes].type.element),
      block_columns_(extent_of(encoding.block_from_end(0))),
      view_count_(encoding.has_scale ? 2 : 1) {
  if (encoding.has_zero_point) {
    const ir::Type& zero = context.plan.values[ids.zero_point].type;
    const bool is_shared =
        zero.rank() == 0 && zero.element == codes_ && is_integer(codes_) && bits_of(codes_) <= 16;
    if (!is_shared) ++view_count_;
  }
  const std::array stored{ids.codes, ids.scale, ids.zero_point};
  for (size_t part = 0; part < view_count_; ++part) layouts_[part] = context.plan.layout_of(stored[part]);
}

void Operand::bind(const ir::QuantizedTensor<ir::TensorView>& tensors) {
  tensors_ = tensors;
  block_rows = extent_of(encoding_.block_from_end(1));
  views_ = {tensors.codes, tensors.scale, tensors.zero_point};
  if (has_zeros()) views_[kZero] = views_[kZero].broadcast_to(views_[kScale].shape);
  for (size_t part = 0; part < view_count_; ++part) {
    ir::TensorView& view = views_[part];
    if (layouts_[part] != runtime::kRowMajor)
      view = panel_view(layouts_[part], view.type, view.shape, view.data);
    packed_rows_[part] = view.shape[view.rank() - 2];
  }
}

int32_t Operand::shared_zero() const {
  return encoding_.has_zero_point && !has_zeros()
             ? static_cast<int32_t>(tensors_.zero_point.get({}).as_integer())
             : 0;
}

std::optional<ElementType> Operand::packed_scale_type() const {
  if (layouts_[kScale] != kPanelLayout || encoding_.has_outer_scale) return std::nullopt;
  return views_[kScale].type;
}

OperandMatrix Operand::at(const ir::Extents& batch, const ir::Extents& parameter_batch) const {
  OperandMatrix matrix(*this);
  for (size_t part = 0; part < view_count_; ++part) {
    const Matrix first = matrix_at(views_[part], part == kCodes ? batch : parameter_batch);
    matrix.parts_[part] = layouts_[part] == runtime::kRowMajor ? PanelRow::of_matrix(first)
                                                               : PanelRow{first, packed_rows_[part] * kPanel};
  }
  if (encoding_.has_outer_scale)
    matrix.outer_scale_ = static_cast<float>(tensors_.outer_scale.get({}).as_real());
  return matrix;
}

OperandMatrix Operand::at(const ir::Extents& batch) const { return at(batch, batch); }

WeightStreams Operand::streams_from(int64_t column) const {
  WeightStreams streams;
  for (size_t part = 0; part < std::min(view_count_, streams.size()); ++part) {
    const ir::TensorView& view = views_[part];
    if (layouts_[part] == runtime::kRowMajor) continue;
    const int64_t panel_bytes = ir::bytes_of(view.type, packed_rows_[part] * kPanel);
    streams[part] = std::span(view.data, ceil_div(view.shape.back(), kPanel) * panel_bytes)
                        .subspan(column / kPanel * panel_bytes);
  }
  return streams;
}

int64_t Operand::decode_scratch_floats(int64_t columns) const {
  return encoding_.has_scale ? 3 * (std::max(kStripFloats, padded(columns)) + kPanel) : 0;
}

int64_t Operand::scales_scratch_floats(int64_t depth, int64_t columns) const {
  const int64_t rows = ceil_div(depth, block_rows) + 1;
  return encoding_.has_scale ? (2 * padded(columns) + kPanel) * (rows + 1) : 0;
}

void OperandMatrix::load(Part part, const Matrix& stored, int64_t rows, int64_t columns, float* to,
                         int64_t to_stride) const {
  const InstructionSet& simd = operand_.simd_;
  simd.load(stored, rows, columns, to, to_stride);
  if (part == Operand::kScale && operand_.encoding_.has_outer_scale) {
    std::array<float, kPanel> outer;
    outer.fill(outer_scale_);
    simd.find_loop(ir::Function::kMul, ElementType::kFloat32)(Lanes::of(to, to_stride), {outer.data(), 0, 0},
                                                              {}, rows, padded(columns), to, to_stride);
  }
}

void OperandMatrix::load(Part part, Range row_blocks, Range column_blocks, float* to,
                         int64_t to_stride) const {
  load(part, parts_[part].at(row_blocks.begin, column_blocks.begin), row_blocks.size, column_blocks.size, to,
       to_stride);
}

void OperandMatrix::load_scales(Range row_blocks, Range column_blocks, float* to, int64_t to_stride) const {
  load(Operand::kScale, row_blocks, column_blocks, to, to_stride);
}

void OperandMatrix::load_zeros(Range row_blocks, Range column_blocks, float* to, int64_t to_stride) const {
  load(Operand::kZero, row_blocks, column_blocks, to, to_stride);
}

void OperandMatrix::spread(Part part, Range row_blocks, Range columns, float* to, int64_t to_stride,
                           float* scratch) const {
  const int64_t extent = operand_.block_columns_;
  if (extent == 1) return load(part, row_blocks, columns, to, to_stride);
  const Range blocks = blocks_in(columns, extent);
  load(part, row_blocks, blocks, scratch, padded(blocks.size));
  for (int64_t row = 0; row < row_blocks.size; ++row, to += to_stride, scratch += padded(blocks.size)) {
    // Whole panels are quickest to fill. The next block, or the next row, mends what that overruns.
    for (int64_t block = 0; block < blocks.size; ++block) {
      const int64_t start = (blocks.begin + block) * extent - columns.begin;
      const int64_t end = std::min(start + extent, columns.size);
      for (int64_t lane = std::max<int64_t>(start, 0); lane < end; lane += kPanel)
        std::fill_n(to + lane, kPanel, scratch[block]);
    }
  }
}

Scales OperandMatrix::scales_from(int64_t row, int64_t row_stride) const {
  const int64_t block = operand_.block_rows;
  return {.scales = {kOnes.data(), 0},
          .shared_zero = operand_.shared_zero(),
          .row_stride = row_stride,
          .block = block,
          .left_in_first_block = block - row % block};
}

Scales OperandMatrix::panel_scales_from(Range rows, Range columns) const {
  Scales result = scales_from(rows.begin, kPanel);
  if (operand_.layouts_[Operand::kScale] == kPanelLayout) {
    result.upcoming = packed_scales(rows.begin, columns.begin + padded(columns.size));
    result.upcoming_row_bytes = kPanel * parts_[Operand::kScale].first.element_bits / 8;
  }
  return result;
}

std::optional<Scales> OperandMatrix::exponent_drops(Range rows, Range columns, float* scratch) const {
  const PanelRow& stored = parts_[Operand::kScale];
  const bool is_mxfp4 =
      operand_.codes_ == ElementType::kFloat4E2m1 && operand_.encoding_.parameter_count() == 1 &&
      operand_.layouts_[Operand::kScale] == kPanelLayout && stored.first.type == ElementType::kFloat8E8m0;
  if (!is_mxfp4) return std::nullopt;
  Scales result = panel_scales_from(rows, columns);
  const Range blocks = blocks_in(rows, result.block);
  result.scales = {scratch, blocks.size * kPanel};
  for (int64_t column = 0; column < columns.size; column += kPanel, scratch += result.scales.panel_stride) {
    const std::byte* codes = stored.at(blocks.begin, columns.begin + column).data;
    if (!operand_.simd_.decoding.load_exponent_drops(codes, result.scales.panel_stride, scratch))
      return std::nullopt;
  }
  return result;
}

Scales OperandMatrix::scales(Range rows, Range columns, float* scratch) const {
  Scales result = panel_scales_from(rows, columns);
  const Range blocks = blocks_in(rows, result.block);
  const int64_t panel_floats = blocks.size * kPanel;
  const auto rows_of = [&](Part part) -> ParameterRows {
    const PanelRow& stored = parts_[part];
    if (operand_.layouts_[part] == kPanelLayout && stored.first.type == ElementType::kFloat32 &&
        !operand_.encoding_.has_outer_scale) {
      return {stored.at(blocks.begin, columns.begin).floats(), stored.panel_stride};
    }
    float* first = scratch;
    const int64_t panels = ceil_div(columns.size, kPanel);
    scratch += panels * panel_floats;
    if (operand_.layouts_[part] == kPanelLayout) {
      Matrix by_panel = stored.at(blocks.begin, columns.begin);
      by_panel.row_stride = stored.panel_stride;
      load(part, by_panel, panels, panel_floats, first, panel_floats);
      return {first, panel_floats};
    }
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t column = panel * kPanel;
      spread(part, blocks, {columns.begin + column, std::min(kPanel, columns.size - column)},
             first + panel * panel_floats, kPanel, scratch + kPanel);
    }
    return {first, panel_floats};
  };
  if (operand_.encoding_.has_scale) result.scales = rows_of(Operand::kScale);
  if (operand_.has_zeros()) result.zeros = rows_of(Operand::kZero);
  return result;
}

void OperandMatrix::decode(Range rows, Range columns, float* to, int64_t to_stride, float* scratch) const {
  const InstructionSet& simd = operand_.simd_;
  const ir::Encoding& encoding = operand_.encoding_;
  if (!encoding.has_scale)
    return simd.load(codes().at(rows.begin, columns.begin), rows.size, columns.size, to, to_stride);

  const int64_t width = padded(columns.size);
  const int64_t part_floats = operand_.decode_scratch_floats(columns.size) / 3;
  const Partition strips{rows.size, strip_rows(columns.size)};
  for (int64_t index = 0; index < strips.count(); ++index, to += strips.piece * to_stride) {
    const Range strip{rows.begin + strips[index].begin, strips[index].size};
    if (operand_.layouts_[Operand::kCodes] == kQuadLayout) {
      simd.decoding.unpack_quads(packed(strip.begin, columns.begin), strip.size, to);
    } else {
      simd.load(codes().at(strip.begin, columns.begin), strip.size, columns.size, to, to_stride);
    }

    Scales scales = scales_from(strip.begin, width);
    const auto rows_of = [&](Part part, float* lanes) {
      spread(part, blocks_in(strip, scales.block), columns, lanes, width, scratch + 2 * part_floats);
      return ParameterRows{lanes};
    };
    scales.scales = rows_of(Operand::kScale, scratch);
    if (operand_.has_zeros()) scales.zeros = rows_of(Operand::kZero, scratch + part_floats);
    simd.decoding.apply_scales(to, strip.size, width, to_stride, scales);
    if (encoding.rounded != ElementType::kFloat32) {
      simd.find_loop(ir::Function::kCast, encoding.rounded)(Lanes::of(to, to_stride), {}, {}, strip.size,
                                                            width, to, to_stride);
    }
  }
}

const float* OperandMatrix::row(int64_t index, int64_t length, float* to, float* scratch) const {
  const ir::Encoding& encoding = operand_.encoding_;
  const Matrix stored = codes().at(index, 0);
  if (!encoding.has_scale && stored.has_float_rows()) return stored.floats();
  // Calibration gives floats a scale for each channel, which takes just one pass.
  if (encoding.parameter_count() == 1 && encoding.rounded == ElementType::kFloat32 &&
      operand_.block_columns_ == 1 && stored.has_float_rows() && length % kPanel == 0) {
    if (const Matrix scales = parts_[Operand::kScale].at(index / operand_.block_rows, 0);
        scales.has_float_rows()) {
      operand_.simd_.find_loop(ir::Function::kMul, ElementType::kFloat32)(
          Lanes::of(stored.floats(), 0), Lanes::of(scales.floats(), 0), {}, 1, length, to, 0);
      return to;
    }
  }
  decode({index, 1}, {0, length}, to, padded(length), scratch);
  return to;
}

void OperandMatrix::decode_panels(Range rows, Range columns, float* to, int64_t panel_stride,
                                  float* scratch) const {
  // Unpacked values go a few kilobytes at a time, in the order in which they lie, while later ones are
  // fetched.
  const bool is_streamed = !operand_.is_packed() && !operand_.encoding_.has_scale;
  const bool by_rows = is_streamed && codes().first.column_stride == 1;
  const Partition strips{rows.size, by_rows ? kPanel : std::max<int64_t>(rows.size, 1)};
  constexpr int64_t kLead = 2 * kPanel;
  for (int64_t index = 0; index < strips.count(); ++index) {
    const Range strip{rows.begin + strips[index].begin, strips[index].size};
    float* panel = to + strips[index].begin * kPanel;
    for (int64_t column = columns.begin, end = column + columns.size; column < end;
         column += kPanel, panel += panel_stride) {
      const Range own{column, std::min(kPanel, end - column)};
      if (is_streamed) {
        const Matrix later = codes().at(strip.begin + (by_rows ? kLead : 0), column + (by_rows ? 0 : kLead));
        prefetch<Intent::kRead>(later, strip.size, own.size);
      }
      decode(strip, own, panel, kPanel, scratch);
    }
  }
}

PackedCodes OperandMatrix::packed(int64_t k, int64_t column) const {
  const PanelRow& panels = codes();
  return {panels.at(0, column).data + packed_bytes(k), operand_.codes_,
          panels.panel_stride * panels.first.element_bits / 8};
}

PackedCodes OperandMatrix::packed_scales(int64_t k, int64_t column) const {
  const PanelRow& panels = parts_[Operand::kScale];
  return {panels.at(k / operand_.block_rows, column).data, panels.first.type,
          panels.panel_stride * panels.first.element_bits / 8};
}

int64_t OperandMatrix::packed_bytes(int64_t depth) const {
  const bool is_in_quads = operand_.layouts_[Operand::kCodes] == kQuadLayout;
  return (is_in_quads ? quad_rows(operand_.codes_, depth) : depth) * kPanel * codes().first.element_bits / 8;
}

}  // namespace tilefuse::cpu
