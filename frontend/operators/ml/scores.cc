#include "frontend/operators/ml/scores.h"

#include <cmath>
#include <numbers>
#include <ranges>

#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/ml/operands.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/selection.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;
using enum PostTransform;

// sqrt(2) * erfinv(2p - 1), by Winitzki's approximation, which is ONNX Runtime's and ONNX's reference.
Value* probit(NodeView& node, Value* p) {
  constexpr double kA = 0.147;
  Value* x = with(node, kSub, with(node, kMul, p, 2), 1);
  Value* log = node.apply(
      kLog, {node.apply(kMul, {node.apply(kSub, {node.scalar(1, x), x}), with(node, kAdd, x, 1)})});
  Value* v = with(node, kAdd, with(node, kMul, log, 0.5), 2 / (std::numbers::pi * kA));
  Value* root = node.apply(kSqrt, {node.apply(kSub, {node.apply(kMul, {v, v}), with(node, kDiv, log, kA)})});
  Value* magnitude = node.apply(kSqrt, {with(node, kMul, node.apply(kSub, {root, v}), 2)});
  return node.apply(kMul, {node.apply(kSign, {x}), magnitude});
}

Value* softmax_of_nonzeros(NodeView& node, Value* scores) {
  constexpr float kLargestZero = 1e-7F;
  Value* is_zero = with(node, kLessOrEqual, node.apply(kAbs, {scores}), kLargestZero);
  return node.add(ir::Softmax{}, {node.apply(kSelect, {is_zero, node.scalar(-INFINITY, scores), scores})});
}

}  // namespace

PostTransform post_transform_of(NodeView& node) {
  return choice<PostTransform>(node, "post_transform", "NONE",
                               {{"NONE", kNone},
                                {"SOFTMAX", kSoftmax},
                                {"LOGISTIC", kLogistic},
                                {"SOFTMAX_ZERO", kSoftmaxZero},
                                {"PROBIT", kProbit}});
}

void refuse_transform_of_one_score() {
  fail(ErrorKind::kUnsupported,
       "this post_transform of a single score is not supported, since ONNX applies it and ONNX Runtime does "
       "not");
}

Value* transformed(NodeView& node, Value* scores, PostTransform transform) {
  if (transform == kNone) return scores;
  if (transform == kProbit) return probit(node, scores);
  if (scores->shape()[1] == 1) refuse_transform_of_one_score();
  if (transform == kLogistic) return node.apply(kSigmoid, {scores});
  return transform == kSoftmax ? node.add(ir::Softmax{}, {scores}) : softmax_of_nonzeros(node, scores);
}

Value* both_scores(NodeView& node, Value* score, BinaryScore kind, PostTransform transform) {
  if (transform == kSoftmax || transform == kSoftmaxZero) refuse_transform_of_one_score();
  const bool is_probability = transform == kNone ? kind == BinaryScore::kProbability : transform == kProbit;
  Value* both = node.apply(kMul, {score, vector_of(node, std::array{-1.0, 1.0}, score->element())});
  if (is_probability)
    both = node.apply(kAdd, {both, vector_of(node, std::array{1.0, 0.0}, score->element())});
  return transformed(node, both, transform);
}

Value* best_class(NodeView& node, Value* scores) {
  return node.reshape(node.add(ir::TopPositions{1}, {scores}), {scores->shape()[0]});
}

Value* binary_class(NodeView& node, Value* score, double threshold) {
  Value* is_second = node.apply(kLess, {node.scalar(threshold, score), score});
  return node.cast(node.reshape(is_second, {score->shape()[0]}), ElementType::kInt64);
}

ClassLabels::ClassLabels(NodeView& node, std::string_view integers_name)
    : node_(node), labels_(list_attribute<int64_t>(node, integers_name)) {
  std::vector<int64_t> ids = interned_attribute(node, "classlabels_strings");
  if (labels_.empty() == ids.empty())
    fail(ErrorKind::kInvalidModel, "it needs either {} or classlabels_strings", integers_name);
  is_text_ = labels_.empty();
  if (is_text_) labels_ = std::move(ids);
}

Results ClassLabels::outputs(Value* classes, Value* scores) const {
  if (!std::ranges::equal(labels_, std::views::iota(int64_t{0}, count())))
    classes = node_.add(ir::Gather{0}, {vector_of(node_, labels_), classes});
  return OnnxValues{is_text_ ? OnnxValue(Text{classes}) : classes, node_.cast(scores, ElementType::kFloat32)};
}

Maps ClassLabels::zip(Value* scores) const {
  node_.require_equal(scores->shape()[1], count(), "it needs one label for each score");
  return {scores, labels_, is_text_};
}

}  // namespace tilefuse::frontend
