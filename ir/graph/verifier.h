#pragma once

#include "ir/graph/graph.h"

namespace tilefuse::ir {

// Throws kInternal unless the graph is acyclic, every operand is defined, the use lists mirror the
// operands, and every type is the one that its op's shape rule gives.
void verify(const Graph& graph);

}  // namespace tilefuse::ir
