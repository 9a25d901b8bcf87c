#include "ir/graph/order.h"

#include <algorithm>

#include "ir/ops/collective.h"

namespace tilefuse::ir {

std::vector<Node*> execution_order(const Graph& graph) {
  Values collectives;
  for (const Node* node : graph.sorted_nodes()) {
    if (is_collective(node->op())) collectives.push_back(node->output());
  }
  std::ranges::sort(collectives, {},
                    [](const Value* result) { return sequence_of(result->producer()->op()); });
  return graph.sorted_nodes(collectives);
}

}  // namespace tilefuse::ir
