// Which matmuls round their activations to int8.
#pragma once

#include "ir/graph/remarks.h"
#include "passes/quantization/layers.h"

namespace tilefuse::passes {

// Marks each matmul, in nested graphs too, as one that may round its activations to int8, or may not.
void choose_activations(ir::Graph& model, bool int8, Exclusions excluded);
// Clears that mark where the weight turned out to have no integer kernel, and says why. It runs once matmuls
// hold their codes.
void settle_activations(ir::Graph& graph, ir::Remarks& remarks);

}  // namespace tilefuse::passes
