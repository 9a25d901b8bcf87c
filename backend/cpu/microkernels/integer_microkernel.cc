// The microkernel that multiplies integers. A first phase turns the rows of a into groups of int8, by
// rounding them or by taking their codes.
#include <numeric>

#include "backend/cpu/microkernels/microkernel.h"
#include "backend/cpu/prefetch.h"

namespace tilefuse::cpu {
namespace {

// Fewer rows at a time would not repay loading a block of weights.
constexpr int64_t kFewestRows = 12;
// Long groups may go to AMX, and these rows fill its tiles as well as the registers of any other set.
constexpr int64_t kTiledRows = 48;

// uint8 codes are moved into int8's range, and their zero point with them.
float shift_of(ElementType codes) { return codes == ElementType::kUint8 ? 128 : 0; }

// The longest run along K whose exact sum may be taken before any scale applies.
int64_t choose_group(int64_t a_block, const Operand& b, int64_t depth) {
  constexpr int64_t kMostNibbles = 32;
  constexpr int64_t kMostBytes = 1 << 15;  // Times 255 squared, it still fits int32.
  const int64_t whole = round_up(std::max<int64_t>(depth, 1), kStep);
  if (b.encoding().decoded == ElementType::kInt32) return whole;
  const int64_t limit = QuadFormat::of(b.codes()).fits_nibbles() ? kMostNibbles : kMostBytes;
  const int64_t shared = std::gcd(a_block, b.encoding().block_from_end(1));
  return std::min(whole, shared == ir::Encoding::kWhole || shared > limit ? std::gcd(shared, limit) : shared);
}

class IntegerMicrokernel final : public Microkernel {
 public:
  explicit IntegerMicrokernel(const MicrokernelContext& context);

  MicrokernelTraits bind(const ProductShape& shape) override;
  Work plan(const MatMulTiles& tiles, ScratchLayout& scratch) override;
  void place_row(const OperandMatrix& a, int64_t row, int64_t place, const Tile& tile) const override;
  void pack(const ProductBlock& block, const Tile& tile) const override;
  void multiply(const Strip& strip, const Tile& tile) const override;

 private:
  struct Packed {
    IntegerProduct product;
    PackedCodes stream_scales;
  };

  std::byte* encoded_row(const Tile& tile, int64_t row) const {
    return reinterpret_cast<std::byte*>(tile.workspace) + row * row_bytes_;
  }
  // The row after all of a's. Its product is the sums of b's columns.
  int64_t row_of_ones() const { return shape_.row_count(); }
  RowEncoding row_encoding() const;
  void round_values(const OperandMatrix& a, int64_t row, std::byte* to, float* scratch) const;
  void take_codes(const OperandMatrix& a, int64_t row, std::byte* to, float* scratch) const;
  PackedCodes pack_block(const OperandMatrix& b, Range depth, Range columns, float* scratch) const;
  void widen_b(IntegerProduct& product, std::byte* scratch) const;

  const InstructionSet& simd_;
  ProductKind product_;
  const Operand& a_;
  const Operand& b_;
  bool is_b_ready_;
  bool needs_column_sums_;

  ProductShape shape_{};
  int64_t group_ = kStep;
  int64_t group_bytes_ = 0;
  int64_t row_bytes_ = 0;
  RowStream stream_ = nullptr;
  bool widens_b_ = false;
  ScratchObject<Packed> packed_;
  int64_t row_offset_ = 0;
  int64_t decode_offset_ = 0;
  int64_t b_offset_ = 0;
  int64_t widened_offset_ = 0;
  int64_t scales_offset_ = 0;
  int64_t column_sums_offset_ = 0;
};

IntegerMicrokernel::IntegerMicrokernel(const MicrokernelContext& context)
    : simd_(context.simd),
      product_(context.product),
      a_(*context.a),
      b_(context.b),
      is_b_ready_(b_.layout() == kQuadLayout),
      needs_column_sums_(product_.rounding_block == 0 &&
                         (a_.encoding().has_zero_point || shift_of(a_.codes()) != 0)) {}

MicrokernelTraits IntegerMicrokernel::bind(const ProductShape& shape) {
  shape_ = shape;
  const int64_t a_block =
      product_.rounding_block > 0 ? product_.rounding_block : a_.encoding().block_from_end(0);
  group_ = choose_group(a_block, b_, shape.depth);
  group_bytes_ = simd_.integers.group_bytes(group_, b_.codes());
  // An odd number of cache lines, so that the rows of a tile do not compete for one set.
  row_bytes_ = round_up(ceil_div(shape.depth, group_) * group_bytes_, kAlignment) | kAlignment;
  const std::optional<ElementType> scales = b_.packed_scale_type();
  const bool is_stream = shape.rows == 1 && scales && group_ == kUsualGroup && b_.block_rows == kUsualGroup &&
                         shape.depth % kUsualGroup == 0 && !b_.has_zeros() && !needs_column_sums_;
  stream_ = is_stream ? simd_.integers.find_row_stream(b_.codes(), *scales) : nullptr;
  const int64_t unit = std::lcm(group_, QuadFormat::of(b_.codes()).run());
  // Integers read so little that 64 columns of bytes in a quarter of L2 will do.
  return {.row_unit = round_up(group_ > kUsualGroup ? kTiledRows : kFewestRows, simd_.integers.tile_rows),
          .split_unit = unit,
          .depth_unit = unit,
          .cached_depth = l2_cache_bytes() / 4 / 64,
          .element_bytes = 1,
          .converts_b = !is_b_ready_,
          .streams_b = shape.rows <= kFewRows,
          .takes_post_ops = shape.depth > 0 && !product_.gives_int32,
          .places_rows = true,
          .label = ", int8"};
}

Work IntegerMicrokernel::plan(const MatMulTiles& tiles, ScratchLayout& scratch) {
  const int64_t depth = std::max<int64_t>(shape_.depth, 1);
  packed_ = scratch.take<Packed>();
  row_offset_ = scratch.take(depth);
  decode_offset_ = scratch.take(a_.decode_scratch_floats(depth));
  b_offset_ = scratch.take(is_b_ready_ ? 0 : quad_rows(b_.codes(), tiles.depth) * tiles.columns);
  const int bits = QuadFormat::of(b_.codes()).bits;
  widens_b_ = !stream_ && bits < 8 && (bits != 4 || tiles.rows >= simd_.integers.rows_to_widen);
  widened_offset_ = scratch.take(widens_b_ ? quad_rows(ElementType::kUint8, tiles.depth) * tiles.columns : 0);
  scales_offset_ = scratch.take(stream_ ? 0 : b_.scales_scratch_floats(tiles.depth, tiles.columns));
  column_sums_offset_ = scratch.take(needs_column_sums_ ? ceil_div(tiles.depth, group_) * tiles.columns : 0);
  const int64_t bytes = ir::byte_count(ElementType::kUint8, {row_of_ones() + 1, row_bytes_});
  return {.workspace_floats = bytes / kFloatBytes};
}

RowEncoding IntegerMicrokernel::row_encoding() const {
  return {group_, b_.codes(), b_.shared_zero(), product_.rounding_block > 0};
}

void IntegerMicrokernel::place_row(const OperandMatrix& a, int64_t row, int64_t place,
                                   const Tile& tile) const {
  std::byte* to = encoded_row(tile, place);
  // Codes are stored a few at a time, and each store would wait its turn for a line that was read elsewhere.
  prefetch<Intent::kWrite>(Matrix::of_bytes(to, 0), 1, row_bytes_);
  if (product_.rounding_block > 0) {
    round_values(a, row, to, tile.scratch);
  } else {
    take_codes(a, row, to, tile.scratch);
  }
  if (needs_column_sums_ && place == 0) {
    float* ones = tile.scratch + row_offset_;
    std::fill_n(ones, shape_.depth, 1);
    simd_.integers.encode_row(ones, shape_.depth, row_encoding(), encoded_row(tile, row_of_ones()));
  }
}

void IntegerMicrokernel::round_values(const OperandMatrix& a, int64_t row, std::byte* to,
                                      float* scratch) const {
  float* own = scratch + row_offset_;
  const float* values = a.row(row, shape_.depth, own, scratch + decode_offset_);
  if (product_.is_rotated) simd_.integers.rotate_row(values, shape_.depth, own);
  simd_.integers.encode_row(product_.is_rotated ? own : values, shape_.depth, row_encoding(), to);
}

void IntegerMicrokernel::take_codes(const OperandMatrix& a, int64_t row, std::byte* to,
                                    float* scratch) const {
  float* values = scratch + row_offset_;
  RowEncoding encoding = row_encoding();
  encoding.factor = 1 / QuadFormat::of(a_.codes()).unit;
  encoding.shift = shift_of(a_.codes());
  simd_.load(a.codes().at(row, 0), 1, shape_.depth, values, 0);
  simd_.integers.encode_row(values, shape_.depth, encoding, to);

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

PackedCodes IntegerMicrokernel::pack_block(const OperandMatrix& b, Range depth, Range columns,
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

void IntegerMicrokernel::widen_b(IntegerProduct& product, std::byte* scratch) const {
  PackedCodes panel = std::exchange(product.b, {scratch, b_.codes(), product.depth * kPanel});
  for (int64_t index = 0; index < product.panels; ++index, panel.data += panel.panel_bytes) {
    simd_.integers.widen_quads(panel, product.depth, scratch + index * product.b.panel_bytes);
  }
  product.is_b_widened = true;
}

void IntegerMicrokernel::pack(const ProductBlock& block, const Tile& tile) const {
  const auto& [batch, rows, columns] = block.cell;
  const Range k = block.depth;
  const int64_t group_offset = k.begin / group_ * group_bytes_;
  Packed& packed = packed_.make(tile);
  IntegerProduct& product =
      packed.product = {.panels = ceil_div(columns.size, kPanel),
                        .depth = round_up(k.size, kStep),
                        .group = group_,
                        .a = encoded_row(tile, shape_.row_number(batch, rows.begin)) + group_offset,
                        .a_stride = row_bytes_,
                        .c_stride = block.sums_stride,
                        .accumulate = !block.is_first};
  if (k.size == 0) return;

  const OperandMatrix b = b_.at(batch);
  product.b =
      is_b_ready_ ? b.packed(k.begin, columns.begin) : pack_block(b, k, columns, tile.scratch + b_offset_);
  if (stream_) {
    packed.stream_scales = b.packed_scales(k.begin, columns.begin);
    return;
  }
  product.scales = b.scales(k, columns, tile.scratch + scales_offset_);
  if (widens_b_) widen_b(product, reinterpret_cast<std::byte*>(tile.scratch + widened_offset_));

  if (needs_column_sums_) {
    IntegerProduct of_ones = product;
    of_ones.rows = 1;
    of_ones.a = encoded_row(tile, row_of_ones()) + group_offset;
    product.column_sums = of_ones.exact = reinterpret_cast<int32_t*>(tile.scratch + column_sums_offset_);
    simd_.integers.multiply(of_ones);
  }
  if (b_.is_packed() && shape_.rows > kFewRows) {  // A stream is fetched as it goes.
    product.next = b.packed(block.next_depth.begin, block.next_column);
    product.next_bytes = b.packed_bytes(block.next_depth.size);
  }
}

void IntegerMicrokernel::multiply(const Strip& strip, const Tile& tile) const {
  const Packed& packed = packed_.in(tile);
  IntegerProduct part = strip.part_of(packed.product);
  if (part.depth == 0) {
    std::fill_n(part.c, part.rows * part.c_stride, 0);
    return;
  }
  if (stream_) return stream_(part, packed.stream_scales);
  if (product_.gives_int32) part.exact = reinterpret_cast<int32_t*>(part.c);
  simd_.integers.multiply(part);
}

}  // namespace

const MicrokernelKind kIntegerMicrokernel{
    .takes =
        [](const MicrokernelContext& context) {
          const ProductKind& product = context.product;
          return product.rows == ProductKind::Rows::kDense &&
                 (product.has_integer_codes || product.rounding_block > 0);
        },
    .make = make_as<IntegerMicrokernel>,
};

}  // namespace tilefuse::cpu
