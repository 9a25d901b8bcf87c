// LinearClassifier and LinearRegressor.
#include "frontend/operators/ml/operands.h"
#include "frontend/operators/ml/scores.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;

Value* linear_scores(NodeView& node, int64_t count, const std::vector<float>& intercepts) {
  Value* scores = dot_with_rows(node, feature_rows(node), matrix_attribute(node, "coefficients", count));
  if (intercepts.empty()) return scores;
  require_length("intercepts", intercepts.size(), count);
  return node.apply(ir::Function::kAdd, {scores, vector_of(node, intercepts)});
}

Results classifier(NodeView& node) {
  const ClassLabels labels(node, "classlabels_ints");
  const PostTransform transform = post_transform_of(node);
  const auto intercepts = list_attribute<float>(node, "intercepts");
  node.flag("multi_class");  // It tells how the model was trained; the transform follows from that.
  if (labels.count() == 2 && intercepts.size() == 1) {
    Value* score = linear_scores(node, 1, intercepts);
    return labels.outputs(binary_class(node, score, 0),
                          both_scores(node, score, BinaryScore::kProbability, transform));
  }
  Value* scores = linear_scores(node, labels.count(), intercepts);
  return labels.outputs(best_class(node, scores), transformed(node, scores, transform));
}

Results regressor(NodeView& node) {
  Value* scores = linear_scores(node, node.integer("targets", 1), list_attribute<float>(node, "intercepts"));
  return transformed(node, scores, post_transform_of(node));
}

}  // namespace

OperatorTable ml_linear_operators() {
  return {{"ai.onnx.ml.LinearClassifier", classifier}, {"ai.onnx.ml.LinearRegressor", regressor}};
}

}  // namespace tilefuse::frontend
