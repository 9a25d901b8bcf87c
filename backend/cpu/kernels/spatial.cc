// Pool, Resize and Pad, for tensors with their axes in any order in memory.
#include "ir/ops/spatial.h"

#include <cstring>
#include <optional>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

// The axes from the outermost in memory to the densest. Those of size 1 come first.
ir::Axes memory_order(const ir::TensorView& view) {
  ir::Axes order = ir::all_axes(view.rank());
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) {
    return std::pair(view.shape[axis] == 1, std::abs(view.strides[axis]));
  });
  return order;
}

// An op along one axis, seen as matrices. That axis runs down the rows, and the densest of the others lies
// in the lanes, so the op only ever combines whole rows. If its own axis is the dense one, blocks are
// transposed on their way in and out.
class AxisKernel : public TiledKernel {
 protected:
  using TiledKernel::TiledKernel;

  // A row of the output takes at most `span` consecutive rows of the input, and the next row's lie about
  // `stride` further on. Gives the scratch memory that a tile needs.
  int64_t arrange(const ir::Evaluation& tensors, int64_t axis, int64_t stride, int64_t span) {
    constexpr int64_t kBlockFloats = 4096;  // Two blocks stay in L1.
    constexpr int64_t kMostLanes = 256;
    const std::array whole{tensors.output(), tensors.inputs[0]};
    const ir::Axes order = memory_order(whole[kOutput]);
    for (const View view : {kOutput, kInput})
      views_[view] = whole[view].narrowed(axis, 0, 1).transposed(order);
    ir::coalesce_axes(views_, 0, 1);
    const ir::Extents others = views_[kOutput].shape;
    for (const View view : {kOutput, kInput}) {
      views_[view].shape.push_back(whole[view].shape[axis]);
      views_[view].strides.push_back(whole[view].strides[axis]);
    }

    const int64_t count = whole[kOutput].shape[axis];
    is_transposed_ = order.back() == axis;
    const int64_t longest = std::max(count, length());
    const int64_t most_lanes = std::min(kBlockFloats / (is_transposed_ ? longest : span), kMostLanes);
    const Partition lanes = Partition::even(others.back(), most_lanes, kPanel);
    const Partition rows = Partition::even(count, std::max(kBlockFloats / lanes.piece, span) / stride,
                                           is_transposed_ && span < kPanel ? kPanel : 1);
    grid_ = {others.first(others.size() - 1), rows, lanes};
    block_rows_ = std::min(std::min(rows.piece, count) * stride + span, length());

    ScratchLayout scratch;
    scratch.take(block_rows_ * lanes.piece);
    results_ = scratch.take(rows.piece * lanes.piece);
    transposed_ = scratch.take(padded(rows.piece) * lanes.piece);
    return scratch.size();
  }

  const Grid& grid() const { return grid_; }
  // Of the input along the axis.
  int64_t length() const { return views_[kInput].shape.back(); }
  // The most rows that `load` takes.
  int64_t block_rows() const { return block_rows_; }
  float* results(const Tile& tile) const { return tile.scratch + results_; }

  const float* load(const Tile& tile, const Grid::Cell& cell, ir::Interval rows) const {
    simd().load(matrix(kInput, cell, rows.begin), rows.size(), cell.columns.size, tile.scratch,
                padded(cell.columns.size));
    return tile.scratch;
  }

  void store_results(const Tile& tile, const Grid::Cell& cell) const {
    const Matrix output = matrix(kOutput, cell, cell.rows.begin);
    const int64_t width = padded(cell.columns.size);
    if (!is_transposed_) return simd().store(results(tile), width, cell.rows.size, cell.columns.size, output);
    float* transposed = tile.scratch + transposed_;
    const int64_t height = padded(cell.rows.size);
    simd().load(Matrix::of_floats(results(tile), width).transposed(), cell.columns.size, cell.rows.size,
                transposed, height);
    simd().store(transposed, height, cell.columns.size, cell.rows.size, output.transposed());
  }

  enum View : size_t { kOutput, kInput };

  Matrix matrix(View view, const Grid::Cell& cell, int64_t row) const {
    return matrix_at(views_[view], cell.batch).transposed().at(row, cell.columns.begin);
  }

 private:
  std::array<ir::TensorView, 2> views_;  // As [batch..., lanes, axis].
  Grid grid_;
  bool is_transposed_ = false;
  int64_t block_rows_ = 0;
  int64_t results_ = 0;  // These two are offsets into the scratch memory.
  int64_t transposed_ = 0;
};

// Folds one tap into all the windows of a tile at a time.
class PoolKernel final : public AxisKernel {
 public:
  PoolKernel(const KernelContext& context, const ir::Pool& op)
      : AxisKernel(context),
        op_(op),
        monoid_(op.monoid(context.plan.values[context.step.inputs.front()].type.element)),
        combine_(context.simd.find_loop(monoid_.combine, ElementType::kFloat32)) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid()[tile.index];
    const int64_t width = padded(cell.columns.size);
    const int64_t first = cell.rows.begin;
    const int64_t last = first + cell.rows.size - 1;
    const auto clamped = [&](int64_t position) { return std::clamp<int64_t>(position, 0, length()); };
    const ir::Interval reach{clamped(windows_->position(first, 0)),
                             clamped(windows_->position(last, 0) + op_.span())};
    const float* block = load(tile, cell, reach);

    float* totals = results(tile);
    const auto identity = static_cast<float>(monoid_.identity.as_real());
#pragma omp simd
    for (int64_t i = 0; i < cell.rows.size * width; ++i) totals[i] = identity;
    const ir::Interval taps{windows_->taps(last).begin, windows_->taps(first).end};
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      const ir::Interval rows =
          ir::steps_within(length(), windows_->position(first, tap), op_.stride, cell.rows.size);
      if (rows.size() == 0) continue;
      const float* elements = block + (windows_->position(first + rows.begin, tap) - reach.begin) * width;
      float* part = totals + rows.begin * width;
      combine_(Lanes::of(part, width), Lanes::of(elements, op_.stride * width), {}, rows.size(), width, part,
               width);
    }
    for (int64_t row = 0; op_.is_mean() && row < cell.rows.size; ++row)
      simd().scale(totals + row * width, width, 1 / static_cast<float>(windows_->divisor(first + row)));
    store_results(tile, cell);
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    windows_.emplace(op_, tensors);
    const int64_t scratch = arrange(tensors, op_.axis, op_.stride, op_.span());
    return {.tiles = {grid().count()}, .scratch_floats = scratch};
  }

  const ir::Pool& op_;
  ir::Monoid monoid_;
  Loop combine_;
  std::optional<ir::Windows> windows_;
};

// The scale may change from run to run, so a first phase works out each sample's taps and their weights.
class ResizeKernel final : public AxisKernel {
 public:
  ResizeKernel(const KernelContext& context, const ir::Resize& op) : AxisKernel(context), op_(op) {}

  void run(const Tile& tile) const override { tile.phase == 0 ? find_taps(tile) : blend(tile); }

 private:
  static constexpr int64_t kSamplesPerTile = 256;

  // The workspace holds the taps of all samples, and then their weights.
  static ir::Interval* taps_in(const Tile& tile) { return reinterpret_cast<ir::Interval*>(tile.workspace); }
  float* weights_in(const Tile& tile, int64_t sample) const {
    return reinterpret_cast<float*>(taps_in(tile) + samples_.extent) + sample * most_taps_;
  }

  void find_taps(const Tile& tile) const {
    const ir::Sampler sampler(op_, tensors_);
    const Range samples = samples_[tile.index];
    for (int64_t sample = samples.begin; sample < samples.begin + samples.size; ++sample) {
      auto* exact = reinterpret_cast<double*>(tile.scratch);
      const ir::Interval taps = taps_in(tile)[sample] = sampler.taps(sample, exact);
      std::transform(exact, exact + taps.size(), weights_in(tile, sample),
                     [](double weight) { return static_cast<float>(weight); });
    }
  }

  void blend(const Tile& tile) const {
    const Grid::Cell cell = grid()[tile.index];
    const int64_t width = padded(cell.columns.size);
    const int64_t reach = taps_in(tile)[cell.rows.begin + cell.rows.size - 1].end;
    const Matrix input = matrix(kInput, cell, 0);
    const Matrix output = matrix(kOutput, cell, cell.rows.begin);
    const Matrix sums = output.has_float_rows() ? output : Matrix::of_floats(results(tile), width);
    Matrix block = input;
    ir::Interval loaded{0, input.has_float_rows() ? length() : 0};
    for (int64_t row = 0; row < cell.rows.size; ++row) {
      const int64_t sample = cell.rows.begin + row;
      const ir::Interval taps = taps_in(tile)[sample];
      if (taps.size() == 0) {
        std::fill_n(sums.at(row, 0).floats(), cell.columns.size, static_cast<float>(op_.fill));
        continue;
      }
      // One block serves the whole tile, unless a region runs backwards or leaves the input.
      if (taps.begin < loaded.begin || taps.end > loaded.end) {
        loaded = {taps.begin, std::min(taps.begin + block_rows(), std::max(taps.end, reach))};
        block = Matrix::of_floats(load(tile, cell, loaded), width);
      }
      simd().blend({block.at(taps.begin - loaded.begin, 0), sums.at(row, 0), 1, cell.columns.size,
                    taps.size(), block.row_stride, 1, weights_in(tile, sample)});
    }
    if (!output.has_float_rows()) store_results(tile, cell);
  }

  Work divide(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    const int64_t count = tensors.output().shape[op_.axis];
    samples_ = {count, kSamplesPerTile};
    most_taps_ = ir::Sampler::most_taps(op_, tensors);
    const int64_t scratch =
        arrange(tensors, op_.axis, ceil_div(tensors.inputs[0].shape[op_.axis], count), most_taps_);
    const int64_t sample_floats = int64_t{sizeof(ir::Interval)} / kFloatBytes + most_taps_;
    return {.tiles = {samples_.count(), grid().count()},
            .scratch_floats = std::max(scratch, 2 * most_taps_),
            .workspace_floats = count * sample_floats};
  }

  const ir::Resize& op_;
  ir::Evaluation tensors_;
  Partition samples_;
  int64_t most_taps_ = 0;
};

// Copies rows along the output's dense axis, whatever their type.
class PadKernel final : public TiledKernel {
 public:
  PadKernel(const KernelContext& context, const ir::Pad& op) : TiledKernel(context), op_(op) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const ir::Extents rows = output_.shape.first(output_.rank() - 1);
    for (int64_t row = cell.rows.begin; row < cell.rows.begin + cell.rows.size; ++row)
      pad_row(ir::index_at(rows, row), {cell.columns.begin, cell.columns.begin + cell.columns.size});
  }

 private:
  void pad_row(ir::Extents target, ir::Interval columns) const {
    target.push_back(columns.begin);
    ir::Extents source = target;
    for (size_t axis = 0; axis + 1 < axes_.size(); ++axis) source[axis] = axes_[axis].source(target[axis]);
    const ir::Interval interior = axes_.back().interior();
    for (int64_t& column = target.back(); column < columns.end;) {
      source.back() = axes_.back().source(column);
      const bool is_constant = std::ranges::contains(source, ir::PaddedAxis::kNowhere);
      const bool is_interior = column >= interior.begin && column < interior.end;
      const int64_t boundary = is_interior               ? interior.end
                               : column < interior.begin ? interior.begin
                                                         : columns.end;
      const int64_t count = std::min(boundary, columns.end) - column;
      if (is_interior || is_constant) {
        (is_constant ? constant_ : ir::Row(input_, source)).copy_to({output_, target}, count);
      } else {
        copy_border(source, target, count);
      }
      column += count;
    }
  }

  void copy_border(ir::Extents source, const ir::Extents& target, int64_t count) const {
    const int64_t width = ir::bytes_of(output_.type);
    source.back() = 0;
    const std::byte* row = input_.data + input_.offset_of(source) * width;
    std::byte* to = output_.data + output_.offset_of(target) * width;
    // A reflection that does not turn again reads a straight run.
    const ir::PaddedAxis& axis = axes_.back();
    const int64_t first = axis.source(target.back());
    const int64_t gap = axis.source(target.back() + count - 1) - first;
    const bool is_straight = std::abs(gap) == count - 1 && op_.padding == ir::Padding::kReflect;
    const int64_t step = input_.strides.back() * width;
    for (int64_t i = 0; i < count; ++i, to += output_.strides.back() * width) {
      const std::byte* from =
          row + (is_straight ? first + (gap < 0 ? -i : i) : axis.source(target.back() + i)) * step;
      width == kFloatBytes ? std::memcpy(to, from, kFloatBytes) : std::memcpy(to, from, width);
    }
  }

  // Joins a last axis that is not padded, such as an image's three channels, with the one before it.
  void lengthen_rows() {
    while (axes_.size() > 1) {
      const size_t outer = axes_.size() - 2;
      const int64_t width = output_.shape.back();
      const auto can_join = [&](const ir::TensorView& view) {
        return view.shape.back() == width && view.strides[outer] == width * view.strides.back();
      };
      if (axes_.back().interior().size() != width || !can_join(input_) || !can_join(output_)) return;
      axes_.pop_back();
      axes_.back().subdivide(width);
      for (ir::TensorView* view : {&input_, &output_}) {
        view->shape[outer] *= width;
        view->strides[outer] = view->strides.back();
        view->shape = view->shape.first(outer + 1);
        view->strides = view->strides.first(outer + 1);
      }
    }
  }

  Work divide(const ir::Evaluation& tensors) override {
    const ir::Axes order = memory_order(tensors.output());
    input_ = tensors.inputs[0].transposed(order);
    output_ = tensors.output().transposed(order);
    axes_.clear();
    for (const int64_t axis : order) axes_.emplace_back(op_, tensors, axis);
    if (op_.padding == ir::Padding::kConstant) {
      lengthen_rows();
      constant_ = {tensors.inputs[1].broadcast_to({output_.shape.back()}), {}};
    }
    const int64_t width = output_.shape.back();
    grid_ = Grid::for_streaming({output_.count() / width, width}, /*keep_rows_whole=*/false);
    return {.tiles = {grid_.count()}};
  }

  const ir::Pad& op_;
  ir::TensorView input_;  // These two and the axes are in the output's order in memory.
  ir::TensorView output_;
  std::vector<ir::PaddedAxis> axes_;
  ir::Row constant_;
  Grid grid_;
};

bool fits_float_lanes(const KernelContext& context) {
  return passes_through_lanes(context.plan.values[context.step.inputs.front()].type.element);
}

}  // namespace

KernelPointer make_pool(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Pool>();
  if (!op || op->pooling == ir::Pooling::kArgMax || !fits_float_lanes(context)) return nullptr;
  return std::make_unique<PoolKernel>(context, *op);
}

KernelPointer make_resize(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Resize>();
  return op && fits_float_lanes(context) ? std::make_unique<ResizeKernel>(context, *op) : nullptr;
}

KernelPointer make_pad(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Pad>();
  return op ? std::make_unique<PadKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
