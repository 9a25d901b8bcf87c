#include "ir/ops/rotary.h"

#include "support/error.h"

namespace tilefuse::ir {

TensorView broadcast_rows(const TensorView& rows, Extents result) {
  result.back() = rows.shape.back();
  return rows.broadcast_to(result);
}

Types Rotary::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs(3);
  const Type& x = inputs[0];
  Shape shape;
  for (const Type& input : inputs) {
    if (!is_float(input.element) || input.element != x.element || input.rank() == 0)
      fail(ErrorKind::kInvalidModel, "{} cannot be turned by {} and {}", x, inputs[1], inputs[2]);
    shape = inference.broadcast(shape, {input.shape.begin(), input.shape.end() - 1});
  }
  const Size& turned = inputs[1].shape.back();
  inference.require_equal(inputs[2].shape.back(), turned, "its sines and cosines differ in number");
  inference.require_equal(turned, 2 * floor_div(turned, 2), "it turns an odd number of values");
  inference.require_at_most(turned, x.shape.back(), "it turns more values than a head has");
  shape.push_back(x.shape.back());
  return {{x.element, shape}};
}

void Rotary::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  const TensorView all_x = broadcast_rows(evaluation.inputs[0], output.shape);
  const TensorView all_cos = broadcast_rows(evaluation.inputs[1], output.shape);
  const TensorView all_sin = broadcast_rows(evaluation.inputs[2], output.shape);
  const int64_t pairs = all_cos.shape.back() / 2;
  copy_elements(all_x, output);
  for_each_index(output.shape.first(output.rank() - 1), [&](const Extents& index) {
    const Row x(all_x, index);
    const Row cos(all_cos, index);
    const Row sin(all_sin, index);
    const auto turn = [&](int64_t own, int64_t partner, double sign) {
      Row(output, index)
          .set(own, Scalar::real(x.get(own).as_real() * cos.get(own).as_real() +
                                 sign * x.get(partner).as_real() * sin.get(own).as_real()));
    };
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t a = interleaved ? 2 * pair : pair;
      const int64_t b = a + (interleaved ? 1 : pairs);
      turn(a, b, -1);
      turn(b, a, 1);
    }
  });
}

}  // namespace tilefuse::ir
