#include <numeric>

#include "backend/cpu/matmul/arithmetic.h"
#include "backend/cpu/prefetch.h"

namespace tilefuse::cpu {
namespace {

const ir::MatMul& op_of(const KernelContext& context) { return *context.step.op.as<ir::MatMul>(); }

// uint8 codes are moved into int8's range, and their zero point with them.
float shift_of(ElementType codes) { return codes == ElementType::kUint8 ? 128 : 0; }

// The longest run along K whose exact sum may be taken before any scale applies.
int64_t choose_group(int64_t a_block, const Operand& b, int64_t depth) {
  constexpr int64_t kMostNibbles = 32;
  constexpr int64_t kMostBytes = 1 << 15;  // Times 255 squared, it still fits int32.
  const int64_t whole = round_up(std::max<int64_t>(depth, 1), kStep);
  if (b.encoding().decoded == ElementType::kInt32) return whole;
  const int64_t limit = Quads::of(b.codes()).has_nibbles() ? kMostNibbles : kMostBytes;
  const int64_t shared = std::gcd(a_block, b.encoding().block_from_end(1));
  return std::min(whole, shared == ir::Encoding::kWhole || shared > limit ? std::gcd(shared, limit) : shared);
}

}  // namespace

IntegerArithmetic::IntegerArithmetic(const KernelContext& context, const Operand& a, const Operand& b)
    : simd_(context.simd),
      a_(a),
      b_(b),
      rounding_block_(op_of(context).rounding_block(context.plan.types_of(context.step.inputs))),
      rotates_(op_of(context).rotated),
      stores_int32_(op_of(context).epilogue.empty() &&
                    op_of(context).product_type(a.codes()) == ElementType::kInt32),
      needs_column_sums_(rounding_block_ == 0 && (a.encoding().has_zero_point || shift_of(a.codes()) != 0)) {}

OperandCosts IntegerArithmetic::bind(const ProductShape& shape) {
  shape_ = shape;
  const int64_t a_block = rounding_block_ > 0 ? rounding_block_ : a_.encoding().block_from_end(0);
  group_ = choose_group(a_block, b_, shape.depth);
  group_bytes_ = simd_.group_bytes(group_, b_.codes());
  // An odd number of cache lines, so that the rows of a tile do not compete for one set.
  row_bytes_ = round_up(ceil_div(shape.depth, group_) * group_bytes_, kAlignment) | kAlignment;
  const std::optional<ElementType> scales = b_.packed_scale_type();
  const bool is_stream = shape.rows == 1 && scales && group_ == kUsualGroup && b_.block_rows == kUsualGroup &&
                         shape.depth % kUsualGroup == 0 && !b_.has_zeros() && !needs_column_sums_;
  stream_ = is_stream ? simd_.find_row_stream(b_.codes(), *scales) : nullptr;
  return {.converts_b = !b_.is_packed(), .streams_b = shape.rows <= kFewRows, .integer_group = group_};
}

Work IntegerArithmetic::plan(const MatMulTiles& tiles, ScratchLayout& scratch) {
  constexpr int64_t kEncodedPerTile = 8192;
  const int64_t depth = std::max<int64_t>(shape_.depth, 1);
  rows_to_encode_ = {shape_.batch, Partition::even(shape_.rows, kEncodedPerTile / depth), {1, 1}};
  tile_columns_ = tiles.columns;

  row_offset_ = scratch.take(depth);
  decode_offset_ = scratch.take(a_.decode_scratch_floats(depth));
  b_offset_ = scratch.take(b_.is_packed() ? 0 : quad_rows(b_.codes(), tiles.depth) * tiles.columns);
  constexpr int64_t kFewestRowsToWiden = 12;
  widens_b_ = Quads::of(b_.codes()).has_nibbles() && tiles.rows >= kFewestRowsToWiden;
  widened_offset_ = scratch.take(widens_b_ ? quad_rows(ElementType::kUint8, tiles.depth) * tiles.columns : 0);
  scales_offset_ = scratch.take(stream_ ? 0 : b_.scales_scratch_floats(tiles.depth, tiles.columns));
  column_sums_offset_ = scratch.take(needs_column_sums_ ? ceil_div(tiles.depth, group_) * tiles.columns : 0);
  const int64_t bytes = ir::byte_count(ElementType::kUint8, {row_of_ones() + 1, row_bytes_});
  return {.tiles = {shape_.depth > 0 ? rows_to_encode_.count() : 0},
          .workspace_floats = bytes / static_cast<int64_t>(sizeof(float))};
}

RowEncoding IntegerArithmetic::row_encoding() const {
  return {group_, b_.codes(), b_.shared_zero(), rounding_block_ > 0};
}

void IntegerArithmetic::prepare(const Tile& tile) const {
  const Grid::Cell cell = rows_to_encode_[tile.index];
  const OperandMatrix a = a_.at(cell.batch);
  const int64_t first_row = tile.index / rows_to_encode_.rows.count() * shape_.rows;

  for (int64_t row = cell.rows.begin; row < cell.rows.begin + cell.rows.size; ++row) {
    std::byte* to = encoded_row(tile, first_row + row);
    // Codes are stored a few at a time, and each store would wait its turn for a line that was read
    // elsewhere.
    prefetch<Intent::kWrite>({to, ElementType::kUint8, 8, 0, 1}, 1, row_bytes_);
    if (rounding_block_ > 0) {
      round_values(a, row, to, tile.scratch);
    } else {
      take_codes(a, row, to, tile.scratch);
    }
  }
  if (needs_column_sums_ && tile.index == 0) {
    float* ones = tile.scratch + row_offset_;
    std::fill_n(ones, shape_.depth, 1);
    simd_.encode_row(ones, shape_.depth, row_encoding(), encoded_row(tile, row_of_ones()));
  }
}

void IntegerArithmetic::round_values(const OperandMatrix& a, int64_t row, std::byte* to,
                                     float* scratch) const {
  float* own = scratch + row_offset_;
  const Matrix stored = a.codes().first.at(row, 0);
  const float* values = a_.is_plain_float() && stored.has_float_rows() ? stored.floats() : own;
  if (values == own)
    a.decode({row, 1}, {0, shape_.depth}, own, padded(shape_.depth), scratch + decode_offset_);
  if (rotates_) simd_.rotate_row(values, shape_.depth, own);
  simd_.encode_row(rotates_ ? own : values, shape_.depth, row_encoding(), to);
}

void IntegerArithmetic::take_codes(const OperandMatrix& a, int64_t row, std::byte* to, float* scratch) const {
  float* values = scratch + row_offset_;
  RowEncoding encoding = row_encoding();
  encoding.factor = 1 / Quads::of(a_.codes()).unit;
  encoding.shift = shift_of(a_.codes());
  simd_.load(a.codes().at(row, 0), 1, shape_.depth, values, 0);
  simd_.encode_row(values, shape_.depth, encoding, to);

  const int64_t extent = a_.block_columns();
  const Range row_block{row / a_.block_rows, 1};
  const Range blocks = blocks_in({0, shape_.depth}, extent);
  float* zeros = scratch + decode_offset_;
  a.load_scales(row_block, blocks, values, 0);
  if (a_.has_zeros()) a.load_zeros(row_block, blocks, zeros, 0);
  const auto shared_zero = static_cast<float>(a_.shared_zero());
  for (int64_t k = 0; k < shape_.depth; k += group_, to += group_bytes_) {
    GroupHeader& header = *reinterpret_cast<GroupHeader*>(to);
    header.scale *= values[k / extent];
    header.zero = static_cast<int32_t>((a_.has_zeros() ? zeros[k / extent] : shared_zero) - encoding.shift);
  }
}

PackedCodes IntegerArithmetic::pack_block(const OperandMatrix& b, Range depth, Range columns,
                                          float* scratch) const {
  auto* words = reinterpret_cast<uint32_t*>(scratch);
  const int64_t panel_words = quad_rows(b_.codes(), depth.size) * kPanel;
  for (int64_t column = 0; column < columns.size; column += kPanel, words += panel_words) {
    pack_quad_panel(simd_, b.codes().at(depth.begin, columns.begin + column), depth.size,
                    std::min(kPanel, columns.size - column), words);
  }
  return {reinterpret_cast<std::byte*>(scratch), b_.codes(),
          panel_words * static_cast<int64_t>(sizeof(uint32_t))};
}

void IntegerArithmetic::widen_b(IntegerProduct& product, std::byte* scratch) const {
  PackedCodes panel = std::exchange(product.b, {scratch, b_.codes(), product.depth * kPanel});
  for (int64_t index = 0; index < product.panels; ++index, panel.data += panel.panel_bytes) {
    simd_.widen_nibbles(panel, product.depth, scratch + index * product.b.panel_bytes);
  }
  product.is_b_widened = true;
}

IntegerArithmetic::Loaded IntegerArithmetic::load(const ProductBlock& block, const Tile& tile) const {
  const auto& [batch, rows, columns] = block.cell;
  const Range k = block.depth;
  const int64_t group_offset = k.begin / group_ * group_bytes_;
  const int64_t matrix = ir::TensorView::dense(ElementType::kUint8, shape_.batch, nullptr).offset_of(batch);
  Loaded loaded;
  loaded.simd_ = &simd_;
  loaded.stores_int32_ = stores_int32_;
  IntegerProduct& product =
      loaded.product_ = {.panels = ceil_div(columns.size, kPanel),
                         .depth = round_up(k.size, kStep),
                         .group = group_,
                         .a = encoded_row(tile, matrix * shape_.rows + rows.begin) + group_offset,
                         .a_stride = row_bytes_,
                         .c_stride = tile_columns_,
                         .accumulate = !block.is_first};
  if (k.size == 0) return loaded;

  const OperandMatrix b = b_.at(batch);
  product.b =
      b_.is_packed() ? b.packed(k.begin, columns.begin) : pack_block(b, k, columns, tile.scratch + b_offset_);
  if (stream_) {
    loaded.stream_ = stream_;
    loaded.stream_scales_ = b.packed_scales(k.begin, columns.begin);
    return loaded;
  }
  product.scales = b.scales(k, columns, tile.scratch + scales_offset_);
  if (widens_b_) widen_b(product, reinterpret_cast<std::byte*>(tile.scratch + widened_offset_));

  if (needs_column_sums_) {
    IntegerProduct of_ones = product;
    of_ones.rows = 1;
    of_ones.a = encoded_row(tile, row_of_ones()) + group_offset;
    product.column_sums = of_ones.exact = reinterpret_cast<int32_t*>(tile.scratch + column_sums_offset_);
    simd_.multiply_integers(of_ones);
  }
  if (b_.is_packed() && shape_.rows > kFewRows) {  // A stream is fetched as it goes.
    product.next = b.packed(block.next_depth.begin, block.next_column);
    product.next_bytes = b.packed_bytes(block.next_depth.size);
  }
  return loaded;
}

void IntegerArithmetic::Loaded::multiply(Range rows, int64_t index, int64_t count, float* c,
                                         const Delivery& delivery) const {
  IntegerProduct part = product_;
  part.rows = rows.size;
  part.a += rows.begin * part.a_stride;
  part.c = c;
  part.delivery = delivery;
  if (stream_) return stream_(part, stream_scales_);

  const Range fetched = Range{0, product_.next_bytes}.share(index, count);
  part.next.data += fetched.begin;
  part.next_bytes = fetched.size;
  if (stores_int32_) part.exact = reinterpret_cast<int32_t*>(c);
  if (part.depth > 0) return simd_->multiply_integers(part);
  std::fill_n(c, rows.size * part.c_stride, 0);
}

}  // namespace tilefuse::cpu
