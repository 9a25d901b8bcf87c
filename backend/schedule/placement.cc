#include "backend/schedule/placement.h"

#include <unordered_set>

#include "backend/schedule/axis_order.h"
#include "ir/graph/order.h"
#include "ir/ops/control.h"
#include "ir/ops/views.h"
#include "runtime/plan.h"

namespace tilefuse::schedule {
namespace {

using ir::Value;

class Placer {
 public:
  explicit Placer(ir::Graph& graph) : graph_(graph) {}

  Placement run() && {
    for (ir::Node* node : graph_.sorted_nodes()) {
      if (ir::is_control(node->op())) last_stage_.clear();
      if (runtime::takes_dense_tensors(node->op())) {
        place_densely(node);
      } else {
        node->op().is_view() ? place_view(node) : place_results(*node);
      }
      last_stage_.insert(node);
    }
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
    for (const Value* result : node.outputs()) own_buffer(result, choose_axis_order(*result, placement_));
  }

  void place_densely(ir::Node* node) {
    for (size_t operand = 0; operand < node->inputs().size(); ++operand) {
      Value* input = node->input(operand);
      const bool may_start_mid_byte = ir::is_sub_byte(input->element()) && place_of(input).layout.offset != 0;
      if (may_start_mid_byte || !place_of(input).layout.is_dense(input->shape()))
        graph_.set_input(node, operand, dense_copy(input));
    }
    for (const Value* result : node->outputs()) own_buffer(result, ir::all_axes(result->rank()));
  }

  Value* dense_copy(Value* value) { return copy_in_order(value, ir::all_axes(value->rank())); }

  Value* copy_in_order(Value* value, const ir::Axes& order) {
    Value* copy = graph_.add(ir::Copy{}, {value});
    own_buffer(copy, order);
    return copy;
  }

  void place_view(ir::Node* node) {
    const Placement::Place& source = place_of(node->input(0));
    if (std::optional<ir::Layout> layout = node->op().view(node->input(0)->type(), source.layout)) {
      placement_.places[node->output()] = {source.owner, std::move(*layout)};
    } else {
      graph_.set_input(node, 0, copy_in_order(node->input(0), choose_order_for_view(*node)));
      place_view(node);
    }
  }

  void place_output(uint32_t position) {
    Value* output = graph_.outputs()[position];
    const auto& [owner, layout] = place_of(output);
    const bool fills_buffer = layout.offset == 0 && layout.is_dense(output->shape()) &&
                              owner->type().count() == output->type().count();
    if (last_stage_.contains(owner->producer()) && fills_buffer &&
        placement_.output_of.emplace(owner, position).second)
      return;
    Value* copy = dense_copy(output);
    graph_.set_output(position, copy);
    placement_.output_of[copy] = position;
  }

  ir::Graph& graph_;
  Placement placement_;
  std::unordered_set<const ir::Node*> last_stage_;  // The nodes that can write to an output.
};

}  // namespace

Placement place_values(ir::Graph& graph) { return Placer(graph).run(); }

}  // namespace tilefuse::schedule
