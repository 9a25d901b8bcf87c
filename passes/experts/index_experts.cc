#include <array>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "ir/ops/views.h"
#include "passes/experts/routing.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Value;

bool is_bare(const ir::MatMul& op, const ir::Node& node) {
  return op.epilogue.empty() && node.inputs().size() == (op.indexed ? 3 : 2);
}

Pattern picked(const Pattern& stack, const Pattern& choices) {
  return op<ir::Gather>({stack, choices}, [](const ir::Gather& op, const ir::Node&) { return op.axis == 0; });
}

Pattern any_stack() {
  return such_that(any(), [](const Value& value) {
    return value.rank() == 3 && ir::is_float32_or_half(value.element()) && is_weight(value);
  });
}

Rule gathered_matrices() {
  const Pattern rows = any();
  const Pattern stack = any_stack();
  const Pattern choices = such_that(any(), [](const Value& value) { return !value.constant(); });
  const auto rewrite = [=](Match& m) {
    ir::MatMul indexed = *m.root()->producer_as<ir::MatMul>();
    if (std::exchange(indexed.indexed, true)) return m.decline("it picks its matrices already");
    return m.add(indexed, {m[rows], m[stack],
                           m.add(ir::Elementwise{ir::Function::kCast, ElementType::kInt64}, {m[choices]})});
  };
  return {op<ir::MatMul>({rows, picked(stack, choices)}, is_bare), rewrite};
}

// Whether all that happens to a value is that its columns are dealt out.
bool is_dealt_out(const Value& value) {
  ir::Size columns = 0;
  for (const ir::Use& use : value.uses()) {
    const auto* slice = use.node->op().as<ir::Slice>();
    if (!slice || slice->axis + 1 != std::ssize(value.shape()) || !slice->count.constant() ||
        !slice->start.constant())
      return false;
    columns = columns + slice->count;
  }
  return !value.is_graph_output() && ir::always_at_most(columns, value.shape().back().constant_term());
}

// One stack often holds both the gate and the up projection. Apart, the two can fuse with the activation, and
// be sharded alike.
Rule joined_projections() {
  const Pattern rows = any();
  const Pattern stack = such_that(any_stack(), [](const Value& value) {
    return value.constant() ||
           (value.producer_as<ir::Dequantize>() && value.producer()->input(0)->constant() &&
            value.producer_as<ir::Dequantize>()->encoding.block.back() <= 1);
  });
  const Pattern choices = any();
  const Pattern product = op<ir::MatMul>({rows, stack, choices}, is_bare);
  const Pattern biases = any_stack();
  const Pattern whole = such_that(one_of({product + picked(biases, choices), product}), is_dealt_out);
  const auto rewrite = [=](Match& m) {
    if (m[biases] && (!m[product]->sole_consumer() || m[biases]->shape()[2] != m[stack]->shape()[2]))
      return m.decline("its product is needed whole");
    ir::Slice columns = *m.root()->producer_as<ir::Slice>();
    columns.axis = 2;
    Value* part = m.add(m[product]->producer()->op(), {m[rows], m.add(columns, {m[stack]}), m[choices]});
    return m[biases] ? m.apply(ir::Function::kAdd,
                               {part, m.add(ir::Gather{0}, {m.add(columns, {m[biases]}), m[choices]})})
                     : part;
  };
  return {op<ir::Slice>({whole}), rewrite};
}

}  // namespace

bool index_experts(PassContext& context) {
  return apply_rules(context, std::array{gathered_matrices(), joined_projections()});
}

}  // namespace tilefuse::passes
