// TreeEnsemble, TreeEnsembleClassifier and TreeEnsembleRegressor.
#include <algorithm>
#include <cmath>
#include <set>

#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/ml/operands.h"
#include "frontend/operators/ml/scores.h"
#include "frontend/operators/ml/tree_attributes.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Reduction;
using ir::Value;
using Mode = Trees::Mode;
using Subtree = EnsembleBuilder::Subtree;
using enum ir::Function;

Subtree add_branch(EnsembleBuilder& builder, const Trees::Node& branch, const Subtree& yes,
                   const Subtree& no) {
  const int64_t column = branch.feature;
  const double threshold = branch.threshold;
  const bool nan_is_true = branch.nan_is_true;
  if (column < 0) fail(ErrorKind::kInvalidModel, "a node reads feature {}", column);
  switch (branch.mode) {
    case Mode::kLessOrEqual: return builder.compare(~column, -threshold, false, nan_is_true, yes, no);
    case Mode::kLess: return builder.compare(~column, -threshold, true, nan_is_true, yes, no);
    case Mode::kGreaterOrEqual: return builder.compare(column, threshold, false, nan_is_true, yes, no);
    case Mode::kGreater: return builder.compare(column, threshold, true, nan_is_true, yes, no);
    case Mode::kNotEqual: return builder.match(column, {{threshold, no}}, yes);
    default: break;
  }
  std::vector<EnsembleBuilder::Case> cases;
  for (const double value :
       branch.mode == Mode::kEqual ? std::span(&threshold, 1) : std::span(branch.members))
    cases.push_back({value, yes});
  return builder.match(column, std::move(cases), no, nan_is_true ? &yes : nullptr);
}

// Adds each node once, after its children. The stack is explicit, since a tree may be as deep as it is large.
Value* walk(NodeView& node, const Trees& trees, const ir::TreeEnsemble& op) {
  if (trees.roots.empty()) fail(ErrorKind::kInvalidModel, "it has no trees");
  if (op.targets < 1) fail(ErrorKind::kInvalidModel, "it has {} targets", op.targets);
  const bool is_double = node.input(0)->element() == ElementType::kFloat64;
  EnsembleBuilder builder(node, feature_rows(node, is_double ? ElementType::kFloat64 : ElementType::kFloat32),
                          op);
  std::vector<std::optional<Subtree>> built(trees.nodes.size());
  std::vector<bool> was_entered(trees.nodes.size());
  for (const size_t root : trees.roots) {
    for (std::vector path{root}; !built[root];) {
      const size_t position = path.back();
      const Trees::Node& current = trees.nodes[position];
      was_entered[position] = true;
      if (current.mode == Mode::kLeaf) {
        built[position] = builder.leaf(current.weights);
      } else if (built[current.if_true] && built[current.if_false]) {
        built[position] = add_branch(builder, current, *built[current.if_true], *built[current.if_false]);
      } else {
        const size_t child = built[current.if_true] ? current.if_false : current.if_true;
        if (was_entered[child])
          fail(ErrorKind::kInvalidModel, "a tree has a cycle through entry {} of its lists of nodes", child);
        path.push_back(child);
      }
      if (built[position]) path.pop_back();
    }
    builder.add_tree(*built[root]);
  }
  return builder.finish();
}

// A target for which no leaf has a weight is 0.
Value* aggregate(NodeView& node, const Trees& trees, int64_t targets, Reduction reduction) {
  const ir::TreeEnsemble op{targets, reduction == Reduction::kMean ? Reduction::kSum : reduction};
  Value* totals = walk(node, trees, op);
  if (reduction == Reduction::kSum) return totals;
  if (reduction == Reduction::kMean) return with(node, kDiv, totals, static_cast<double>(trees.roots.size()));
  for (const Trees::Node& leaf : trees.nodes) {
    if (std::ranges::contains(leaf.weights, op.identity(), &EnsembleBuilder::Weight::value))
      fail(ErrorKind::kUnsupported, "the weight {} is not supported in a {}", op.identity(), reduction);
  }
  return node.apply(kSelect, {with(node, kEqual, totals, op.identity()), node.scalar(0, totals), totals});
}

Value* plus_base(NodeView& node, Value* scores, const std::vector<double>& base) {
  if (base.empty()) return scores;
  require_length("base_values", base.size(), scores->shape()[1].constant_term());
  return node.apply(kAdd, {scores, vector_of(node, base, scores->element())});
}

Results ensemble(NodeView& node) {
  const auto numbered = [&](std::string_view name, int64_t fallback, int64_t count) {
    const int64_t number = node.integer(name, fallback);
    if (number < 0 || number >= count) fail(ErrorKind::kInvalidModel, "its {} cannot be {}", name, number);
    return number;
  };
  constexpr std::array kReductions{Reduction::kMean, Reduction::kSum, Reduction::kMin, Reduction::kMax};
  const Reduction reduction = kReductions[numbered("aggregate_function", 1, kReductions.size())];
  const auto transform =
      static_cast<PostTransform>(numbered("post_transform", 0, static_cast<int>(PostTransform::kProbit) + 1));
  require_floats(node.input(0), "features");
  Value* scores = aggregate(node, read_indexed_trees(node), node.attribute<int64_t>("n_targets"), reduction);
  return node.cast(transformed(node, scores, transform), node.input(0)->element());
}

Results regressor(NodeView& node) {
  using enum Reduction;
  const auto reduction = choice<Reduction>(
      node, "aggregate_function", "SUM",
      {{"AVERAGE", kMean}, {"SUM", kSum}, {"MIN", Reduction::kMin}, {"MAX", Reduction::kMax}});
  Value* scores =
      aggregate(node, read_named_trees(node, "target"), node.attribute<int64_t>("n_targets"), reduction);
  scores = plus_base(node, scores, reals_attribute(node, "base_values"));
  return node.cast(transformed(node, scores, post_transform_of(node)), ElementType::kFloat32);
}

// What a classifier's weights say about the meaning of its scores.
struct WeightSurvey {
  explicit WeightSurvey(const Trees& trees) {
    std::vector<int64_t> leaves(trees.roots.size());
    std::map<std::pair<size_t, int64_t>, int64_t> leaves_with_class;  // By the tree and the class.
    for (const Trees::Node& current : trees.nodes) {
      std::set<int64_t> own;
      for (const auto [target, value] : current.weights) {
        has_negatives |= value < 0;
        if (own.insert(target).second && current.mode == Mode::kLeaf)
          ++leaves_with_class[{current.tree, target}];
      }
      named.merge(own);
      leaves[current.tree] += current.mode == Mode::kLeaf;
    }
    for (const auto& [key, count] : leaves_with_class) {
      if (count == leaves[key.first]) always_scored.insert(key.second);
    }
  }

  bool has_negatives = false;
  std::set<int64_t> named;          // The classes that have a weight.
  std::set<int64_t> always_scored;  // Those that have one in each leaf of some tree.
};

// The label follows from one score alone. Most converters give weights only to class 0, and mean class 1.
Results binary_classifier(NodeView& node, const Trees& trees, const ClassLabels& labels,
                          std::vector<double> base, PostTransform transform) {
  const WeightSurvey survey(trees);
  if (base.size() == 2) {
    fail(ErrorKind::kUnsupported,
         "two base_values for two classes are not supported, since ONNX and ONNX Runtime disagree on them");
  }
  const bool has_one_class = survey.named.size() == 1;
  const bool is_probability = has_one_class && !survey.has_negatives;
  const double threshold = is_probability ? 0.5 : 0;
  if (!survey.named.contains(1)) {
    Value* score = plus_base(node, walk(node, trees, {1}), base);
    const BinaryScore kind = is_probability ? BinaryScore::kProbability : BinaryScore::kMargin;
    return labels.outputs(binary_class(node, score, threshold), both_scores(node, score, kind, transform));
  }
  if (!survey.always_scored.contains(1) || (has_one_class && !base.empty())) {
    fail(ErrorKind::kUnsupported,
         "two classes are not supported where one may have no weight, unless all weights are for class 0");
  }
  if (!base.empty()) base.push_back(0);
  Value* scores = plus_base(node, walk(node, trees, {2}), base);
  Value* classes = binary_class(node, node.add(ir::Slice{1, 1, 1}, {scores}), threshold);
  scores = transformed(node, scores, transform);
  // With weights for both classes, ONNX Runtime gives 0 and 1 in place of any other integers.
  if (!has_one_class && !labels.is_text())
    return ir::Values{classes, node.cast(scores, ElementType::kFloat32)};
  return labels.outputs(classes, scores);
}

// A class for which no leaf had a weight cannot win. Its sum is still -0.
Value* without_unscored(NodeView& node, Value* sums) {
  Value* is_negative = with(node, kLess, node.apply(kDiv, {node.scalar(1, sums), sums}), 0);
  Value* is_unscored = node.apply(kAnd, {with(node, kEqual, sums, 0), is_negative});
  return node.apply(kSelect, {is_unscored, node.scalar(-INFINITY, sums), sums});
}

Results classifier(NodeView& node) {
  const ClassLabels labels(node, "classlabels_int64s");
  const Trees trees = read_named_trees(node, "class");
  const std::vector<double> base = reals_attribute(node, "base_values");
  const PostTransform transform = post_transform_of(node);
  if (labels.count() == 2) return binary_classifier(node, trees, labels, base, transform);
  Value* scores = plus_base(node, walk(node, trees, {labels.count()}), base);
  const bool are_all_scored =
      !base.empty() || std::ssize(WeightSurvey(trees).always_scored) == labels.count();
  return labels.outputs(best_class(node, are_all_scored ? scores : without_unscored(node, scores)),
                        transformed(node, scores, transform));
}

}  // namespace

OperatorTable ml_tree_operators() {
  return {
      {"ai.onnx.ml.TreeEnsemble", ensemble},
      {"ai.onnx.ml.TreeEnsembleClassifier", classifier},
      {"ai.onnx.ml.TreeEnsembleRegressor", regressor},
  };
}

}  // namespace tilefuse::frontend
