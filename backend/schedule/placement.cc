#include "backend/schedule/placement.h"

#include "ir/ops/views.h"
#include "ir/order.h"

namespace tilefuse::schedule {
namespace {

using ir::Value;

// A result that is only transposed is written in its transposed order, so that what follows finds it
// dense. The last axis has to stay, since kernels store whole vectors along it.
ir::Axes best_axis_order(const Value& result) {
  const ir::Node* reader = result.sole_consumer();
  const auto* transpose = reader ? reader->op().as<ir::Transpose>() : nullptr;
  const ir::Axes row_major = ir::all_axes(result.rank());
  return transpose && !row_major.empty() && transpose->permutation.back() == row_major.back()
             ? transpose->permutation
             : row_major;
}

class Placer {
 public:
  explicit Placer(ir::Graph& graph) : graph_(graph) {}

  Placement run() && {
    for (ir::Node* node : graph_.sorted_nodes())
      node->op().is_view() ? place_view(node) : place_results(*node);
    for (uint32_t position = 0; position < graph_.outputs().size(); ++position) place_output(position);
    placement_.order = ir::execution_order(graph_);
    return std::move(placement_);
  }

 private:
  // Inputs and constants get their place when they are first read.
  const Placement::Place& place_of(const Value* value) {
    const auto [entry, is_new] = placement_.places.try_emplace(value);
    if (is_new) entry->second = {value, ir::Layout::row_major(value->shape())};
    return entry->second;
  }

  void own_buffer(const Value* result, const ir::Axes& order) {
    placement_.places[result] = {result, ir::Layout::in_order(result->shape(), order)};
    placement_.axis_orders[result] = order;
  }

  void place_results(const ir::Node& node) {
    for (const Value* input : node.inputs()) place_of(input);
    for (const Value* result : node.outputs()) own_buffer(result, best_axis_order(*result));
  }

  Value* dense_copy(Value* value) {
    Value* copy = graph_.add(ir::Copy{}, {value});
    own_buffer(copy, ir::all_axes(copy->rank()));
    return copy;
  }

  void place_view(ir::Node* node) {
    const Placement::Place& source = place_of(node->input(0));
    if (std::optional<ir::Layout> layout = node->op().view(node->input(0)->type(), source.layout)) {
      placement_.places[node->output()] = {source.owner, std::move(*layout)};
    } else {
      graph_.set_input(node, 0, dense_copy(node->input(0)));
      place_view(node);
    }
  }

  void place_output(uint32_t position) {
    Value* output = graph_.outputs()[position];
    const auto& [owner, layout] = place_of(output);
    const bool fills_buffer = layout.offset == 0 && layout.is_dense(output->shape()) &&
                              owner->type().count() == output->type().count();
    if (owner->producer() && fills_buffer && placement_.output_of.emplace(owner, position).second) return;
    Value* copy = dense_copy(output);
    graph_.set_output(position, copy);
    placement_.output_of[copy] = position;
  }

  ir::Graph& graph_;
  Placement placement_;
};

}  // namespace

Placement place_values(ir::Graph& graph) { return Placer(graph).run(); }

}  // namespace tilefuse::schedule
