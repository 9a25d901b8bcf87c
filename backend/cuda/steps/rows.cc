#include "backend/cuda/kernels/rows.h"

#include <algorithm>

#include "backend/cuda/steps/lowering.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/reductions.h"
#include "ir/ops/selection.h"
#include "support/error.h"

namespace tilefuse::cuda {
namespace {

// A thread for each item of a row, as far as a block has them.
Grid grid_for(int64_t rows, int64_t items) {
  return {rows, static_cast<int>(std::clamp<int64_t>(round_up(items, kWarp), kWarp, kMostThreads)),
          kReductionBytes};
}

RowKernel rows_of(ir::TensorView input, const ir::TensorView& output, const Code& code = {},
                  const Views& sides = {}) {
  Formula epilogue = epilogue_of(code, output, sides, {&input, 1});
  epilogue.columns = input.shape.back();
  return {access_of(input), epilogue};
}

void launch_on_rows(Encoder& encoder, const auto& kernel, const ir::TensorView& output) {
  encoder.launch(kernel, grid_for(row_count(output), Strip::per_row(kernel.epilogue.columns)));
}

}  // namespace

void encode_normalize(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::Normalize>();
  const auto normalize = [&](const ir::TensorView& into, const Code& code, const Views& sides) {
    // Repeating a row's one value changes neither its mean nor its variance.
    const RowKernel rows = rows_of(encoder.input(0).broadcast_to(into.shape), into, code, sides);
    launch_on_rows(encoder, NormalizeRows{rows, static_cast<float>(op.epsilon), op.centered}, into);
  };
  if (const std::optional<Code> code = lower(op.epilogue))
    return normalize(encoder.output(), *code, encoder.inputs(1));
  Views inputs = encoder.inputs();
  inputs[0] = encoder.scratch(inputs[0].type, inputs[0].shape);
  normalize(inputs[0], {}, {});
  map(encoder, op.epilogue, inputs, encoder.output());
}

void encode_softmax(Encoder& encoder) {
  launch_on_rows(encoder, SoftmaxRows{rows_of(encoder.input(0), encoder.output())}, encoder.output());
}

void encode_top_positions(Encoder& encoder) {
  const ir::TensorView& output = encoder.output();
  const TopOfRows kernel{rows_of(encoder.input(0), output), output.shape.back(),
                         encoder.step().op.as<ir::TopPositions>()->largest};
  if (kernel.epilogue.columns >= UINT32_MAX)
    fail(ErrorKind::kUnsupported, "a GPU cannot rank {} values", kernel.epilogue.columns);
  launch_on_rows(encoder, kernel, output);
}

void encode_reduce(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::Reduce>();
  const ir::TensorView input = encoder.input(0);
  Views kept{encoder.output(), input};
  Views members{input};
  kept[1].shape = kept[0].shape;
  for (int64_t axis = 0; axis < std::ssize(input.shape); ++axis) {
    if (!std::ranges::contains(op.axes, axis)) members[0].shape[axis] = 1;
  }
  // Here every axis counts towards the row.
  for (Views* views : {&kept, &members}) {
    ir::coalesce_axes(*views, 0, 1);
    for (ir::TensorView& view : *views) view = with_axis(view, view.rank());
  }
  const int64_t count = members[0].count();
  const auto [function, identity] = ir::monoid_of(op.reduction, input.type);
  encoder.launch(
      ReduceAxes{row_axes_of(kept[0]), access_of(kept[1]), access_of(kept[0]), row_axes_of(members[0]),
                 access_of(members[0]), count, function, static_cast<float>(identity.as_real()),
                 op.reduction == ir::Reduction::kMean ? static_cast<float>(count) : 1},
      grid_for(kept[0].count(), ceil_div(count, 4)));
}

}  // namespace tilefuse::cuda
