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

template <class Sizes, class Number>
Sizes with_last(Sizes shape, const Number& size) {
  shape.back() = size;
  return shape;
}

}  // namespace

Types Attention::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs_at_least(kOperands + (has_sinks ? 1 : 0));
  const Type product = infer_product(inference, inputs[0], inputs[1]);
  const Type logits = infer_epilogue(inference, scores, product, sides(inputs));
  if (!is_float(product.element) || !is_float(logits.element) || !is_float(inputs[2].element)) {
    fail(ErrorKind::kInvalidModel, "attention needs floats, not {} and {}", logits, inputs[2]);
  }
  if (has_sinks) {
    const Type& sinks = inputs.back();
    const Shape column = with_last(logits.shape, Size(1));
    if (!is_float(sinks.element) || inference.broadcast(column, sinks.shape) != column)
      fail(ErrorKind::kInvalidModel, "{} are not sinks for {}", sinks, logits);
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
  const Tensor product = evaluate_product(scaled(inputs[0], query_scale), scaled(inputs[1], key_scale));

  Extents shape = product.shape;
  for (const TensorView& side : sides(inputs)) shape = broadcast_extents(shape, side.shape);
  const size_t last = shape.size() - 1;
  const Tensor with_sinks =
      Tensor::allocate(scores.empty() ? product.type : scores.instructions().back().type,
                       with_last(shape, shape[last] + (has_sinks ? 1 : 0)));
  const TensorView logits = with_sinks.narrowed(last, 0, shape[last]);
  evaluate_epilogue(scores, product, sides(inputs), logits);
  if (has_sinks)
    copy_elements(inputs.back().broadcast_to(with_last(shape, 1)), with_sinks.narrowed(last, shape[last], 1));

  const std::array<TensorView, 1> in_place{with_sinks};
  Softmax().evaluate({in_place, in_place});
  const Tensor weights = transformed(
      logits, inputs[2].type, [&](double weight) { return nan_is_zero && std::isnan(weight) ? 0 : weight; });
  copy_elements(evaluate_product(weights, inputs[2]), evaluation.output());
}

}  // namespace tilefuse::ir
