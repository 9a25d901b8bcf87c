#pragma once

#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"

namespace tilefuse::ir {

// Walks each row of x down each decision tree, and combines the weights of the leaves that it reaches.
//
//   x              T [rows, columns]   T is float32 or float64
//   features       int32 [F]           a column c of x, or ~c for its negative
//   trees          uint32 [trees, 2]   the root and the depth
//   nodes          uint32 [N, 3]       a feature, the first of two adjacent children, and a leaf
//   thresholds     T [N]
//   first_targets  uint32 [L]
//   weights        T [L, W]            a leaf's weights, for W consecutive targets from its first
//   result         T [rows, targets]
//
// A walk takes as many steps as the tree's depth. A step goes to the second child if the node's feature is at
// least its threshold, and otherwise, as for NaN, to the first. So a leaf's node has the threshold NaN and is
// its own first child. An index out of range is an error, and so is a depth above N.
struct TreeEnsemble {
  static constexpr std::string_view kName = "TreeEnsemble";
  enum Input : size_t { kX, kFeatures, kTrees, kNodes, kThresholds, kFirstTargets, kWeights, kInputCount };

  // The rows of `trees` and of `nodes`.
  struct Tree {
    uint32_t root;
    uint32_t depth;
  };
  struct Node {
    uint32_t feature;
    uint32_t children;
    uint32_t leaf;
  };

  int64_t targets = 1;
  Reduction reduction = Reduction::kSum;  // A sum, a minimum or a maximum.

  void fields(this auto& self, const auto& visit) {
    visit("targets", self.targets);
    visit("reduction", self.reduction);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static bool map_axis(AxisMap& map) { return map.axis() == 0 && map.link(kX, 0); }

  // What each result starts from. For a sum that is -0, which remains only where nothing else was added.
  double identity() const;
};

// The index, if it is below `size`.
inline uint64_t checked_index(uint64_t index, uint64_t size) {
  if (index >= size) [[unlikely]]
    refuse_index(index, static_cast<int64_t>(size));
  return index;
}

}  // namespace tilefuse::ir
