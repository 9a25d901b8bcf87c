#include "backend/cuda/steps/sdpa.h"

#include <algorithm>

#include "backend/cuda/steps/lowering.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cuda {
namespace {

enum Operand : size_t { kQueries, kKeys, kValues, kOutput };

// The factor of the scores, if they do nothing else.
std::optional<float> scale_of(const ir::Attention& op) {
  if (op.has_sinks || op.nan_is_zero) return std::nullopt;
  const Code code = lower(op.scores).value();
  double scale = op.query_scale * op.key_scale;
  for (const Operation& operation : std::span(code.operations, code.length)) {
    using enum Operation::Action;
    const bool divides = operation.function == Function::kDiv && operation.action == kApply;
    const bool multiplies = operation.function == Function::kMul &&
                            (operation.action == kApply || operation.action == kApplySwapped);
    if (operation.source != Operation::Source::kLiteral || (!divides && !multiplies)) return std::nullopt;
    scale = divides ? scale / operation.literal : scale * operation.literal;
  }
  // The library finds the largest score before it scales them.
  return scale > 0 ? std::optional(static_cast<float>(scale)) : std::nullopt;
}

// Makes each view [batch, heads, positions, width], unless their strides do not allow that. Where heads share
// their keys and values, the IR has a further axis, along which those are broadcast.
bool arrange_by_heads(Views& views) {
  ir::coalesce_axes(views, 2, 4);
  const size_t members = views[kOutput].rank() - 3;
  const bool is_shared = views[kKeys].strides[members] == 0 && views[kValues].strides[members] == 0;
  if (is_shared) {
    for (const Operand operand : {kKeys, kValues}) views[operand].shape[members] = 1;
  }
  for (ir::TensorView& view : views) {
    if (view.rank() == 4) continue;
    const bool follows_heads = view.shape[2] == 1 || view.strides[1] == view.shape[2] * view.strides[2];
    if (view.rank() > 5 || !is_shared || !follows_heads) return false;
    view.strides[1] /= view.shape[2];
    view.shape[1] *= view.shape[2];
    view = without_axis(view, 2);
  }
  // The stride of a single position says nothing, but the library checks it.
  for (ir::TensorView& view : views) {
    for (size_t axis = 0; axis < 3; ++axis) {
      if (view.shape[axis] == 1) view.strides[axis] = view.count();
    }
  }
  return true;
}

bool has_aligned_rows(const ir::TensorView& view) {
  const auto is_aligned = [&](int64_t count) {
    return count > 0 && ir::bytes_of(view.type, count) % kDnnAlignment == 0;
  };
  return view.count() > 0 && view.strides.back() == 1 && is_aligned(view.shape.back()) &&
         std::ranges::all_of(view.strides.first(3), is_aligned) &&
         reinterpret_cast<uintptr_t>(view.data) % kDnnAlignment == 0;
}

}  // namespace

bool attend_with_cudnn(Encoder& encoder, const ir::Attention& op, const ir::TensorView& queries,
                       const ir::TensorView& keys, const ir::TensorView& values) {
  const ir::TensorView& output = encoder.output();
  const std::optional<float> scale = scale_of(op);
  // One query leaves the tensor cores idle, and the library's first releases refuse it.
  if (!scale || bits_of(output.type) != 16 || queries.type != output.type ||
      queries.shape[queries.rank() - 2] < 2)
    return false;
  Views views{ir::broadcast_batch(queries, output.shape), keys, values, output};
  if (!arrange_by_heads(views) || !std::ranges::all_of(views, has_aligned_rows)) return false;
  const Dnn::Call call = encoder.context().dnn().prepare(
      DnnAttention{views[kQueries], views[kKeys], views[kValues], views[kOutput], *scale}, encoder.stream(),
      [&](int64_t bytes) { return encoder.scratch(bytes); });
  if (!call) return false;
  log_choice("cudnn_attention");
  encoder.add(call);
  return true;
}

}  // namespace tilefuse::cuda
