#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

namespace tilefuse::ir {

// Runs one node's plain `evaluate` into fresh tensors.
std::vector<Tensor> evaluate_node(const Node& node, std::span<const TensorView> inputs, Bindings symbols);

// Runs a graph node by node on the plain `evaluate`. This is the oracle for everything faster.
std::vector<Tensor> interpret(const Graph& graph, std::span<const TensorView> inputs);

}  // namespace tilefuse::ir
