// A convolution takes no codes, so those of a quantized model are brought to its float kernel.
#include <algorithm>

#include "ir/graph/interpreter.h"
#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/quantized.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"
#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Value;
using enum ElementType;

bool is_bytes(const Value& value) { return value.element() == kInt8 || value.element() == kUint8; }

Value* in_float32(Match& match, Value* value) {
  return value->element() == kFloat32 ? value
                                      : match.add(ir::Elementwise{Function::kCast, kFloat32}, {value});
}

// Its sums are exact up to 2^24, and beyond that about as close as the cast would leave them.
Rule integer_convolution() {
  const Pattern codes = such_that(any(), is_bytes);
  const Pattern zero_point = any();
  const Pattern w = such_that(any(), [](const Value& value) { return value.element() == kInt32; });
  const auto is_bare = [](const ir::Conv& op, const ir::Node&) {
    return op.prologue.empty() && op.epilogue.empty();
  };
  const Pattern sums = op<ir::Conv>({one_of({cast(codes) - zero_point, cast(codes)}), w}, is_bare);
  const auto rewrite = [=](Match& m) {
    if (!m[sums]->sole_consumer()) return m.decline("its integers are needed too");
    Value* x = in_float32(m, m[codes]);
    if (m[zero_point]) x = m.apply(Function::kSub, {x, in_float32(m, m[zero_point])});
    return m.add(m[sums]->producer()->op(), {x, in_float32(m, m[w])});
  };
  return {cast(sums), rewrite};
}

// As elementwise ops, it joins the step that made the codes, or the convolution that reads the values.
Rule one_scale_for_an_image() {
  const auto suits = [](const ir::Dequantize& op, const ir::Node& node) {
    const Value& codes = *node.input(0);
    return codes.rank() >= 3 && is_bytes(codes) && !codes.constant() && node.input(1)->type().count() == 1 &&
           op.encoding.decoded == kFloat32 && op.encoding.rounded == kFloat32 && !op.encoding.has_outer_scale;
  };
  const auto rewrite = [](Match& m) {
    const ir::Parts<Value*> parts = QuantizedOperand::of(m.root())->parts;
    Value* x = in_float32(m, parts.codes);
    if (parts.zero_point) x = m.apply(Function::kSub, {x, in_float32(m, parts.zero_point)});
    return m.apply(Function::kMul, {x, in_float32(m, parts.scale)});
  };
  return {op<ir::Dequantize>({any()}, suits), rewrite};
}

}  // namespace

bool decode_convolution_weights(PassContext& context) {
  bool changed = false;
  for (const ir::Node* node : context.worklist) {
    if (node->is_erased() || !node->op().as<ir::Conv>()) continue;
    Value* w = node->input(1);
    while (w->producer() && w->producer()->op().is_view()) w = w->producer()->input(0);
    if (!w->producer_as<ir::Dequantize>() || !std::ranges::all_of(w->producer()->inputs(), &Value::constant))
      continue;
    std::vector<ir::TensorView> parts;
    for (const Value* part : w->producer()->inputs()) parts.push_back(*part->constant());
    context.graph.replace(w,
                          context.graph.add_constant(ir::evaluate_node(*w->producer(), parts, {}).front()));
    changed = true;
  }
  return changed;
}

bool convolve_codes_as_floats(PassContext& context) {
  return apply_rules(context, std::array{integer_convolution(), one_scale_for_an_image()});
}

}  // namespace tilefuse::passes
