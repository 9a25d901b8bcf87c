// Which matmuls round their activations, and to what.
#pragma once

#include "ir/graph/remarks.h"
#include "passes/quantization/layers.h"

namespace tilefuse::passes {

// Marks each matmul, in nested graphs too, as one that may round its activations to this type. With
// float32, it may not.
void choose_activations(ir::Graph& model, ElementType type, Exclusions excluded);
// Clears that mark where the weight turned out to have no product with that type, and says why. It runs once
// matmuls hold their codes.
void settle_activations(ir::Graph& graph, ir::Remarks& remarks);

}  // namespace tilefuse::passes
