// The two ways to multiply a matmul's operands. The kernel owns the tiles, the phases and the epilogue; an
// arithmetic brings each block along K into the form that its inner loop reads, and runs that loop.
#pragma once

#include "backend/cpu/matmul/operand.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cpu {

// The product that a kernel is bound to, once the batch has been merged into the rows as far as it can be.
struct ProductShape {
  ir::Extents batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// A tile's part of the product, for one range of K.
struct ProductBlock {
  const Grid::Cell& cell;
  Range depth;
  bool is_first;
  // Where the thread will most likely be next.
  Range next_depth;
  int64_t next_column;
};

class FloatArithmetic {
 public:
  static constexpr int64_t kRegisterRows = 6;

  FloatArithmetic(const KernelContext& context, const Operand& a, const Operand& b);

  // K may be split at multiples of this.
  int64_t depth_unit() const { return kStep; }
  OperandCosts bind(const ProductShape& shape);
  // Takes scratch memory, and gives the work that comes before the tiles.
  Work plan(const MatMulTiles& tiles, ScratchLayout& scratch);
  void prepare(const Tile& /*tile*/) const {}
  // Whether the inner loop that it is bound to heeds a Delivery.
  bool delivers() const { return in_registers_ == nullptr; }

  class Loaded {
   public:
    // Multiplies some of the block's rows. They are strip `index` of `count`, and c is a tile wide.
    void multiply(Range rows, int64_t index, int64_t count, float* c, const Delivery& delivery = {}) const;

   private:
    friend class FloatArithmetic;

    const Primitives* simd_;
    Product product_;
    PackedMultiply in_registers_ = nullptr;
    PackedCodes codes_;
    Scales scales_;
  };
  Loaded load(const ProductBlock& block, const Tile& tile) const;

 private:
  const Primitives& simd_;
  const Operand& a_;
  const Operand& b_;
  // Whether the inner loop can read an operand where it is.
  bool is_a_ready_ = false;
  bool is_b_ready_;
  PackedMultiply in_registers_ = nullptr;
  int64_t tile_columns_ = 0;
  int64_t a_offset_ = 0;
  int64_t b_offset_ = 0;
  int64_t decode_offset_ = 0;
};

// A first phase turns the rows of a into groups of int8, by rounding them or by taking their codes.
class IntegerArithmetic {
 public:
  static constexpr int64_t kRegisterRows = 12;  // Whole tiles, whether they have 4 rows or 6.

  IntegerArithmetic(const KernelContext& context, const Operand& a, const Operand& b);

  int64_t depth_unit() const { return group_; }
  OperandCosts bind(const ProductShape& shape);
  Work plan(const MatMulTiles& tiles, ScratchLayout& scratch);
  void prepare(const Tile& tile) const;
  bool delivers() const { return shape_.depth > 0 && !stores_int32_; }

  class Loaded {
   public:
    void multiply(Range rows, int64_t index, int64_t count, float* c, const Delivery& delivery = {}) const;

   private:
    friend class IntegerArithmetic;

    const Primitives* simd_;
    IntegerProduct product_;
    bool stores_int32_;
    RowStream stream_ = nullptr;
    PackedCodes stream_scales_;
  };
  Loaded load(const ProductBlock& block, const Tile& tile) const;

 private:
  std::byte* encoded_row(const Tile& tile, int64_t row) const {
    return reinterpret_cast<std::byte*>(tile.workspace) + row * row_bytes_;
  }
  // The row after all of a's. Its product is the sums of b's columns.
  int64_t row_of_ones() const { return shape_.batch.product() * shape_.rows; }
  RowEncoding row_encoding() const;
  void round_values(const OperandMatrix& a, int64_t row, std::byte* to, float* scratch) const;
  void take_codes(const OperandMatrix& a, int64_t row, std::byte* to, float* scratch) const;
  PackedCodes pack_block(const OperandMatrix& b, Range depth, Range columns, float* scratch) const;
  void widen_b(IntegerProduct& product, std::byte* scratch) const;

  const Primitives& simd_;
  const Operand& a_;
  const Operand& b_;
  int64_t rounding_block_;
  bool rotates_;
  bool stores_int32_;
  bool needs_column_sums_;

  ProductShape shape_{};
  int64_t group_ = kStep;
  int64_t group_bytes_ = 0;
  int64_t row_bytes_ = 0;
  Grid rows_to_encode_;
  RowStream stream_ = nullptr;
  bool widens_b_ = false;
  int64_t tile_columns_ = 0;
  int64_t row_offset_ = 0;
  int64_t decode_offset_ = 0;
  int64_t b_offset_ = 0;
  int64_t widened_offset_ = 0;
  int64_t scales_offset_ = 0;
  int64_t column_sums_offset_ = 0;
};

}  // namespace tilefuse::cpu
