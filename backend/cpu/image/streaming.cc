// Programs and Concat, region by region, for a reader that inlines them. They are so cheap that it nearly
// always pays.
#include "backend/cpu/image/image_kernel.h"
#include "backend/cpu/kernels/kernels.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"

namespace tilefuse::cpu {
namespace {

class StreamingKernel : public ImageKernel {
 public:
  void run(const Tile& tile) const override { produce(grid_[tile.index], output_, tile); }
  bool gains_from_inlining(const Reading& reading) const override {
    constexpr double kMostRepeats = 2.5;
    return reading.repeats <= kMostRepeats;
  }

 protected:
  StreamingKernel(const KernelContext& context, const ir::Program& program)
      : ImageKernel(context), program_(program, context.simd), inputs_(context.step.inputs.size()) {}

  // Tiles that fit L1, which is also where an inlined input then stays.
  ScratchLayout lay_out(const ir::TensorView& output) {
    constexpr int64_t kTileElements = 8192;
    const int64_t channels = output.shape[1];
    output_ = Image::of(output);
    grid_ = RegionGrid::of(extents_of(output), channels, std::max<int64_t>(kTileElements / channels, 16),
                           channels);
    ScratchLayout scratch;
    scratch.take(program_.scratch_floats());
    return scratch;
  }

  VectorProgram program_;
  std::vector<Image> inputs_;
  Image output_{};
  RegionGrid grid_;
};

class ImageMapKernel final : public StreamingKernel {
 public:
  ImageMapKernel(const KernelContext& context, const ir::Program& program)
      : StreamingKernel(context, program) {}

  void produce(const Region& region, const Image& to, const Tile& tile) const override {
    if (!input_.is_computed()) return apply(program_, region, inputs_, to, tile.scratch);
    std::array<Image, ir::Program::kMaxInputs> inputs;
    std::ranges::copy(inputs_, inputs.begin());
    const RegionGrid parts = grid_.over(region);
    for (int64_t index = 0, count = parts.count(); index < count; ++index) {
      const Region part = parts[index];
      inputs[operand_] = input_.read(part, tile);
      apply(program_, part, std::span(inputs).first(inputs_.size()), to, tile.scratch);
    }
  }

 private:
  size_t choose_operand(size_t offered) override { return operand_ = offered; }

  Work divide(const ir::Evaluation& tensors) override {
    const ir::Extents& shape = tensors.output().shape;
    for (size_t i = 0; i < inputs_.size(); ++i) inputs_[i] = Image::of(tensors.inputs[i].broadcast_to(shape));
    ScratchLayout scratch = lay_out(tensors.output());
    const Reading reading{grid_.piece(), shape[1]};
    input_.bind(tensors.inputs[operand_].broadcast_to(shape));
    input_.plan(tensors.inputs[operand_].rank() == shape.size() ? &reading : nullptr, scratch);
    return {.tiles = {grid_.count()}, .scratch_floats = scratch.size()};
  }

  size_t operand_ = 0;
};

// Along the channels.
class ImageConcatKernel final : public StreamingKernel {
 public:
  explicit ImageConcatKernel(const KernelContext& context)
      : StreamingKernel(context, {}), channels_(inputs_.size()) {}

  void produce(const Region& region, const Image& to, const Tile& tile) const override {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Range shared = overlap(region.channels, channels_[i]);
      if (shared.size > 0) apply(program_, {region.pixels, shared}, {&inputs_[i], 1}, to, tile.scratch);
    }
  }

 private:
  // It reads all its inputs where they lie.
  size_t choose_operand(size_t /*offered*/) override { return inputs_.size(); }

  Work divide(const ir::Evaluation& tensors) override {
    int64_t first = 0;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      inputs_[i] = Image::of(tensors.inputs[i]);
      inputs_[i].origin = -first * inputs_[i].memory.column_stride;
      channels_[i] = {first, tensors.inputs[i].shape[1]};
      first += channels_[i].size;
    }
    const ScratchLayout scratch = lay_out(tensors.output());
    return {.tiles = {grid_.count()}, .scratch_floats = scratch.size()};
  }

  std::vector<Range> channels_;  // Of the result, for each input.
};

std::optional<ir::Program> lane_program(const ir::Op& op, std::span<const ir::Type> inputs) {
  std::optional<ir::Program> program = ir::program_of(op, inputs);
  return program && !program->empty() && program->fits_float_lanes() ? program : std::nullopt;
}

}  // namespace

bool streams_images(const ir::Op& op, std::span<const ir::Type> inputs) {
  if (const auto* concat = op.as<ir::Concat>())
    return concat->axis == 1 && is_image_rank(inputs[0].rank()) && passes_through_lanes(inputs[0].element);
  return lane_program(op, inputs) && is_image_rank(std::ranges::max(inputs, {}, &ir::Type::rank).rank());
}

KernelPointer make_image_stream(const KernelContext& context) {
  const runtime::Step& step = context.step;
  if (!step.tuning.is_inlinable) return nullptr;
  const ir::Types inputs = context.plan.types_of(step.inputs);
  if (!streams_images(step.op, inputs)) return nullptr;
  if (const std::optional<ir::Program> program = lane_program(step.op, inputs))
    return std::make_unique<ImageMapKernel>(context, *program);
  return std::make_unique<ImageConcatKernel>(context);
}

}  // namespace tilefuse::cpu
