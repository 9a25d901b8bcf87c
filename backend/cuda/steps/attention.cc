#include "backend/cuda/kernels/attention.h"

#include <algorithm>
#include <ranges>

#include "backend/cuda/steps/lowering.h"
#include "backend/cuda/steps/pools.h"
#include "backend/cuda/steps/sdpa.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/attention.h"
#include "ir/ops/matmul.h"
#include "ir/ops/paged_attention.h"

namespace tilefuse::cuda {
namespace {

constexpr int kFewRows = Attend<1, 1>::kTileRows;
constexpr int kManyRows = Attend<4, 1>::kTileRows;

template <class Kernel>
void launch_tiles(Encoder& encoder, const AttentionProblem& problem, int64_t groups, int64_t longest) {
  constexpr int64_t kMostSplits = 32;
  Kernel kernel{problem};
  const int64_t tiles = groups * kernel.row_tiles() * kernel.width_tiles();
  const int64_t idle = 2 * int64_t{encoder.context().gpu.multiprocessors} / tiles;
  kernel.splits = static_cast<int>(
      std::clamp<int64_t>(std::min(idle, ceil_div(longest, Kernel::kChunk)), 1, kMostSplits));
  const int64_t rows = groups * kernel.group_rows;
  if (kernel.splits > 1)
    kernel.partials = &at<float>(
        encoder.scratch(rows * kernel.splits * (Kernel::kPartialHeader + kernel.values.width) * 4));
  encoder.launch(kernel, {tiles * kernel.splits, kMostThreads, kernel.shared_bytes()});
  if (kernel.splits > 1) encoder.launch(MergeSplits{kernel, rows * kernel.values.width});
}

void attend(Encoder& encoder, const AttentionProblem& problem, int64_t groups, int64_t longest) {
  const bool is_wide = problem.values.width > AttentionProblem::kChunk;
  const auto launch = problem.tile_rows <= kFewRows
                          ? (is_wide ? launch_tiles<Attend<1, 2>> : launch_tiles<Attend<1, 1>>)
                          : (is_wide ? launch_tiles<Attend<4, 2>> : launch_tiles<Attend<4, 1>>);
  log_choice("attention");
  launch(encoder, problem, groups, longest);
}

// Large tiles share the keys among more rows, if there are enough of them to fill the GPU.
int choose_tile_rows(const Gpu& gpu, int64_t groups, int64_t rows) {
  return rows > kFewRows && groups * ceil_div(rows, kManyRows) >= gpu.multiprocessors / 2 ? kManyRows
                                                                                          : kFewRows;
}

// From [groups..., positions, width], with the stride between blocks if it has them.
Sequence sequence_of(const ir::TensorView& view, int64_t block_stride = 0) {
  const size_t positions = view.rank() - 2;
  return {access_of(without_axis(view, positions)), block_stride, view.strides[positions],
          static_cast<int>(view.shape.back())};
}

}  // namespace

void encode_attention(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::Attention>();
  const ir::TensorView& output = encoder.output();
  const Views inputs = encoder.inputs();
  Views sequences{last_two_swapped(ir::broadcast_batch(inputs[1], output.shape)),
                  ir::broadcast_batch(inputs[2], output.shape)};
  // The scores' sides may have stretched a single key.
  ir::Extents shape = sequences[0].shape;
  const int64_t keys = shape[shape.size() - 2] = sequences[1].shape[shape.size() - 2];
  sequences[0] = sequences[0].broadcast_to(shape);
  if (encoder.context().trials.cudnn && attend_with_cudnn(encoder, op, inputs[0], sequences[0], sequences[1]))
    return;
  ir::coalesce_axes(sequences, 2, 3);

  // The sides are as wide as the keys, and not as the output.
  ir::TensorView scores = output;
  scores.shape.back() = keys;
  const int64_t rows = output.shape[output.rank() - 2];
  const int64_t groups = row_count(output) / rows;
  Views by_row{inputs[0]};
  if (op.has_sinks) by_row.push_back(inputs.back().rank() == 0 ? with_axis(inputs.back(), 0) : inputs.back());
  const auto sides = std::ranges::to<Views>(op.sides<ir::TensorView>(inputs));
  const Formula formula = epilogue_of(lower(op.scores).value(), scores, sides, by_row);
  attend(encoder,
         {.scores = formula,
          .queries = access_of(by_row.front()),
          .groups = row_axes_of(without_axis(sequences[0], sequences[0].rank() - 2)),
          .keys = sequence_of(sequences[0]),
          .values = sequence_of(sequences[1]),
          .query_scale = static_cast<float>(op.query_scale),
          .key_scale = static_cast<float>(op.key_scale),
          .nan_is_zero = op.nan_is_zero,
          .sinks = op.has_sinks ? access_of(by_row.back()) : Access(),
          .group_rows = rows,
          .tile_rows = choose_tile_rows(encoder.context().gpu, groups, rows)},
         groups, keys);
}

void encode_paged_attention(Encoder& encoder) {
  using enum ir::PagedAttention::Input;
  const auto& op = *encoder.step().op.as<ir::PagedAttention>();
  const Views inputs = encoder.inputs();
  const ir::PageTable table(op, inputs);
  const int64_t tokens = inputs[kQueries].shape[0];
  const int64_t heads = inputs[kQueries].shape[1];
  const int64_t members = inputs[kQueries].shape[2];
  const Pages pages{{table_of(inputs[kSlots]), table_of(inputs[kLengths]), table_of(inputs[kTableRows]),
                     table_of(inputs[kTables])},
                    inputs[kKeyPool].shape[1],
                    table.block_size(),
                    table.longest(),
                    op.window,
                    members,
                    encoder.faults()};

  const BorrowedPool key_pool(encoder, kKeyPool);
  const BorrowedPool value_pool(encoder, kValuePool);
  const auto in_blocks = [](const ir::TensorView& pool) {
    return sequence_of(without_axis(pool, 1), pool.strides[1]);
  };
  const Sequence keys = in_blocks(last_two_swapped(key_pool.view()));
  const Sequence values = in_blocks(value_pool.view());
  encoder.launch(StoreInPages{inputs[kSlots].count() * heads * (keys.width + values.width),
                              row_axes_of(inputs[kKeys]),
                              {access_of(inputs[kKeys]), access_of(inputs[kValues])},
                              {keys, values},
                              pages});

  const ir::Axes by_heads{1, 0, 2, 3};
  Views by_row{inputs[kQueries].transposed(by_heads)};
  if (op.has_biases) by_row.push_back(with_axis(inputs[kInputCount], 1));
  if (op.has_sinks) by_row.push_back(with_axis(with_axis(inputs.back(), 2), 1));
  const Formula formula =
      epilogue_of(lower(op.scores).value(), encoder.output().transposed(by_heads), {}, by_row);
  // A tile takes its sequences one after another, so it holds several tokens only where those are mostly of
  // one.
  const bool is_decoding = tokens < 2 * inputs[kTables].shape[0];
  attend(encoder,
         {.scores = formula,
          .queries = access_of(by_row.front()),
          .groups = {1, {heads}},
          .keys = keys,
          .values = values,
          .query_scale = static_cast<float>(op.scale),
          .key_scale = 1,
          .sinks = op.has_sinks ? access_of(by_row.back()) : Access(),
          .is_paged = true,
          .pages = pages,
          .biases = op.has_biases ? access_of(by_row[1]) : Access(),
          .bias_count = op.has_biases ? by_row[1].shape.back() : 0,
          .is_bias_by_distance = op.is_bias_by_distance,
          .group_rows = tokens * members,
          .tile_rows = is_decoding ? static_cast<int>(std::min<int64_t>(members, kManyRows))
                                   : choose_tile_rows(encoder.context().gpu, heads, tokens * members)},
         heads, op.window > 0 ? std::min(op.window, table.longest()) : table.longest());
  key_pool.give_back();
  value_pool.give_back();
}

}  // namespace tilefuse::cuda
