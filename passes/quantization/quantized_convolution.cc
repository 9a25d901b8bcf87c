// No microkernel convolves integers, so the layers of a quantized image model compute in float32.
#include <algorithm>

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
    return op.a.decoded == kInt32 && op.b.decoded == kInt32 && op.prologue.empty() && op.epilogue.empty();
  });
  const auto rewrite = [=](Match& m) {
    if (!m[sums]->sole_consumer()) return m.decline("its integers are needed too");
    const ir::Node& node = *m[sums]->producer();
    ir::Conv in_floats = *node.op().as<ir::Conv>();
    in_floats.a.decoded = in_floats.b.decoded = kFloat32;
    return m.add(in_floats, node.inputs());
  };
  return {cast(sums), rewrite};
}

// Decoding it in each run would cost a ResNet 5% of its time.
Rule constant_weight() {
  const auto suits = [](const ir::Conv& op, const ir::Node& node) {
    return op.b.has_scale && is_float(op.b.decoded) &&
           std::ranges::all_of(op.b.inputs(op.right<Value*>(node.inputs())), &Value::constant);
  };
  const auto rewrite = [](Match& m) {
    ConvNode conv = ConvNode::of(*m.root()->producer());
    const ir::Dequantize decode{conv.b.encoding};
    std::vector<ir::TensorView> parts;
    for (const Value* part : decode.encoding.inputs(conv.b.parts)) parts.push_back(*part->constant());
    conv.b = {.parts = {m.constant(decode.encoding.values(decode.operand<ir::TensorView>(parts)))}};
    return m.add(conv.encoded_op(), conv.inputs());
  };
  return {op<ir::Conv>({any(), any()}, suits), rewrite};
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

}  // namespace

bool convolve_codes_as_floats(PassContext& context) {
  return apply_rules(context, std::array{integer_convolution(), constant_weight(), input_with_one_scale(),
                                         one_scale_for_an_image()});
}

}  // namespace tilefuse::passes
