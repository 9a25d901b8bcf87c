// What turns the raw scores of a model, [rows, classes or targets], into its outputs.
#pragma once

#include "frontend/operators/registry.h"

namespace tilefuse::frontend {

// In the order in which TreeEnsemble numbers them.
enum class PostTransform { kNone, kSoftmax, kLogistic, kSoftmaxZero, kProbit };

PostTransform post_transform_of(NodeView& node);

// For where ONNX Runtime leaves out a transform that the specification asks for.
[[noreturn]] void refuse_transform_of_one_score();

ir::Value* transformed(NodeView& node, ir::Value* scores, PostTransform transform);

// What the one score of a binary classifier is: the other class then has -score, or 1 - score.
enum class BinaryScore { kMargin, kProbability };

// The transformed scores of both classes, from that of the second. LOGISTIC takes it as a margin and PROBIT
// as a probability, whatever `kind` says.
ir::Value* both_scores(NodeView& node, ir::Value* score, BinaryScore kind, PostTransform transform);

// The position of each row's first largest score.
ir::Value* best_class(NodeView& node, ir::Value* scores);
// For one column of scores: 1 where it is above the threshold, and otherwise 0.
ir::Value* binary_class(NodeView& node, ir::Value* score, double threshold);

// The names of a classifier's classes, which are integers or strings.
class ClassLabels {
 public:
  ClassLabels(NodeView& node, std::string_view integers_name);

  int64_t count() const { return std::ssize(labels_); }
  bool is_text() const { return is_text_; }
  // A classifier's outputs, from the position of each row's class.
  Results outputs(ir::Value* classes, ir::Value* scores) const;
  // For each row of scores, a map from the labels to them.
  Maps zip(ir::Value* scores) const;

 private:
  NodeView& node_;
  std::vector<int64_t> labels_;
  bool is_text_ = false;
};

}  // namespace tilefuse::frontend
