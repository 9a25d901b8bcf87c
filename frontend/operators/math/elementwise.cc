// Arithmetic, comparisons, activations and casts.
#include <limits>

#include "frontend/onnx/tensor_proto.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

using ir::Function;
using ir::Value;
using enum Function;

OperatorImporter direct(Function function) {
  return [=](NodeView& node) { return node.apply(function, node.inputs()); };
}

// With sizes of 1 added behind it, so that its first axis meets this axis of `whole`.
Value* aligned_at(NodeView& node, Value* part, const Value* whole, int64_t axis) {
  ir::Shape shape = part->shape();
  const size_t rank = whole->rank() - resolve_axis(axis, whole->rank());
  if (rank < shape.size())
    fail(ErrorKind::kInvalidModel, "{} does not fit into {} at axis {}", part->type(), whole->type(), axis);
  shape.resize(rank, 1);
  return node.reshape(part, shape);
}

// Before opset 7 only this operand broadcasts, and only if an attribute says so.
Value* second_operand(NodeView& node) {
  Value* first = node.input(0);
  Value* second = node.input(1);
  if (node.opset() >= 7) return second;
  const std::optional<int64_t> axis = node.optional_attribute<int64_t>("axis");
  if (!node.flag("broadcast")) {
    require_shape(node, second, "second operand", first->shape());
  } else if (axis) {
    second = aligned_at(node, second, first, *axis);
  }
  node.require_broadcasts_to(second, first);
  return second;
}

OperatorImporter binary(Function function) {
  return [=](NodeView& node) { return node.apply(function, {node.input(0), second_operand(node)}); };
}

OperatorImporter swapped(Function function) {
  return [=](NodeView& node) { return node.apply(function, {second_operand(node), node.input(0)}); };
}

Value* fold_left(NodeView& node, Function function) {
  const ir::Values inputs = node.inputs();
  Value* total = inputs.front();
  for (Value* next : std::span(inputs).subspan(1)) total = node.apply(function, {total, next});
  return total;
}

OperatorImporter variadic(Function function) {
  return [=](NodeView& node) { return fold_left(node, function); };
}

Results mean(NodeView& node) {
  return with(node, kDiv, fold_left(node, kAdd), static_cast<double>(node.inputs().size()));
}

Results power(NodeView& node) {
  Value* base = node.input(0);
  Value* exponent = second_operand(node);
  // Mixed types meet in one that holds both, unless the exponent is a constant that loses nothing.
  const std::optional<double> known = exponent->scalar();
  const bool fits = known && ir::Scalar::real(*known).cast(base->element()).as_real() == *known;
  const bool any_float = is_float(base->element()) || is_float(exponent->element());
  const ElementType common = fits || base->element() == exponent->element() ? base->element()
                             : any_float                                    ? ElementType::kFloat64
                                                                            : ElementType::kInt64;
  return node.cast(node.apply(kPow, {node.cast(base, common), node.cast(exponent, common)}), base->element());
}

Results clip(NodeView& node) {
  Value* x = node.input(0);
  const auto bound = [&](std::string_view name, size_t position) {
    if (node.opset() >= 11) return node.optional_input(position);
    const std::optional<float> value = node.optional_attribute<float>(name);
    return value ? node.scalar(*value, x) : nullptr;
  };
  if (Value* low = bound("min", 1)) x = node.apply(kMax, {x, low});
  if (Value* high = bound("max", 2)) x = node.apply(kMin, {x, high});
  return x;
}

Value* clamped_line(NodeView& node, double slope, double offset) {
  Value* line = with(node, kAdd, with(node, kMul, node.input(0), slope), offset);
  return with(node, kMin, with(node, kMax, line, 0), 1);
}

Results hard_swish(NodeView& node) {
  return node.apply(kMul, {node.input(0), clamped_line(node, 1.0 / 6, 0.5)});
}
Results hard_sigmoid(NodeView& node) {
  return clamped_line(node, node.real("alpha", 0.2F), node.real("beta", 0.5F));
}
Results leaky_relu(NodeView& node) {
  return with(node, kLeakyRelu, node.input(0), node.real("alpha", 0.01F));
}

Results prelu(NodeView& node) {
  Value* x = node.input(0);
  Value* slope = node.input(1);
  // Before opset 7, a vector has a slope for each channel.
  if (node.opset() < 7 && slope->rank() == 1 && x->rank() > 1) slope = aligned_at(node, slope, x, 1);
  node.require_broadcasts_to(slope, x);
  return node.apply(kLeakyRelu, {x, slope});
}

// x where it is not negative, and else alpha * (exp(exponent) - 1).
Value* exponential_unit(NodeView& node, Value* exponent, float alpha) {
  Value* x = node.input(0);
  return node.apply(kSelect,
                    {with(node, kLess, x, 0), with(node, kMul, node.apply(kExpm1, {exponent}), alpha), x});
}

Results elu(NodeView& node) { return exponential_unit(node, node.input(0), node.real("alpha", 1)); }

Results selu(NodeView& node) {
  Value* unit = exponential_unit(node, node.input(0), node.real("alpha", 1.67326319F));
  return with(node, kMul, unit, node.real("gamma", 1.05070102F));
}

Results celu(NodeView& node) {
  const float alpha = node.real("alpha", 1);
  if (alpha == 0) fail(ErrorKind::kInvalidModel, "its alpha is 0");
  return exponential_unit(node, with(node, kDiv, node.input(0), alpha), alpha);
}

Results mish(NodeView& node) {
  Value* x = node.input(0);
  return node.apply(kMul, {x, node.apply(kTanh, {node.apply(kSoftplus, {x})})});
}

Results softsign(NodeView& node) {
  Value* x = node.input(0);
  require_floats(x, "input");
  return node.apply(kDiv, {x, with(node, kAdd, node.apply(kAbs, {x}), 1)});
}

Value* exceeds(NodeView& node, Value* x, float bound) {
  return node.apply(kLess, {node.scalar(bound, x), x});
}

Results thresholded_relu(NodeView& node) {
  Value* x = node.input(0);
  require_floats(x, "input");
  return node.apply(kSelect, {exceeds(node, x, node.real("alpha", 1)), x, node.scalar(0, x)});
}

Results shrink(NodeView& node) {
  const ElementType type = node.input(0)->element();
  Value* x = node.cast(node.input(0), is_float(type) ? type : ElementType::kFloat64);
  const float bound = node.real("lambd", 0.5F);
  const float bias = node.real("bias", 0);
  Value* upper = node.apply(kSelect, {exceeds(node, x, bound), with(node, kSub, x, bias), node.scalar(0, x)});
  return node.cast(node.apply(kSelect, {with(node, kLess, x, -bound), with(node, kAdd, x, bias), upper}),
                   type);
}

Results bit_shift(NodeView& node) {
  const auto direction = node.attribute<std::string>("direction");
  if (direction != "LEFT" && direction != "RIGHT")
    fail(ErrorKind::kInvalidModel, "there is no direction {}", quote(direction));
  return node.apply(direction == "LEFT" ? kShiftLeft : kShiftRight, node.inputs());
}

Results bit_cast(NodeView& node) {
  Value* x = node.input(0);
  const ElementType type = element_type_from_onnx(node.attribute<int64_t>("to"));
  if (bits_of(type) != bits_of(x->element()))
    fail(ErrorKind::kInvalidModel, "{} and {} differ in width", x->element(), type);
  if (type == x->element()) return x;
  // A bool may hold only 0 or 1.
  return node.cast(node.add(ir::Reinterpret{type == ElementType::kBool ? ElementType::kUint8 : type}, {x}),
                   type);
}

// ONNX allows it on integers.
Results error_function(NodeView& node) {
  Value* x = node.input(0);
  return node.cast(node.apply(kErf, {is_integer(x->element()) ? node.cast(x, ElementType::kFloat64) : x}),
                   x->element());
}

Results gelu(NodeView& node) {
  const std::string form = node.optional_attribute<std::string>("approximate").value_or("none");
  if (form != "none" && form != "tanh") fail(ErrorKind::kInvalidModel, "{} is no form of Gelu", quote(form));
  return node.apply(form == "tanh" ? kGeluTanh : kGelu, {node.input(0)});
}

Results swish(NodeView& node) {
  Value* x = node.input(0);
  return node.apply(kMul, {x, node.apply(kSigmoid, {with(node, kMul, x, node.real("alpha", 1))})});
}

Results is_infinite(NodeView& node) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr double kNever = std::numeric_limits<double>::quiet_NaN();
  Value* above = with(node, kEqual, node.input(0), node.flag("detect_positive", true) ? kInfinity : kNever);
  Value* below = with(node, kEqual, node.input(0), node.flag("detect_negative", true) ? -kInfinity : kNever);
  return node.apply(kOr, {above, below});
}

Value* cast_to(NodeView& node, ElementType type) {
  Value* x = node.input(0);
  const bool saturates = node.flag("saturate", true);
  const std::string rounding = node.optional_attribute<std::string>("round_mode").value_or("up");
  if (type == ElementType::kFloat8E8m0) {
    if (!saturates || rounding != "up")
      fail(ErrorKind::kUnsupported, "a cast to {} can only round up and saturate", type);
  } else if (saturates && is_float(type) && bits_of(type) == 8 && x->element() != type) {
    x = saturate(node, x->element() == ElementType::kFloat64 ? x : node.cast(x, ElementType::kFloat32), type);
  }
  return node.cast(x, type);
}

// Outside training it drops nothing, whatever its ratio and seed.
Results dropout(NodeView& node) {
  node.real("ratio", 0);
  node.integer("seed", 0);
  node.optional_input(1);
  const Value* training = node.optional_input(2);
  if ((training && training->scalar() != 0) || (node.opset() < 7 && !node.flag("is_test")))
    fail(ErrorKind::kUnsupported, "training mode is not supported");
  Value* x = node.input(0);
  Value* kept = node.constant(
      ir::Tensor::scalar(node.opset() >= 10 ? ElementType::kBool : x->element(), ir::Scalar::integer(1)));
  return ir::Values{x, node.add(ir::Broadcast{x->shape()}, {kept})};
}

}  // namespace

OperatorTable elementwise_operators() {
  return {
      {"Abs", direct(kAbs)},
      {"Acos", direct(kAcos)},
      {"Acosh", direct(kAcosh)},
      {"Add", binary(kAdd)},
      {"And", binary(kAnd)},
      {"Asin", direct(kAsin)},
      {"Asinh", direct(kAsinh)},
      {"Atan", direct(kAtan)},
      {"Atanh", direct(kAtanh)},
      {"BitCast", bit_cast},
      {"BitShift", bit_shift},
      {"BitwiseAnd", direct(kBitAnd)},
      {"BitwiseNot", direct(kBitNot)},
      {"BitwiseOr", direct(kBitOr)},
      {"BitwiseXor", direct(kBitXor)},
      {"Cast",
       [](NodeView& node) { return cast_to(node, element_type_from_onnx(node.attribute<int64_t>("to"))); }},
      {"CastLike", [](NodeView& node) { return cast_to(node, node.input(1)->element()); }},
      {"Ceil", direct(kCeil)},
      {"Celu", in_float32(celu)},
      {"Clip", clip},
      {"Cos", direct(kCos)},
      {"Cosh", direct(kCosh)},
      {"Div", binary(kDiv)},
      {"Dropout", dropout},
      {"Elu", in_float32(elu)},
      {"Equal", binary(kEqual)},
      {"Erf", error_function},
      {"Exp", direct(kExp)},
      {"Floor", direct(kFloor)},
      {"Gelu", gelu},
      {"Greater", swapped(kLess)},
      {"GreaterOrEqual", swapped(kLessOrEqual)},
      {"HardSigmoid", in_float32(hard_sigmoid)},
      {"HardSwish", in_float32(hard_swish)},
      {"Identity", [](NodeView& node) { return node.value(0); }},
      {"IsInf", is_infinite},
      {"IsNaN", direct(kIsNan)},
      {"LeakyRelu", in_float32(leaky_relu)},
      {"Less", binary(kLess)},
      {"LessOrEqual", direct(kLessOrEqual)},
      {"Log", direct(kLog)},
      {"Max", variadic(kMax)},
      {"Mean", in_float32(mean)},
      {"Min", variadic(kMin)},
      {"Mish", in_float32(mish)},
      {"Mod",
       [](NodeView& node) { return node.apply(node.flag("fmod") ? kRemainder : kMod, node.inputs()); }},
      {"Mul", binary(kMul)},
      {"Neg", direct(kNeg)},
      {"Not", direct(kNot)},
      {"Or", binary(kOr)},
      {"Pow", power},
      {"PRelu", prelu},
      {"Reciprocal",
       [](NodeView& node) { return node.apply(kDiv, {node.scalar(1, node.input(0)), node.input(0)}); }},
      {"Relu", [](NodeView& node) { return with(node, kMax, node.input(0), 0); }},
      {"Round", direct(kRound)},
      {"Selu", in_float32(selu)},
      {"Shrink", in_float32(shrink)},
      {"Sigmoid", direct(kSigmoid)},
      {"Sign", direct(kSign)},
      {"Sin", direct(kSin)},
      {"Sinh", direct(kSinh)},
      {"Softplus", direct(kSoftplus)},
      {"Softsign", in_float32(softsign)},
      {"Sqrt", direct(kSqrt)},
      {"Sub", binary(kSub)},
      {"Sum", variadic(kAdd)},
      {"Swish", in_float32(swish)},
      {"Tan", direct(kTan)},
      {"Tanh", direct(kTanh)},
      {"ThresholdedRelu", in_float32(thresholded_relu)},
      {"Where", direct(kSelect)},
      {"Xor", binary(kXor)},
  };
}

}  // namespace tilefuse::frontend
