#include <algorithm>

#include "ir/ops/collective.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {

bool hoist_all_reduce(PassContext& context) {
  const auto has_one_reader = [](const ir::Value& value) { return value.sole_consumer() != nullptr; };
  const auto is_bare = [](const ir::AllReduce& op, const ir::Node&) { return op.epilogue.empty(); };
  const Pattern product = such_that(op<ir::MatMul>({}), has_one_reader);
  const Pattern reshaped = such_that(op<ir::Reshape>({product}), has_one_reader);
  const auto rewrite = [=](Match& m) {
    return m.add(m[reshaped]->producer()->op(), {m.add(m.root()->producer()->op(), {m[product]})});
  };
  return apply_rules(context, std::array{Rule{op<ir::AllReduce>({reshaped}, is_bare), rewrite}});
}

bool fuse_all_reduce(PassContext& context) {
  const Pattern product = op<ir::MatMul>({any(), any()});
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
