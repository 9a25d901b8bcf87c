#include "backend/schedule/offload.h"

#include <algorithm>

#include "backend/schedule/placement.h"
#include "ir/ops/transfer.h"
#include "runtime/accelerator.h"

namespace tilefuse::schedule {
namespace {

using runtime::Affinity;

const ir::Value* viewed_by(const ir::Value* value) {
  while (const ir::Node* view = view_producing(value)) value = view->input(0);
  return value;
}

}  // namespace

Offload::Offload(ir::Graph& graph, const runtime::Device& device) {
  const runtime::DiscreteDevice* discrete = runtime::as_discrete(device);
  if (!discrete) return;
  place_values(graph);  // For its copies, which need a side too.
  for (ir::Node* node : graph.sorted_nodes()) {
    if (node->op().is_view()) continue;
    const bool on_device =
        !discrete->declines(node->op()) &&
        is_worth_offloading(
            *node, device.affinity(node->op(), ir::types_of(node->inputs()), ir::types_of(node->outputs())));
    if (on_device) offloaded_.insert(node);
    for (size_t operand = 0; operand < node->inputs().size(); ++operand) {
      ir::Value* input = node->input(operand);
      const bool stays = viewed_by(input)->constant() || node->op().writes_to(operand);
      if (!stays && lies_on_device(input) != on_device)
        graph.set_input(node, operand, transferred(graph, input));
    }
  }
  for (size_t position = 0; position < graph.outputs().size(); ++position) {
    ir::Value* output = graph.outputs()[position];
    if (!lies_on_device(output)) continue;
    // An output fills its buffer. Its views stay on the device, where the buffer's order of axes suits them.
    const bool has_crossed = on_other_side_.contains(viewed_by(output));
    graph.set_output(position,
                     has_crossed ? transferred(graph, output) : graph.add(ir::Download{}, {output}));
  }
}

// A light step costs less than a transfer, so it stays with what the host has just computed.
bool Offload::is_worth_offloading(const ir::Node& node, Affinity affinity) const {
  if (affinity != Affinity::kLight) return affinity == Affinity::kHeavy;
  return std::ranges::any_of(node.inputs(), [&](const ir::Value* input) { return lies_on_device(input); }) ||
         std::ranges::none_of(node.inputs(),
                              [](const ir::Value* input) { return viewed_by(input)->producer(); });
}

// A buffer crosses once, however it is viewed, and the views are made again where it arrives.
ir::Value* Offload::transferred(ir::Graph& graph, ir::Value* value) {
  if (const auto known = on_other_side_.find(value); known != on_other_side_.end()) return known->second;
  const ir::Node* view = view_producing(value);
  ir::Value* result = view ? graph.add(view->op(), {transferred(graph, view->input(0))}, view->origins)
                      : lies_on_device(value) ? graph.add(ir::Download{}, {value})
                                              : graph.add(ir::Upload{}, {value});
  return on_other_side_[value] = result;
}

bool Offload::runs_on_device(const ir::Node& node) const {
  if (offloaded_.contains(&node) || ir::is_transfer(node.op())) return true;
  // The copies that the transfers make necessary are added later.
  return node.op().as<ir::Copy>() && lies_on_device(node.input(0));
}

bool Offload::lies_on_device(const ir::Value* value) const {
  const ir::Node* producer = viewed_by(value)->producer();
  return producer && runs_on_device(*producer) && !producer->op().as<ir::Download>();
}

}  // namespace tilefuse::schedule
