#include "backend/schedule/scheduler.h"

#include <algorithm>

#include "backend/schedule/offload.h"
#include "backend/schedule/placement.h"
#include "backend/schedule/slots.h"
#include "ir/ops/collective.h"
#include "ir/ops/views.h"
#include "runtime/plan_builder.h"

namespace tilefuse::schedule {
namespace {

using runtime::Buffer;

// A deep product with few columns has too few tiles to share out, unless K is split. The number of
// rows has no say, since it would then decide a row's bits.
int64_t choose_k_splits(const ir::Node& matmul) {
  constexpr int64_t kFewColumns = 64;
  constexpr int64_t kPartDepth = 8192;
  constexpr int64_t kMostSplits = 16;
  const ir::Shape& b = matmul.input(1)->shape();
  if (!ir::always_at_most(b.back(), kFewColumns)) return 1;
  return std::clamp<int64_t>(b[b.size() - 2].constant().value_or(0) / kPartDepth, 1, kMostSplits);
}

runtime::Tuning tuning_of(const ir::Node& node, runtime::Tuning wanted, const runtime::Device& device) {
  if (std::exchange(wanted.uses_winograd, false) &&
      device.suits_winograd({node.op(), ir::types_of(node.inputs())}))
    return {.uses_winograd = true};
  if (node.op().as<ir::MatMul>()) {
    wanted.turns = 0;
  } else if (!node.op().as<ir::MatMulAllReduce>()) {
    return {};
  }
  if (wanted.k_splits == 0) wanted.k_splits = choose_k_splits(node);
  return wanted;
}

// A step does the work of the views that it reads through, and of those between it and an output.
ir::Origins nodes_of(const ir::Node& node, const ir::Graph& graph, const Placement& placement,
                     ir::Remarks& remarks) {
  ir::Origins origins = node.origins;
  const auto add_views_of = [&](const ir::Value* value) {
    for (const ir::Node* view = view_producing(value); view; view = view_producing(view->input(0))) {
      origins.merge(view->origins);
      if (!view->op().as<ir::Transpose>()) continue;
      const bool is_copied = node.op().as<ir::Copy>() != nullptr;
      remarks.record("transpose as strides", view->origins,
                     is_copied ? "a reshape or an output after it needs dense memory" : "");
    }
  };
  for (const ir::Value* input : node.inputs()) add_views_of(input);
  for (const ir::Value* result : node.outputs()) {
    const auto output = placement.output_of.find(result);
    if (output != placement.output_of.end()) add_views_of(graph.outputs()[output->second]);
  }
  return origins;
}

runtime::Plan make_plan(ir::Graph graph, const runtime::Device& device, const runtime::Tuning& tuning,
                        WeightPool& pool, ir::Remarks& remarks) {
  const Offload offload(graph, device);
  const Placement placement = place_values(graph);
  const NodeSet inlinable = choose_inlinable(placement, offload, device);
  const std::unordered_map<const ir::Value*, uint32_t> slots = assign_slots(placement, offload, inlinable);

  runtime::PlanBuilder builder(device, graph.signature());
  const WeightIds weights = pool.add_weights(graph, placement.order, offload, builder);
  std::unordered_map<const ir::Value*, runtime::ValueId> ids;
  for (runtime::ValueId id = 0; id < graph.inputs().size(); ++id) ids[graph.inputs()[id]] = id;

  for (ir::Node* node : placement.order) {
    runtime::Step step{.op = node->op(),
                       .nodes = node->origins,
                       .tuning = tuning_of(*node, tuning, device.executor(offload.runs_on_device(*node))),
                       .is_on_device = offload.runs_on_device(*node)};
    step.tuning.is_inlinable = inlinable.contains(node);
    for (ir::Graph& body : node->bodies)
      step.bodies.push_back(make_plan(std::move(body), device, tuning, pool, remarks));
    for (size_t operand = 0; operand < node->inputs().size(); ++operand) {
      const ir::Value* input = node->input(operand);
      step.inputs.push_back(input->constant() ? weights.at({node, operand}) : ids.at(input));
    }
    if (!node->op().is_view()) {
      step.nodes = nodes_of(*node, graph, placement, remarks);
      for (const ir::Value* result : node->outputs()) {
        const Buffer buffer = slots.contains(result)
                                  ? Buffer{Buffer::Kind::kSlot, slots.at(result)}
                                  : Buffer{Buffer::Kind::kOutput, placement.output_of.at(result)};
        step.destinations.push_back({buffer, placement.axis_orders.at(result)});
      }
    }
    const std::vector<runtime::ValueId> results = builder.add_step(std::move(step));
    for (size_t i = 0; i < results.size(); ++i) ids[node->outputs()[i]] = results[i];
  }

  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    builder.add_output(graph.signature().outputs[i].name, ids.at(graph.outputs()[i]));
  }
  return std::move(builder).finish();
}

}  // namespace

runtime::Shards make_plans(std::vector<ir::Graph> graphs, const runtime::Device& device,
                           const Options& options, ir::Remarks& remarks, std::vector<Entry> entries) {
  int64_t total_bytes = 0;
  for (const ir::Graph& graph : graphs) total_bytes += constant_bytes(graph.sorted_nodes());
  for (Entry& entry : entries) total_bytes += constant_bytes(entry.graph.sorted_nodes());
  WeightPool pool(device, options.progress, total_bytes);
  runtime::Shards shards;
  for (ir::Graph& graph : graphs)
    shards.push_back(make_plan(std::move(graph), device, options.tuning, pool, remarks));
  for (Entry& entry : entries) {
    runtime::Plan plan = make_plan(std::move(entry.graph), device, options.tuning, pool, remarks);
    plan.name = entry.name;
    for (runtime::Plan& shard : shards) shard.entries.push_back(plan);
  }
  runtime::check_shards(shards);
  return shards;
}

}  // namespace tilefuse::schedule
