#pragma once

#include <unordered_map>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::schedule {

// Null unless the value is a view.
inline const ir::Node* view_producing(const ir::Value* value) {
  return value->producer() && value->producer()->op().is_view() ? value->producer() : nullptr;
}

// Which values have a buffer of their own, and how the rest lie in those buffers.
struct Placement {
  struct Place {
    const ir::Value* owner;  // An input, a constant, or the result of a node that runs.
    ir::Layout layout;
  };

  std::vector<ir::Node*> order;
  std::unordered_map<const ir::Value*, Place> places;
  std::unordered_map<const ir::Value*, ir::Axes> axis_orders;  // For each result that owns a buffer.
  std::unordered_map<const ir::Value*, uint32_t> output_of;    // For owners whose buffer is an output's.

  const ir::Value* owner(const ir::Value* value) const { return places.at(value).owner; }
};

// Makes every reshape, transpose, slice and broadcast a view, and has results written straight into
// the outputs. Where neither is possible, it adds a Copy to the graph.
Placement place_values(ir::Graph& graph);

}  // namespace tilefuse::schedule
