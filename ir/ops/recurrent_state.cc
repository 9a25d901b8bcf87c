#include "ir/ops/recurrent_state.h"

#include <ranges>

#include "ir/ops/linear_attention.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

int64_t slot_in(const TensorView& slots, std::string_view name, int64_t token, int64_t least, int64_t count) {
  const int64_t slot = reinterpret_cast<const int64_t*>(slots.data)[token * slots.strides[0]];
  if (slot < least || slot >= count)
    fail(ErrorKind::kInvalidArgument, "{} holds {}, which is out of the range from {} to {}", name, slot,
         least, count - 1);
  return slot;
}

void require_slots(Inference& inference, const Size& tokens) {
  for (const Type& slots : inference.inputs().last(StateSlots::kInputs)) {
    if (slots.element != ElementType::kInt64 || slots.rank() != 1)
      fail(ErrorKind::kInvalidModel, "its slots cannot be {}", slots);
    inference.require_equal(slots.shape[0], tokens,
                            "it needs a slot to read and one to write for each token");
  }
}

// Calls `advance(token, state)` for each token in turn, with the state that it starts from and changes.
void for_each_token(const Evaluation& evaluation, const auto& advance) {
  const TensorView& pool = evaluation.inputs[0];
  const StateSlots slots(evaluation.inputs, pool.shape[0]);
  const Tensor zero = Tensor::scalar(pool.type, Scalar::real(0));
  const Tensor state = Tensor::allocate(pool.type, pool.at({0}).shape);
  for (int64_t token = 0; token < evaluation.output().shape[0]; ++token) {
    if (const int64_t slot = slots.read_by(token); slot != StateSlots::kContinue)
      copy_elements(slot == StateSlots::kZeros ? zero.broadcast_to(state.shape) : pool.at({slot}), state);
    advance(token, state);
    if (const std::optional<int64_t> slot = slots.written_by(token)) copy_elements(state, pool.at({*slot}));
  }
}

TensorView with_leading_axis(const TensorView& view) {
  Extents shape{1};
  for (const int64_t size : view.shape) shape.push_back(size);
  return view.broadcast_to(shape);
}

}  // namespace

int64_t StateSlots::read_by(int64_t token) const {
  const int64_t slot = slot_in(reads_, "state_reads", token, kZeros, slots_);
  if (token == 0 && slot == kContinue)
    fail(ErrorKind::kInvalidArgument, "state_reads has the first token continue another");
  return slot;
}

std::optional<int64_t> StateSlots::written_by(int64_t token) const {
  const int64_t slot = slot_in(writes_, "state_writes", token, -1, slots_);
  return slot < 0 ? std::nullopt : std::optional(slot);
}

Types StatefulConv::infer(Inference& inference) {
  const std::span<const Type> inputs = inference.inputs(kInputCount);
  const auto& [pool, x, weights] = std::tie(inputs[kPool], inputs[kX], inputs[kWeights]);
  const std::string complaint =
      fmt::format("{}, {} and {} are not a pool, tokens and weights", pool, x, weights);
  if (pool.rank() != 3 || x.rank() != 2 || weights.rank() != 2 ||
      std::ranges::any_of(inputs.first(kReads),
                          [](const Type& type) { return type.element != ElementType::kFloat32; }))
    fail(ErrorKind::kInvalidModel, "{}", complaint);
  inference.require_equal(pool.shape[1] + 1, weights.shape[0], complaint);
  inference.require_equal(pool.shape[2], x.shape[1], complaint);
  inference.require_equal(weights.shape[1], x.shape[1], complaint);
  require_slots(inference, x.shape[0]);
  return {x};
}

void StatefulConv::evaluate(const Evaluation& evaluation) {
  const TensorView& x = evaluation.inputs[kX];
  const TensorView& weights = evaluation.inputs[kWeights];
  const int64_t history = weights.shape[0] - 1;
  for_each_token(evaluation, [&](int64_t token, const TensorView& state) {
    for (int64_t channel = 0; channel < x.shape[1]; ++channel) {
      double sum = 0;
      for (int64_t tap = 0; tap <= history; ++tap) {
        const Scalar input = tap < history ? state.get({tap, channel}) : x.get({token, channel});
        sum += input.as_real() * weights.get({tap, channel}).as_real();
        if (tap > 0) state.set({tap - 1, channel}, input);
      }
      evaluation.output().set({token, channel}, Scalar::real(sum));
    }
  });
}

Types StatefulLinearAttention::infer(Inference& inference) {
  const std::span<const Type> inputs =
      inference.inputs_at_least(LinearAttention::kRates + StateSlots::kInputs);
  Types batched(inputs.begin(), inputs.end() - StateSlots::kInputs);
  if (batched[0].rank() != 4 || batched[0].element != ElementType::kFloat32)
    fail(ErrorKind::kInvalidModel, "its pool cannot be {}", batched[0]);
  batched[0].shape.erase(batched[0].shape.begin());
  for (Type& type : batched) type.shape.insert(type.shape.begin(), 1);
  Inference plain = inference.with_inputs(batched);
  Type result = LinearAttention::infer(plain).front();
  result.shape.erase(result.shape.begin());
  require_slots(inference, result.shape[0]);
  return {result};
}

bool StatefulLinearAttention::map_axis(AxisMap& map) {
  const std::span<const int64_t> inputs = map.input_numbers();
  return map.axis() == 1 && std::ranges::all_of(inputs.first(inputs.size() - StateSlots::kInputs),
                                                [&](int64_t input) { return map.link(input, 1); });
}

void StatefulLinearAttention::evaluate(const Evaluation& evaluation) {
  for_each_token(evaluation, [&](int64_t token, const TensorView& state) {
    const auto own = [&](const TensorView& all) { return with_leading_axis(all.narrowed(0, token, 1)); };
    std::vector<TensorView> inputs{with_leading_axis(state)};
    for (const TensorView& input :
         evaluation.inputs.subspan(1, evaluation.inputs.size() - 1 - StateSlots::kInputs))
      inputs.push_back(own(input));
    LinearAttention::evaluate({inputs, std::array{own(evaluation.output()), inputs.front()}});
  });
}

}  // namespace tilefuse::ir
