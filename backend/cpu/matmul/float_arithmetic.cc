#include "backend/cpu/matmul/arithmetic.h"

namespace tilefuse::cpu {

FloatArithmetic::FloatArithmetic(const KernelContext& context, const Operand& a, const Operand& b)
    : simd_(context.simd), a_(a), b_(b), is_b_ready_(b.is_packed() && b.is_plain_float()) {}

OperandCosts FloatArithmetic::bind(const ProductShape& shape) {
  is_a_ready_ = a_.is_plain_float() && a_.at({}).codes().first.has_float_rows();
  const bool suits_registers = b_.is_packed() && shape.rows <= kFewRows && shape.depth > 0 &&
                               shape.depth % kStep == 0 && b_.block_rows % kStep == 0 &&
                               b_.encoding().rounded == ElementType::kFloat32;
  in_registers_ = suits_registers ? simd_.find_packed_multiply(b_.codes(), b_.has_zeros()) : nullptr;
  return {.converts_a = !is_a_ready_,
          .converts_b = !is_b_ready_ && !in_registers_,
          .streams_b = in_registers_ != nullptr};
}

Work FloatArithmetic::plan(const MatMulTiles& tiles, ScratchLayout& scratch) {
  tile_columns_ = tiles.columns;
  a_offset_ = scratch.take(is_a_ready_ ? 0 : tiles.rows * padded(tiles.depth));
  b_offset_ = scratch.take(is_b_ready_     ? 0
                           : in_registers_ ? b_.scales_scratch_floats(tiles.depth, tiles.columns)
                                           : round_up(tiles.depth, kStep) * tiles.columns);
  decode_offset_ =
      scratch.take(std::max(a_.decode_scratch_floats(tiles.depth), b_.decode_scratch_floats(kPanel)));
  return {};
}

FloatArithmetic::Loaded FloatArithmetic::load(const ProductBlock& block, const Tile& tile) const {
  const auto& [batch, rows, columns] = block.cell;
  const Range k = block.depth;
  Loaded loaded;
  loaded.simd_ = &simd_;
  Product& product = loaded.product_ = {.panels = ceil_div(columns.size, kPanel),
                                        .depth = k.size,
                                        .c_stride = tile_columns_,
                                        .accumulate = !block.is_first};

  const OperandMatrix a = a_.at(batch);
  Matrix a_rows = a.codes().first.at(rows.begin, k.begin);
  if (!is_a_ready_) {
    a_rows = Matrix::of_floats(tile.scratch + a_offset_, padded(k.size));
    if (k.size > 0) a.decode(rows, k, a_rows.floats(), a_rows.row_stride, tile.scratch + decode_offset_);
  }
  product.a = a_rows.floats();
  product.a_stride = a_rows.row_stride;
  product.fetches_a = is_a_ready_ && columns.begin == 0;

  const OperandMatrix b = b_.at(batch);
  if (in_registers_ && k.size > 0) {
    float* scratch = tile.scratch + b_offset_;
    const std::optional<Scales> drops = rows.size == 1 ? b.exponent_drops(k, columns, scratch) : std::nullopt;
    loaded.in_registers_ = drops ? simd_.multiply_mxfp4_row : in_registers_;
    loaded.codes_ = b.packed(k.begin, columns.begin);
    loaded.scales_ = drops ? *drops : b.scales(k, columns, scratch);
    return loaded;
  }
  product.b = is_b_ready_ ? b.codes().at(k.begin, columns.begin).floats() : tile.scratch + b_offset_;
  product.b_stride = is_b_ready_ ? b.codes().panel_stride : round_up(k.size, kStep) * kPanel;
  if (!is_b_ready_)
    b.decode_panels(k, columns, tile.scratch + b_offset_, product.b_stride, tile.scratch + decode_offset_);
  if (b_.is_packed()) {
    product.next = b.packed(block.next_depth.begin, block.next_column);
    product.next_bytes = b.packed_bytes(block.next_depth.size);
  }
  return loaded;
}

void FloatArithmetic::Loaded::multiply(Range rows, int64_t index, int64_t count, float* c,
                                       const Delivery& delivery) const {
  Product part = product_;
  part.rows = rows.size;
  part.a += rows.begin * part.a_stride;
  part.c = c;
  part.delivery = delivery;
  if (in_registers_) return in_registers_(part, codes_, scales_);

  const Range fetched = Range{0, product_.next_bytes}.share(index, count);
  part.next.data += fetched.begin;
  part.next_bytes = fetched.size;
  simd_->multiply(part);
}

}  // namespace tilefuse::cpu
