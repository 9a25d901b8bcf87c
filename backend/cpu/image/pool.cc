// Pool along a spatial axis of an image whose channels are dense. Every window is combined in registers.
#include "backend/cpu/image/image_kernel.h"
#include "backend/cpu/kernels/kernels.h"
#include "ir/ops/spatial.h"

namespace tilefuse::cpu {
namespace {

PoolLoop loop_for(const ir::Pool& op, ElementType type, const InstructionSet& simd) {
  return op.pooling == ir::Pooling::kArgMax ? nullptr : simd.find_pool(op.monoid(type).combine, type);
}

class ImagePoolKernel final : public ImageKernel {
 public:
  ImagePoolKernel(const KernelContext& context, const ir::Pool& op, const ir::Type& input)
      : ImageKernel(context),
        op_(op),
        axis_(pixel_axis(op.axis, input.rank())),
        loop_(loop_for(op, input.element, context.simd)),
        identity_(ir::Tensor::scalar(input.element, op.monoid(input.element).identity)) {}

  void run(const Tile& tile) const override { produce(grid_[tile.index], output_, tile); }

  bool gains_from_inlining(const Reading& reading) const override {
    constexpr double kMostRepeats = 1.25;
    return reading.repeats <= kMostRepeats &&
           (!input_.is_computed() || input_.would_inline(reading_for(reading.extents, reading.repeats)));
  }

  void produce(const Region& region, const Image& to, const Tile& tile) const override {
    const RegionGrid parts = grid_.over(region);
    for (int64_t index = 0, count = parts.count(); index < count; ++index) {
      const Region part = parts[index];
      const Range windows = part.pixels[axis_];
      Region reach = part;
      reach.pixels[axis_] = overlap({windows_->position(windows.begin, 0), span_of(windows.size)},
                                    {0, input_.extents()[axis_]});
      const Image from = input_.read(reach, tile);
      const auto [batch, depth, lines, line] = part.pixels;
      for (int64_t row = 0; row < batch.size * depth.size * lines.size; ++row) {
        pool_line(from, to,
                  {batch.begin + row / lines.size / depth.size, depth.begin + row / lines.size % depth.size,
                   lines.begin + row % lines.size, line.begin},
                  line.size, part.channels);
      }
    }
  }

 private:
  int64_t span_of(int64_t windows) const { return (windows - 1) * op_.stride + op_.span(); }

  Reading reading_for(Pixel extents, double repeats) const {
    const int64_t length = input_.extents()[axis_];
    const int64_t pieces = ceil_div(grid_.pixels[axis_].extent, extents[axis_]);
    extents[axis_] = std::min(span_of(extents[axis_]), length);
    return {extents, grid_.channels.extent,
            repeats * static_cast<double>(pieces * extents[axis_]) /
                static_cast<double>(std::max<int64_t>(length, 1))};
  }

  // Neighbours whose windows meet the input with the same taps go together.
  void pool_line(const Image& from, const Image& to, Pixel pixel, int64_t count, Range channels) const {
    for (int64_t rows = 0; count > 0; count -= rows, pixel[kLineAxis] += rows) {
      const int64_t window = pixel[axis_];
      const ir::Interval taps = windows_->taps(window);
      rows = axis_ != kLineAxis                              ? count
             : window >= whole_.begin && window < whole_.end ? std::min(count, whole_.end - window)
                                                             : 1;
      const Matrix target = to.at(pixel, channels.begin);
      if (taps.size() <= 0) {
        clear(target, rows, channels.size, window);
        continue;
      }
      Pixel first = pixel;
      first[axis_] = windows_->position(window, taps.begin);
      Matrix source = from.at(first, channels.begin);
      if (axis_ == kLineAxis) source.row_stride *= op_.stride;
      loop_({source, target, rows, channels.size, taps.size(), op_.dilation * from.strides[axis_],
             factor_of(window)});
    }
  }

  float factor_of(int64_t window) const {
    return op_.is_mean() ? 1 / static_cast<float>(windows_->divisor(window)) : 1;
  }

  // For windows that lie wholly in the padding.
  void clear(const Matrix& target, int64_t rows, int64_t columns, int64_t window) const {
    const Matrix identity{identity_.data, target.type, target.element_bits, 0, 1};
    for (int64_t column = 0; column < columns; ++column)
      loop_({identity, target.at(0, column), rows, 1, 1, 0, factor_of(window)});
  }

  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kLeastElements = 8192;
    const ir::TensorView& output = tensors.output();
    const int64_t channels = output.shape[1];
    windows_.emplace(op_, tensors);
    input_.bind(tensors.inputs[0]);
    output_ = Image::of(output);
    const int64_t starts = std::max<int64_t>(input_.extents()[axis_] - op_.span() + 1, 0);
    whole_ = ir::steps_within(starts, windows_->position(0, 0), op_.stride, output.shape[op_.axis]);

    const int64_t most_pixels = region_bytes() / (channels * kFloatBytes) / op_.stride;
    grid_ = RegionGrid::of(extents_of(output), channels, most_pixels, channels);
    if (threads() > 1) {
      const RegionGrid coarse = grid_;
      grid_ = share_out(extents_of(output), channels, most_pixels, channels, kLeastElements);
      if (coarse.count() >= threads() && !input_.would_inline(reading_for(grid_.piece(), 1))) grid_ = coarse;
    }
    ScratchLayout scratch;
    const Reading reading = reading_for(grid_.piece(), 1);
    input_.plan(&reading, scratch);
    return {.tiles = {grid_.count()}, .scratch_floats = scratch.size()};
  }

  const ir::Pool& op_;
  size_t axis_;
  PoolLoop loop_;
  ir::Tensor identity_;
  std::optional<ir::Windows> windows_;
  ir::Interval whole_;  // The windows that lie wholly inside.
  Image output_{};
  RegionGrid grid_;
};

}  // namespace

bool pools_images(const ir::Op& op, std::span<const ir::Type> inputs, const InstructionSet& simd) {
  constexpr int64_t kFewestChannels = 8;
  const auto* pool = op.as<ir::Pool>();
  return pool && pool->axis >= 2 && is_image_rank(inputs[0].rank()) &&
         inputs[0].shape[1].constant() >= kFewestChannels && loop_for(*pool, inputs[0].element, simd);
}

KernelPointer make_image_pool(const KernelContext& context) {
  const runtime::Step& step = context.step;
  const ir::Types inputs = context.plan.types_of(step.inputs);
  const auto has_dense_channels = [&](runtime::ValueId id) {
    return context.plan.values[id].layout.strides[1] == 1;
  };
  if (!pools_images(step.op, inputs, context.simd) || !has_dense_channels(step.inputs[0]) ||
      !has_dense_channels(step.outputs[0]))
    return nullptr;
  return std::make_unique<ImagePoolKernel>(context, *step.op.as<ir::Pool>(), inputs[0]);
}

}  // namespace tilefuse::cpu
