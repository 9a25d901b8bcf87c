// LinearAttention in float32, and its stateful form. The columns of a state never meet, so a tile takes a
// strip of them through all the tokens, and keeps it in L1 meanwhile.
#include "ir/ops/linear_attention.h"

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/recurrent_state.h"

namespace tilefuse::cpu {
namespace {

using enum ir::LinearAttention::Input;

constexpr int64_t kStripWidth = StateUpdate::kWidth;

class StripKernel : public TiledKernel {
 protected:
  using TiledKernel::TiledKernel;

  // `heads` is the part of the state's shape that tiles share out.
  Work divide_into_strips(const ir::Evaluation& tensors, const ir::Extents& heads, bool has_rates) {
    tensors_ = tensors;
    has_rates_ = has_rates;
    const ir::Extents& state = tensors.inputs[kState].shape;
    depth_ = state[2];
    members_ = tensors.output().shape[tensors.output().rank() - 2];
    // A tile has all the rows, even if there are none.
    grid_ = {heads, {1, 1}, {state[3], kStripWidth}};
    ScratchLayout scratch;
    scratch.take(depth_ * kStripWidth);
    factors_offset_ = scratch.take((members_ + 2) * padded(depth_));
    rows_offset_ = scratch.take((members_ + 1) * kStripWidth);
    return {{grid_.count()}, scratch.size()};
  }

  void clear_state(const Tile& tile) const { std::fill_n(tile.scratch, depth_ * kStripWidth, 0.0F); }
  void load_state(const Matrix& state, Range columns, const Tile& tile) const {
    if (columns.size < kStripWidth) clear_state(tile);
    simd().load(state.at(0, columns.begin), depth_, columns.size, tile.scratch, kStripWidth);
  }
  void store_state(const Matrix& state, Range columns, const Tile& tile) const {
    simd().store(tile.scratch, kStripWidth, depth_, columns.size, state.at(0, columns.begin));
  }

  // `token` ends with the head.
  void advance(const ir::Extents& token, Range columns, const Tile& tile) const {
    const std::span inputs = tensors_.inputs;
    const int64_t stride = padded(depth_);
    float* factors = tile.scratch + factors_offset_;
    float* rows = tile.scratch + rows_offset_;
    simd().load(matrix_at(inputs[kKeys], token), 1, depth_, factors, 0);
    simd().load(matrix_at(inputs[kDecays], token), 1, depth_, factors + stride, 0);
    simd().load(matrix_at(inputs[kQueries], token), members_, depth_, factors + 2 * stride, stride);
    std::fill_n(rows, kStripWidth, 0.0F);
    simd().load(matrix_at(inputs[kValues], token).at(0, columns.begin), 1, columns.size, rows, 0);
    const float* rate =
        has_rates_ ? reinterpret_cast<const float*>(inputs[kRates].data) + inputs[kRates].offset_of(token)
                   : nullptr;
    simd().update_state({tile.scratch, depth_, factors, factors + stride, rows, rate, factors + 2 * stride,
                         members_, rows + kStripWidth});
    simd().store(rows + kStripWidth, kStripWidth, members_, columns.size,
                 matrix_at(tensors_.output(), token).at(0, columns.begin));
  }

  ir::Evaluation tensors_;
  Grid grid_;

 private:
  bool has_rates_ = false;
  int64_t depth_ = 0;
  int64_t members_ = 0;
  int64_t factors_offset_ = 0;
  int64_t rows_offset_ = 0;
};

class LinearAttentionKernel final : public StripKernel {
 public:
  explicit LinearAttentionKernel(const KernelContext& context) : StripKernel(context) {}

  void run(const Tile& tile) const override {
    const auto [batch, rows, columns] = grid_[tile.index];
    load_state(matrix_at(tensors_.inputs[kState], batch), columns, tile);
    for (int64_t token = 0; token < tensors_.output().shape[1]; ++token)
      advance({batch[0], token, batch[1]}, columns, tile);
    store_state(matrix_at(tensors_.outputs[1], batch), columns, tile);
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    return divide_into_strips(tensors, tensors.inputs[kState].shape.first(2), tensors.inputs.size() > kRates);
  }
};

class StatefulKernel final : public StripKernel {
 public:
  explicit StatefulKernel(const KernelContext& context) : StripKernel(context) {}

  void run(const Tile& tile) const override {
    const auto [head, rows, columns] = grid_[tile.index];
    const ir::TensorView& pool = tensors_.inputs[kState];
    const ir::StateSlots slots(tensors_.inputs, pool.shape[0]);
    for (int64_t token = 0; token < tensors_.output().shape[0]; ++token) {
      const int64_t read = slots.read_by(token);
      if (read == ir::StateSlots::kZeros) clear_state(tile);
      if (read >= 0) load_state(matrix_at(pool, ir::Extents{read, head[0]}), columns, tile);
      advance({token, head[0]}, columns, tile);
      if (const std::optional<int64_t> slot = slots.written_by(token))
        store_state(matrix_at(pool, ir::Extents{*slot, head[0]}), columns, tile);
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    return divide_into_strips(tensors, {tensors.inputs[kState].shape[1]},
                              tensors.inputs.size() > kRates + ir::StateSlots::kInputs);
  }
};

}  // namespace

KernelPointer make_linear_attention(const KernelContext& context) {
  if (context.step.op.as<ir::StatefulLinearAttention>()) return std::make_unique<StatefulKernel>(context);
  if (!context.step.op.as<ir::LinearAttention>() ||
      context.plan.values[context.step.inputs.front()].type.element != ElementType::kFloat32)
    return nullptr;
  return std::make_unique<LinearAttentionKernel>(context);
}

}  // namespace tilefuse::cpu
