// A tile sums its part of the product in float32 scratch, block by block along K, and then runs the
// epilogue on it while it is still in the cache. With split K, each part of K is a tile of its own, and
// a second phase adds the parts in order and runs the epilogue.
#include "ir/ops/matmul.h"

#include <fmt/format.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/panels.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {
namespace {

class MatMulKernel final : public TiledKernel {
 public:
  MatMulKernel(const KernelContext& context, const ir::MatMul& op)
      : TiledKernel(context),
        epilogue_(op.epilogue, context.simd),
        is_b_packed_(context.plan.layout_of(context.step.inputs[1]) == kPanelLayout),
        splits_(context.step.tuning.k_splits),
        views_(1 + context.step.inputs.size()) {}

  void run(const Tile& tile) const override {
    const int64_t cells = grid_.count();
    const Grid::Cell cell = grid_[tile.index % cells];
    float* sums = splits_ == 1 ? tile.scratch + sums_offset_ : tile.workspace + tile.index * tile_floats();
    if (tile.phase == 0)
      return multiply(cell, Range{0, depth_}.share(tile.index / cells, splits_), sums, tile.scratch);

    const Loop add = simd().find_loop(ir::Function::kAdd, ElementType::kFloat32);
    for (int64_t part = 1; part < splits_; ++part) {
      add(Lanes::of(sums, tiles_.columns), Lanes::of(sums + part * cells * tile_floats(), tiles_.columns), {},
          cell.rows.size, padded(cell.columns.size), sums, tiles_.columns);
    }
    const ProgramInputs inputs(Matrix::of_floats(sums, tiles_.columns), sides(), cell);
    epilogue_.run(inputs, cell.rows.size, cell.columns.size, matrix_at(views_[kOutput], cell), tile.scratch);
  }

  std::string describe_tile() const override {
    return fmt::format("{}x{}x{}{}", tiles_.rows, tiles_.columns, tiles_.depth,
                       splits_ > 1 ? fmt::format(", K in {}", splits_) : "");
  }

 private:
  static constexpr size_t kOutput = 0;
  static constexpr size_t kA = 1;
  static constexpr size_t kB = 2;
  static constexpr size_t kFirstSide = 3;

  std::span<const ir::TensorView> sides() const { return std::span(views_).subspan(kFirstSide); }
  int64_t tile_floats() const { return tiles_.rows * tiles_.columns; }

  // Puts all tensors on the axes [batch..., rows, last], where b has a stride of 0 along the rows, and
  // merges what can be merged: against a shared weight, the whole batch becomes more rows.
  void align_views(const ir::Evaluation& tensors) {
    const ir::Extents& shape = tensors.output().shape;
    const size_t row_axis = shape.size() - 2;
    views_[kOutput] = tensors.output();
    for (size_t i = kFirstSide; i < views_.size(); ++i) views_[i] = tensors.inputs[i - 1].broadcast_to(shape);

    ir::Extents a_shape = shape;
    depth_ = a_shape.back() = tensors.inputs[0].shape.back();
    views_[kA] = tensors.inputs[0].broadcast_to(a_shape);

    ir::TensorView b = tensors.inputs[1];
    const int64_t b_columns = b.shape.back();
    if (is_b_packed_) {
      b.shape.back() = padded(b_columns);
      b.strides = ir::row_major_strides(b.shape);
      b.strides[b.rank() - 2] = kPanel;
      b.shape.back() = b_columns;
    }
    b_depth_stride_ = b.strides[b.rank() - 2];
    views_[kB] = b.narrowed(b.rank() - 2, 0, 1).broadcast_to(shape);
    // A single column is broadcast if a side input is wider. Then it has to be converted like any other.
    b_panel_stride_ = views_[kB].strides.back() * (is_b_packed_ ? depth_ * kPanel : kPanel);
    is_b_ready_ = is_b_packed_ && b.type == ElementType::kFloat32 && b_columns == shape.back();

    ir::coalesce_axes(views_, 1, 2);
    // With a single row, the axis that is left in its place may be one along which b changes.
    if (shape[row_axis] == 1 && views_[kB].strides[views_[kB].rank() - 2] != 0) {
      for (ir::TensorView& view : views_) {
        view.shape.push_back(std::exchange(view.shape.back(), 1));
        view.strides.push_back(std::exchange(view.strides.back(), 0));
      }
    }
  }

  Work divide(const ir::Evaluation& tensors) override {
    align_views(tensors);
    const ir::Extents& shape = views_[kOutput].shape;
    const ir::Extents batch = shape.first(shape.size() - 2);
    const int64_t rows = shape[batch.size()];
    is_a_ready_ = matrix_at(views_[kA], ir::Extents()).has_float_rows();
    tiles_ = choose_matmul_tiles({batch.product() * splits_, rows, shape.back(), ceil_div(depth_, splits_),
                                  !is_a_ready_, !is_b_ready_},
                                 step().tuning, threads());
    grid_ = {batch, {rows, tiles_.rows}, {shape.back(), tiles_.columns}};

    ScratchLayout scratch;
    scratch.take(epilogue_.scratch_floats());
    sums_offset_ = scratch.take(tile_floats());
    a_offset_ = scratch.take(is_a_ready_ ? 0 : tiles_.rows * padded(tiles_.depth));
    b_offset_ = scratch.take(is_b_ready_ ? 0 : tiles_.depth * tiles_.columns);
    const int64_t cells = grid_.count();
    if (splits_ == 1) return {{cells}, scratch.size()};
    return {{cells * splits_, cells}, scratch.size(), cells * splits_ * tile_floats()};
  }

  // Sums the cell over one range of K and, unless K is split, finishes it.
  void multiply(const Grid::Cell& cell, Range depth, float* sums, float* scratch) const {
    const Matrix a = matrix_at(views_[kA], cell.batch).at(cell.rows.begin, depth.begin);
    PanelRow b{matrix_at(views_[kB], cell.batch), b_panel_stride_};
    b.first.row_stride = b_depth_stride_;
    b = b.at(depth.begin, 0);

    Product product{.rows = cell.rows.size,
                    .panels = ceil_div(cell.columns.size, kPanel),
                    .c = sums,
                    .c_stride = tiles_.columns};
    const Partition blocks{depth.size, tiles_.depth};
    const int64_t last_block = std::max<int64_t>(blocks.count() - 1, 0);  // An empty K still clears the sums.
    for (int64_t block = 0; block <= last_block; ++block) {
      const Range k = blocks[block];
      product.depth = k.size;
      product.accumulate = block > 0;
      set_a(product, a.at(0, k.begin), scratch + a_offset_);
      set_b(product, b.at(k.begin, cell.columns.begin), cell.columns.size, scratch + b_offset_);
      if (is_b_ready_) {
        // After this tile's last block, the thread will most likely take the tile to its right.
        const int64_t right = cell.columns.begin + tiles_.columns;
        const Range next = blocks[block < last_block ? block + 1 : 0];
        const int64_t column = block < last_block             ? cell.columns.begin
                               : right < grid_.columns.extent ? right
                                                              : 0;
        product.next_b = b.at(next.begin, column).first.floats();
        product.next_depth = next.size;
      }
      block == last_block&& splits_ == 1 ? multiply_and_finish(product, cell, scratch)
                                         : simd().multiply(product);
    }
  }

  void set_a(Product& product, const Matrix& block, float* scratch) const {
    product.a = is_a_ready_ ? block.floats() : scratch;
    product.a_stride = is_a_ready_ ? block.row_stride : padded(product.depth);
    if (!is_a_ready_) simd().load(block, product.rows, product.depth, scratch, product.a_stride);
  }

  void set_b(Product& product, const PanelRow& block, int64_t columns, float* scratch) const {
    product.b = is_b_ready_ ? block.first.floats() : scratch;
    product.b_stride = is_b_ready_ ? block.panel_stride : product.depth * kPanel;
    if (!is_b_ready_) block.load(simd(), product.depth, columns, scratch);
  }

  // The last block goes a few rows at a time, so that the epilogue finds the sums in L1, and its other
  // tensors have been on their way while the sums were made.
  void multiply_and_finish(const Product& whole, const Grid::Cell& cell, float* scratch) const {
    constexpr int64_t kStripRows = 24;
    const Partition strips = Partition::even(whole.rows, kStripRows, /*whole register tiles*/ 6);
    const int64_t columns = cell.columns.size;
    ProgramInputs inputs(Matrix::of_floats(whole.c, whole.c_stride), sides(), cell);
    Matrix output = matrix_at(views_[kOutput], cell);
    const std::span<Matrix> side_inputs = inputs.matrices().subspan(1);
    Product part = whole;
    for (int64_t index = 0; index < strips.count(); ++index) {
      part.rows = strips[index].size;
      part.next_depth = Range{0, whole.next_depth}.share(index, strips.count()).size;
      prefetch<Intent::kWrite>(output, part.rows, columns);
      for (const Matrix& side : side_inputs) prefetch<Intent::kRead>(side, part.rows, columns);
      simd().multiply(part);
      inputs.matrices().front() = Matrix::of_floats(part.c, part.c_stride);
      epilogue_.run(inputs, part.rows, columns, output, scratch);

      part.a += part.rows * part.a_stride;
      if (part.accumulate) part.c += part.rows * part.c_stride;  // Otherwise each strip reuses the first's.
      part.next_b += part.next_depth * kPanel;
      output = output.at(part.rows, 0);
      for (Matrix& side : side_inputs) side = side.at(part.rows, 0);
    }
  }

  VectorProgram epilogue_;
  bool is_b_packed_;
  int64_t splits_;

  std::vector<ir::TensorView> views_;
  int64_t depth_ = 0;
  int64_t b_depth_stride_ = 0;
  int64_t b_panel_stride_ = 0;
  // Whether `multiply` can read an operand where it is.
  bool is_a_ready_ = false;
  bool is_b_ready_ = false;
  MatMulTiles tiles_{};
  Grid grid_;
  int64_t sums_offset_ = 0;
  int64_t a_offset_ = 0;
  int64_t b_offset_ = 0;
};

}  // namespace

bool is_tuned_matmul(const ir::Op& op, std::span<const ir::Type> inputs) {
  const auto* matmul = op.as<ir::MatMul>();
  return matmul && ir::is_float32_or_half(inputs[0].element) && matmul->epilogue.fits_float_lanes();
}

KernelPointer make_matmul(const KernelContext& context) {
  if (!is_tuned_matmul(context.step.op, context.plan.types_of(context.step.inputs))) return nullptr;
  return std::make_unique<MatMulKernel>(context, *context.step.op.as<ir::MatMul>());
}

}  // namespace tilefuse::cpu
