// LinearAttention in float32. The columns of a state never meet, so a tile takes a strip of them through all
// the tokens, and keeps it in L1 meanwhile.
#include "ir/ops/linear_attention.h"

#include "backend/cpu/float4.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

using enum ir::LinearAttention::Input;

// One row of a strip. It takes half of the sixteen registers that x86-64 always has.
constexpr int64_t kVectors = 8;
constexpr int64_t kStripWidth = kVectors * kFloat4Lanes;
using StripRow = std::array<Float4, kVectors>;

float* floats_of(StripRow* rows) { return reinterpret_cast<float*>(rows); }

// The elements along a view's last axis.
class Floats {
 public:
  Floats(const ir::TensorView& view, const ir::Extents& index)
      : data_(reinterpret_cast<const float*>(view.data) + view.offset_of(index)),
        stride_(view.strides.back()) {}

  float operator[](int64_t i) const { return data_[i * stride_]; }

 private:
  const float* data_;
  int64_t stride_;
};

// The sum of factor(i) * state[i].
StripRow combine_rows(std::span<const StripRow> state, const auto& factor) {
  StripRow sums{};
  for (int64_t i = 0; i < std::ssize(state); ++i) {
    const float x = factor(i);
#pragma GCC unroll kVectors
    for (int64_t j = 0; j < kVectors; ++j) sums[j] += state[i][j] * x;
  }
  return sums;
}

void decay_and_write(std::span<StripRow> state, const Floats& decays, const Floats& key,
                     const StripRow written) {
  for (int64_t i = 0; i < std::ssize(state); ++i) {
    const float decay = decays[i];
    const float x = key[i];
#pragma GCC unroll kVectors
    for (int64_t j = 0; j < kVectors; ++j) state[i][j] = state[i][j] * decay + written[j] * x;
  }
}

class LinearAttentionKernel final : public TiledKernel {
 public:
  using TiledKernel::TiledKernel;

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const std::span state(reinterpret_cast<StripRow*>(tile.scratch), tensors_.inputs[kState].shape[2]);
    if (cell.columns.size < kStripWidth) std::ranges::fill(state, StripRow{});
    simd().load(matrix_at(tensors_.inputs[kState], cell), std::ssize(state), cell.columns.size, tile.scratch,
                kStripWidth);
    for (int64_t t = 0; t < tensors_.output().shape[1]; ++t)
      advance(state, {cell.batch[0], t, cell.batch[1]}, cell.columns);
    simd().store(tile.scratch, kStripWidth, std::ssize(state), cell.columns.size,
                 matrix_at(tensors_.outputs[1], cell));
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    const ir::Extents& shape = tensors.inputs[kState].shape;
    // A tile has all the rows, even if there are none.
    grid_ = {shape.first(2), {1, 1}, {shape[3], kStripWidth}};
    return {.tiles = {grid_.count()}, .scratch_floats = shape[2] * kStripWidth};
  }

  void advance(std::span<StripRow> state, const ir::Extents& token, Range columns) const {
    const std::span inputs = tensors_.inputs;
    const Floats key(inputs[kKeys], token);
    const Floats decays(inputs[kDecays], token);
    StripRow written{};
    simd().load(matrix_at(inputs[kValues], token).at(0, columns.begin), 1, columns.size, floats_of(&written),
                0);
    if (inputs.size() > kRates) {
      // Decaying the key in place of the state saves a pass over the state.
      const StripRow recalled = combine_rows(state, [&](int64_t i) { return key[i] * decays[i]; });
      const float rate = Floats(inputs[kRates], token)[0];
      for (int64_t j = 0; j < kVectors; ++j) written[j] = (written[j] - recalled[j]) * rate;
    }
    decay_and_write(state, decays, key, written);
    for (int64_t member = 0; member < tensors_.output().shape[3]; ++member) {
      const Floats query(inputs[kQueries], {token[0], token[1], token[2], member});
      StripRow output = combine_rows(state, [&](int64_t i) { return query[i]; });
      simd().store(floats_of(&output), 0, 1, columns.size,
                   matrix_at(tensors_.output(), token).at(member, columns.begin));
    }
  }

  ir::Evaluation tensors_;
  Grid grid_;
};

}  // namespace

KernelPointer make_linear_attention(const KernelContext& context) {
  if (!context.step.op.as<ir::LinearAttention>() ||
      context.plan.values[context.step.inputs.front()].type.element != ElementType::kFloat32)
    return nullptr;
  return std::make_unique<LinearAttentionKernel>(context);
}

}  // namespace tilefuse::cpu
