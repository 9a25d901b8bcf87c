// No microkernel convolves integers, so the layers of a quantized image model compute in float32.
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

bool has_one_scale(const ir::Encoding& encoding, const ir::QuantizedTensor<Value*>& image) {
  const Value& codes = *image.codes;
  const bool is_bytes = codes.element() == kInt8 || codes.element() == kUint8;
  return codes.rank() >= 3 && is_bytes && !codes.constant() && image.scale->type().count() == 1 &&
         encoding.decoded == kFloat32 && encoding.rounded == kFloat32 && !encoding.has_outer_scale;
}

Value* in_float32(Match& match, Value* value) {
  return value->element() == kFloat32 ? value
                                      : match.add(ir::Elementwise{Function::kCast, kFloat32}, {value});
}

// Its sums are exact up to 2^24, and beyond that about as close as the cast would leave them.
Rule integer_convolution() {
  const Pattern sums = op<ir::Conv>({any(), any()}, [](const ir::Conv& op, const ir::Node&) {
    return op.a.decoded == kInt32 && op.prologue.empty() && op.epilogue.empty();
  });
  const auto rewrite = [=](Match& m) {
    if (!m[sums]->sole_consumer()) return m.decline("its integers are needed too");
    ConvNode conv = ConvNode::of(*m[sums]->producer());
    conv.a.encoding.decoded = conv.b.encoding.decoded = kFloat32;
    if (!conv.b.encoding.has_scale) conv.b.parts.codes = in_float32(m, conv.b.parts.codes);
    return m.add(conv.encoded_op(), conv.inputs());
  };
  return {cast(sums), rewrite};
}

// The next rule then spells out its Dequantize.
Rule input_with_one_scale() {
  const auto suits = [](const ir::Conv& op, const ir::Node& node) {
    return op.a.has_scale && has_one_scale(op.a, op.left<Value*>(node.inputs()));
  };
  const auto rewrite = [](Match& m) {
    ConvNode conv = ConvNode::of(*m.root()->producer());
    conv.a = {.parts = {m.add(ir::Dequantize{conv.a.encoding}, conv.a.encoding.inputs(conv.a.parts))}};
    return m.add(conv.encoded_op(), conv.inputs());
  };
  return {op<ir::Conv>({any(), any()}, suits), rewrite};
}

// As elementwise ops, it joins the step that made the codes, or the one that reads the values.
Rule one_scale_for_an_image() {
  const auto suits = [](const ir::Dequantize& op, const ir::Node& node) {
    return has_one_scale(op.encoding, op.operand<Value*>(node.inputs()));
  };
  const auto rewrite = [](Match& m) {
    const ir::QuantizedTensor<Value*> parts = QuantizedOperand::of(m.root())->parts;
    Value* x = in_float32(m, parts.codes);
    if (parts.zero_point) x = m.apply(Function::kSub, {x, in_float32(m, parts.zero_point)});
    return m.apply(Function::kMul, {x, in_float32(m, parts.scale)});
  };
  return {op<ir::Dequantize>({any()}, suits), rewrite};
}

// The same view of the values of a Dequantize of constants, or null if `value` is no such view. Other readers
// of the Dequantize keep its codes.
Value* decoded(ir::Graph& graph, const Value& value) {
  std::vector<const ir::Node*> views;
  const ir::Node* node = value.producer();
  for (; node && node->op().is_view(); node = node->input(0)->producer()) views.push_back(node);
  if (!node || !node->op().as<ir::Dequantize>() || !std::ranges::all_of(node->inputs(), &Value::constant))
    return nullptr;
  std::vector<ir::TensorView> parts;
  for (const Value* part : node->inputs()) parts.push_back(*part->constant());
  Value* result = graph.add_constant(ir::evaluate_node(*node, parts, {}).front());
  for (; !views.empty(); views.pop_back())
    result = graph.add(views.back()->op(), {result}, views.back()->origins);
  return result;
}

}  // namespace

// The kernel could decode them in each run, but that costs a ResNet 5% of its time.
bool decode_convolution_weights(PassContext& context) {
  bool changed = false;
  for (ir::Node* node : context.worklist) {
    if (node->is_erased() || !node->op().as<ir::Conv>()) continue;
    Value* weight = node->input(1);
    if (Value* values = decoded(context.graph, *weight)) {
      context.graph.set_input(node, 1, values);
      context.graph.erase_if_unused(weight);
      changed = true;
    }
  }
  return changed;
}

bool convolve_codes_as_floats(PassContext& context) {
  return apply_rules(context,
                     std::array{integer_convolution(), input_with_one_scale(), one_scale_for_an_image()});
}

}  // namespace tilefuse::passes
