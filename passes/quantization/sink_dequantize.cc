// Moves each dequantization down to the matmul, convolution or gather that needs it, so that whatever lay
// between rearranges the codes instead of their values. It also recognises one that is spelled out as a cast
// and arithmetic, which folding would turn into a weight at full precision.
#include <algorithm>

#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "passes/passes.h"
#include "passes/quantization/move_past.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using enum ElementType;

const Value* viewed_by(const Value* value) {
  while (value->producer() && value->producer()->op().is_view()) value = value->producer()->input(0);
  return value;
}

bool is_stored(const Value* value) {
  value = viewed_by(value);
  return value->constant() || (value->producer_as<ir::Concat>() && value->rank() == 3 &&
                               std::ranges::all_of(value->producer()->inputs(), is_stored));
}

// The operand of a cast that only widens codes, or half-precision weights; otherwise null.
Value* widened_by(const Value& value) {
  const auto* op = value.producer_as<ir::Elementwise>();
  if (!op || op->function != ir::Function::kCast || !ir::is_kept_as_codes(value.type())) return nullptr;
  Value* codes = value.producer()->input(0);
  const ElementType from = codes->element();
  const ElementType to = value.element();
  const bool is_half_weight = is_float(from) && bits_of(from) == 16 && is_stored(codes);
  if (is_half_weight || from == kFloat8E8m0) return to == kFloat32 ? codes : nullptr;
  const bool is_exact = ir::is_float32_or_half(to) || (to == kInt32 && is_integer(from));
  return bits_of(from) <= 8 && from != kBool && is_exact ? codes : nullptr;
}

class Sinker {
 public:
  Sinker(PassContext& context, std::string_view fusion)
      : graph_(context.graph), remarks_(context.remarks), fusion_(fusion) {}

  // Makes `value` the result of a single Dequantize if it can be, by rewriting the nodes that lead to it.
  // The search is bounded, since most operands never were codes.
  void sink_into(Value* value, size_t reach = 8) {
    std::vector<const Node*> chain;
    while (!value->producer_as<ir::Dequantize>() && !widened_by(*value)) {
      chain.push_back(value->producer());
      value = source_of(*value);
      if (!value || chain.size() > reach) return;
    }
    if (Value* codes = widened_by(*value)) {
      // Arithmetic on float weights is best done once, by folding.
      const auto is_view = [](const Node* node) { return node->op().is_view(); };
      if (bits_of(codes->element()) > 8 && !std::ranges::all_of(chain, is_view)) return;
      value = replace(*value->producer(), QuantizedOperand::unscaled(graph_, codes, value->element()), {});
    }

    for (; !chain.empty(); chain.pop_back()) {
      const Node& node = *chain.back();
      ir::Origins origins = value->producer()->origins;
      for (size_t part = 1; node.op().as<ir::Concat>() && part < node.inputs().size(); ++part) {
        sink_into(node.input(part), reach - chain.size());
        if (const Node* producer = node.input(part)->producer()) origins.merge(producer->origins);
      }
      const std::optional<QuantizedOperand> moved = move_past(graph_, node);
      if (!moved)
        return remarks_.record(fusion_, origins, "it cannot be moved past " + ir::describe(node.origins));
      value = replace(node, *moved, origins);
    }
  }

  bool changed() const { return changed_; }

 private:
  Value* replace(const Node& node, const QuantizedOperand& quantized, ir::Origins origins) {
    origins.merge(node.origins);
    Value* result = quantized.dequantize(graph_, origins);
    graph_.replace(node.output(), result);
    changed_ = true;
    return result;
  }

  ir::Graph& graph_;
  ir::Remarks& remarks_;
  std::string_view fusion_;  // That the remarks name.
  bool changed_ = false;
};

}  // namespace

bool sink_dequantize(PassContext& context) {
  Sinker sinker(context, "dequantize + matmul");
  Sinker of_convolutions(context, "dequantize + conv");
  for (const Node* node : context.worklist) {
    if (node->is_erased()) continue;
    if (node->op().as<ir::MatMul>()) {
      sinker.sink_into(node->input(0));
      sinker.sink_into(node->input(1));
    } else if (node->op().as<ir::Conv>()) {
      // A weight that is only widened is folded instead.
      const Node* source = viewed_by(node->input(1))->producer();
      if (source && source->op().as<ir::Dequantize>()) of_convolutions.sink_into(node->input(1));
    } else if (node->op().as<ir::Gather>()) {
      sinker.sink_into(node->input(0)->rank() == 2 ? node->input(0) : node->output());
    } else if (node->op().as<ir::Dequantize>()) {
      sinker.sink_into(node->input(1));  // A scale may be quantized in its turn.
    }
  }
  return sinker.changed() || of_convolutions.changed();
}

}  // namespace tilefuse::passes
