#include <algorithm>

#include "ir/ops/collective.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {

bool hoist_all_reduce(PassContext& context) {
  const auto has_one_reader = [](const ir::Value& value) { return value.sole_consumer() != nullptr; };
  const auto is_bare = [](const ir::AllReduce& op, const ir::Node&) { return op.epilogue.empty(); };
  const auto is_indexed = [](const ir::MatMul& op, const ir::Node&) { return op.indexed; };
  const Pattern product = such_that(op<ir::MatMul>({}, std::not_fn(is_indexed)), has_one_reader);
  const Pattern reshaped = such_that(op<ir::Reshape>({product}), has_one_reader);
  const auto rewrite = [=](Match& m) {
    return m.add(m[reshaped]->producer()->op(), {m.add(m.root()->producer()->op(), {m[product]})});
  };

  // Ranks then exchange a row for each token, and not one for each of its experts.
  const Pattern shares =
      such_that(any(), [](const ir::Value& value) { return value.shape()[value.rank() - 2] == 1; });
  const Pattern terms = op<ir::MatMul>({}, is_indexed);
  const Pattern sums = such_that(op<ir::AllReduce>({terms}, is_bare), has_one_reader);
  const Pattern bias = any();
  const Pattern biased = such_that(one_of({sums + bias, sums}), has_one_reader);
  const Pattern rows = such_that(op<ir::Reshape>({biased}), has_one_reader);
  const auto mix_first = [=](Match& m) {
    if (m.root()->producer()->inputs().size() != 2 || m[biased]->type() != m[sums]->type())
      return m.decline("it does more than mix them");
    const auto mixed = [&](ir::Value* value) {
      return m.add(m.root()->producer()->op(), {m[shares], m.add(m[rows]->producer()->op(), {value})});
    };
    ir::Value* total = m.add(m[sums]->producer()->op(), {mixed(m[terms])});
    return m[bias] ? m.apply(ir::Function::kAdd,
                             {total, mixed(m.add(ir::Broadcast{m[sums]->shape()}, {m[bias]}))})
                   : total;
  };
  return apply_rules(context, std::array{Rule{op<ir::AllReduce>({reshaped}, is_bare), rewrite},
                                         Rule{op<ir::MatMul>({shares, rows}), mix_first}});
}

bool fuse_all_reduce(PassContext& context) {
  const Pattern product =
      op<ir::MatMul>({any(), any()}, [](const ir::MatMul& op, const ir::Node&) { return !op.indexed; });
  const auto rewrite = [=](Match& m) {
    ir::Values inputs = m[product]->producer()->inputs();
    const ir::MatMulAllReduce fused{*m[product]->producer_as<ir::MatMul>(),
                                    *m.root()->producer_as<ir::AllReduce>(), std::ssize(inputs)};
    const std::span sides = std::span(m.root()->producer()->inputs()).subspan(1);
    if (std::ranges::contains(sides, m[product]))
      return m.decline("the epilogue reads the partial product too");
    inputs.insert(inputs.end(), sides.begin(), sides.end());
    return m.add(fused, inputs);
  };
  return apply_rules(context, std::array{Rule{op<ir::AllReduce>({product}), rewrite, "matmul + all-reduce"}});
}

}  // namespace tilefuse::passes
