#include "runtime/plan.h"

#include <algorithm>
#include <set>

#include "ir/ops/control.h"
#include "ir/ops/custom.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/transfer.h"

namespace tilefuse::runtime {

bool Plan::has_foreseeable_outputs() const {
  return stages.size() == 1 || std::ranges::all_of(signature.outputs, [&](const ir::Port& output) {
           return ir::symbol_count(output.type.shape) <= stages.front().symbol_count;
         });
}

const Plan* Plan::entry(std::string_view wanted) const {
  const auto found = std::ranges::find(entries, wanted, &Plan::name);
  return found == entries.end() ? nullptr : &*found;
}

ir::Types Plan::types_of(std::span<const ValueId> ids) const {
  ir::Types types;
  for (const ValueId id : ids) types.push_back(values[id].type);
  return types;
}

std::string_view Plan::layout_of(ValueId id) const {
  const Buffer buffer = values[id].buffer;
  return buffer.kind == Buffer::Kind::kWeight ? weights[buffer.index].layout : kRowMajor;
}

ValueId Plan::before_transfer(ValueId id) const {
  const auto transfer = std::ranges::find_if(
      steps, [&](const Step& step) { return ir::is_transfer(step.op) && step.outputs.front() == id; });
  return transfer == steps.end() ? id : transfer->inputs.front();
}

std::optional<size_t> Plan::input_replaced_by(size_t output) const {
  const ValueId result = before_transfer(outputs[output]);
  const auto advance = std::ranges::find_if(steps, [&](const Step& step) {
    return step.op.as<ir::AdvanceStep>() && std::ranges::contains(step.outputs, result);
  });
  if (advance == steps.end()) return std::nullopt;
  const ValueId operand = advance->inputs[ir::AdvanceStep::kAdvanced.at(
      std::ranges::find(advance->outputs, result) - advance->outputs.begin())];
  const ValueId input = before_transfer(operand);
  int64_t reads = 0;
  for (const Step& step : std::span(advance, steps.end()))
    reads +=
        std::ranges::count(step.inputs, values[input].buffer, [&](ValueId id) { return values[id].buffer; });
  const int64_t own_reads = input == operand ? 1 : 0;
  return input < signature.inputs.size() && reads == own_reads ? std::optional(input) : std::nullopt;
}

std::vector<std::optional<size_t>> Plan::replaced_inputs() const {
  std::vector<std::optional<size_t>> inputs(outputs.size());
  if (std::ranges::none_of(steps, [](const Step& step) { return step.op.as<ir::AdvanceStep>(); }))
    return inputs;
  for (size_t output = 0; output < outputs.size(); ++output) inputs[output] = input_replaced_by(output);
  return inputs;
}

std::vector<size_t> Plan::updated_inputs() const {
  std::vector<size_t> inputs;
  for (const Step& step : steps) {
    for (size_t operand = 0; operand < step.inputs.size(); ++operand) {
      if (step.op.writes_to(operand)) inputs.push_back(values[step.inputs[operand]].buffer.index);
    }
  }
  return inputs;
}

int64_t Plan::slot_bytes(size_t slot, ir::Bindings symbols) const {
  int64_t bytes = 0;
  for (const ir::Size& size : slots[slot].sizes) bytes = std::max(bytes, size.evaluate(symbols));
  return round_up(bytes, slots[slot].is_on_device ? kDeviceAlignment : kAlignment);
}

std::vector<std::span<const std::byte>> distinct_weights(std::span<const Plan> plans) {
  std::vector<std::span<const std::byte>> distinct;
  std::set<std::pair<const std::byte*, size_t>> seen;
  const auto collect = [&](this const auto& self, const Plan& plan) -> void {
    for (const Weight& weight : plan.weights) {
      const std::span<const std::byte> bytes = weight.data.bytes;
      if (seen.emplace(bytes.data(), bytes.size()).second) distinct.push_back(bytes);
    }
    for (const Step& step : plan.steps) {
      for (const Plan& body : step.bodies) self(body);
    }
    for (const Plan& entry : plan.entries) self(entry);
  };
  for (const Plan& plan : plans) collect(plan);
  return distinct;
}

bool takes_dense_tensors(const ir::Op& op) {
  return ir::is_control(op) || op.as<ir::Custom>() || ir::is_transfer(op);
}

}  // namespace tilefuse::runtime
