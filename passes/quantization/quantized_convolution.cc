// Keeps the layers of a quantized image model in 8 bits: convolutions multiply the codes, and what only moves
// or picks elements between them takes codes too.
#include <algorithm>
#include <cmath>

#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/quantized.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"
#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Value;
using Parts = ir::QuantizedTensor<Value*>;
using enum ElementType;

bool are_scaled_bytes(const ir::Encoding& encoding, const Parts& parts) {
  const ElementType codes = parts.codes->element();
  return encoding.has_scale && (codes == kInt8 || codes == kUint8) && encoding.decoded == kFloat32 &&
         encoding.rounded == kFloat32 && !encoding.has_outer_scale;
}

bool has_one_scale(const ir::Encoding& encoding, const Parts& image) {
  return are_scaled_bytes(encoding, image) && image.codes->rank() >= 3 && !image.codes->constant() &&
         image.scale->type().count() == 1;
}

bool has_code_as_zero(const Parts& parts) {
  return !parts.zero_point || parts.zero_point->element() == parts.codes->element();
}

Value* in_float32(Match& match, Value* value) {
  return value->element() == kFloat32 ? value
                                      : match.add(ir::Elementwise{Function::kCast, kFloat32}, {value});
}

// Where no scale varies along K, they can all be applied to the exact sums.
Rule integer_convolution() {
  const auto suits = [](const ir::Conv& op, const ir::Node& node) {
    constexpr int64_t kDeepest = INT32_MAX / (255 * 255);  // A longer sum might wrap.
    const Parts x = op.left<Value*>(node.inputs());
    const Parts w = op.right<Value*>(node.inputs());
    return has_one_scale(op.a, x) && are_scaled_bytes(op.b, w) && has_code_as_zero(x) &&
           has_code_as_zero(w) && op.a.block[1] == ir::Encoding::kWhole &&
           op.b.block[0] == ir::Encoding::kWhole && op.b.block[1] <= 1 &&
           ir::always_at_most(w.codes->shape()[0], kDeepest) && !op.transposed && op.prologue.empty() &&
           op.epilogue.empty();
  };
  const auto rewrite = [](Match& m) {
    ConvNode conv = ConvNode::of(*m.root()->producer());
    Value* one = m.constant(ir::Tensor::scalar(kFloat32, ir::Scalar::real(1)));
    const auto take_scale = [&](QuantizedOperand& operand) {
      Value* scale =
          std::exchange(operand.parts.scale, m.add(ir::Broadcast{operand.parts.scale->shape()}, {one}));
      operand.encoding.decoded = kInt32;
      ir::Shape by_channel(m.root()->rank() - 1, 1);
      by_channel.front() = scale->type().count();
      return in_float32(m, m.add(ir::Reshape{by_channel}, {scale}));
    };
    Value* factor = m.apply(Function::kMul, {take_scale(conv.a), take_scale(conv.b)});
    return m.apply(Function::kMul, {in_float32(m, m.add(conv.encoded_op(), conv.inputs())), factor});
  };
  return {op<ir::Conv>({any(), any()}, suits), rewrite, "integer convolution"};
}

// The next rule then spells out its Dequantize.
Rule input_with_one_scale() {
  const auto suits = [](const ir::Conv& op, const ir::Node& node) {
    return has_one_scale(op.a, op.left<Value*>(node.inputs()));
  };
  const auto rewrite = [](Match& m) {
    ConvNode conv = ConvNode::of(*m.root()->producer());
    conv.a = {.parts = {m.add(ir::Dequantize{conv.a.encoding}, conv.a.encoding.inputs(conv.a.parts))}};
    return m.add(conv.encoded_op(), conv.inputs());
  };
  return {op<ir::Conv>({any(), any()}, suits), rewrite};
}

Pattern dequantized_image() {
  return op<ir::Dequantize>({any()}, [](const ir::Dequantize& op, const ir::Node& node) {
    return has_one_scale(op.encoding, op.operand<Value*>(node.inputs()));
  });
}

// As elementwise ops, it joins the step that made the codes, or the one that reads the values.
Rule one_scale_for_an_image() {
  const auto rewrite = [](Match& m) {
    const Parts parts = QuantizedOperand::of(m.root()).value().parts;
    Value* x = in_float32(m, parts.codes);
    if (parts.zero_point) x = m.apply(Function::kSub, {x, in_float32(m, parts.zero_point)});
    return m.apply(Function::kMul, {x, in_float32(m, parts.scale)});
  };
  return {dequantized_image(), rewrite};
}

bool is_ordinary_scale(const Value& scale) { return scale.scalar() > 1e-30 && scale.scalar() < 1e30; }

// QuantizeLinear to bytes with one scale, as it is imported.
struct Quantize {
  explicit Quantize(const Pattern& input) : x(input) {}

  Pattern pattern() const {
    const Pattern rounded = call(Function::kRound, {x / scale});
    const Pattern clamped =
        call(Function::kMin, {call(Function::kMax, {one_of({rounded + zero, rounded}), low}), high});
    return such_that(cast(clamped), [](const Value& codes) {
      return codes.element() == kInt8 || codes.element() == kUint8;
    });
  }

  // The same of another value.
  Value* of(Match& m, Value* value) const {
    value = m.apply(Function::kRound, {m.apply(Function::kDiv, {value, m[scale]})});
    if (m[zero]) value = m.apply(Function::kAdd, {value, m[zero]});
    value = m.apply(Function::kMin, {m.apply(Function::kMax, {value, m[low]}), m[high]});
    return m.add(m.root()->producer()->op(), {value});
  }

  static Pattern number() {
    return such_that(any_scalar(), [](const Value& value) { return value.rank() == 0; });
  }

  Pattern x;
  Pattern scale = such_that(number(), is_ordinary_scale);
  Pattern zero = number();
  Pattern low = number();
  Pattern high = number();
};

Rule round_trip() {
  const Quantize quantize(dequantized_image());
  const auto rewrite = [=](Match& m) {
    const Parts parts = QuantizedOperand::of(m[quantize.x]).value().parts;
    const auto zero_of = [](const Value* zero_point) { return zero_point ? zero_point->scalar() : 0; };
    const double lowest = parts.codes->element() == kInt8 ? -128 : 0;
    const bool is_same = parts.codes->element() == m.root()->element() && has_code_as_zero(parts) &&
                         parts.scale->scalar() == m[quantize.scale]->scalar() &&
                         zero_of(parts.zero_point) == zero_of(m[quantize.zero]) &&
                         m[quantize.low]->scalar() == lowest && m[quantize.high]->scalar() == lowest + 255;
    return is_same ? parts.codes : m.decline("it changes the codes");
  };
  return {quantize.pattern(), rewrite};
}

// Whether a value's elements are all picked from dequantized images. Quantizing keeps their order, so it may
// come first.
bool is_picked_from_codes(const Value& value, int reach) {
  const ir::Node* node = value.producer();
  if (!node || reach == 0 || !value.sole_consumer()) return false;
  const auto* pool = node->op().as<ir::Pool>();
  const bool picks = pool ? pool->pooling == ir::Pooling::kMax
                          : node->op().as<ir::Concat>() || node->op().as<ir::Reshape>() ||
                                node->op().as<ir::Transpose>() || node->op().as<ir::Slice>();
  return picks && std::ranges::all_of(node->inputs(), [&](const Value* input) {
           const std::optional<QuantizedOperand> source = QuantizedOperand::of(input);
           return source ? has_one_scale(source->encoding, source->parts) &&
                               is_ordinary_scale(*source->parts.scale)
                         : is_picked_from_codes(*input, reach - 1);
         });
}

Rule quantize_before_picking() {
  constexpr int kReach = 6;
  const Quantize quantize(
      such_that(any(), [](const Value& value) { return is_picked_from_codes(value, kReach); }));
  const auto rewrite = [=](Match& m) {
    const ir::Node& node = *m[quantize.x]->producer();
    ir::Values inputs = node.inputs();
    for (Value*& input : inputs) input = quantize.of(m, input);
    return m.add_in_place_of(node, inputs);
  };
  return {quantize.pattern(), rewrite};
}

}  // namespace

bool keep_images_in_codes(PassContext& context) {
  return apply_rules(context, std::array{integer_convolution(), round_trip(), quantize_before_picking()});
}

bool spell_out_image_scales(PassContext& context) {
  return apply_rules(context, std::array{input_with_one_scale(), one_scale_for_an_image()});
}

}  // namespace tilefuse::passes
