// A convolution is a product whose rows are pixels and whose columns are output channels. A tile takes a box
// of pixels, fills the Patch under it, and sums its windows block by block along K.
#include <fmt/format.h>

#include "backend/cpu/conv/depth_blocks.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/microkernels/microkernel.h"
#include "backend/cpu/microkernels/register_epilogue.h"
#include "backend/cpu/prefetch.h"
#include "ir/ops/convolution.h"

namespace tilefuse::cpu {
namespace {

// Whole tiles of registers, and whole panels if the pixels lie in the lanes.
constexpr int64_t kStripRows = 48;
constexpr int64_t kMostRows = 8 * kStripRows;
constexpr int64_t kBlockColumns = 4 * kPanel;

// How the channels fall into products. Each group is one. But a depthwise convolution is a single product
// with one term a tap, in which each column reads the channel of its own number.
class Groups {
 public:
  Groups(const ir::Conv& op, const ir::Type& weight) : Groups(op, ir::evaluate(weight.shape, {})) {}

  ProductKind product() const {
    return {.rows = is_depthwise_ ? ProductKind::Rows::kDepthwise : ProductKind::Rows::kWindows};
  }
  int64_t count() const { return count_; }
  int64_t columns() const { return columns_; }  // Of each.
  int64_t depth() const { return depth_; }
  int64_t tap_depth() const { return tap_depth_; }

  // The input channels that some of a group's columns read.
  Range channels_of(int64_t group, Range columns) const {
    return is_depthwise_ ? columns : Range{group * tap_depth_, tap_depth_};
  }
  // The most columns that gain from sharing a patch.
  int64_t columns_per_patch() const { return is_depthwise_ ? kBlockColumns : columns_; }
  // Channels that lie in the lanes are read in whole panels.
  bool reads_beyond_channels() const { return is_depthwise_ && columns_ % kPanel != 0; }
  bool start_panels() const { return count_ == 1 || columns_ % kPanel == 0; }

 private:
  Groups(const ir::Conv& op, const ir::Extents& weight)
      : depth_(weight[0]),
        tap_depth_(depth_ / ir::Extents(op.window).product()),
        is_depthwise_(op.groups > 1 && tap_depth_ == 1 && weight[1] == op.groups),
        count_(is_depthwise_ ? 1 : op.groups),
        columns_(weight[1] / count_) {}

  int64_t depth_;
  int64_t tap_depth_;
  bool is_depthwise_;
  int64_t count_;
  int64_t columns_;
};

class ConvKernel final : public TiledKernel {
 public:
  ConvKernel(const KernelContext& context, const ir::Conv& op, const Groups& groups)
      : TiledKernel(context),
        op_(op),
        groups_(groups),
        weight_(context, op.b, op.right<runtime::ValueId>(context.step.inputs)),
        microkernel_(
            choose_microkernel(groups.product()).make({context.simd, groups.product(), nullptr, weight_})),
        patch_(context, op, axes_),
        epilogue_(op.epilogue, context.simd),
        leading_(op.epilogue),
        results_(1 + context.step.inputs.size() - op.operand_count()) {
    for (size_t axis = 0; axis < op.window.size(); ++axis) axes_[first_spatial_axis() + axis] = {op, axis};
  }

  void run(const Tile& tile) const override {
    if (tile.phase == kPrepare) return microkernel_->prepare(tile);
    const ir::Extents index = ir::index_at(tile_counts_, tile.index);
    Box places{};
    for (size_t axis = 0; axis < kPixelAxes; ++axis) places[axis] = axes_[axis].pieces()[index[axis]];
    const int64_t group = index[kPixelAxes];
    const Range columns = columns_[index.back()];
    const float* patch = patch_.fill(places, groups_.channels_of(group, columns), tile.scratch);

    const int64_t first_column = group * groups_.columns() + columns.begin;
    const Partition blocks{columns.size, kBlockColumns};
    for (const DepthBlocks::Residue& residue : depth_blocks_.residues()) {
      const Pixels pixels = pixels_of(places, residue);
      std::array<int64_t, kMostRows> offsets;
      const Windows windows{patch, patch_.locate_windows(pixels.places, offsets)};
      for (int64_t block = 0; block < blocks.count() && !windows.offsets.empty(); ++block)
        multiply(windows, {first_column + blocks[block].begin, blocks[block].size}, pixels, tile);
    }
  }

  std::string describe_tile() const override {
    return fmt::format("{}x{}{}", tile_rows(), std::min(columns_.piece, columns_.extent), traits_.label);
  }

 private:
  enum Phase : size_t { kPrepare, kMultiply };

  // The rows of a product: a box of places, at one residue.
  struct Pixels {
    Box places;
    const DepthBlocks::Residue& residue;
    size_t run_axis = kLineAxis;  // A step along this axis leads from one row to the next,
    int64_t run_length = 1;       // in every result, within runs of so many.
  };

  size_t first_spatial_axis() const { return kPixelAxes - op_.window.size(); }
  int64_t tile_rows() const {
    return std::ranges::fold_left(
        axes_, int64_t{1}, [](int64_t rows, const WindowAxis& axis) { return rows * axis.pieces().piece; });
  }
  int64_t tile_count() const { return tile_counts_.product(); }

  Work divide(const ir::Evaluation& tensors) override {
    bind_tensors(tensors);
    const int64_t pixels = results_[0].count() / results_[0].shape.back();
    traits_ = microkernel_->bind({{groups_.count()}, pixels, groups_.columns(), groups_.depth()});
    choose_tiles();
    depth_blocks_.list(axes_, patch_, groups_.tap_depth());

    ScratchLayout scratch;
    scratch.take(std::max(patch_.program().scratch_floats(), epilogue_.scratch_floats()));
    sums_offset_ = scratch.take(tile_rows() * kBlockColumns);
    patch_.plan(scratch);
    Work work = microkernel_->plan({tile_rows(), kBlockColumns, depth_blocks_.most_rows()}, scratch);
    work.tiles[kMultiply] = tile_count();
    work.scratch_floats = scratch.size();
    return work;
  }

  void bind_tensors(const ir::Evaluation& tensors) {
    const ir::TensorView& output = tensors.output();
    results_[0] = by_pixel(output);
    for (size_t i = 1; i < results_.size(); ++i)
      results_[i] = by_pixel(tensors.inputs[op_.operand_count() + i - 1].broadcast_to(output.shape));

    const ir::Extents input = by_pixel(tensors.inputs[0]).shape;
    for (size_t axis = 0; axis < kPixelAxes; ++axis) {
      int64_t own_length = input[axis];
      int64_t pad = 0;
      if (axis >= first_spatial_axis()) {
        own_length = op_.lengths[axis - first_spatial_axis()].evaluate(tensors.symbols);
        pad = op_.pads[axis - first_spatial_axis()].evaluate(tensors.symbols);
      }
      const int64_t length = results_[0].shape[axis];
      axes_[axis].bind(input[axis], length, pad, /*repeats=*/own_length != length);
    }
    patch_.bind(tensors.inputs, groups_.reads_beyond_channels());
    weight_.bind(op_.right(tensors.inputs));
  }

  // Cutting the rows has more tiles read the same weights, and cutting the columns the same patch.
  void choose_tiles() {
    constexpr int64_t kCachedPatchFloats = 1 << 16;
    constexpr int64_t kLargestPatchFloats = 1 << 22;
    constexpr int64_t kLeastWork = 1 << 18;  // Multiply-adds; less would not repay waking a thread.
    int64_t rows = kMostRows;
    int64_t columns = groups_.columns_per_patch();
    const auto cut_again = [&](int64_t& size, int64_t current) {
      size = std::min(size - 1, ceil_div(current, 2));
      cut(rows, columns);
    };
    cut(rows, columns);
    while (rows > 1 &&
           patch_.floats() > (tile_rows() > 2 * kStripRows ? kCachedPatchFloats : kLargestPatchFloats))
      cut_again(rows, tile_rows());

    const int64_t wanted = threads() == 1 ? 1 : 4 * threads();
    while (tile_count() < wanted && tile_rows() * columns_.piece * groups_.depth() >= 2 * kLeastWork) {
      if (columns_.piece > std::max(kBlockColumns, tile_rows()) && columns > kBlockColumns) {
        cut_again(columns, columns_.piece);
      } else if (tile_rows() >= kStripRows) {
        cut_again(rows, tile_rows());
      } else {
        break;
      }
    }
  }

  // Makes boxes of whole lines where `rows` allows, and lays out their patches.
  void cut(int64_t rows, int64_t columns) {
    columns_ =
        Partition::even(groups_.columns(), columns, std::min(kBlockColumns, padded(groups_.columns())));
    tile_counts_ = {0, 0, 0, 0, groups_.count(), columns_.count()};
    for (size_t axis = kPixelAxes; axis-- > 0;) {
      WindowAxis& along = axes_[axis];
      along.cut(rows, axis == kLineAxis && rows % kStripRows == 0 ? kStripRows : 1, patch_.is_in_place());
      rows = along.pieces().count() == 1 ? rows / along.pieces().piece : 1;
      tile_counts_[axis] = along.pieces().count();
    }
    patch_.lay_out(groups_.channels_of(0, {0, columns_.piece}).size);
  }

  int64_t place_stride(const ir::TensorView& result, size_t axis) const {
    return result.strides[axis] * axes_[axis].period();
  }

  Pixels pixels_of(const Box& places, const DepthBlocks::Residue& residue) const {
    Pixels pixels{places, residue};
    for (size_t axis = 0; axis < kPixelAxes; ++axis)
      pixels.places[axis] = axes_[axis].with_residue(places[axis], residue.by_axis[axis]);
    for (size_t axis = kPixelAxes; axis-- > 0;) {
      if (pixels.run_length == 1) pixels.run_axis = axis;
      const auto continues = [&](const ir::TensorView& result) {
        return place_stride(result, axis) == pixels.run_length * place_stride(result, pixels.run_axis);
      };
      if (pixels.places[axis].size > 1 && !std::ranges::all_of(results_, continues)) break;
      pixels.run_length *= pixels.places[axis].size;
    }
    return pixels;
  }

  // Sums and finishes some of a tile's output channels.
  void multiply(Windows windows, Range channels, const Pixels& pixels, const Tile& tile) const {
    const Grid::Cell cell{.rows = {0, std::ssize(windows.offsets)}, .columns = channels};
    // After the last block come the columns to the right, if the group has any.
    const bool moves_right = channels.begin % groups_.columns() + kBlockColumns < groups_.columns();
    const std::span<const DepthBlocks::Block> blocks = depth_blocks_.blocks_of(pixels.residue);
    for (size_t index = 0; index < blocks.size(); ++index) {
      const bool is_last = index + 1 == blocks.size();
      const DepthBlocks::Block& next = blocks[is_last ? 0 : index + 1];
      windows.segments = depth_blocks_.segments_of(blocks[index]);
      microkernel_->pack({.cell = cell,
                          .depth = blocks[index].rows,
                          .is_first = index == 0,
                          .sums_stride = padded(channels.size),
                          .next_depth = {next.rows.begin, next.depth},
                          .next_column = channels.begin + (is_last && moves_right ? kBlockColumns : 0),
                          .windows = windows},
                         tile);
      if (is_last) return multiply_and_finish(cell, pixels, index > 0, tile);
      microkernel_->multiply({cell.rows, tile.scratch + sums_offset_}, tile);
    }
  }

  // The last block goes a strip at a time, so that the epilogue finds the sums in L1, and its other tensors
  // have been on their way while the sums were made. Where post-ops can do all of the epilogue, they do.
  void multiply_and_finish(const Grid::Cell& cell, const Pixels& pixels, bool has_earlier_sums,
                           const Tile& tile) const {
    const Partition strips = Partition::even(cell.rows.size, kStripRows, traits_.row_unit);
    const Matrix all_sums = Matrix::of_floats(tile.scratch + sums_offset_, padded(cell.columns.size));
    for (int64_t index = 0; index < strips.count(); ++index) {
      const Range rows = strips[index];
      const Matrix sums = all_sums.at(has_earlier_sums ? rows.begin : 0, 0);  // Else it reuses the first's.
      Strip strip{.rows = rows, .sums = sums.floats(), .index = index, .count = strips.count()};
      for_each_run(pixels, rows, cell.columns, sums, [&](const Rectangle& run) {
        if (traits_.takes_post_ops && run.rows == rows.size && leading_.suit(run.inputs, run.columns) &&
            leading_.finish(run.output))
          strip.post_ops = leading_.post_ops(run.inputs, run.output);
        if (!strip.post_ops.to) prefetch<Intent::kWrite>(run.output, run.rows, run.columns);
        for (size_t side = 1; side < results_.size(); ++side)
          prefetch<Intent::kRead>(run.inputs[side], run.rows, run.columns);
      });
      microkernel_->multiply(strip, tile);
      if (strip.post_ops.to) continue;
      for_each_run(pixels, rows, cell.columns, sums, [&](Rectangle& run) {
        if (run.output.row_stride == 1 && run.rows > 1) run.transpose();
        run.run(epilogue_, tile.scratch);
      });
    }
  }

  // Visits the epilogue's tensors for some rows, in as few rectangles as their strides allow.
  void for_each_run(const Pixels& pixels, Range rows, Range channels, const Matrix& sums,
                    const auto& visit) const {
    for (int64_t done = 0, count = 0; done < rows.size; done += count) {
      int64_t row = rows.begin + done;
      count = std::min(rows.size - done, pixels.run_length - row % pixels.run_length);
      Grid::Cell cell{ir::Extents::zeros(kPixelAxes), {0, count}, channels};
      for (size_t axis = kPixelAxes; axis-- > 0; row /= pixels.places[axis].size) {
        const Range places = pixels.places[axis];
        cell.batch[axis] =
            (places.begin + row % places.size) * axes_[axis].period() + pixels.residue.by_axis[axis];
      }
      Rectangle run{{sums.at(done, 0), std::span(results_).subspan(1), cell},
                    matrix_at(results_[0], cell),
                    count,
                    channels.size};
      run.output.row_stride = place_stride(results_[0], pixels.run_axis);
      for (size_t i = 1; i < results_.size(); ++i)
        run.inputs.matrices()[i].row_stride = place_stride(results_[i], pixels.run_axis);
      visit(run);
    }
  }

  const ir::Conv& op_;
  Groups groups_;
  Operand weight_;
  std::unique_ptr<Microkernel> microkernel_;
  ByAxis<WindowAxis> axes_;
  Patch patch_;
  VectorProgram epilogue_;
  RegisterEpilogue leading_;

  std::vector<ir::TensorView> results_;  // The output, then the side inputs.
  MicrokernelTraits traits_{};
  Partition columns_;
  ir::Extents tile_counts_;  // Along the pixel axes, the groups and the columns.
  DepthBlocks depth_blocks_;
  int64_t sums_offset_ = 0;
};

// Binding goes through every tap for every residue.
bool is_quick_to_bind(const ir::Conv& op) {
  constexpr int64_t kMostPairs = 1 << 22;
  int64_t pairs = 1;
  for (size_t axis = 0; axis < op.window.size() && pairs <= kMostPairs; ++axis)
    pairs *= op.window[axis] * (op.transposed ? op.strides[axis] : 1);
  return pairs <= kMostPairs;
}

bool is_tuned(const ir::Op& op, std::span<const ir::Type> inputs) {
  const auto* conv = op.as<ir::Conv>();
  if (!conv) return false;
  const ir::Type& w = inputs[1];
  const size_t rank = inputs[0].rank();
  const auto adds_no_channels = [&](const ir::Type& side) {
    return side.rank() <= rank &&
           (w.shape[1] != 1 || side.rank() + 1 < rank || side.shape[side.rank() + 1 - rank] == 1);
  };
  const ir::Program reader = patch_program(*conv);
  return ir::is_float32_or_half(conv->product_type(w.element)) && ir::fixed(w.shape) && w.count() != 0 &&
         rank <= kPixelAxes + 1 && reader.fits_float_lanes() &&
         reader.instructions().size() <= ir::Program::kMaxInstructions && conv->epilogue.fits_float_lanes() &&
         is_quick_to_bind(*conv) &&
         std::ranges::all_of(inputs.subspan(conv->operand_count()), adds_no_channels);
}

}  // namespace

std::optional<PackableWeight> conv_weight(const ir::Op& op, std::span<const ir::Type> inputs) {
  if (!is_tuned(op, inputs)) return std::nullopt;
  const ir::Conv& conv = *op.as<ir::Conv>();
  const Groups groups(conv, inputs[1]);
  if (!groups.start_panels()) return std::nullopt;
  return PackableWeight{.encoding = conv.b,
                        .positions = conv.right<int64_t>(ir::all_axes(inputs.size())),
                        .preferred_layout = choose_microkernel(groups.product()).preferred_layout,
                        .reads_quads = false};
}

KernelPointer make_conv(const KernelContext& context) {
  const ir::Types inputs = context.plan.types_of(context.step.inputs);
  if (!is_tuned(context.step.op, inputs)) return nullptr;
  const ir::Conv& op = *context.step.op.as<ir::Conv>();
  return std::make_unique<ConvKernel>(context, op, Groups(op, inputs[1]));
}

}  // namespace tilefuse::cpu
