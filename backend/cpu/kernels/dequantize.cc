// Steps that give the values of quantized codes: all of them, or some columns of a table.
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/microkernels/microkernel.h"
#include "ir/ops/indexing.h"
#include "ir/ops/quantized.h"

namespace tilefuse::cpu {
namespace {

// The last two axes of a view with fewer, if need be.
ir::TensorView as_matrices(ir::TensorView view) {
  ir::Extents shape = view.shape;
  if (shape.size() < 2) shape = {1, view.count()};
  return view.broadcast_to(shape);
}

class DequantizeKernel final : public TiledKernel {
 public:
  DequantizeKernel(const KernelContext& context, const ir::Dequantize& op)
      : TiledKernel(context),
        op_(op),
        operand_(context, op.encoding, op.operand<runtime::ValueId>(context.step.inputs)) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    ir::Extents block = cell.batch;
    for (size_t axis = 0; axis < block.size(); ++axis) block[axis] /= extent_of(op_.encoding.block[axis]);
    const int64_t stride = padded(cell.columns.size);
    operand_.at(cell.batch, block)
        .decode(cell.rows, cell.columns, tile.scratch, stride, tile.scratch + decode_offset_);
    simd().store(tile.scratch, stride, cell.rows.size, cell.columns.size, matrix_at(output_, cell));
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    ir::QuantizedTensor<ir::TensorView> parts = op_.operand(tensors.inputs);
    parts.codes = as_matrices(parts.codes);
    parts.scale = as_matrices(parts.scale);
    operand_.bind(parts);
    output_ = as_matrices(tensors.output());
    grid_ = Grid::for_streaming(output_.shape, /*keep_rows_whole=*/false);
    ScratchLayout scratch;
    scratch.take(grid_.rows.piece * grid_.columns.piece);
    decode_offset_ = scratch.take(operand_.decode_scratch_floats(grid_.columns.piece));
    return {.tiles = {grid_.count()}, .scratch_floats = scratch.size()};
  }

  const ir::Dequantize& op_;
  Operand operand_;
  ir::TensorView output_;
  Grid grid_;
  int64_t decode_offset_ = 0;
};

// A packed column cannot be had without the rest of its panel, so this decodes that and picks one lane.
class LookupKernel final : public TiledKernel {
 public:
  LookupKernel(const KernelContext& context, const ir::Lookup& op)
      : TiledKernel(context),
        op_(op),
        table_(context, op.encoding, op.table<runtime::ValueId>(context.step.inputs)) {}

  void run(const Tile& tile) const override {
    const OperandMatrix table = table_.at({});
    const ir::TensorView& indices = tensors_.inputs[1];
    const int64_t columns = tensors_.inputs[0].shape[1];
    const Partition pieces{tensors_.inputs[0].shape[0], kPieceDepth};
    float* panel = tile.scratch;
    float* values = panel + kPieceDepth * kPanel;

    const Range lookups = lookups_[tile.index];
    for (int64_t lookup = lookups.begin; lookup < lookups.begin + lookups.size; ++lookup) {
      const ir::Extents position = ir::index_at(indices.shape, lookup);
      const int64_t column = ir::resolve_index(indices.get(position), columns);
      const int64_t first = column / kPanel * kPanel;
      const Matrix output = matrix_at(as_matrices(tensors_.output().at(position)), ir::Extents());
      for (int64_t index = 0; index < pieces.count(); ++index) {
        const Range k = pieces[index];
        table.decode(k, {first, std::min(kPanel, columns - first)}, panel, kPanel, values + kPieceDepth);
        simd().load(Matrix::of_floats(panel + (column - first), kPanel).transposed(), 1, k.size, values, 0);
        if (op_.rotated) simd().integers.rotate_row(values, k.size, values);
        simd().store(values, 0, 1, k.size, output.at(0, k.begin));
      }
    }
  }

 private:
  static constexpr int64_t kPieceDepth = 8 * ir::kRotationBlock;

  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kTileElements = 2048;
    tensors_ = tensors;
    table_.bind(op_.table(tensors.inputs));
    lookups_ = Partition::even(tensors.inputs[1].count(), kTileElements / tensors.output().shape.back());
    return {.tiles = {lookups_.count()},
            .scratch_floats = kPieceDepth * (kPanel + 1) + table_.decode_scratch_floats(kPanel)};
  }

  const ir::Lookup& op_;
  Operand table_;
  ir::Evaluation tensors_;
  Partition lookups_;
};

const ir::Lookup* as_tuned_lookup(const ir::Op& op) {
  const auto* lookup = op.as<ir::Lookup>();
  return lookup && is_float(lookup->encoding.decoded) ? lookup : nullptr;
}

}  // namespace

KernelPointer make_dequantize(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Dequantize>();
  return op && is_float(op->encoding.decoded) ? std::make_unique<DequantizeKernel>(context, *op) : nullptr;
}

// A table is packed as a matmul's weight is, so that an embedding and the head that it is tied to are stored
// once.
std::optional<PackableWeight> lookup_weight(const ir::Op& op, std::span<const ir::Type> inputs) {
  const ir::Lookup* lookup = as_tuned_lookup(op);
  if (!lookup) return std::nullopt;
  return PackableWeight{.encoding = lookup->encoding,
                        .positions = lookup->table<int64_t>(ir::all_axes(inputs.size())),
                        .preferred_layout = dense_layout(inputs[0].element),
                        .other_layout = dense_layout(inputs[0].element)};
}

KernelPointer make_lookup(const KernelContext& context) {
  const ir::Lookup* op = as_tuned_lookup(context.step.op);
  return op ? std::make_unique<LookupKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
