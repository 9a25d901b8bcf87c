#include "ir/ops/random.h"

#include "ir/ops/control.h"
#include "support/error.h"

namespace tilefuse::ir {

RandomState RandomState::for_body(const Op& control, int64_t turn) const {
  return {seed, control.as<Loop>() ? split_mix(counter, turn) : counter};
}

Types Random::infer(Inference& inference) const {
  inference.inputs(0);
  if (type != ElementType::kFloat32 && type != ElementType::kFloat64)
    fail(ErrorKind::kInvalidModel, "it draws float32 or float64, not {}", type);
  return {{type, shape}};
}

uint64_t Random::current_key(std::span<const TensorView> operands) const {
  if (operands.empty()) fail(ErrorKind::kUnsupported, "it draws random numbers, which only a run can tell");
  const auto& state = *reinterpret_cast<const RandomState*>(operands.front().data);
  return key ^ mix_bits(mix_bits(takes_session_seed ? state.seed : 0) + state.counter);
}

void Random::evaluate(const Evaluation& evaluation) const {
  const uint64_t current = current_key(evaluation.inputs);
  int64_t position = 0;
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    const double value =
        type == ElementType::kFloat32 ? draw<float>(current, position) : draw<double>(current, position);
    evaluation.output().set(index, Scalar::real(value));
    ++position;
  });
}

}  // namespace tilefuse::ir
