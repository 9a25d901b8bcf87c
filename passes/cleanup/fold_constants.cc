#include <algorithm>
#include <set>

#include "ir/graph/folding.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "passes/passes.h"
#include "support/error.h"
#include "support/mapped_files.h"

namespace tilefuse::passes {
namespace {

// Folding may rework a weight, but not make a large one out of little: a mask or a table of zeros is
// cheaper to compute in each run than to store.
int64_t byte_limit(const ir::Node& node) {
  const auto* elementwise = node.op().as<ir::Elementwise>();
  if (elementwise && elementwise->function == ir::Function::kCast) return ir::kMaxTensorBytes;
  int64_t input_bytes = 0;
  for (const ir::Value* input : std::set(node.inputs().begin(), node.inputs().end())) {
    if (input->constant()) input_bytes += input->type().bytes().constant_term();
  }
  return std::max(input_bytes, kAlwaysFoldedBytes);
}

bool fold(PassContext& context, bool leaves_stacks) {
  bool changed = false;
  for (const ir::Node* node : context.worklist) {
    if (node->is_erased() || (leaves_stacks && is_large_stack(*node))) continue;
    ir::Value* folded = with_context([&] { return ir::describe(node->origins); },
                                     [&] { return ir::fold(context.graph, *node, byte_limit(*node)); });
    if (!folded) continue;
    if (!node->op().is_view()) note_copied_weight(folded->type().bytes().constant_term());
    context.graph.replace(node->output(), folded);
    changed = true;
  }
  return changed;
}

}  // namespace

bool is_large_stack(const ir::Node& node) {
  constexpr int64_t kLeastBytes = 1 << 20;
  const auto* concat = node.op().as<ir::Concat>();
  const ir::Type& type = node.output()->type();
  return concat && concat->axis == 0 && type.rank() == 3 && ir::is_float32_or_half(type.element) &&
         std::ranges::all_of(node.inputs(), &ir::Value::constant) &&
         type.bytes().constant_term() > kLeastBytes;
}

bool fold_constants(PassContext& context) { return fold(context, false); }
bool fold_all_but_stacks(PassContext& context) { return fold(context, true); }

}  // namespace tilefuse::passes
