#include "ir/ops/generators.h"

#include "support/error.h"

namespace tilefuse::ir {

Types Sizes::infer(Inference& inference) const {
  inference.inputs(0);
  if (product(shape) != std::ssize(elements)) {
    fail(ErrorKind::kInvalidModel, "{} sizes do not fill {}", elements.size(), format_shape(shape));
  }
  return {{type, shape}};
}

void Sizes::evaluate(const Evaluation& evaluation) const {
  auto element = elements.begin();
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    evaluation.output().set(index, Scalar::integer((element++)->evaluate(evaluation.symbols)));
  });
}

Types Iota::infer(Inference& inference) const {
  inference.inputs(0);
  return {{ElementType::kInt64, {count}}};
}

void Iota::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  for_each_index(output.shape, [&](const Extents& index) { output.set(index, Scalar::integer(index[0])); });
}

}  // namespace tilefuse::ir
