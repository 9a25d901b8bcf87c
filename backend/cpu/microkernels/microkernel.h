// What MatMul and Conv multiply with. A kernel cuts its result into tiles, walks K in blocks and runs the
// epilogue. Its microkernel owns the rest: the register tile, the packing of each block, and the inner loop.
//
//   microkernel->pack(block, tile);
//   for (each strip of the block's rows) microkernel->multiply(strip, tile);
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "backend/cpu/microkernels/operand.h"

namespace tilefuse::cpu {

// What a step multiplies, as far as its op and its types tell.
struct ProductKind {
  enum class Rows {
    kDense,    // Those of the operand a.
    kWindows,  // A convolution's, which lie in a patch of its input.
  };

  Rows rows = Rows::kDense;
  bool has_integer_codes = false;  // Both operands' codes can be multiplied as they are.
  int64_t rounding_block = 0;      // This and the next two are as in ir::MatMul.
  bool is_rotated = false;
  bool rounds_to_bfloat16 = false;
  bool has_even_depth = false;
  bool gives_int32 = false;  // The exact sums, in place of floats.
  int64_t tap_depth = 0;     // The rows of b for each tap of a window.
};

// A product's sizes, once the batch has been merged into the rows as far as it can be.
struct ProductShape {
  ir::Extents batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  // If not 0, the kernel lays this many rows of a out itself, by `place_row`. A block's rows are then such
  // places, at most `rows` of them, and its batch is an index into b alone.
  int64_t places = 0;

  int64_t row_count() const { return places > 0 ? places : batch.product() * rows; }
  // Counted through the whole batch.
  int64_t row_number(const ir::Extents& matrix, int64_t row) const {
    return places > 0
               ? row
               : ir::TensorView::dense(ElementType::kUint8, batch, nullptr).offset_of(matrix) * rows + row;
  }
};

// The tiles of a first phase that goes over the rows of a.
inline Grid rows_to_place(const ProductShape& shape, int threads) {
  constexpr int64_t kFewestElements = 1024;  // Fewer would not repay a phase on several threads.
  constexpr int64_t kMostElements = 8192;
  const int64_t depth = std::max<int64_t>(shape.depth, 1);
  const int64_t rows = std::clamp(ceil_div(shape.batch.product() * shape.rows, threads),
                                  ceil_div(kFewestElements, depth), ceil_div(kMostElements, depth));
  return {shape.batch, Partition::even(shape.rows, rows), {shape.depth, depth}};
}

// A register tile's rows stay in a third of L1 while the panels of b stream past them from L2.
inline int64_t depth_in_l1(int64_t tile_rows, int64_t element_bytes) {
  return l1_cache_bytes() / 3 / (tile_rows * element_bytes) / kSumLength * kSumLength;
}

// The rows of a convolution's block: see GatheredProduct.
struct Windows {
  const float* patch = nullptr;
  std::span<const int64_t> offsets;
  std::span<const Segment> segments;  // Their offsets into b count from the start of the block.
  int64_t row_step =
      0;  // These two are for codes: see CodeProduct. A tap is padded to a multiple of four codes.
  uint8_t zero = 0;
};

// A tile's part of the product, for one range of K.
struct ProductBlock {
  const Grid::Cell& cell;
  Range depth;
  bool is_first;  // If not, it adds to the sums.
  int64_t sums_stride;
  // Where the thread will most likely be next, so that those weights can be prefetched.
  Range next_depth;
  int64_t next_column;
  Windows windows{};
};

// Some of a block's rows.
struct Strip {
  Range rows;
  float* sums;
  PostOps post_ops{};
  // It is strip `index` of `count`, and prefetches that share of the next block.
  int64_t index = 0;
  int64_t count = 1;
  EpilogueRows upcoming{};

  Range share_of(int64_t size) const { return Range{0, size}.share(index, count); }

  // Of a block's Product or IntegerProduct.
  auto part_of(auto product) const {
    product.rows = rows.size;
    product.a += rows.begin * product.a_stride;
    product.c = sums;
    product.post_ops = post_ops;
    const Range fetched = share_of(product.next_bytes);
    product.next.data += fetched.begin;
    product.next_bytes = fetched.size;
    return product;
  }
};

class Microkernel {
 public:
  virtual ~Microkernel() = default;

  // The operands must be bound first.
  virtual MicrokernelTraits bind(const ProductShape& shape) = 0;
  // Takes scratch memory for blocks of up to this size, and gives the workspace and the tiles of `prepare`.
  virtual Work plan(const MatMulTiles& tiles, ScratchLayout& scratch) = 0;

  // A convolution's first phase, which packs the weights that many tiles share.
  virtual void prepare(const Tile& /*tile*/) const {}
  // A matmul's first phase calls this for each row, if the traits ask for it.
  virtual void place_row(const OperandMatrix& /*a*/, int64_t /*row*/, int64_t /*place*/,
                         const Tile& /*tile*/) const {}
  // Brings a block into the form that the inner loop reads. It stays in the tile's scratch memory.
  virtual void pack(const ProductBlock& block, const Tile& tile) const = 0;
  virtual void multiply(const Strip& strip, const Tile& tile) const = 0;
};

// What a microkernel is made from. The operands must outlive it.
struct MicrokernelContext {
  const InstructionSet& simd;  // Its inner loops, and with them its register tile, come from here.
  ProductKind product;
  const Operand* a;  // Only for dense rows.
  const Operand& b;
};

struct MicrokernelKind {
  bool (*takes)(const MicrokernelContext& context);
  std::unique_ptr<Microkernel> (*make)(const MicrokernelContext& context);
};

template <class T>
std::unique_ptr<Microkernel> make_as(const MicrokernelContext& context) {
  return std::make_unique<T>(context);
}

extern const MicrokernelKind kBfloat16Microkernel;
extern const MicrokernelKind kCodeMicrokernel;
extern const MicrokernelKind kDenseMicrokernel;
extern const MicrokernelKind kIntegerMicrokernel;
extern const MicrokernelKind kWindowMicrokernel;

std::unique_ptr<Microkernel> make_microkernel(const MicrokernelContext& context);

}  // namespace tilefuse::cpu
