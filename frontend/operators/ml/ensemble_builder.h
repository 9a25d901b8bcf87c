#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "frontend/node_view.h"
#include "ir/ops/tree_ensemble.h"

namespace tilefuse::frontend {

// Makes the tables of an ir::TreeEnsemble from the leaves up, and spells every kind of branch in that op's
// one comparison. Its time and memory are linear in what it is given.
class EnsembleBuilder {
 public:
  // A node that is not in the table yet. Any number of branches may share it.
  struct Subtree {
    ir::TreeEnsemble::Node node;
    double threshold;
    uint32_t depth;
  };

  struct Weight {
    int64_t target;
    double value;
  };

  struct Case {
    double value;
    Subtree then;
  };

  // x is a matrix of float32 or float64.
  EnsembleBuilder(NodeView& node, ir::Value* x, const ir::TreeEnsemble& op) : node_(node), x_(x), op_(op) {}

  Subtree leaf(std::span<const Weight> weights);
  // Tests x[column] >= threshold, or x[column] > threshold if `is_strict`. A column ~c is the negative of c.
  Subtree compare(int64_t column, double threshold, bool is_strict, bool nan_passes, const Subtree& passed,
                  const Subtree& failed);
  // A binary search for the first case whose value equals x[column]. NaN goes to `if_nan`, if there is one.
  Subtree match(int64_t column, std::vector<Case> cases, const Subtree& otherwise,
                const Subtree* if_nan = nullptr);
  void add_tree(const Subtree& root) { trees_.push_back({place(root), root.depth}); }

  // Adds the op to the graph.
  ir::Value* finish();

 private:
  uint32_t place(Subtree subtree);
  uint32_t feature_for(int64_t column);
  // The least value of x's type that passes a comparison, or NaN if none does.
  double least_passing(double threshold, bool is_strict) const;
  Subtree search(int64_t column, std::span<const Case> sorted, const Subtree& below, const Subtree& between);
  std::pair<ir::Value*, ir::Value*> leaf_tables() const;

  NodeView& node_;
  ir::Value* x_;
  ir::TreeEnsemble op_;
  std::vector<int32_t> features_;
  std::unordered_map<int64_t, uint32_t> feature_positions_;
  std::vector<ir::TreeEnsemble::Tree> trees_;
  std::vector<ir::TreeEnsemble::Node> nodes_;
  std::vector<double> thresholds_;
  std::vector<Weight> weights_;
  std::vector<size_t> leaf_starts_{0};  // In `weights_`, and then its end.
};

}  // namespace tilefuse::frontend
