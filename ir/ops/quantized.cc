#include "ir/ops/quantized.h"

#include "ir/ops/indexing.h"
#include "support/error.h"

namespace tilefuse::ir {

bool is_kept_as_codes(const Type& values) {
  constexpr int64_t kLongestBias = 1 << 16;
  return values.rank() >= 2 || values.count().constant() > kLongestBias;
}

Types Dequantize::infer(Inference& inference) const {
  if (!encoding.has_scale) fail(ErrorKind::kInvalidModel, "it has no scale");
  return {encoding.infer(inference, operand(inference.inputs(1 + encoding.parameter_count())))};
}

void Dequantize::evaluate(const Evaluation& evaluation) const {
  encoding.decode(operand(evaluation.inputs), evaluation.output());
}

Types Lookup::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs(2 + encoding.parameter_count());
  const Type values = encoding.infer(inference, table(inputs));
  const Type& indices = inputs[1];
  if (!is_float32_or_half(values.element) && !encoding.has_scale)
    fail(ErrorKind::kInvalidModel, "its table is {}", values);
  if (rotated && (!encoding.has_scale || values.element != ElementType::kFloat32))
    fail(ErrorKind::kInvalidModel, "it is rotated, but has no quantized table of float32");
  if (values.rank() != 2 || !is_integer(indices.element)) {
    fail(ErrorKind::kInvalidModel, "{} cannot be looked up in {}", indices, values);
  }
  Shape shape = indices.shape;
  shape.push_back(values.shape[0]);
  return {{values.element, shape}};
}

void Lookup::evaluate(const Evaluation& evaluation) const {
  const Tensor values = encoding.values(table(evaluation.inputs));
  for (int64_t column = 0; rotated && column < values.shape[1]; ++column) {
    rotate_blocks(reinterpret_cast<float*>(values.moved(column * values.strides[1]).data), values.shape[0],
                  values.strides[0], 1.0F / kRotationBlock);
  }
  const TensorView rows = values.transposed(Axes{1, 0});
  Gather{}.evaluate({std::array{rows, evaluation.inputs[1]}, evaluation.outputs});
}

}  // namespace tilefuse::ir
