// No microkernel convolves integers, so the layers of a quantized image model compute in float32.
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
  const Pattern sums = op<ir::Conv>({}, [](const ir::Conv& op, const ir::Node&) {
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

// As elementwise ops, it joins the step that made the codes, or the one that reads the values.
Rule one_scale_for_an_image() {
  const auto suits = [](const ir::Dequantize& op, const ir::Node& node) {
    const Value& codes = *node.input(0);
    return codes.rank() >= 3 && is_bytes(codes) && !codes.constant() && node.input(1)->type().count() == 1 &&
           op.encoding.decoded == kFloat32 && op.encoding.rounded == kFloat32 && !op.encoding.has_outer_scale;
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
  return apply_rules(context, std::array{integer_convolution(), one_scale_for_an_image()});
}

}  // namespace tilefuse::passes
