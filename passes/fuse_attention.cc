#include <cmath>

#include "ir/ops/attention.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace tilefuse::passes {
namespace {

using ir::Value;

bool has_one_reader(const Value& value) { return value.uses().size() == 1 && !value.is_graph_output(); }
bool is_narrow_float(const Value& value) { return ir::is_float32_or_half(value.element()); }

// Queries or keys, with the scale that some exporters put on them instead of on the scores.
struct Scaled {
  Pattern tensor = such_that(any(), [](const Value& value) { return value.rank() >= 2; });
  Pattern factor = any_scalar();
  Pattern divisor = such_that(any_scalar(), [](const Value& value) {
    return std::abs(value.scalar().value_or(0)) >= 1;  // So that its reciprocal cannot overflow.
  });
  Pattern pattern = one_of({such_that(one_of({tensor * factor, tensor / divisor}), has_one_reader), tensor});

  double scale(const Match& m) const {
    return m[factor] ? *m[factor]->scalar() : m[divisor] ? 1 / *m[divisor]->scalar() : 1;
  }
};

Rule attention() {
  const Scaled q;
  const Scaled k;
  const Pattern v = any();
  const Pattern product = op<ir::MatMul>({q.pattern, k.pattern});
  const Pattern logits = one_of({product, any()});
  const Pattern softmax = op<ir::Softmax>({logits});
  // Half-precision models take the softmax in float32, and cast back.
  const Pattern narrowed = one_of({cast(softmax), softmax});
  const Pattern guarded = select(call(ir::Function::kIsNan, {narrowed}), exactly(0), narrowed);
  const auto is_bare = [](const ir::MatMul& op, const ir::Node&) { return op.epilogue.empty(); };

  const auto rewrite = [=](Match& m) {
    if (!m[product])
      return m.decline("the softmax reads more than a matmul and elementwise ops that only it needs");
    if (!is_narrow_float(*m[q.tensor]) || !is_narrow_float(*m[product]) || !is_narrow_float(*m[v])) {
      return m.decline("it is not in float32, float16 or bfloat16");
    }
    const ir::Values& first_inputs = m[product]->producer()->inputs();
    ir::Values inputs{m[q.tensor], m[k.tensor], m[v]};
    inputs.insert(inputs.end(), first_inputs.begin() + ir::MatMul::kOperands, first_inputs.end());
    return m.add(ir::Attention{m[product]->producer_as<ir::MatMul>()->epilogue, q.scale(m), k.scale(m),
                               m[guarded] != nullptr},
                 inputs);
  };
  return {op<ir::MatMul>({one_of({guarded, narrowed}), v}, is_bare), rewrite, "attention"};
}

}  // namespace

bool fuse_attention(ir::Graph& graph, ir::Remarks& remarks) {
  // Whatever scales and masks the scores first becomes their matmul's epilogue.
  bool changed = false;
  for (const ir::Node* node : graph.sorted_nodes()) {
    if (node->op().as<ir::Softmax>()) changed |= fuse_elementwise_ending_in(graph, node->input(0));
  }
  return apply_rules(graph, std::array{attention()}, remarks) || changed;
}

}  // namespace tilefuse::passes
