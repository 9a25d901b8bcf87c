#include <array>

#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

bool is_float_matrix(const ir::Value& value) {
  return value.constant() && value.rank() == 2 && ir::is_float32_or_half(value.element());
}

}  // namespace

bool tie_embeddings(PassContext& context) {
  ir::Values weights;
  for (const ir::Node* node : context.graph.sorted_nodes()) {
    if (node->op().as<ir::MatMul>() && is_float_matrix(*node->input(1))) weights.push_back(node->input(1));
  }
  const auto twin_of = [&](const ir::Value& table) {
    return std::ranges::find_if(weights, [&](const ir::Value* weight) {
      return ir::are_same_matrix(table.constant()->transposed(ir::Axes{1, 0}), *weight->constant());
    });
  };

  const Pattern table = such_that(any(), [&](const ir::Value& value) {
    return is_float_matrix(value) && twin_of(value) != weights.end();
  });
  const Pattern indices = any();
  const Pattern embedding =
      op<ir::Gather>({table, indices}, [](const ir::Gather& op, const ir::Node&) { return op.axis == 0; });
  const auto rewrite = [&](Match& m) { return m.add(ir::Lookup{}, {*twin_of(*m[table]), m[indices]}); };
  return apply_rules(context, std::array{Rule{embedding, rewrite, "tied embedding"}});
}

}  // namespace tilefuse::passes
