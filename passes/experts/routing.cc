#include "passes/experts/routing.h"

#include <algorithm>
#include <ranges>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/views.h"

namespace tilefuse::passes {
namespace {

using ir::Value;
using ir::Values;

bool is_weight(const Value& value, int reach) {
  const ir::Node* node = value.producer();
  return value.constant() || (reach > 0 && node && ir::fixed(value.shape()) && !node->inputs().empty() &&
                              std::ranges::all_of(node->inputs(), [&](const Value* input) {
                                return is_weight(*input, reach - 1);
                              }));
}

Values operands_of(const Values& values, size_t operand) {
  return std::ranges::to<Values>(
      values | std::views::transform([&](const Value* value) { return value->producer()->input(operand); }));
}

}  // namespace

bool is_weight(const Value& value) {
  constexpr int kReach = 12;
  return is_weight(value, kReach);
}

void Router::start_from(const Values& rows, Value* tokens) {
  routed_[rows] = match_.add(ir::Reshape{{choices_->shape()[0], 1, 1, tokens->shape().back()}}, {tokens});
}

Value* Router::mix(const Values& results, Value* shares) {
  const ir::Size& tokens = choices_->shape()[0];
  const ir::Size& routes = choices_->shape()[1];
  Value* rows = routed(results);
  if (!rows || rows->rank() != 4 || rows->shape()[1] != routes)
    return match_.decline("its experts differ, or do more than products and elementwise ops");
  Value* sums =
      match_.add(ir::MatMul{}, {match_.add(ir::Reshape{{tokens, 1, routes}}, {shares}),
                                match_.add(ir::Reshape{{tokens, routes, rows->shape().back()}}, {rows})});
  return match_.add(ir::Reshape{match_.root()->shape()}, {sums});
}

// Null if it cannot be.
Value* Router::routed(const Values& values) {
  constexpr size_t kMostValues = 256;
  const auto [entry, is_new] = routed_.try_emplace(values);
  if (!is_new || routed_.size() > kMostValues) return entry->second;
  const bool are_weights = std::ranges::all_of(values, [](const Value* value) { return is_weight(*value); });
  return entry->second = are_weights ? routed_parameter(values) : routed_node(values);
}

Value* Router::stacked(const Values& values, const ir::Shape& each) {
  if (values.size() == 1)
    return values[0]->rank() == 3 && values[0]->shape()[0] != 1 &&
                   std::ranges::equal(std::span(values[0]->shape()).last(2), each)
               ? values[0]
               : nullptr;
  Values parts;
  for (Value* value : values) {
    if (value->type() != values[0]->type() || value->rank() > 2 || value->type().count() != ir::product(each))
      return nullptr;
    parts.push_back(match_.add(ir::Reshape{{1, each[0], each[1]}}, {value}));
  }
  return match_.add(ir::Concat{0}, parts);
}

Value* Router::routed_parameter(const Values& values) {
  Value* first = values[0];
  const ir::Size width = first->rank() == 0 ? 1 : first->shape().back();
  if (std::ranges::count(values, first) == std::ssize(values) && first->type().count() == width) return first;
  Value* stack = stacked(values, {1, width});
  return stack ? match_.add(ir::Gather{0}, {stack, choices_}) : nullptr;
}

Value* Router::routed_node(const Values& values) {
  const ir::Node* node = values[0]->producer();
  const auto is_alike = [&](const Value* value) {
    return value->producer() && value->producer()->op() == node->op();
  };
  if (!node || !std::ranges::all_of(values, is_alike)) return nullptr;
  const ir::Op& op = node->op();

  if (const auto* matmul = op.as<ir::MatMul>()) {
    const Values weights = operands_of(values, 1);
    if (node->inputs().size() != 2 ||
        !std::ranges::all_of(weights, [](const Value* weight) { return is_weight(*weight); }))
      return nullptr;
    Value* rows = routed(operands_of(values, 0));
    Value* stack = stacked(weights, {weights[0]->shape().end() - 2, weights[0]->shape().end()});
    ir::MatMul indexed = *matmul;
    indexed.indexed = true;
    return rows && rows->rank() == 4 && stack ? match_.add(indexed, {rows, stack, choices_}) : nullptr;
  }
  const auto* slice = op.as<ir::Slice>();
  if (slice ? slice->axis + 1 != std::ssize(values[0]->shape()) : !op.as<ir::Elementwise>()) return nullptr;
  Values inputs;
  for (size_t operand = 0; operand < node->inputs().size(); ++operand)
    inputs.push_back(routed(operands_of(values, operand)));
  if (std::ranges::contains(inputs, nullptr)) return nullptr;
  return match_.add(slice ? ir::Op(ir::Slice{3, slice->start, slice->count, slice->step}) : op, inputs);
}

}  // namespace tilefuse::passes
