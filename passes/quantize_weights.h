// What the user may ask to have lowered in precision. Nothing here happens unasked.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "ir/remarks.h"
#include "passes/quantizer.h"

namespace tilefuse::passes {

struct QuantizedLayer {
  ir::Origins nodes;
  ir::Extents shape;
  int64_t bytes_before;
  int64_t bytes_after;
  double relative_error;
};

struct Precision {
  std::optional<WeightFormat> weights;
  // If unset, each matmul keeps what the model asks for.
  std::optional<bool> int8_activations;
  // Patterns for the nodes to leave as they are.
  std::vector<std::string> excluded;
  std::function<void(const QuantizedLayer&, double fraction_done)> on_layer;
};

// Throws kInvalidArgument for a pattern that names no node, which is most likely a slip.
void check_exclusions(const ir::Graph& graph, const Precision& precision);

// Puts a Dequantize in the place of each matmul's float weight, and of each embedding table that is the
// transpose of one.
void quantize_weights(ir::Graph& graph, const Precision& precision);

// Lets each matmul round its activations, or forbids it.
void choose_activations(ir::Graph& graph, const Precision& precision);
// Once the weights are fused in, takes that leave back from the matmuls that cannot use it, and says why.
void settle_activations(ir::Graph& graph, ir::Remarks& remarks);

}  // namespace tilefuse::passes
