#include "backend/cuda/kernels/recurrent.h"

#include <algorithm>

#include "backend/cuda/steps/pools.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/linear_attention.h"
#include "ir/ops/recurrent_state.h"

namespace tilefuse::cuda {
namespace {

static_assert(StateSlots::kContinue == ir::StateSlots::kContinue &&
              StateSlots::kZeros == ir::StateSlots::kZeros);

template <int kRank>
FloatTensor<kRank> floats_of(const ir::TensorView& view) {
  FloatTensor<kRank> tensor{&at<float>(view.data)};
  std::copy_n(view.strides.begin(), kRank, tensor.strides);
  return tensor;
}

StateSlots slots_of(const Encoder& encoder, const Views& inputs) {
  return {table_of(inputs[inputs.size() - 2]), table_of(inputs.back()), inputs.front().shape[0],
          encoder.faults()};
}

// The inputs are those of ir::LinearAttention.
void attend_linearly(Encoder& encoder, const Views& inputs, const ir::TensorView& outputs,
                     const ir::TensorView& last_states, const std::optional<StateSlots>& slots) {
  using enum ir::LinearAttention::Input;
  const ir::Extents& shape = outputs.shape;
  const AttendLinearly kernel{
      .warps = shape[0] * shape[2] * shape[4],
      .tokens = shape[1],
      .heads = shape[2],
      .members = shape[3],
      .depth = static_cast<int>(last_states.shape[2]),
      .width = shape[4],
      .first_states = floats_of<4>(inputs[kState]),
      .last_states = floats_of<4>(last_states),
      .queries = floats_of<5>(inputs[kQueries]),
      .keys = floats_of<4>(inputs[kKeys]),
      .values = floats_of<4>(inputs[kValues]),
      .decays = floats_of<4>(inputs[kDecays]),
      .rates = inputs.size() > kRates ? floats_of<3>(inputs[kRates]) : FloatTensor<3>(),
      .outputs = floats_of<5>(outputs),
      .has_slots = slots.has_value(),
      .slots = slots.value_or(StateSlots())};
  encoder.launch(kernel, {ceil_div(kernel.warps, kMostThreads / kWarp)});
}

}  // namespace

void encode_stateful_conv(Encoder& encoder) {
  using enum ir::StatefulConv::Input;
  const Views inputs = encoder.inputs();
  const BorrowedPool pool(encoder, kPool);
  const int64_t history = inputs[kPool].shape[1];
  const int64_t channels = inputs[kX].shape[1];
  encoder.launch(ConvolveTokens{
      channels, inputs[kX].shape[0], history, floats_of<3>(pool.view()), floats_of<2>(inputs[kX]),
      floats_of<2>(inputs[kWeights]), floats_of<2>(encoder.output()),
      floats_of<2>(encoder.scratch(ElementType::kFloat32, {history, channels})), slots_of(encoder, inputs)});
  pool.give_back();
}

void encode_linear_attention(Encoder& encoder) {
  const std::span<const ir::TensorView> outputs = encoder.tensors().outputs;
  attend_linearly(encoder, encoder.inputs(), outputs[0], outputs[1], std::nullopt);
}

void encode_stateful_linear_attention(Encoder& encoder) {
  const Views inputs = encoder.inputs();
  const BorrowedPool pool(encoder, 0);
  Views batched{pool.view()};
  for (size_t operand = 1; operand < inputs.size() - ir::StateSlots::kInputs; ++operand)
    batched.push_back(with_axis(inputs[operand], 0));
  attend_linearly(encoder, batched, with_axis(encoder.output(), 0), pool.view(), slots_of(encoder, inputs));
  pool.give_back();
}

}  // namespace tilefuse::cuda
