// A tile is a block of one head's queries. It meets the keys chunk by chunk, keeping for each query the
// largest score so far, the sum of the weights and the weighted sum of the values, and rescaling the last
// two when the first grows. So the scores are never held whole, and memory is linear in the sequence.
#include "ir/ops/attention.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/sinks.h"
#include "backend/cpu/microkernels/panels.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Chunks start at multiples of this whatever the tile, so a query's bits do not depend on the others.
constexpr int64_t kKeyChunk = 256;
// The queries whose scores go from the first product to the second together, without leaving the cache.
constexpr int64_t kQueryGroup = 24;
// Each tile converts every key and value again, which this many queries repay.
constexpr int64_t kMostQueries = 528;
constexpr int64_t kFewestQueries = 24;

// Whether the program only adds one mask to the scores.
bool only_adds_mask(const ir::Program& program) {
  const std::span<const ir::Instruction> all = program.instructions();
  const auto is_input = [](const ir::Instruction& one) { return one.kind == ir::Instruction::Kind::kInput; };
  return all.size() == 3 && is_input(all[0]) && is_input(all[1]) && all[0].input + all[1].input == 1 &&
         all[2].function == ir::Function::kAdd && all[2].arguments[0] != all[2].arguments[1];
}

class AttentionKernel final : public TiledKernel {
 public:
  AttentionKernel(const KernelContext& context, const ir::Attention& op)
      : TiledKernel(context),
        op_(op),
        scores_(op.scores, context.simd),
        only_adds_mask_(only_adds_mask(op.scores)),
        sides_(op.sides<runtime::ValueId>(context.step.inputs).size()) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const Scratch scratch = carve(tile.scratch);
    const int64_t queries = cell.rows.size;
    simd().load(matrix_at(q_, cell.batch).at(cell.rows.begin, 0), queries, depth_, scratch.queries,
                padded(depth_));
    rescale(scratch.queries, queries * padded(depth_), op_.query_scale);
    std::fill_n(scratch.largest, queries, -kInfinity);
    std::fill_n(scratch.total, queries, 0.0F);

    const Matrix output = matrix_at(output_, cell);
    const Partition groups{queries, kQueryGroup};
    for (int64_t chunk = 0; chunk < chunks_.count(); ++chunk) {
      const Range keys = chunks_[chunk];
      PanelRow::of_matrix(matrix_at(k_, cell.batch).at(0, keys.begin))
          .load(simd(), depth_, keys.size, scratch.keys);
      rescale(scratch.keys, depth_ * padded(keys.size), op_.key_scale);
      PanelRow::of_matrix(matrix_at(v_, cell.batch).at(keys.begin, 0))
          .load(simd(), keys.size, width_, scratch.values);
      const bool runs_program = !leaves_scores_alone(cell, keys, scratch);

      // After this tile's last chunk, the thread will most likely take the next tile.
      const bool is_last = chunk + 1 == chunks_.count();
      const Grid::Cell next = is_last ? grid_[(tile.index + 1) % grid_.count()] : cell;
      const Range next_keys = chunks_[is_last ? 0 : chunk + 1];
      const Matrix next_k = matrix_at(k_, next.batch).transposed();
      const Matrix next_v = matrix_at(v_, next.batch);
      const Matrix next_q = matrix_at(q_, next.batch);
      for (int64_t group = 0; group < groups.count(); ++group) {
        prefetch_rows(next_k, next_keys.share(group, groups.count()), depth_);
        prefetch_rows(next_v, next_keys.share(group, groups.count()), width_);
        if (is_last) {
          prefetch_rows(next_q, next.rows.share(group, groups.count()), depth_);
          prefetch_rows<Intent::kWrite>(output, groups[group], width_);
        }
        score(cell, groups[group], keys, runs_program, scratch);
        weigh(groups[group], keys, scratch);
      }
    }
    finish(cell, scratch);
  }

  std::string describe_tile() const override {
    return fmt::format("{} queries x {} keys", grid_.rows.piece, std::min(chunks_.extent, kKeyChunk));
  }

 private:
  struct Scratch {
    float* program;
    float* queries;  // [queries][depth]
    float* keys;     // [depth, chunk] in panels
    float* values;   // [chunk, width] in panels
    float* scores;   // [group][chunk]
    float* sums;     // [queries][width]
    float* largest;  // [queries]
    float* total;    // [queries]
  };

  Work divide(const ir::Evaluation& tensors) override {
    output_ = tensors.output();
    const size_t row_axis = output_.rank() - 2;
    const int64_t queries = output_.shape[row_axis];
    const int64_t keys = tensors.inputs[2].shape[tensors.inputs[2].rank() - 2];
    depth_ = tensors.inputs[0].shape.back();
    width_ = output_.shape.back();
    const auto broadcast = [&](const ir::TensorView& view, int64_t rows, int64_t columns) {
      ir::Extents shape = output_.shape;
      shape[row_axis] = rows;
      shape.back() = columns;
      return view.broadcast_to(shape);
    };
    q_ = broadcast(tensors.inputs[0], queries, depth_);
    k_ = broadcast(tensors.inputs[1], depth_, keys);
    v_ = broadcast(tensors.inputs[2], keys, width_);
    for (size_t i = 0; i < sides_.size(); ++i)
      sides_[i] = broadcast(tensors.inputs[ir::Attention::kOperands + i], queries, keys);
    if (op_.has_sinks) sinks_ = broadcast(tensors.inputs.back(), queries, 1);

    const ir::Extents heads = output_.shape.first(row_axis);
    const int64_t blocks_wanted = threads() == 1 ? 1 : ceil_div(4 * int64_t{threads()}, heads.product());
    const int64_t block = std::clamp(ceil_div(queries, blocks_wanted), kFewestQueries, kMostQueries);
    grid_ = {heads, Partition::even(queries, block, kQueryGroup), {width_, width_}};
    chunks_ = {keys, kKeyChunk};

    const int64_t rows = grid_.rows.piece;
    ScratchLayout scratch;
    offsets_ = {scratch.take(scores_.scratch_floats()),
                scratch.take(rows * padded(depth_)),
                scratch.take(depth_ * kKeyChunk),
                scratch.take(kKeyChunk * padded(width_)),
                scratch.take(kQueryGroup * kKeyChunk),
                scratch.take(rows * padded(width_)),
                scratch.take(rows),
                scratch.take(rows)};
    return {{grid_.count()}, scratch.size()};
  }

  Scratch carve(float* memory) const {
    return std::apply([&](auto... offset) { return Scratch{memory + offset...}; }, offsets_);
  }

  void rescale(float* block, int64_t count, double factor) const {
    if (factor != 1) simd().scale(block, count, static_cast<float>(factor));
  }

  template <Intent kIntent = Intent::kRead>
  static void prefetch_rows(const Matrix& matrix, Range rows, int64_t columns) {
    prefetch<kIntent>(matrix.at(rows.begin, 0), rows.size, columns);
  }

  // A padding mask is the same for all queries, and zero for most chunks.
  bool leaves_scores_alone(const Grid::Cell& cell, Range keys, const Scratch& scratch) const {
    if (!only_adds_mask_) return op_.scores.empty();
    const Matrix mask = matrix_at(sides_.front(), cell.batch).at(0, keys.begin);
    if (mask.row_stride != 0) return false;
    simd().load(mask, 1, keys.size, scratch.scores, 0);
    return std::all_of(scratch.scores, scratch.scores + keys.size, [](float term) { return term == 0; });
  }

  // The scores of one group of the tile's queries against one chunk of keys.
  void score(const Grid::Cell& cell, Range group, Range keys, bool runs_program,
             const Scratch& scratch) const {
    const int64_t stride = padded(keys.size);
    simd().floats.multiply({group.size, stride / kPanel, depth_,
                            scratch.queries + group.begin * padded(depth_), padded(depth_), scratch.keys,
                            depth_ * kPanel, scratch.scores, stride,
                            /*accumulate=*/false});
    if (!runs_program) return;
    const Matrix block = Matrix::of_floats(scratch.scores, stride);
    const ProgramInputs inputs(block, sides_,
                               {cell.batch, {cell.rows.begin + group.begin, group.size}, keys});
    scores_.run(inputs, group.size, keys.size, block, scratch.program);
  }

  // Turns those scores into weights, and adds the weighted values to the group's sums.
  void weigh(Range group, Range keys, const Scratch& scratch) const {
    const int64_t stride = padded(keys.size);
    const int64_t sums_stride = padded(width_);
    std::array<float, kQueryGroup> largest;
    std::array<float, kQueryGroup> totals;
    std::copy_n(scratch.largest + group.begin, group.size, largest.begin());
    simd().exponentiate(RowBlock::in_place(group.size, keys.size, scratch.scores, stride), largest.data(),
                        totals.data());
    for (int64_t i = 0; i < group.size; ++i) {
      const int64_t query = group.begin + i;
      const float before = std::exchange(scratch.largest[query], largest[i]);
      if (largest[i] > before && keys.begin > 0) {
        const float decay = std::exp(before - largest[i]);
        scratch.total[query] *= decay;
        simd().scale(scratch.sums + query * sums_stride, sums_stride, decay);
      }
      scratch.total[query] += totals[i];
    }

    simd().floats.multiply({group.size, sums_stride / kPanel, keys.size, scratch.scores, stride,
                            scratch.values, keys.size * kPanel, scratch.sums + group.begin * sums_stride,
                            sums_stride,
                            /*accumulate=*/keys.begin > 0});
  }

  void finish(const Grid::Cell& cell, const Scratch& scratch) const {
    const int64_t stride = padded(width_);
    for (int64_t query = 0; query < cell.rows.size; ++query) {
      // The total is 0 or NaN just where softmax gives NaN, or where there are no keys to sum over.
      const float total = scratch.total[query];
      if (total > 0 || (!op_.nan_is_zero && chunks_.extent > 0)) {
        if (op_.has_sinks)
          simd().load(matrix_at(sinks_, cell.batch).at(cell.rows.begin + query, 0), 1, 1, scratch.scores, 0);
        simd().scale(
            scratch.sums + query * stride, stride,
            op_.has_sinks ? reciprocal_with_sink(total, scratch.largest[query], *scratch.scores) : 1 / total);
      } else {
        std::fill_n(scratch.sums + query * stride, stride, 0.0F);
      }
    }
    simd().store(scratch.sums, stride, cell.rows.size, width_, matrix_at(output_, cell));
  }

  const ir::Attention& op_;
  VectorProgram scores_;
  bool only_adds_mask_;

  ir::TensorView q_;
  ir::TensorView k_;
  ir::TensorView v_;
  ir::TensorView sinks_;
  ir::TensorView output_;
  std::vector<ir::TensorView> sides_;
  int64_t depth_ = 0;
  int64_t width_ = 0;
  Grid grid_;
  Partition chunks_;
  std::array<int64_t, sizeof(Scratch) / sizeof(float*)> offsets_{};
};

}  // namespace

KernelPointer make_attention(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Attention>();
  if (!op || !op->scores.fits_float_lanes()) return nullptr;
  const ir::Types inputs = context.plan.types_of(context.step.inputs);
  if (!ir::is_float32_or_half(inputs[0].element) || !ir::is_float32_or_half(inputs[2].element) ||
      (op->has_sinks && !ir::is_float32_or_half(inputs.back().element)))
    return nullptr;
  return std::make_unique<AttentionKernel>(context, *op);
}

}  // namespace tilefuse::cpu
