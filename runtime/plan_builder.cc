#include "runtime/plan_builder.h"

#include <algorithm>

#include "ir/ops/collective.h"
#include "ir/ops/control.h"
#include "ir/ops/transfer.h"
#include "support/error.h"

namespace tilefuse::runtime {
namespace {

void expect(bool condition, std::string_view fault) {
  if (!condition) fail(ErrorKind::kInvalidPlan, "{}", fault);
}

std::vector<int64_t> collectives_of(const Plan& plan) {
  std::vector<int64_t> sequence;
  for (const Step& step : plan.steps) {
    if (const std::optional<int64_t> number = ir::sequence_of(step.op)) sequence.push_back(*number);
  }
  return sequence;
}

}  // namespace

PlanBuilder::PlanBuilder(const Device& device, ir::Signature signature)
    : device_(device), plan_{.target = std::string(device.name()), .signature = std::move(signature)} {
  plan_.signature.outputs.clear();
  std::vector<bool> is_bound(plan_.signature.input_symbol_count());
  for (const ir::Port& input : plan_.signature.inputs) {
    ir::check_rank(input.type.rank());
    for (const ir::Size& size : input.type.shape) {
      const std::optional<int> symbol = size.as_symbol();
      expect(symbol || size.constant() >= 0, "an input's size is neither a number nor a symbol");
      if (symbol) is_bound[*symbol] = true;
    }
    add_value(input.type, {Buffer::Kind::kInput, static_cast<uint32_t>(plan_.values.size())},
              ir::Layout::row_major(input.type.shape));
  }
  expect(!std::ranges::contains(is_bound, false), "a symbol occurs in no input");
  plan_.stages.push_back({.symbol_count = is_bound.size()});
}

ValueId PlanBuilder::add_value(ir::Type type, Buffer buffer, ir::Layout layout, bool is_on_device) {
  plan_.values.push_back({std::move(type), buffer, std::move(layout), is_on_device});
  return static_cast<ValueId>(plan_.values.size() - 1);
}

const Value& PlanBuilder::value(ValueId id) const {
  expect(id < plan_.values.size(), "a value is read before it is defined");
  return plan_.values[id];
}

// Values are numbered in order, so those before a buffer's latest result are lost, and those after it are its
// views.
void PlanBuilder::check_intact(ValueId id) const {
  const auto latest = last_written_.find(value(id).buffer);
  expect(latest == last_written_.end() || latest->second <= id, "a value is overwritten while it is in use");
}

ValueId PlanBuilder::add_weight(Weight weight) {
  const int64_t dense_bytes = ir::byte_count(weight.type, weight.shape);
  const int64_t bytes = weight.layout == kRowMajor
                            ? dense_bytes
                            : device_.packed_bytes(weight.layout, weight.type, weight.shape);
  expect(std::ssize(weight.data.bytes) == bytes, "a weight's length does not suit its shape");
  const ir::Type type{weight.type, ir::shape_of(weight.shape)};
  plan_.weights.push_back(std::move(weight));
  return add_value(type, {Buffer::Kind::kWeight, static_cast<uint32_t>(plan_.weights.size() - 1)},
                   ir::Layout::row_major(type.shape));
}

void PlanBuilder::check_operands(const Step& step) const {
  const ir::Types types = plan_.types_of(step.inputs);
  for (size_t operand = 0; operand < step.inputs.size(); ++operand) {
    const std::string_view layout = plan_.layout_of(step.inputs[operand]);
    expect(layout == kRowMajor ||
               device_.executor(step.is_on_device).accepts_layout(step.op, types, operand, layout),
           "a weight is packed in a layout that its reader does not take");
    expect(!step.op.writes_to(operand) || value(step.inputs[operand]).buffer.kind == Buffer::Kind::kInput,
           "a cache does not lie in an input");
  }
  if (takes_dense_tensors(step.op)) {
    for (const ValueId id : step.inputs)
      expect(value(id).layout.is_dense(value(id).type.shape), "a step needs a dense input");
    for (const Destination& destination : step.destinations)
      expect(std::ranges::is_sorted(destination.axis_order), "a step needs a dense result");
  }
  const Tuning& tuning = step.tuning;
  const auto [smallest, largest] = std::minmax({tuning.tile_rows, tuning.tile_columns, tuning.tile_depth});
  expect(tuning.k_splits >= 1 && tuning.k_splits <= Tuning::kMaxSplits && smallest >= 0 &&
             largest <= Tuning::kMaxTileSize && tuning.turns >= 0 && tuning.turns <= Tuning::kMaxTurns,
         "a tile size, or a number of splits or turns, is out of range");
}

void PlanBuilder::check_placement(const Step& step, const ir::Types& results) {
  const Affinity affinity = device_.affinity(step.op, plan_.types_of(step.inputs), results);
  // Only the device can reach its other ranks.
  const bool is_bound_to_device =
      ir::is_transfer(step.op) || (affinity != Affinity::kNone && ir::is_collective(step.op));
  expect(step.is_on_device ? affinity != Affinity::kNone : !is_bound_to_device,
         "a step is placed on a device that cannot run it");
  const bool reads_device = step.is_on_device && !step.op.as<ir::Upload>();
  for (size_t operand = 0; operand < step.inputs.size(); ++operand) {
    const Value& input = value(step.inputs[operand]);
    const bool is_everywhere = input.buffer.kind == Buffer::Kind::kWeight && !ir::is_transfer(step.op);
    expect(input.is_on_device == reads_device || is_everywhere || step.op.writes_to(operand),
           "a step reads memory that it cannot reach");
    if (!step.op.writes_to(operand)) continue;
    expect(
        is_cache_on_device_.try_emplace(input.buffer, step.is_on_device).first->second == step.is_on_device,
        "a cache is both the host's and the device's");
  }
}

// The steps that this one may compute need their inputs still, and may leave their results unwritten.
void PlanBuilder::check_inlining(const Step& step) {
  for (const size_t earlier : inlinable_) {
    for (const ValueId id : plan_.steps[earlier].inputs) check_intact(id);
  }
  if (step.tuning.is_inlinable) {
    expect(step.destinations.size() == 1 && step.destinations[0].buffer.kind == Buffer::Kind::kSlot &&
               inlinable_.size() < Tuning::kMaxInlined,
           "a step cannot be inlined");
    return inlinable_.push_back(plan_.steps.size());
  }
  for (const size_t earlier : std::exchange(inlinable_, {}))
    last_written_[plan_.steps[earlier].destinations[0].buffer] = static_cast<ValueId>(plan_.values.size());
}

void PlanBuilder::open_stage(const Step& step, const ir::Types& results) {
  for (const Plan& body : step.bodies) {
    expect(collectives_of(body).empty() && body.updated_inputs().empty(),
           "a nested plan has a collective or a paged cache");
  }
  size_t bound = plan_.stages.back().symbol_count;
  for (const ir::Type& result : results) {
    for (const ir::Size& size : result.shape) {
      if (size.as_symbol() == static_cast<int>(bound)) ++bound;
      expect(size.symbol_count() <= bound, "a symbol is used before it is bound");
    }
  }
  plan_.stages.push_back({plan_.steps.size(), plan_.slots.size(), bound});
}

ValueId PlanBuilder::add_view(const Step& step, ir::Type type) {
  const Value& source = value(step.inputs.front());
  std::optional<ir::Layout> layout = step.op.view(source.type, source.layout);
  if (!layout) fail(ErrorKind::kInvalidPlan, "{} cannot be a view here", step.op);
  return add_value(std::move(type), source.buffer, std::move(*layout), source.is_on_device);
}

ValueId PlanBuilder::add_result(const Destination& destination, ir::Type type, bool is_on_device) {
  expect(ir::is_permutation(destination.axis_order, type.rank()), "a result's axis order is no permutation");
  if (destination.buffer.kind == Buffer::Kind::kSlot) {
    const size_t slot = destination.buffer.index;
    expect(slot <= plan_.slots.size(), "slots are not numbered in order");
    expect(slot >= plan_.stages.back().first_slot, "a slot is written in two stages");
    if (slot == plan_.slots.size()) plan_.slots.push_back({is_on_device});
    expect(plan_.slots[slot].is_on_device == is_on_device, "a slot is both the host's and the device's");
    std::vector<ir::Size>& sizes = plan_.slots[slot].sizes;
    if (!std::ranges::contains(sizes, type.bytes())) sizes.push_back(type.bytes());
  } else {
    expect(!is_on_device, "a device writes to an output");
  }
  ir::Layout layout = ir::Layout::in_order(type.shape, destination.axis_order);
  const ValueId id = add_value(std::move(type), destination.buffer, std::move(layout), is_on_device);
  last_written_[destination.buffer] = id;
  return id;
}

std::vector<ValueId> PlanBuilder::add_step(Step step) {
  for (const ValueId id : step.inputs) value(id);
  const ir::Types types = step.op.infer(plan_.types_of(step.inputs), step.nodes, plan_.signature.checks);
  check_operands(step);
  expect(step.bodies.size() == ir::body_count(step.op).value_or(0),
         "a step has more or fewer bodies than its op");
  if (ir::is_control(step.op)) open_stage(step, types);
  expect(ir::symbol_count(step.op.attributes()) <= plan_.stages.back().symbol_count,
         "a symbol is used before it is bound");
  if (step.is_view()) {
    expect(step.op.is_view(), "a step has no destination");
    step.outputs = {add_view(step, types.front())};
  } else {
    expect(step.destinations.size() == types.size(), "a step has more or fewer destinations than results");
    check_placement(step, types);
    const bool writes_device = step.is_on_device && !step.op.as<ir::Download>();
    for (size_t i = 0; i < types.size(); ++i)
      step.outputs.push_back(add_result(step.destinations[i], types[i], writes_device));
  }
  // After the results are placed, since no kernel works in place.
  for (const ValueId id : step.inputs) check_intact(id);
  for (const ValueId id : step.outputs) check_intact(id);
  if (!step.is_view()) check_inlining(step);
  return plan_.steps.emplace_back(std::move(step)).outputs;
}

void PlanBuilder::add_output(std::string name, ValueId id) {
  check_intact(id);
  const Value& output = value(id);
  const Buffer own{Buffer::Kind::kOutput, static_cast<uint32_t>(plan_.outputs.size())};
  expect(output.buffer == own && output.layout.offset == 0 && output.layout.is_dense(output.type.shape),
         "an output does not fill its own buffer");
  plan_.signature.outputs.push_back({std::move(name), output.type});
  plan_.outputs.push_back(id);
}

Plan PlanBuilder::finish() && {
  expect(plan_.stages.back().symbol_count == plan_.signature.symbols.size(), "a symbol is never bound");
  expect(plan_.stages.size() == 1 || (collectives_of(plan_).empty() && plan_.updated_inputs().empty()),
         "a plan of several stages has a collective or a paged cache");
  const Step* last_stage = plan_.steps.data() + plan_.stages.back().first_step;
  for (const Step& step : plan_.steps) {
    for (const ValueId id : step.outputs) {
      const Value& result = plan_.values[id];
      if (step.is_view() || result.buffer.kind != Buffer::Kind::kOutput) continue;
      expect(&step >= last_stage, "an output is written before the last stage");
      const std::vector<ir::Port>& outputs = plan_.signature.outputs;
      const size_t index = result.buffer.index;
      expect(index < outputs.size() && result.type.element == outputs[index].type.element &&
                 result.type.count() == outputs[index].type.count(),
             "a result does not fit the output that it is written to");
    }
  }
  return std::move(plan_);
}

void check_shards(const Shards& shards) {
  const auto same_types = [](std::span<const ir::Port> these, std::span<const ir::Port> those) {
    return std::ranges::equal(these, those, {}, &ir::Port::type, &ir::Port::type);
  };
  const Plan& first = shards.front();
  for (const Plan& other : std::span(shards).subspan(1)) {
    expect(same_types(first.signature.inputs, other.signature.inputs) &&
               same_types(first.signature.outputs, other.signature.outputs),
           "its ranks differ in their inputs or outputs");
    expect(first.stages.size() == 1 && other.stages.size() == 1, "its ranks have several stages");
    expect(collectives_of(first) == collectives_of(other), "its ranks differ in their collectives");
  }
}

}  // namespace tilefuse::runtime
