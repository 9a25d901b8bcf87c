#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::ir {

struct RandomState;

// Runs one node's plain `evaluate` into fresh tensors.
std::vector<Tensor> evaluate_node(const Node& node, std::span<const TensorView> inputs, Bindings symbols);

// Gives every rank's operand of a collective node, from this rank's own.
using GatherRanks = std::function<std::vector<Tensor>(const Node& node, const TensorView& own)>;

// Runs a graph node by node on the plain `evaluate`. This is the oracle for everything faster.
// Without `gather_ranks`, it is the only rank.
std::vector<Tensor> interpret(const Graph& graph, std::span<const TensorView> inputs,
                              const RandomState& random, const GatherRanks& gather_ranks = {});

}  // namespace tilefuse::ir
