#include "ir/ops/attention.h"
#include "ir/ops/elementwise.h"
#include "passes/paging/paging.h"

namespace tilefuse::passes {
namespace {

bool hides_later_keys(const ir::Node& node, int64_t length) {
  constexpr double kLeastMask = 9000;
  const ir::Attention& op = *node.op().as<ir::Attention>();
  std::vector<ir::TensorView> sides;
  for (const ir::Value* side : op.sides<ir::Value*>(node.inputs())) {
    if (!side->constant()) return false;
    sides.push_back(*side->constant());
  }
  std::optional<ir::Extents> shape = ir::fixed(node.output()->shape());
  if (!shape) return false;
  shape->back() = length;
  const ir::Tensor zero = ir::Tensor::scalar(node.input(0)->element(), ir::Scalar::real(0));
  const ir::Tensor scores =
      ir::Tensor::allocate(op.scores.empty() ? zero.type : op.scores.instructions().back().type, *shape);
  ir::evaluate_epilogue(op.scores, zero.broadcast_to(*shape), sides, scores);

  bool hides = true;
  ir::for_each_index(*shape, [&](const ir::Extents& index) {
    ir::Extents own = index;
    own.back() = index[index.size() - 2];
    hides &=
        index.back() <= own.back() || scores.get(index).as_real() + kLeastMask < scores.get(own).as_real();
  });
  return hides;
}

}  // namespace

void require_causal_start(const ir::Graph& first_branch, int64_t length) {
  bool has_any = false;
  for (const ir::Node* node : first_branch.sorted_nodes({})) {
    if (!node->op().as<ir::Attention>() || node->input(1)->shape().back() != length) continue;
    has_any = true;
    if (!hides_later_keys(*node, length))
      refuse_paging("in its first step, {} may see later tokens", ir::describe(node->origins));
  }
  if (!has_any) refuse_paging("no attention was found in its first step; --explain may say why");
}

}  // namespace tilefuse::passes
