#include "ir/ops/attention.h"

#include <cmath>

#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

template <class Transform>
Tensor transformed(const TensorView& input, ElementType type, const Transform& transform) {
  Tensor output = Tensor::allocate(type, input.shape);
  for_each_index(input.shape, [&](const Extents& index) {
    output.set(index, Scalar::real(transform(input.get(index).as_real())));
  });
  return output;
}

Tensor scaled(const TensorView& input, double scale) {
  return transformed(input, input.type, [&](double x) { return x * scale; });
}

}  // namespace

Types Attention::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs_at_least(kOperands);
  const Type product = infer_product(inference, inputs[0], inputs[1]);
  const Type logits = infer_epilogue(inference, scores, product, inputs.subspan(kOperands));
  if (!is_float(product.element) || !is_float(logits.element) || !is_float(inputs[2].element)) {
    fail(ErrorKind::kInvalidModel, "attention needs floats, not {} and {}", logits, inputs[2]);
  }
  return {infer_product(inference, {inputs[2].element, logits.shape}, inputs[2])};
}

bool Attention::map_axis(AxisMap& map) {
  if (map.from_end() == 0) return map.link_broadcast(2, 0);
  return map.from_end() == 1 ? map.link_broadcast(0, 1) && map.link_broadcasts(kOperands)
                             : map.link_broadcasts();
}

void Attention::evaluate(const Evaluation& evaluation) const {
  const std::span<const TensorView> inputs = evaluation.inputs;
  const std::span<const TensorView> sides = inputs.subspan(kOperands);
  const Tensor product = evaluate_product(scaled(inputs[0], query_scale), scaled(inputs[1], key_scale));

  Extents shape = product.shape;
  for (const TensorView& side : sides) shape = broadcast_extents(shape, side.shape);
  const Tensor logits =
      Tensor::allocate(scores.empty() ? product.type : scores.instructions().back().type, shape);
  evaluate_epilogue(scores, product, sides, logits);

  const std::array<TensorView, 1> in_place{logits};
  Softmax().evaluate({in_place, in_place});
  const Tensor weights = transformed(
      logits, inputs[2].type, [&](double weight) { return nan_is_zero && std::isnan(weight) ? 0 : weight; });
  copy_elements(evaluate_product(weights, inputs[2]), evaluation.output());
}

}  // namespace tilefuse::ir
