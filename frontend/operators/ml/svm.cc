// Support vector machines, and CDist, which shares their distances.
#include <algorithm>
#include <cmath>

#include "frontend/operators/common/loops.h"
#include "frontend/operators/common/sequences.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/ml/operands.h"
#include "frontend/operators/ml/pairwise_coupling.h"
#include "frontend/operators/ml/scores.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using ir::Values;
using enum ir::Function;

// Between each row of a and each of b, as |a|² + |b|² - 2ab. It loses digits for rows far from the origin.
Value* squared_distances(NodeView& node, Value* a, Value* b) {
  const auto squared_norms = [&](Value* rows) {
    return node.add(ir::Reduce{ir::Reduction::kSum, {1}}, {node.apply(kMul, {rows, rows})});
  };
  Value* sum = node.apply(kAdd, {with(node, kMul, dot_with_rows(node, a, b), -2), squared_norms(a)});
  return with(node, kMax, node.apply(kAdd, {sum, swap_axes(node, squared_norms(b), 0, 1)}), 0);
}

// The same from the differences, one feature at a time, which is slower and loses nothing.
Value* exact_squared_distances(NodeView& node, Value* a, Value* b) {
  const auto add_feature = [](Turn& turn) {
    NodeView& body = turn.node;
    const auto feature_of = [&](const OnnxValue& columns) {
      return body.add(ir::Gather{0}, {std::get<Value*>(columns), turn.number});
    };
    Value* difference = body.apply(
        kSub, {unsqueeze(body, feature_of(turn.invariants[0]), 1), feature_of(turn.invariants[1])});
    Value* square = body.apply(kMul, {difference, difference});
    return OnnxValues{turn.condition, body.apply(kAdd, {std::get<Value*>(turn.carried.front()), square})};
  };
  const LoopSketch loop{
      .most_turns = node.sizes({}, {b->shape()[1]}),
      .condition = truth(node),
      .carried = {node.add(ir::Broadcast{{a->shape()[0], b->shape()[0]}}, {node.scalar(0, a)})},
      .invariants = {swap_axes(node, a, 0, 1), swap_axes(node, b, 0, 1)},
      .spell = add_feature};
  return std::get<Value*>(add_loop(node, loop).front());
}

// exp(-gamma * distance²). A matrix product about the vectors' mean will do, unless the kernel is so narrow
// that the rounding of their squared norms would show.
Value* radial_basis(NodeView& node, Value* x, Value* vectors, float gamma) {
  constexpr double kLargestExponent = 32;  // Its rounding errors are then about 1e-5.
  const ir::Extents shape = vectors->constant()->shape;
  const std::vector<double> elements = reals_in(*vectors->constant());
  node.require_equal(x->shape()[1], shape[1], "its input has the wrong number of features");
  std::vector<double> mean(shape[1]);
  std::vector<double> squared_norms(shape[0]);
  for (int64_t i = 0; i < std::ssize(elements); ++i) mean[i % shape[1]] += elements[i] / shape[0];
  for (int64_t i = 0; i < std::ssize(elements); ++i)
    squared_norms[i / shape[1]] += std::pow(elements[i] - mean[i % shape[1]], 2);
  const auto centered = [&](Value* rows) {
    return node.apply(kSub, {rows, vector_of(node, mean, rows->element())});
  };
  Value* distances = gamma * std::ranges::max(squared_norms) <= kLargestExponent
                         ? squared_distances(node, centered(x), centered(vectors))
                         : exact_squared_distances(node, x, vectors);
  return node.apply(kExp, {with(node, kMul, distances, -gamma)});
}

// The kernel of each row with each support vector. With no vectors the model is linear in the rows
// themselves.
Value* kernel_values(NodeView& node, int64_t vector_count) {
  enum Kernel { kLinear, kPolynomial, kRadial, kHyperbolic };
  const auto kernel = choice<Kernel>(
      node, "kernel_type", "LINEAR",
      {{"LINEAR", kLinear}, {"POLY", kPolynomial}, {"RBF", kRadial}, {"SIGMOID", kHyperbolic}});
  auto parameters = list_attribute<float>(node, "kernel_params");
  if (parameters.empty()) parameters.resize(3);
  require_length("kernel_params", parameters.size(), 3);
  const auto [gamma, offset, degree] = std::tuple(parameters[0], parameters[1], parameters[2]);

  Value* x = feature_rows(node);
  if (vector_count == 0) {
    list_attribute<float>(node, "support_vectors", 0);
    return x;
  }
  Value* vectors = matrix_attribute(node, "support_vectors", vector_count);
  if (kernel == kRadial) return radial_basis(node, x, vectors, gamma);
  Value* products = dot_with_rows(node, x, vectors);
  if (kernel == kLinear) return products;
  products = with(node, kAdd, with(node, kMul, products, gamma), offset);
  return kernel == kPolynomial ? with(node, kPow, products, degree) : node.apply(kTanh, {products});
}

Value* decision_values(NodeView& node, int64_t vector_count, Value* coefficients) {
  Value* sums = dot_with_rows(node, kernel_values(node, vector_count), coefficients);
  return with(node, kAdd, sums, list_attribute<float>(node, "rho", 1).front());
}

Results regressor(NodeView& node) {
  Value* score =
      decision_values(node, node.integer("n_supports", 0), matrix_attribute(node, "coefficients", 1));
  if (post_transform_of(node) != PostTransform::kNone) refuse_transform_of_one_score();
  if (!node.flag("one_class")) return score;
  Value* is_inlier = node.apply(kLess, {node.scalar(0, score), score});
  return node.apply(kSelect, {is_inlier, node.scalar(1, score), node.scalar(-1, score)});
}

// One score for each class, and no support vectors.
Results linear_classifier(NodeView& node, const ClassLabels& labels, PostTransform transform) {
  Value* coefficients = matrix_attribute(node, "coefficients", labels.count());
  Value* scores = decision_values(node, 0, coefficients);
  Value* classes = best_class(node, scores);
  if (labels.count() == 2) {  // ONNX Runtime takes a high score of either class for the second.
    const bool has_negatives = std::ranges::min(reals_in(*coefficients->constant())) < 0;
    Value* best = node.add(ir::Reduce{ir::Reduction::kMax, {1}}, {scores});
    classes =
        node.apply(kMax, {classes, binary_class(node, best, has_negatives ? 0 : std::nextafter(0.5F, 0.0F))});
  }
  return labels.outputs(classes, transformed(node, scores, transform));
}

// A classifier for each pair of classes i < j, in lexicographic order. Rows are last here, so that picking a
// pair copies them in one piece.
class Pairs {
 public:
  Pairs(NodeView& node, int64_t classes)
      : node_(node),
        classes_(classes),
        rho_(list_attribute<float>(node, "rho", classes * (classes - 1) / 2)) {}

  int64_t count() const { return std::ssize(rho_); }
  Value* column_of(const std::vector<float>& list) const {
    return unsqueeze(node_, vector_of(node_, list), 1);
  }

  // [pairs, rows]. A class's vectors have a row of coefficients for each of the other classes.
  Value* decisions(const std::vector<int64_t>& vectors_per_class, int64_t vector_count) const {
    Value* kernels = kernel_values(node_, vector_count);
    Value* coefficients = matrix_attribute(node_, "coefficients", classes_ - 1);
    require_length("coefficients", coefficients->constant()->count(), (classes_ - 1) * vector_count);
    Values parts;
    for (int64_t start = 0; const int64_t count : vectors_per_class) {
      const ir::Slice own{1, std::exchange(start, start + count), count};
      Value* sums = dot_with_rows(node_, node_.add(own, {kernels}), node_.add(own, {coefficients}));
      parts.push_back(swap_axes(node_, sums, 0, 1));
    }
    std::vector<int64_t> firsts;
    std::vector<int64_t> seconds;
    for_each_pair([&](int64_t i, int64_t j) {
      firsts.push_back(i * (classes_ - 1) + j - 1);
      seconds.push_back(j * (classes_ - 1) + i);
    });
    Value* all = node_.add(ir::Concat{0}, parts);
    return node_.apply(kAdd, {node_.apply(kAdd, {pick(all, firsts), pick(all, seconds)}), column_of(rho_)});
  }

  // [classes, classes, rows], with a pair's share at [i][j], 1 less that at [j][i], and 0 on the diagonal.
  Value* as_matrix(Value* shares) const {
    const ir::Size rows = shares->shape()[1];
    Value* rest = node_.apply(kSub, {node_.scalar(1, shares), shares});
    Value* zeros = node_.add(ir::Broadcast{{1, rows}}, {node_.scalar(0, shares)});
    std::vector<int64_t> sources(classes_ * classes_, 2 * count());
    int64_t pair = 0;
    for_each_pair([&](int64_t i, int64_t j) {
      sources[i * classes_ + j] = pair;
      sources[j * classes_ + i] = count() + pair++;
    });
    return node_.reshape(pick(node_.add(ir::Concat{0}, {shares, rest, zeros}), sources),
                         {classes_, classes_, rows});
  }

 private:
  void for_each_pair(const auto& visit) const {
    for (int64_t i = 0; i < classes_; ++i) {
      for (int64_t j = i + 1; j < classes_; ++j) visit(i, j);
    }
  }
  Value* pick(Value* table, const std::vector<int64_t>& entries) const {
    return node_.add(ir::Gather{0}, {table, vector_of(node_, entries)});
  }

  NodeView& node_;
  int64_t classes_;
  std::vector<float> rho_;
};

// Platt's sigmoid for each pair, coupled into [classes, rows].
Value* probabilities(NodeView& node, const Pairs& pairs, Value* decisions, const std::vector<float>& slopes) {
  constexpr float kLeast = 1e-7F;
  require_length("prob_a", slopes.size(), pairs.count());
  Value* offsets = pairs.column_of(list_attribute<float>(node, "prob_b", slopes.size()));
  Value* logits = node.apply(kAdd, {node.apply(kMul, {decisions, pairs.column_of(slopes)}), offsets});
  Value* shares = node.apply(kSigmoid, {node.apply(kNeg, {logits})});
  return couple_pairwise(node,
                         pairs.as_matrix(with(node, kMin, with(node, kMax, shares, kLeast), 1 - kLeast)));
}

// The label is the class that wins the most pairs, even where another is more probable.
Results classifier(NodeView& node) {
  const ClassLabels labels(node, "classlabels_ints");
  const PostTransform transform = post_transform_of(node);
  const auto vectors_per_class = list_attribute<int64_t>(node, "vectors_per_class");
  int64_t vector_count = 0;
  for (const int64_t count : vectors_per_class) {
    if (count < 0 || count > INT32_MAX)
      fail(ErrorKind::kInvalidModel, "a class cannot have {} vectors", count);
    vector_count += count;
  }
  if (vector_count == 0) return linear_classifier(node, labels, transform);
  require_length("vectors_per_class", vectors_per_class.size(), labels.count());

  const Pairs pairs(node, labels.count());
  Value* decisions = pairs.decisions(vectors_per_class, vector_count);
  Value* wins = node.cast(node.apply(kLess, {node.scalar(0, decisions), decisions}), ElementType::kFloat32);
  Value* votes = node.reshape(node.add(ir::Reduce{ir::Reduction::kSum, {1}}, {pairs.as_matrix(wins)}),
                              {labels.count(), decisions->shape()[1]});
  Value* classes = best_class(node, swap_axes(node, votes, 0, 1));

  const auto slopes = list_attribute<float>(node, "prob_a");
  if (slopes.empty()) list_attribute<float>(node, "prob_b", 0);
  Value* scores =
      swap_axes(node, slopes.empty() ? decisions : probabilities(node, pairs, decisions, slopes), 0, 1);
  return labels.outputs(classes, scores->shape()[1] == 1
                                     ? both_scores(node, scores, BinaryScore::kMargin, transform)
                                     : transformed(node, scores, transform));
}

Results pairwise_distances(NodeView& node) {
  const std::string metric = node.optional_attribute<std::string>("metric").value_or("sqeuclidean");
  if (metric != "euclidean" && metric != "sqeuclidean")
    fail(ErrorKind::kUnsupported, "the metric {} is not supported", quote(metric));
  for (const Value* rows : {node.input(0), node.input(1)}) {
    require_floats(rows, "inputs");
    if (rows->rank() != 2) fail(ErrorKind::kInvalidModel, "{} is not a matrix", rows->type());
  }
  Value* squares = squared_distances(node, node.input(0), node.input(1));
  return metric == "euclidean" ? node.apply(kSqrt, {squares}) : squares;
}

}  // namespace

OperatorTable ml_svm_operators() {
  return {
      {"ai.onnx.ml.SVMClassifier", classifier},
      {"ai.onnx.ml.SVMRegressor", regressor},
      {"com.microsoft.CDist", in_float32(pairwise_distances)},
  };
}

}  // namespace tilefuse::frontend
