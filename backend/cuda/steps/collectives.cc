// NCCL only moves the bytes. Its own reductions sum halves in half precision and drop NaN from a maximum, so
// a kernel combines the ranks' parts, in rank order, as on the CPU.
#include <fmt/ranges.h>

#include <algorithm>

#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/steps/matmul.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/collective.h"
#include "support/error.h"

namespace tilefuse::cuda {
namespace {

using Transfers = std::vector<runtime::Transfer>;

std::span<std::byte> bytes_in(const ir::TensorView& dense) {
  return {dense.data, static_cast<size_t>(ir::bytes_of(dense.type, dense.count()))};
}

// One of `parts` nearly equal runs of `count` things.
void exchange(Encoder& encoder, Transfers transfers) {
  encoder.add([transfers = std::move(transfers), &group = encoder.context().group,
               &stream = encoder.stream()] { group.exchange(transfers, stream); });
}

// Reduces a vector in place. Either each rank sends all of it to every other, which takes one round. Or each
// combines only its share, and a second round passes the results on.
void all_reduce(Encoder& encoder, ir::Reduction reduction, const ir::TensorView& vector) {
  constexpr int64_t kMostForOneRound = 1 << 20;
  const runtime::World& world = encoder.context().group.world();
  const bool is_whole = world.size == 2 || std::ssize(bytes_in(vector)) * world.size <= kMostForOneRound;
  const auto share_of = [&](int rank) {
    const auto [first, count] = Range{0, vector.count()}.share(rank, world.size);
    return is_whole ? vector : vector.narrowed(0, first, count);
  };
  const ir::TensorView own = share_of(world.rank);
  const ir::TensorView inbox = encoder.scratch(own.type, {world.size, own.count()});
  Transfers transfers;
  for (int peer = 0; peer < world.size; ++peer)
    transfers.push_back({bytes_in(share_of(peer)), bytes_in(inbox.at({peer}))});
  exchange(encoder, transfers);
  encoder.launch(Combine{own.count(), elements_of(inbox), elements_of(own), world.rank, world.size,
                         ir::monoid_of(reduction, own.type).combine});
  if (is_whole) return;
  for (int peer = 0; peer < world.size; ++peer) transfers[peer] = {bytes_in(own), bytes_in(share_of(peer))};
  exchange(encoder, transfers);
}

// A chunk must be long enough to hide the latency of its exchange, and to fill the GPU.
int64_t choose_turns(const ir::TensorView& partial, int64_t wanted) {
  constexpr int64_t kLeastBytes = 4 << 20;
  constexpr int64_t kMostTurns = 4;
  const int64_t turns =
      wanted > 0 ? wanted : std::min(std::ssize(bytes_in(partial)) / kLeastBytes, kMostTurns);
  return std::max<int64_t>(std::min(turns, row_count(partial)), 1);
}

}  // namespace

// The compute stream multiplies a chunk of rows while the communication stream reduces the one before.
void encode_all_reduce(Encoder& encoder) {
  const runtime::Step& step = encoder.step();
  const Context& context = encoder.context();
  const auto* fused = step.op.as<ir::MatMulAllReduce>();
  const ir::AllReduce& op = fused ? fused->reduce : *step.op.as<ir::AllReduce>();
  const ir::Type type = fused ? fused->partial_type(encoder.input_types()) : encoder.input_types().front();
  const ir::TensorView& output = encoder.output();
  const bool is_in_place = op.epilogue.empty() && output.is_dense();
  const ir::TensorView partial =
      is_in_place ? output
                  : encoder.scratch(type.element, ir::evaluate(type.shape, encoder.tensors().symbols));
  const bool is_alone = context.group.world().size == 1;
  const int64_t turns = fused && !is_alone ? choose_turns(partial, step.tuning.turns) : 1;
  if (!is_alone) {
    encoder.commands().collective =
        fmt::format("number {}, the {} of {}[{}] in {} chunk{}", op.sequence, op.reduction, partial.type,
                    fmt::join(partial.shape, ", "), turns, turns == 1 ? "" : "s");
  }
  if (partial.count() == 0) return;

  const RowEncoder compute = fused ? prepare_matmul(encoder, fused->matmul, fused->matmul_inputs, partial)
                                   : [&](Range) { copy(encoder, encoder.input(0), partial); };
  const int64_t columns = fused ? partial.shape.back() : 1;
  const ir::TensorView all = ir::TensorView::dense(partial.type, {partial.count()}, partial.data);
  for (int64_t turn = 0; turn < turns; ++turn) {
    const Range rows = Range{0, partial.count() / columns}.share(turn, turns);
    encoder.return_to(context.compute);
    compute(rows);
    if (turns > 1) encoder.continue_on(context.communication);
    if (!is_alone)
      all_reduce(encoder, op.reduction, all.narrowed(0, rows.begin * columns, rows.size * columns));
  }
  encoder.continue_on(context.compute);
  if (is_in_place) return;
  Views inputs = encoder.inputs(fused ? fused->matmul_inputs : 1);
  inputs.insert(inputs.begin(), partial);
  map(encoder, op.epilogue, inputs, output);
}

void encode_all_gather(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::AllGather>();
  const runtime::World& world = encoder.context().group.world();
  const ir::TensorView& output = encoder.output();
  if (op.rank != world.rank || std::ssize(op.widths) != world.size)
    fail(ErrorKind::kInvalidPlan, "a step is for rank {} of {}, not for this one", op.rank, op.widths.size());
  if (world.size == 1) return copy(encoder, encoder.input(0), output);
  encoder.commands().collective = fmt::format("number {}, the gathering of {}[{}]", op.sequence, output.type,
                                              fmt::join(output.shape, ", "));

  Views parts;
  for (ir::Extents shape = output.shape; const int64_t width : op.widths) {
    shape.back() = width;
    parts.push_back(encoder.scratch(output.type, shape));
  }
  Transfers transfers;
  for (const ir::TensorView& part : parts) transfers.push_back({bytes_in(parts[op.rank]), bytes_in(part)});
  copy(encoder, encoder.input(0), parts[op.rank]);
  exchange(encoder, transfers);
  for (int64_t column = 0; const ir::TensorView& part : parts) {
    copy(encoder, part, output.narrowed(output.rank() - 1, column, part.shape.back()));
    column += part.shape.back();
  }
}

}  // namespace tilefuse::cuda
