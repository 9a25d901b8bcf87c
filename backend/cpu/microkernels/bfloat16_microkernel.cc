// The microkernel that multiplies bfloat16 by the CPU's dot product. A first phase rounds the rows of a, and
// the panels of b are read where they lie.
#include "backend/cpu/microkernels/microkernel.h"

namespace tilefuse::cpu {
namespace {

constexpr int64_t kPerWord = Bfloat16Loops::kPerWord;

class Bfloat16Microkernel final : public Microkernel {
 public:
  explicit Bfloat16Microkernel(const MicrokernelContext& context)
      : loops_(context.simd.bfloat16.value()),
        tile_rows_(context.simd.floats.tile_rows),
        a_(*context.a),
        b_(context.b) {}

  MicrokernelTraits bind(const ProductShape& shape) override {
    shape_ = shape;
    constexpr int64_t kElementBytes = kFloatBytes / kPerWord;
    return {.row_unit = tile_rows_,
            .split_unit = kStep,
            .depth_unit = kSumLength,
            .cached_depth = depth_in_l1(tile_rows_, kElementBytes),
            .element_bytes = kElementBytes,
            .streams_b = shape.rows <= kFewRows,
            .places_rows = true,
            .label = ", bfloat16"};
  }

  Work plan(const MatMulTiles& /*tiles*/, ScratchLayout& scratch) override {
    product_ = scratch.take<Product>();
    row_offset_ = scratch.take(shape_.depth);
    decode_offset_ = scratch.take(a_.decode_scratch_floats(shape_.depth));
    const int64_t bytes = ir::byte_count(ElementType::kFloat32, {shape_.row_count(), row_words()});
    return {.workspace_floats = bytes / kFloatBytes};
  }

  void place_row(const OperandMatrix& a, int64_t row, int64_t place, const Tile& tile) const override {
    const float* values = a.row(row, shape_.depth, tile.scratch + row_offset_, tile.scratch + decode_offset_);
    loops_.pair_row(values, shape_.depth, paired_row(place, tile));
  }

  void pack(const ProductBlock& block, const Tile& tile) const override {
    const auto& [batch, rows, columns] = block.cell;
    const OperandMatrix b = b_.at(batch);
    const PackedCodes panels = b.packed(block.depth.begin, columns.begin);
    Product& product = product_.make(tile) = {
        .panels = ceil_div(columns.size, kPanel),
        .depth = block.depth.size / kPerWord,
        .a = paired_row(shape_.row_number(batch, rows.begin), tile) + block.depth.begin / kPerWord,
        .a_stride = row_words(),
        .b = reinterpret_cast<const float*>(panels.data),
        .b_stride = panels.panel_bytes / kFloatBytes,
        .c_stride = block.sums_stride,
        .accumulate = !block.is_first};
    if (rows.size == 1) return;  // It reads its weights as fast as they can come.
    product.next = b.packed(block.next_depth.begin, block.next_column);
    product.next_bytes = b.packed_bytes(block.next_depth.size);
  }

  void multiply(const Strip& strip, const Tile& tile) const override {
    loops_.multiply(strip.part_of(product_.in(tile)));
  }

 private:
  // An odd number of cache lines, so that the rows of a tile do not compete for one set.
  int64_t row_words() const { return padded(shape_.depth / kPerWord) | kPanel; }
  float* paired_row(int64_t place, const Tile& tile) const { return tile.workspace + place * row_words(); }

  const Bfloat16Loops& loops_;
  int64_t tile_rows_;
  const Operand& a_;
  const Operand& b_;

  ProductShape shape_{};
  ScratchObject<Product> product_;
  int64_t row_offset_ = 0;
  int64_t decode_offset_ = 0;
};

}  // namespace

constexpr MicrokernelKind kBfloat16Microkernel{
    .takes =
        [](const MicrokernelContext& context) {
          return context.simd.bfloat16 && context.product.rounds_to_bfloat16 &&
                 context.product.has_even_depth && context.b.is_packed();
        },
    .make = make_as<Bfloat16Microkernel>,
};

}  // namespace tilefuse::cpu
