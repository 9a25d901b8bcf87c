// Lowers the precision of weights and activations, only where the user asks for it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph/graph.h"
#include "ir/graph/remarks.h"
#include "passes/quantization/quantizer.h"

namespace tilefuse::passes {

struct QuantizedLayer {
  ir::Origins nodes;
  ir::Extents shape;
  int64_t bytes_before;
  int64_t bytes_after;
  double relative_error;
};

// A float weight of one or more matmuls.
struct Weight {
  ir::Origins nodes;  // That read it.
  ElementType type;
  ir::Extents shape;
  // Whether it may be stored rotated: all its readers round their activations, and it has no tied embedding.
  bool may_rotate;
};

// How one weight is stored.
struct Treatment {
  WeightFormat format;
  bool rotates = false;  // Only if it may, and for blocks that integer products take.
};

// Decides for each weight. One that it gives nothing for stays as it is.
using Recipe = std::function<std::optional<Treatment>(const Weight&)>;

// The one format for every weight that it makes smaller.
Recipe uniform_recipe(const WeightFormat& format);

struct Precision {
  Recipe recipe;  // Empty to leave all weights.
  // If unset, each matmul keeps what the model asks for.
  std::optional<bool> int8_activations;
  // Patterns for the nodes to leave as they are.
  std::vector<std::string> excluded;
  std::function<void(const QuantizedLayer&, double fraction_done)> on_layer;
};

// Throws kInvalidArgument for a pattern that names no node, which is most likely a slip.
void check_exclusions(const ir::Graph& graph, const Precision& precision);

// Puts a Dequantize in the place of each float weight that the recipe picks, and of each embedding table that
// is the transpose of one.
void quantize_weights(ir::Graph& graph, const Precision& precision);

// Marks each matmul as one that may round its activations to int8, or may not.
void choose_activations(ir::Graph& graph, const Precision& precision);
// Clears that mark where the weight turned out to have no integer kernel, and says why. It runs once matmuls
// hold their codes.
void settle_activations(ir::Graph& graph, ir::Remarks& remarks);

}  // namespace tilefuse::passes
