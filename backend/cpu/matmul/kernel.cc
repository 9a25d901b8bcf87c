// A tile sums its part of the product in scratch memory, block by block along K, and then runs the epilogue
// on it while it is still in the cache. With split K, each part of K is a tile of its own, and a last phase
// adds the parts in order and runs the epilogue.
#include <fmt/format.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/matmul/indexed_kernel.h"
#include "backend/cpu/matmul/product_views.h"
#include "backend/cpu/matmul/row_prologue.h"
#include "backend/cpu/microkernels/microkernel.h"
#include "backend/cpu/microkernels/register_epilogue.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/vector_program.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cpu {
namespace {

bool has_int32_product(const ir::MatMul& op) { return op.a.has_scale && op.a.decoded == ElementType::kInt32; }

class MatMulKernel final : public TiledKernel {
 public:
  MatMulKernel(const KernelContext& context, const ir::MatMul& op, const ProductKind& product)
      : TiledKernel(context),
        op_(op),
        a_(context, op.a, op.left<runtime::ValueId>(context.step.inputs)),
        b_(context, op.b, op.right<runtime::ValueId>(context.step.inputs)),
        microkernel_(make_microkernel({context.simd, product, &a_, b_})),
        epilogue_(op.epilogue, context.simd),
        leading_(op.epilogue),
        rest_of_epilogue_(leading_.rest(), context.simd),
        splits_(has_int32_product(op) ? 1 : context.step.tuning.k_splits),
        views_(context.step.inputs.size() - op.operand_count(), op.prologue.side_count, a_, b_) {
    if (!op.prologue.empty()) prologue_.emplace(op.prologue, context.simd);
  }

  void run(const Tile& tile) const override {
    if (tile.phase == kPlaceRows) return place_rows(tile);
    const int64_t cells = grid_.count();
    const Grid::Cell cell = grid_[tile.index % cells];
    float* sums = splits_ == 1 ? tile.scratch + sums_offset_
                               : tile.workspace + parts_offset_ + tile.index * tile_floats();
    if (tile.phase == kMultiply) return multiply(cell, part_of_depth(tile.index / cells), sums, tile);

    const Loop add = simd().find_loop(ir::Function::kAdd, ElementType::kFloat32);
    for (int64_t part = 1; part < splits_; ++part) {
      add(Lanes::of(sums, tiles_.columns), Lanes::of(sums + part * cells * tile_floats(), tiles_.columns), {},
          cell.rows.size, padded(cell.columns.size), sums, tiles_.columns);
    }
    const ProgramInputs inputs(as_matrix(sums), views_.sides(), cell);
    epilogue_.run(inputs, cell.rows.size, cell.columns.size, output_at(cell), tile.scratch);
  }

  int64_t first_element(size_t phase, int64_t tile) const override {
    if (phase == kPlaceRows) return 0;
    const int64_t index = tile % grid_.count();
    const int64_t matrix = index / (grid_.rows.count() * grid_.columns.count());
    const Grid::Cell cell = grid_[index];
    return (matrix * grid_.rows.extent + cell.rows.begin) * grid_.columns.extent + cell.columns.begin;
  }

  WeightStreams weights_from(int64_t tile) const override {
    return b_.streams_from(grid_.columns[tile % grid_.columns.count()].begin);
  }

  std::string describe_tile() const override {
    return fmt::format("{}x{}x{}{}{}", tiles_.rows, tiles_.columns, tiles_.depth,
                       splits_ > 1 ? fmt::format(", K in {}", splits_) : "", traits_.label);
  }

 private:
  enum Phase : size_t { kPlaceRows, kMultiply, kAddParts };

  int64_t tile_floats() const { return tiles_.rows * tiles_.columns; }

  // A single column is repeated if a side input is wider.
  Matrix as_matrix(const float* sums) const {
    Matrix matrix = Matrix::of_floats(sums, tiles_.columns);
    matrix.column_stride = repeats_column_ ? 0 : 1;
    return matrix;
  }

  Matrix output_at(const Grid::Cell& cell) const {
    Matrix output = matrix_at(views_.output(), cell);
    if (output.type == ElementType::kInt32)
      output.type = ElementType::kFloat32;  // Its sums are moved as bits.
    return output;
  }

  Range part_of_depth(int64_t part) const {
    const int64_t unit = traits_.split_unit;
    const Range units = Range{0, ceil_div(shape_.depth, unit)}.share(part, splits_);
    return {units.begin * unit, std::min(units.size * unit, shape_.depth - units.begin * unit)};
  }

  Work divide(const ir::Evaluation& tensors) override {
    a_.bind(op_.left(tensors.inputs));
    b_.bind(op_.right(tensors.inputs));
    repeats_column_ = tensors.inputs[1].shape.back() != tensors.output().shape.back();
    views_.align(tensors, op_.prologue_sides(tensors.inputs));

    const ir::Extents& extents = views_.output().shape;
    shape_ = {extents.first(extents.size() - 2), extents[extents.size() - 2], extents.back(),
              tensors.inputs[0].shape.back()};
    traits_ = microkernel_->bind(shape_);
    const int64_t longest_part =
        std::min(shape_.depth, round_up(ceil_div(shape_.depth, splits_), traits_.split_unit));
    tiles_ =
        choose_matmul_tiles({shape_.batch.product() * splits_, shape_.rows, shape_.columns, longest_part},
                            traits_, step().tuning, threads());
    grid_ = {shape_.batch, {shape_.rows, tiles_.rows}, {shape_.columns, tiles_.columns}};

    ScratchLayout scratch;
    scratch.take(std::max(epilogue_.scratch_floats(), rest_of_epilogue_.scratch_floats()));
    sums_offset_ = scratch.take(tile_floats());
    if (prologue_) prologue_->plan(shape_.depth, scratch);
    Work work = microkernel_->plan(tiles_, scratch);
    placed_ = rows_to_place(shape_, threads());
    work.tiles[kPlaceRows] = traits_.places_rows ? placed_.count() : 0;
    if (b_.is_packed() && shape_.batch.product() == 1 && splits_ == 1 && !repeats_column_)
      work.phase_of_weights = kMultiply;
    work.scratch_floats = scratch.size();
    work.tiles[kMultiply] = grid_.count() * splits_;
    if (splits_ > 1) {
      work.tiles[kAddParts] = grid_.count();
      parts_offset_ = work.workspace_floats;
      work.workspace_floats += work.tiles[kMultiply] * tile_floats();
    }
    return work;
  }

  void place_rows(const Tile& tile) const {
    Grid::Cell cell = placed_[tile.index];
    const OperandMatrix a = a_.at(cell.batch);
    const int64_t first_place = shape_.row_number(cell.batch, 0);
    const Range rows = cell.rows;
    for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
      cell.rows = {row, 1};
      microkernel_->place_row(prologue_ ? a.with_codes(prologue_->apply(a.codes().at(row, 0),
                                                                        views_.prologue_sides(), cell, tile))
                                        : a,
                              row, first_place + row, tile);
    }
  }

  // Sums the cell over one range of K and, unless K is split, finishes it.
  void multiply(const Grid::Cell& cell, Range depth, float* sums, const Tile& tile) const {
    const Grid::Cell own{cell.batch, cell.rows, repeats_column_ ? Range{0, 1} : cell.columns};
    const Partition blocks{depth.size, tiles_.depth};
    const auto block_at = [&](int64_t index) {
      return Range{depth.begin + blocks[index].begin, blocks[index].size};
    };
    const int64_t last = std::max<int64_t>(blocks.count() - 1, 0);  // An empty K still clears the sums.
    // After this tile's last block, the thread will most likely take the tile to its right.
    const int64_t right = cell.columns.begin + tiles_.columns;
    const int64_t next_column = right < grid_.columns.extent && !repeats_column_ ? right : 0;

    for (int64_t index = 0; index <= last; ++index) {
      const bool is_last = index == last;
      microkernel_->pack({.cell = own,
                          .depth = block_at(index),
                          .is_first = index == 0,
                          .sums_stride = tiles_.columns,
                          .next_depth = block_at(is_last ? 0 : index + 1),
                          .next_column = is_last ? next_column : own.columns.begin},
                         tile);
      if (is_last && splits_ == 1) return multiply_and_finish(cell, sums, index > 0, tile);
      microkernel_->multiply({{0, cell.rows.size}, sums}, tile);
    }
  }

  // The last block goes a few rows at a time, so that the epilogue finds the sums in L1, and its other
  // tensors have been on their way while the sums were made.
  void multiply_and_finish(const Grid::Cell& cell, float* sums, bool has_earlier_sums,
                           const Tile& tile) const {
    constexpr int64_t kStripFloats = int64_t{24} * 64;
    const int64_t strip_rows = kStripFloats / std::max<int64_t>(tiles_.columns, 64);
    const Partition strips = Partition::even(cell.rows.size, strip_rows, traits_.row_unit);
    const int64_t columns = cell.columns.size;
    ProgramInputs inputs(as_matrix(sums), views_.sides(), cell);
    Matrix output = output_at(cell);
    const std::span<Matrix> side_inputs = inputs.matrices().subspan(1);
    const bool has_post_ops =
        traits_.takes_post_ops && !repeats_column_ && columns % kPanel == 0 && leading_.suit(inputs);
    const bool is_final = has_post_ops && leading_.finish(output);
    for (int64_t index = 0; index < strips.count(); ++index) {
      const int64_t rows = strips[index].size;
      if (!is_final) prefetch<Intent::kWrite>(output, rows, columns);
      for (const Matrix& side : side_inputs) prefetch<Intent::kRead>(side, rows, columns);
      inputs.matrices().front() = as_matrix(sums);
      const PostOps post_ops =
          has_post_ops ? leading_.post_ops(inputs, is_final ? output : inputs[0]) : PostOps();
      microkernel_->multiply({strips[index], sums, post_ops, index, strips.count()}, tile);
      if (!is_final)
        (has_post_ops ? rest_of_epilogue_ : epilogue_).run(inputs, rows, columns, output, tile.scratch);

      if (has_earlier_sums) sums += rows * tiles_.columns;  // Otherwise each strip reuses the first's.
      output = output.at(rows, 0);
      for (Matrix& side : side_inputs) side = side.at(rows, 0);
    }
  }

  const ir::MatMul& op_;
  Operand a_;
  Operand b_;
  std::unique_ptr<Microkernel> microkernel_;
  std::optional<RowPrologue> prologue_;
  VectorProgram epilogue_;
  RegisterEpilogue leading_;
  VectorProgram rest_of_epilogue_;
  int64_t splits_;
  ProductViews views_;
  bool repeats_column_ = false;
  MicrokernelTraits traits_{};
  MatMulTiles tiles_{};
  ProductShape shape_{};
  Grid placed_;
  Grid grid_;
  int64_t sums_offset_ = 0;
  int64_t parts_offset_ = 0;
};

bool is_tuned(const ir::Op& op, std::span<const ir::Type> inputs) {
  const auto* matmul = op.as<ir::MatMul>();
  if (!matmul || !matmul->epilogue.fits_float_lanes()) return false;
  if (!matmul->prologue.empty() &&
      !(matmul->suits_prologue(inputs) && matmul->prologue.program.fits_float_lanes()))
    return false;
  const auto is_wider = [&](const ir::Type& side) {
    return side.rank() > 0 && side.shape.back() != 1 && side.shape.back() != inputs[1].shape.back();
  };
  if (matmul->indexed &&
      (matmul->a.has_scale || std::ranges::any_of(inputs.subspan(matmul->operand_count()), is_wider)))
    return false;
  if (!has_int32_product(*matmul)) return ir::is_float32_or_half(matmul->product_type(inputs[0].element));
  // An int32 product is one exact sum of bytes.
  return matmul->is_integer_product(inputs) && bits_of(inputs[0].element) == 8 &&
         bits_of(inputs[1].element) == 8 && matmul->a.block_from_end(0) == ir::Encoding::kWhole &&
         matmul->b.block_from_end(1) == ir::Encoding::kWhole;
}

ProductKind product_kind(const ir::MatMul& op, std::span<const ir::Type> inputs) {
  return {.has_integer_codes = op.is_integer_product(inputs),
          .rounding_block = op.rounding_block(inputs),
          .is_rotated = op.rotated,
          .rounds_to_bfloat16 = op.rounds_to_bfloat16(inputs),
          .has_even_depth = inputs[1].shape.end()[-2].constant().value_or(1) % 2 == 0,
          .gives_int32 = op.epilogue.empty() && op.product_type(inputs[0].element) == ElementType::kInt32};
}

}  // namespace

std::optional<PackableWeight> matmul_weight(const ir::Op& op, std::span<const ir::Type> inputs) {
  if (!is_tuned(op, inputs)) return std::nullopt;
  const ir::MatMul& matmul = *op.as<ir::MatMul>();
  return PackableWeight{.encoding = matmul.b,
                        .positions = matmul.right<int64_t>(ir::all_axes(inputs.size())),
                        .preferred_layout = dense_layout(inputs[1].element),
                        .other_layout = dense_layout(inputs[1].element)};
}

KernelPointer make_matmul(const KernelContext& context) {
  const ir::Types inputs = context.plan.types_of(context.step.inputs);
  if (!is_tuned(context.step.op, inputs)) return nullptr;
  const ir::MatMul& op = *context.step.op.as<ir::MatMul>();
  if (op.indexed) return make_indexed_matmul(context, product_kind(op, inputs));
  return std::make_unique<MatMulKernel>(context, op, product_kind(op, inputs));
}

}  // namespace tilefuse::cpu
