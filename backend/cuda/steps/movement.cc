#include "backend/cuda/kernels/movement.h"

#include <algorithm>

#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"

namespace tilefuse::cuda {
namespace {

// The views have one shape: the target, the source, and the first index of each tuple if there are any.
Move moving(Views views) {
  merge_elements(views);
  const ir::TensorView& to = views[0];
  return {.count = ir::is_sub_byte(to.type) ? ir::bytes_of(to.type, to.count()) : to.count(),
          .elements = to.count(),
          .columns = to.shape.back(),
          .axes = row_axes_of(to),
          .from = access_of(views[1]),
          .to = access_of(to),
          .indices = access_of(views.back())};
}

void move(Encoder& encoder, Views views, std::span<const Move::IndexedAxis> indexed, int64_t tuple_step = 0) {
  Move kernel = moving(std::move(views));
  kernel.tuple_step = tuple_step;
  kernel.tuple_length = static_cast<int>(indexed.size());
  std::ranges::copy(indexed, kernel.indexed);
  kernel.faults = encoder.faults();
  encoder.launch(kernel);
}

// The indices choose along `count` axes of the data from `first` on, and must have the leading axes of the
// output.
void gather(Encoder& encoder, ir::TensorView indices, size_t first, size_t count, int64_t tuple_step) {
  const ir::TensorView& output = encoder.output();
  ir::TensorView data = encoder.input(0);
  std::vector<Move::IndexedAxis> indexed;
  for (; indexed.size() < count; data = without_axis(data, first))
    indexed.push_back({data.shape[first], data.strides[first]});
  while (data.rank() < output.rank()) data = with_axis(data, first);
  while (indices.rank() < output.rank()) indices = with_axis(indices, indices.rank());
  move(encoder, {output, data.broadcast_to(output.shape), indices.broadcast_to(output.shape)}, indexed,
       tuple_step);
}

}  // namespace

Move copying(const ir::TensorView& from, const ir::TensorView& to) { return moving({to, from}); }

void copy(Encoder& encoder, const ir::TensorView& from, const ir::TensorView& to) {
  encoder.launch(copying(from, to));
}

void encode_copy(Encoder& encoder) { copy(encoder, encoder.input(0), encoder.output()); }

void encode_concat(Encoder& encoder) {
  const int64_t axis = encoder.step().op.as<ir::Concat>()->axis;
  int64_t start = 0;
  for (const ir::TensorView& part : encoder.inputs()) {
    copy(encoder, part, encoder.output().narrowed(axis, start, part.shape[axis]));
    start += part.shape[axis];
  }
}

void encode_gather(Encoder& encoder) {
  const int64_t axis = encoder.step().op.as<ir::Gather>()->axis;
  ir::TensorView indices = encoder.input(1);
  for (int64_t i = 0; i < axis; ++i) indices = with_axis(indices, 0);
  gather(encoder, indices, axis, 1, 0);
}

void encode_gather_nd(Encoder& encoder) {
  const ir::TensorView indices = encoder.input(1);
  gather(encoder, without_axis(indices, indices.rank() - 1), encoder.step().op.as<ir::GatherNd>()->batch_axes,
         indices.shape.back(), indices.strides.back());
}

void encode_gather_elements(Encoder& encoder) {
  const int64_t axis = encoder.step().op.as<ir::GatherElements>()->axis;
  ir::TensorView data = encoder.input(0);
  const Move::IndexedAxis indexed{data.shape[axis], std::exchange(data.strides[axis], 0)};
  data.shape = encoder.output().shape;
  move(encoder, {encoder.output(), data, encoder.input(1)}, {&indexed, 1});
}

void encode_enumeration(Encoder& encoder) {
  const ir::TensorView& output = encoder.output();
  const auto* sizes = encoder.step().op.as<ir::Sizes>();
  Enumerate kernel{output.count(), elements_of(output), sizes != nullptr};
  for (int64_t i = 0; sizes && i < output.count(); ++i)
    kernel.listed[output.offset_of(ir::index_at(output.shape, i))] =
        sizes->elements[i].evaluate(encoder.tensors().symbols);
  encoder.launch(kernel);
}

void encode_advance_step(Encoder& encoder) {
  using enum ir::AdvanceStep::Input;
  const auto& op = *encoder.step().op.as<ir::AdvanceStep>();
  const Views inputs = encoder.inputs();
  const auto table = [&](size_t input) {
    return input < inputs.size() ? table_of(inputs[input]) : IndexTable();
  };
  Advance kernel{encoder.output().count(),
                 op.block_size,
                 op.strided,
                 inputs.size() > kDrafts,
                 table(kSampled),
                 table(kPositions),
                 table(kLengths),
                 table(kTables),
                 table(kDrafts),
                 table(kAccepted),
                 {},
                 encoder.faults()};
  std::ranges::transform(encoder.tensors().outputs, kernel.outputs, elements_of);
  encoder.launch(kernel);
}

}  // namespace tilefuse::cuda
