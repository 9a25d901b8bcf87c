// A tile takes some channels through all the tokens. It keeps their last inputs in a ring of rows.
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/recurrent_state.h"

namespace tilefuse::cpu {
namespace {

using enum ir::StatefulConv::Input;

class StatefulConvKernel final : public TiledKernel {
 public:
  explicit StatefulConvKernel(const KernelContext& context)
      : TiledKernel(context),
        multiply_(context.simd.find_loop(ir::Function::kMul, ElementType::kFloat32)),
        add_(context.simd.find_loop(ir::Function::kAdd, ElementType::kFloat32)) {}

  void run(const Tile& tile) const override {
    const std::span inputs = tensors_.inputs;
    const auto [first, count] = channels_[tile.index];
    const int64_t width = padded(count);
    const int64_t taps = inputs[kWeights].shape[0];
    float* sums = tile.scratch;
    float* terms = sums + width;
    float* weights = terms + width;
    float* ring = weights + taps * width;
    simd().load(matrix_at(inputs[kWeights], ir::Extents()).at(0, first), taps, count, weights, width);

    const ir::StateSlots slots(inputs, inputs[kPool].shape[0]);
    const auto pooled = [&](int64_t slot, int64_t row) {
      return matrix_at(inputs[kPool], ir::Extents{slot}).at(row, first);
    };
    for (int64_t token = 0; token < inputs[kX].shape[0]; ++token) {
      const auto under = [&](int64_t tap) { return ring + (token + tap) % taps * width; };
      const int64_t read = slots.read_by(token);
      if (read == ir::StateSlots::kZeros) std::fill_n(ring, taps * width, 0.0F);
      for (int64_t tap = 0; read >= 0 && tap + 1 < taps; ++tap)
        simd().load(pooled(read, tap), 1, count, under(tap), 0);
      simd().load(matrix_at(inputs[kX], ir::Extents()).at(token, first), 1, count, under(taps - 1), 0);
      for (int64_t tap = 0; tap < taps; ++tap) {
        multiply_(Lanes::of(under(tap), 0), Lanes::of(weights + tap * width, 0), {}, 1, width,
                  tap == 0 ? sums : terms, 0);
        if (tap > 0) add_(Lanes::of(sums, 0), Lanes::of(terms, 0), {}, 1, width, sums, 0);
      }
      simd().store(sums, 0, 1, count, matrix_at(tensors_.output(), ir::Extents()).at(token, first));
      const std::optional<int64_t> slot = slots.written_by(token);
      for (int64_t tap = 1; slot && tap < taps; ++tap)
        simd().store(under(tap), 0, 1, count, pooled(*slot, tap - 1));
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kMostChannels = 512;
    tensors_ = tensors;
    channels_ = Partition::even(tensors.output().shape[1], kMostChannels, kPanel);
    return {{channels_.count()}, 2 * (tensors.inputs[kWeights].shape[0] + 1) * padded(channels_.piece)};
  }

  Loop multiply_;
  Loop add_;
  ir::Evaluation tensors_;
  Partition channels_;
};

}  // namespace

KernelPointer make_stateful_conv(const KernelContext& context) {
  return context.step.op.as<ir::StatefulConv>() ? std::make_unique<StatefulConvKernel>(context) : nullptr;
}

}  // namespace tilefuse::cpu
