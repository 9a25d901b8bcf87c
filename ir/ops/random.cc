#include "ir/ops/random.h"

#include "support/error.h"

namespace tilefuse::ir {

Types Random::infer(Inference& inference) const {
  inference.inputs(0);
  if (type != ElementType::kFloat32 && type != ElementType::kFloat64)
    fail(ErrorKind::kInvalidModel, "it draws float32 or float64, not {}", type);
  return {{type, shape}};
}

void Random::evaluate(const Evaluation& evaluation) const {
  int64_t position = 0;
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    const double value = type == ElementType::kFloat32 ? draw<float>(position) : draw<double>(position);
    evaluation.output().set(index, Scalar::real(value));
    ++position;
  });
}

}  // namespace tilefuse::ir
