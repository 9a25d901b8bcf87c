#include "ir/ops/tree_ensemble.h"

#include "support/error.h"

namespace tilefuse::ir {

Types TreeEnsemble::infer(Inference& inference) const {
  using enum ElementType;
  const std::span<const Type> inputs = inference.inputs(kInputCount);
  const ElementType real = inputs[kX].element == kFloat64 ? kFloat64 : kFloat32;
  const auto require = [&](Input input, ElementType element, size_t rank) {
    if (inputs[input].element != element || inputs[input].rank() != rank)
      fail(ErrorKind::kInvalidModel, "{} is not {} with {} axes", inputs[input], element, rank);
  };
  require(kX, real, 2);
  require(kFeatures, kInt32, 1);
  require(kTrees, kUint32, 2);
  require(kNodes, kUint32, 2);
  require(kThresholds, real, 1);
  require(kFirstTargets, kUint32, 1);
  require(kWeights, real, 2);
  if (reduction == Reduction::kMean || reduction == Reduction::kProduct)
    fail(ErrorKind::kInvalidModel, "trees cannot be combined by their {}", reduction);
  if (targets < 1) fail(ErrorKind::kInvalidModel, "it has {} targets", targets);
  inference.require_equal(inputs[kTrees].shape[1], 2, "a tree must be two numbers");
  inference.require_equal(inputs[kNodes].shape[1], 3, "a node must be three numbers");
  inference.require_equal(inputs[kThresholds].shape[0], inputs[kNodes].shape[0],
                          "each node needs one threshold");
  inference.require_equal(inputs[kFirstTargets].shape[0], inputs[kWeights].shape[0],
                          "each leaf needs one first target");
  inference.require_at_most(inputs[kWeights].shape[1], targets, "a leaf has more weights than targets");
  return {{real, {inputs[kX].shape[0], targets}}};
}

double TreeEnsemble::identity() const {
  return reduction == Reduction::kSum ? -0.0 : monoid_of(reduction, ElementType::kFloat64).identity.as_real();
}

void TreeEnsemble::evaluate(const Evaluation& evaluation) const {
  const std::span<const TensorView> inputs = evaluation.inputs;
  const auto integer = [&](Input table, const Extents& index) {
    return static_cast<int64_t>(inputs[table].get(index).as_integer());
  };
  const auto below = [](int64_t size, int64_t index) -> int64_t { return checked_index(index, size); };
  const int64_t node_count = inputs[kNodes].shape[0];
  const int64_t width = inputs[kWeights].shape[1];
  const Function combine = monoid_of(reduction, ElementType::kFloat64).combine;

  const auto leaf_of = [&](const Row& x, int64_t tree) {
    int64_t node = below(node_count, integer(kTrees, {tree, 0}));
    for (int64_t steps = below(node_count + 1, integer(kTrees, {tree, 1})); steps > 0; --steps) {
      const int64_t feature =
          integer(kFeatures, {below(inputs[kFeatures].shape[0], integer(kNodes, {node, 0}))});
      const double value = x.get(below(inputs[kX].shape[1], feature < 0 ? ~feature : feature)).as_real();
      const bool passes = (feature < 0 ? -value : value) >= inputs[kThresholds].get({node}).as_real();
      node = below(node_count, integer(kNodes, {node, 1}) + passes);
    }
    return below(inputs[kWeights].shape[0], integer(kNodes, {node, 2}));
  };

  for (int64_t row = 0; row < inputs[kX].shape[0]; ++row) {
    std::vector totals(targets, Scalar::real(identity()));
    for (int64_t tree = 0; tree < inputs[kTrees].shape[0]; ++tree) {
      const int64_t leaf = leaf_of(Row(inputs[kX], {row}), tree);
      const int64_t first = below(targets - width + 1, integer(kFirstTargets, {leaf}));
      for (int64_t i = 0; i < width; ++i)
        totals[first + i] = ir::apply(combine, {totals[first + i], inputs[kWeights].get({leaf, i})});
    }
    for (int64_t target = 0; target < targets; ++target)
      evaluation.output().set({row, target}, totals[target]);
  }
}

}  // namespace tilefuse::ir
