#pragma once

#include "frontend/node_view.h"

namespace tilefuse::frontend {

// For each element of x, the position of the first equal key, or else the number of keys. NaN equals NaN. The
// positions are floats that hold them exactly. The search is a decision tree, so its time grows with the
// logarithm of the number of keys.
ir::Value* find_keys(NodeView& node, ir::Value* x, const ir::Tensor& keys);

}  // namespace tilefuse::frontend
