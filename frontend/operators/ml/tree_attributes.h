// Decision trees, read from either of the forms that ONNX has for them.
#pragma once

#include <vector>

#include "frontend/operators/ml/ensemble_builder.h"

namespace tilefuse::frontend {

struct Trees {
  // In the order in which TreeEnsemble numbers them.
  enum class Mode { kLessOrEqual, kLess, kGreaterOrEqual, kGreater, kEqual, kNotEqual, kMember, kLeaf };

  struct Node {
    Mode mode = Mode::kLeaf;
    int64_t feature = 0;
    double threshold = 0;
    bool nan_is_true = false;
    size_t if_true = 0;  // Positions in `nodes`, which may form cycles.
    size_t if_false = 0;
    size_t tree = 0;  // A position in `roots`, for the form in which each node names its tree.
    std::vector<double> members = {};
    std::vector<EnsembleBuilder::Weight> weights = {};
  };

  std::vector<Node> nodes;
  std::vector<size_t> roots;
};

// The list `name` of floats, or the tensor that stands in for it.
std::vector<double> reals_attribute(NodeView& node, const std::string& name);

// Those of TreeEnsembleClassifier and TreeEnsembleRegressor. The names of the leaves' lists start with
// `prefix`.
Trees read_named_trees(NodeView& node, const std::string& prefix);
// Those of TreeEnsemble.
Trees read_indexed_trees(NodeView& node);

}  // namespace tilefuse::frontend
