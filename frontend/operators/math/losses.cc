// The losses of a classifier, whose scores are [batch, class, others...].
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;

enum Summary { kMean, kSum, kNone };

Value* likelihood_loss(NodeView& node, Value* scores) {
  require_floats(scores, "scores");
  ir::Shape shape = scores->shape();
  const ir::Size classes = shape[resolve_axis(1, shape.size())];
  shape.erase(shape.begin() + 1);
  require_shape(node, node.input(1), "target", shape);
  Value* target = node.reshape(require_integers(node, node.input(1), "targets"), shape);

  const std::optional<int64_t> ignored = node.optional_attribute<int64_t>("ignore_index");
  Value* is_ignored = ignored ? with_size(node, kEqual, target, *ignored) : nullptr;
  const auto unless_ignored = [&](Value* x) {
    return is_ignored ? node.apply(kSelect, {is_ignored, node.scalar(0, x), x}) : x;
  };
  target = unless_ignored(target);

  Value* by_class = node.optional_input(2);
  if (by_class) require_shape(node, by_class, "weight", {classes});
  Value* weights = by_class ? node.add(ir::Gather{0}, {by_class, target})
                            : node.add(ir::Broadcast{shape}, {node.scalar(1, scores)});
  Value* picked = node.reshape(node.add(ir::GatherElements{1}, {scores, unsqueeze(node, target, 1)}), shape);
  Value* losses = unless_ignored(node.apply(kMul, {node.apply(kNeg, {picked}), weights}));

  const auto summary =
      choice<Summary>(node, "reduction", "mean", {{"mean", kMean}, {"sum", kSum}, {"none", kNone}});
  if (summary == kNone) return losses;
  const auto sum = [&](Value* x) {
    return node.reshape(
        node.add(ir::Reduce{ir::Reduction::kSum, {0}}, {node.reshape(x, {ir::product(shape)})}), {});
  };
  return summary == kSum ? sum(losses) : node.apply(kDiv, {sum(losses), sum(unless_ignored(weights))});
}

Results cross_entropy(NodeView& node) {
  const ElementType type = node.input(0)->element();
  node.widen_half_inputs();
  Value* scores = spell(node, "LogSoftmax", {node.input(0)}, {{"axis", int64_t{1}}});
  return ir::Values{node.cast(likelihood_loss(node, scores), type), node.cast(scores, type)};
}

}  // namespace

OperatorTable loss_operators() {
  return {
      {"NegativeLogLikelihoodLoss",
       in_float32([](NodeView& node) { return likelihood_loss(node, node.input(0)); })},
      {"SoftmaxCrossEntropyLoss", cross_entropy},
  };
}

}  // namespace tilefuse::frontend
