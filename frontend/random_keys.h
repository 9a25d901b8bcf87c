#pragma once

#include "ir/graph/graph.h"

namespace tilefuse::frontend {

// Gives each unseeded Random op of an imported model a key of its own, in bodies too. Keys come from the
// nodes' names, which ONNX lets repeat, and nodes with one key would draw the same numbers.
void make_random_keys_unique(ir::Graph& model);

}  // namespace tilefuse::frontend
