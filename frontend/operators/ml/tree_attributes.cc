#include "frontend/operators/ml/tree_attributes.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "frontend/operators/ml/operands.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

using Mode = Trees::Mode;

Mode mode_named(const std::string& name) {
  static const std::unordered_map<std::string_view, Mode> modes{{"BRANCH_LEQ", Mode::kLessOrEqual},
                                                                {"BRANCH_LT", Mode::kLess},
                                                                {"BRANCH_GTE", Mode::kGreaterOrEqual},
                                                                {"BRANCH_GT", Mode::kGreater},
                                                                {"BRANCH_EQ", Mode::kEqual},
                                                                {"BRANCH_NEQ", Mode::kNotEqual},
                                                                {"LEAF", Mode::kLeaf}};
  const auto found = modes.find(name);
  if (found == modes.end()) fail(ErrorKind::kInvalidModel, "a node's mode cannot be {}", quote(name));
  return found->second;
}

Mode mode_numbered(double number) {
  const bool is_known = number >= 0 && number <= static_cast<int>(Mode::kMember);
  if (!is_known) fail(ErrorKind::kInvalidModel, "a node's mode cannot be {}", number);
  return static_cast<Mode>(number);
}

// What both forms store alike.
std::vector<Trees::Node> read_comparisons(NodeView& node, const std::vector<double>& thresholds) {
  const auto features = list_attribute<int64_t>(node, "nodes_featureids", thresholds.size());
  auto nan_is_true = list_attribute<int64_t>(node, "nodes_missing_value_tracks_true");
  if (nan_is_true.empty()) nan_is_true.resize(thresholds.size());
  require_length("nodes_missing_value_tracks_true", nan_is_true.size(), thresholds.size());
  std::vector<Trees::Node> nodes;
  nodes.reserve(thresholds.size());
  for (size_t i = 0; i < thresholds.size(); ++i)
    nodes.push_back({.feature = features[i], .threshold = thresholds[i], .nan_is_true = nan_is_true[i] != 0});
  return nodes;
}

// Finds nodes by the ids of their tree and of themselves.
class NodeNames {
 public:
  void add(int64_t tree, int64_t node) {
    if (!positions_.try_emplace({tree, node}, positions_.size()).second)
      fail(ErrorKind::kInvalidModel, "tree {} has node {} twice", tree, node);
  }

  size_t find(int64_t tree, int64_t node) const {
    const auto found = positions_.find({tree, node});
    if (found == positions_.end()) fail(ErrorKind::kInvalidModel, "tree {} has no node {}", tree, node);
    return found->second;
  }

 private:
  using Name = std::pair<int64_t, int64_t>;
  struct Hash {
    size_t operator()(const Name& name) const {
      return hash_combine(hash_combine(0, name.first), name.second);
    }
  };

  std::unordered_map<Name, size_t, Hash> positions_;
};

size_t position_among(int64_t index, size_t count, std::string_view what) {
  if (index < 0 || std::cmp_greater_equal(index, count))
    fail(ErrorKind::kInvalidModel, "it refers to {} {}, but has {}", what, index, count);
  return index;
}

// Each node's set ends with NaN, which the last may leave out.
void read_members(NodeView& node, std::span<Trees::Node> branches) {
  const std::vector<double> values = tensor_attribute(node, "membership_values");
  auto next = values.begin();
  for (Trees::Node& branch : branches) {
    if (branch.mode != Mode::kMember) continue;
    if (next == values.end()) fail(ErrorKind::kInvalidModel, "its membership_values has too few sets");
    const auto end = std::find_if(next, values.end(), [](double value) { return std::isnan(value); });
    branch.members.assign(next, end);
    next = end == values.end() ? end : end + 1;
  }
  if (next != values.end()) fail(ErrorKind::kInvalidModel, "its membership_values has too many sets");
}

// This form has no sets, so converters write a categorical split as a chain of tests for equality. Each chain
// becomes one node again, which can be searched in fewer steps.
void merge_equalities(Trees& trees) {
  std::vector<int64_t> parents(trees.nodes.size());
  for (const size_t root : trees.roots) ++parents[root];
  for (const Trees::Node& branch : trees.nodes) {
    if (branch.mode == Mode::kLeaf) continue;
    ++parents[branch.if_true];
    ++parents[branch.if_false];
  }
  std::vector<bool> continues_chain(trees.nodes.size());
  for (const Trees::Node& branch : trees.nodes) {
    const Trees::Node& next = trees.nodes[branch.if_false];
    if (branch.mode == Mode::kEqual && next.mode == Mode::kEqual && parents[branch.if_false] == 1)
      continues_chain[branch.if_false] = next.feature == branch.feature && next.if_true == branch.if_true;
  }
  for (size_t i = 0; i < trees.nodes.size(); ++i) {
    Trees::Node& first = trees.nodes[i];
    if (first.mode != Mode::kEqual || continues_chain[i]) continue;
    first.mode = Mode::kMember;
    first.members = {first.threshold};
    while (continues_chain[first.if_false]) {
      const Trees::Node& next = trees.nodes[first.if_false];
      first.members.push_back(next.threshold);
      first.nan_is_true |= next.nan_is_true;
      first.if_false = next.if_false;
    }
  }
}

}  // namespace

std::vector<double> reals_attribute(NodeView& node, const std::string& name) {
  const auto floats = list_attribute<float>(node, name);
  const std::vector<double> reals = tensor_attribute(node, name + "_as_tensor");
  if (!floats.empty() && !reals.empty())
    fail(ErrorKind::kInvalidModel, "it has both {0} and {0}_as_tensor", name);
  return reals.empty() ? std::vector<double>(floats.begin(), floats.end()) : reals;
}

Trees read_named_trees(NodeView& node, const std::string& prefix) {
  Trees trees{read_comparisons(node, reals_attribute(node, "nodes_values"))};
  const size_t count = trees.nodes.size();
  const auto tree_ids = list_attribute<int64_t>(node, "nodes_treeids", count);
  const auto node_ids = list_attribute<int64_t>(node, "nodes_nodeids", count);
  const auto modes = list_attribute<std::string>(node, "nodes_modes", count);
  const auto true_ids = list_attribute<int64_t>(node, "nodes_truenodeids", count);
  const auto false_ids = list_attribute<int64_t>(node, "nodes_falsenodeids", count);
  reals_attribute(node, "nodes_hitrates");  // Hints for speed, which change no result.

  NodeNames names;
  for (size_t i = 0; i < count; ++i) names.add(tree_ids[i], node_ids[i]);
  std::unordered_map<int64_t, size_t> tree_positions;
  for (size_t i = 0; i < count; ++i) {
    Trees::Node& current = trees.nodes[i];
    const auto [tree, is_root] = tree_positions.try_emplace(tree_ids[i], trees.roots.size());
    if (is_root) trees.roots.push_back(i);
    current.tree = tree->second;
    current.mode = mode_named(modes[i]);
    if (current.mode == Mode::kLeaf) continue;
    current.if_true = names.find(tree_ids[i], true_ids[i]);
    current.if_false = names.find(tree_ids[i], false_ids[i]);
  }

  const std::vector<double> weights = reals_attribute(node, prefix + "_weights");
  const auto targets = list_attribute<int64_t>(node, prefix + "_ids", weights.size());
  const auto leaf_trees = list_attribute<int64_t>(node, prefix + "_treeids", weights.size());
  const auto leaf_ids = list_attribute<int64_t>(node, prefix + "_nodeids", weights.size());
  for (size_t i = 0; i < weights.size(); ++i)
    trees.nodes[names.find(leaf_trees[i], leaf_ids[i])].weights.push_back({targets[i], weights[i]});
  merge_equalities(trees);
  return trees;
}

// The leaves follow the branches.
Trees read_indexed_trees(NodeView& node) {
  Trees trees{read_comparisons(node, tensor_attribute(node, "nodes_splits"))};
  const size_t count = trees.nodes.size();
  const std::vector<double> modes = tensor_attribute(node, "nodes_modes");
  require_length("nodes_modes", modes.size(), count);
  for (size_t i = 0; i < count; ++i) trees.nodes[i].mode = mode_numbered(modes[i]);
  read_members(node, trees.nodes);
  tensor_attribute(node, "nodes_hitrates");

  const std::vector<double> weights = tensor_attribute(node, "leaf_weights");
  const auto targets = list_attribute<int64_t>(node, "leaf_targetids", weights.size());
  for (size_t i = 0; i < weights.size(); ++i) trees.nodes.push_back({.weights = {{targets[i], weights[i]}}});

  for (const auto& [side, child] :
       {std::pair{"true", &Trees::Node::if_true}, std::pair{"false", &Trees::Node::if_false}}) {
    const auto ids = list_attribute<int64_t>(node, fmt::format("nodes_{}nodeids", side), count);
    const auto is_leaf = list_attribute<int64_t>(node, fmt::format("nodes_{}leafs", side), count);
    for (size_t i = 0; i < count; ++i) {
      trees.nodes[i].*child = is_leaf[i] != 0 ? count + position_among(ids[i], weights.size(), "leaf")
                                              : position_among(ids[i], count, "node");
    }
  }
  for (const int64_t root : list_attribute<int64_t>(node, "tree_roots"))
    trees.roots.push_back(position_among(root, count, "node"));
  return trees;
}

}  // namespace tilefuse::frontend
