#include "ir/ops/collective.h"

#include <algorithm>

#include "ir/ops/elementwise.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {

bool AllReduce::takes(ElementType type) {
  using enum ElementType;
  return is_float32_or_half(type) || type == kInt8 || type == kInt32 || type == kInt64;
}

Types AllReduce::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs_at_least(1);
  if (!takes(inputs[0].element)) {
    fail(ErrorKind::kUnsupported, "it takes int8, int32, int64, float16, bfloat16 and float32, but not {}",
         inputs[0].element);
  }
  if (reduction == Reduction::kMean || (!epilogue.empty() && !epilogue.fits_float_lanes()))
    fail(ErrorKind::kUnsupported, "it cannot take a {} and then compute {}", reduction, epilogue);
  return {infer_epilogue(inference, epilogue, inputs[0], inputs.subspan(1))};
}

void AllReduce::evaluate(const Evaluation& evaluation) const {
  evaluate_epilogue(epilogue, evaluation.inputs[0], evaluation.inputs.subspan(1), evaluation.output());
}

Tensor AllReduce::combine(std::span<const TensorView> parts) const {
  const ElementType type = parts.front().type;
  const ElementType wide = is_float(type) ? ElementType::kFloat32 : type;
  const Elementwise step{monoid_of(reduction, wide).combine};
  const Tensor total = Tensor{parts.front()}.cast(wide);
  for (const TensorView& part : parts.subspan(1))
    step.evaluate({std::array<TensorView, 2>{total, part}, std::array<TensorView, 1>{total}});
  return total.cast(type);
}

Type MatMulAllReduce::partial_type(std::span<const Type> inputs) const {
  Checks known;
  return Op(matmul).infer(inputs.first(matmul_inputs), {}, known).front();
}

Types MatMulAllReduce::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs_at_least(static_cast<size_t>(matmul_inputs));
  Inference of_matmul = inference.with_inputs(inputs.first(matmul_inputs));
  Types rest = matmul.infer(of_matmul);
  rest.insert(rest.end(), inputs.begin() + matmul_inputs, inputs.end());
  Inference of_reduction = inference.with_inputs(rest);
  return reduce.infer(of_reduction);
}

void MatMulAllReduce::evaluate(const Evaluation& evaluation) const {
  Types types;
  for (const TensorView& input : evaluation.inputs) types.push_back({input.type, shape_of(input.shape)});
  const Type type = partial_type(types);
  const Tensor partial = Tensor::allocate(type.element, ir::evaluate(type.shape, {}));
  matmul.evaluate({evaluation.inputs.first(matmul_inputs), std::array<TensorView, 1>{partial}});
  evaluate_epilogue(reduce.epilogue, partial, evaluation.inputs.subspan(matmul_inputs), evaluation.output());
}

Types AllGather::infer(Inference& inference) const {
  Type type = inference.only_input();
  const auto is_width = [](int64_t width) { return width >= 0 && width <= INT32_MAX; };
  if (type.rank() == 0 || is_sub_byte(type.element) || rank < 0 || rank >= std::ssize(widths) ||
      !std::ranges::all_of(widths, is_width) || type.shape.back() != widths[rank]) {
    fail(ErrorKind::kInvalidModel, "{} is not part {} of the widths {}", type, rank, format_list(widths));
  }
  type.shape.back() = std::ranges::fold_left(widths, int64_t{0}, std::plus());
  return {type};
}

void AllGather::evaluate(const Evaluation& evaluation) const {
  if (widths.size() > 1) fail(ErrorKind::kInvalidArgument, "it needs {} ranks", widths.size());
  copy_elements(evaluation.inputs[0], evaluation.output());
}

std::optional<int64_t> sequence_of(const Op& op) {
  if (const auto* reduce = op.as<AllReduce>()) return reduce->sequence;
  if (const auto* fused = op.as<MatMulAllReduce>()) return fused->reduce.sequence;
  if (const auto* gather = op.as<AllGather>()) return gather->sequence;
  return std::nullopt;
}

}  // namespace tilefuse::ir
