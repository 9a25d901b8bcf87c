#pragma once

#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::ir {

// The order in which to run a graph: each node after its inputs, and the collectives by their sequence
// numbers, so that ranks whose graphs differ still meet at the same ones.
std::vector<Node*> execution_order(const Graph& graph);

}  // namespace tilefuse::ir
