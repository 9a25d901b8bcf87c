// The float weights of a model that can be quantized.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::passes {

// Patterns for the nodes to leave as they are.
using Exclusions = std::span<const std::string>;

bool is_excluded(const ir::Node& node, Exclusions excluded);
// Throws kInvalidArgument for a pattern that names no node, which is most likely a slip.
void check_exclusions(std::span<ir::Graph* const> models, Exclusions excluded);

// The graph, and all that are nested in it.
std::vector<ir::Graph*> graphs_in(ir::Graph& model);

struct Weight {
  ir::Tensor stored;
  // Whether it is stored as [N, K]: a left operand, or a table that no matmul reads.
  bool is_transposed = false;
  // Matmuls, and gathers from a table of embeddings that is its transpose.
  std::vector<ir::Node*> readers;
  // Of a stack that has been left unjoined, so as not to copy it: the parts that follow `stored`.
  std::vector<ir::Tensor> further = {};

  // Of all the parts, as [..., K, N].
  ir::Extents shape() const;
  std::vector<ir::TensorView> matrices() const;
  // Of `stored` alone.
  ir::TensorView values() const {
    return is_transposed ? stored.transposed(ir::Axes{1, 0}) : ir::TensorView(stored);
  }
  ir::Origins nodes() const;
};

// Weights that are multiplied by the same value, as those of Q, K and V are. They get one format and one
// basis, so that their products can merge.
struct Layer {
  ir::Graph* graph;
  const ir::Value* input;  // Null for a table, and unless all readers multiply one value from the right.
  std::vector<Weight> weights;
  bool can_change_basis;  // Whether its readers can undo a rotation and a scale for each k.

  int64_t depth() const;
  int64_t columns() const;
};

// Those with weights of more than `bits` bits.
std::vector<Layer> find_layers(ir::Graph& model, Exclusions excluded, int bits);

}  // namespace tilefuse::passes
