#include "frontend/operators/ml/ensemble_builder.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "frontend/operators/ml/operands.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using Subtree = EnsembleBuilder::Subtree;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr int64_t kMostEntries = std::numeric_limits<int32_t>::max();

template <class T>
T least_above(double threshold, bool is_strict) {
  const auto passes = [&](T x) { return is_strict ? x > threshold : x >= threshold; };
  const T nearest = static_cast<T>(threshold);
  const T least = passes(nearest) ? nearest : std::nextafter(nearest, std::numeric_limits<T>::infinity());
  return passes(least) ? least : kNan;
}

}  // namespace

Subtree EnsembleBuilder::leaf(std::span<const Weight> weights) {
  for (const Weight& weight : weights) {
    if (weight.target < 0 || weight.target >= op_.targets)
      fail(ErrorKind::kInvalidModel, "a leaf has a weight for target {} of {}", weight.target, op_.targets);
    weights_.push_back(weight);
  }
  leaf_starts_.push_back(weights_.size());
  return {{.leaf = static_cast<uint32_t>(leaf_starts_.size() - 2)}, kNan, 0};
}

Subtree EnsembleBuilder::compare(int64_t column, double threshold, bool is_strict, bool nan_passes,
                                 const Subtree& passed, const Subtree& failed) {
  if (nan_passes) {
    // The opposite test, which NaN fails. Every number passes the opposite of a test against NaN.
    return std::isnan(threshold) ? compare(column, -INFINITY, false, false, failed, passed)
                                 : compare(~column, -threshold, !is_strict, false, failed, passed);
  }
  const uint32_t children = place(failed);
  place(passed);
  return {{feature_for(column), children},
          least_passing(threshold, is_strict),
          1 + std::max(passed.depth, failed.depth)};
}

Subtree EnsembleBuilder::match(int64_t column, std::vector<Case> cases, const Subtree& otherwise,
                               const Subtree* if_nan) {
  std::erase_if(cases, [&](const Case& one) { return least_passing(one.value, false) != one.value; });
  std::ranges::stable_sort(cases, {}, &Case::value);
  cases.erase(std::ranges::unique(cases, {}, &Case::value).begin(), cases.end());
  // NaN fails every comparison, as a number below all the cases does.
  const Subtree below = if_nan ? compare(column, -INFINITY, false, false, otherwise, *if_nan) : otherwise;
  return search(column, cases, below, otherwise);
}

Subtree EnsembleBuilder::search(int64_t column, std::span<const Case> sorted, const Subtree& below,
                                const Subtree& between) {
  if (sorted.empty()) return below;
  const size_t middle = sorted.size() / 2;
  const auto& [value, then] = sorted[middle];
  const Subtree lower = search(column, sorted.first(middle), below, between);
  const Subtree from_middle = compare(~column, -value, false, false, then, between);
  const Subtree upper = search(column, sorted.subspan(middle + 1), from_middle, between);
  return compare(column, value, false, false, upper, lower);
}

double EnsembleBuilder::least_passing(double threshold, bool is_strict) const {
  return x_->element() == ElementType::kFloat64 ? least_above<double>(threshold, is_strict)
                                                : least_above<float>(threshold, is_strict);
}

uint32_t EnsembleBuilder::place(Subtree subtree) {
  if (std::ssize(nodes_) == kMostEntries) fail(ErrorKind::kUnsupported, "it has over {} nodes", kMostEntries);
  const auto position = static_cast<uint32_t>(nodes_.size());
  if (subtree.depth == 0) subtree.node.children = position;
  nodes_.push_back(subtree.node);
  thresholds_.push_back(subtree.threshold);
  return position;
}

uint32_t EnsembleBuilder::feature_for(int64_t column) {
  const auto [entry, is_new] = feature_positions_.try_emplace(column, features_.size());
  if (std::max(column, ~column) >= kMostEntries)
    fail(ErrorKind::kUnsupported, "it has over {} features", kMostEntries);
  if (is_new) features_.push_back(static_cast<int32_t>(column));
  return entry->second;
}

// Each leaf is padded to the widest span of targets that any has.
std::pair<ir::Value*, ir::Value*> EnsembleBuilder::leaf_tables() const {
  // Padding may add this much, so that a small file cannot ask for a huge table.
  constexpr int64_t kFreeEntries = 1 << 22;
  constexpr int64_t kEntriesForEachWeight = 64;
  const int64_t count = std::ssize(leaf_starts_) - 1;
  const auto weights_of = [&](int64_t leaf) {
    return std::span(weights_).first(leaf_starts_[leaf + 1]).subspan(leaf_starts_[leaf]);
  };
  std::vector<uint32_t> first_targets(count);
  int64_t width = 1;
  for (int64_t leaf = 0; leaf < count; ++leaf) {
    if (weights_of(leaf).empty()) continue;
    const auto [first, last] = std::ranges::minmax(weights_of(leaf), {}, &Weight::target);
    first_targets[leaf] = static_cast<uint32_t>(first.target);
    width = std::max(width, last.target - first.target + 1);
  }
  if (count * width > kFreeEntries + kEntriesForEachWeight * std::ssize(weights_)) {
    fail(ErrorKind::kUnsupported, "its {} weights are spread too thinly over {} leaves and {} targets",
         weights_.size(), count, width);
  }

  const ir::Function combine = ir::monoid_of(op_.reduction, ElementType::kFloat64).combine;
  std::vector<double> table(count * width, op_.identity());
  for (int64_t leaf = 0; leaf < count; ++leaf) {
    first_targets[leaf] = std::min<uint32_t>(first_targets[leaf], op_.targets - width);
    for (const auto [target, value] : weights_of(leaf)) {
      double& entry = table[leaf * width + target - first_targets[leaf]];
      const double weight = value == 0 ? 0 : value;  // -0 would pass for no weight.
      entry = ir::apply(combine, {ir::Scalar::real(entry), ir::Scalar::real(weight)}).as_real();
    }
  }
  return {node_.constant(tensor_of(ElementType::kUint32, {count}, first_targets.data())),
          node_.constant(tensor_of(ElementType::kFloat64, {count, width}, table.data()).cast(x_->element()))};
}

ir::Value* EnsembleBuilder::finish() {
  if (op_.targets > kMostEntries) fail(ErrorKind::kUnsupported, "it has over {} targets", kMostEntries);
  int64_t columns = 0;
  for (const int64_t column : features_) columns = std::max({columns, column + 1, ~column + 1});
  node_.require_at_most(columns, x_->shape()[1], "its input has fewer features than its trees read");
  const auto table = [&](ElementType type, const ir::Extents& shape, const auto& rows) {
    return node_.constant(tensor_of(type, shape, rows.data()));
  };
  const auto [first_targets, weights] = leaf_tables();
  return node_.add(op_, {x_, table(ElementType::kInt32, {std::ssize(features_)}, features_),
                         table(ElementType::kUint32, {std::ssize(trees_), 2}, trees_),
                         table(ElementType::kUint32, {std::ssize(nodes_), 3}, nodes_),
                         vector_of(node_, thresholds_, x_->element()), first_targets, weights});
}

}  // namespace tilefuse::frontend
