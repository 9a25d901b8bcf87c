// Arithmetic, comparisons, activations and casts.
#include <limits>

#include "frontend/operators/blocks.h"
#include "frontend/operators/registry.h"
#include "frontend/tensor_proto.h"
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

OperatorImporter swapped(Function function) {
  return [=](NodeView& node) { return node.apply(function, {node.input(1), node.input(0)}); };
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

// function(x, constant)
Value* with(NodeView& node, Function function, Value* x, double constant) {
  return node.apply(function, {x, node.scalar(constant, x)});
}

Results mean(NodeView& node) {
  return with(node, kDiv, fold_left(node, kAdd), static_cast<double>(node.inputs().size()));
}

Results power(NodeView& node) {
  Value* base = node.input(0);
  Value* exponent = node.input(1);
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
  node.require_broadcasts_to(node.input(1), node.input(0));
  return node.apply(kLeakyRelu, node.inputs());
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
  if (const Value* training = node.optional_input(2); training && training->scalar() != 0) {
    fail(ErrorKind::kUnsupported, "training mode is not supported");
  }
  Value* x = node.input(0);
  Value* kept = node.constant(
      ir::Tensor::scalar(node.opset() >= 10 ? ElementType::kBool : x->element(), ir::Scalar::integer(1)));
  return ir::Values{x, node.add(ir::Broadcast{x->shape()}, {kept})};
}

}  // namespace

OperatorTable elementwise_operators() {
  return {
      {"Abs", direct(kAbs)},
      {"Add", direct(kAdd)},
      {"And", direct(kAnd)},
      {"Cast",
       [](NodeView& node) { return cast_to(node, element_type_from_onnx(node.attribute<int64_t>("to"))); }},
      {"CastLike", [](NodeView& node) { return cast_to(node, node.input(1)->element()); }},
      {"Ceil", direct(kCeil)},
      {"Clip", clip},
      {"Cos", direct(kCos)},
      {"Div", direct(kDiv)},
      {"Dropout", dropout},
      {"Equal", direct(kEqual)},
      {"Erf", error_function},
      {"Exp", direct(kExp)},
      {"Floor", direct(kFloor)},
      {"Gelu", gelu},
      {"Greater", swapped(kLess)},
      {"GreaterOrEqual", swapped(kLessOrEqual)},
      {"HardSigmoid", in_float32(hard_sigmoid)},
      {"HardSwish", in_float32(hard_swish)},
      {"Identity", [](NodeView& node) { return node.input(0); }},
      {"IsInf", is_infinite},
      {"IsNaN", direct(kIsNan)},
      {"LeakyRelu", in_float32(leaky_relu)},
      {"Less", direct(kLess)},
      {"LessOrEqual", direct(kLessOrEqual)},
      {"Log", direct(kLog)},
      {"Max", variadic(kMax)},
      {"Mean", in_float32(mean)},
      {"Min", variadic(kMin)},
      {"Mod",
       [](NodeView& node) { return node.apply(node.flag("fmod") ? kRemainder : kMod, node.inputs()); }},
      {"Mul", direct(kMul)},
      {"Neg", direct(kNeg)},
      {"Not", direct(kNot)},
      {"Or", direct(kOr)},
      {"Pow", power},
      {"PRelu", prelu},
      {"Reciprocal",
       [](NodeView& node) { return node.apply(kDiv, {node.scalar(1, node.input(0)), node.input(0)}); }},
      {"Relu", [](NodeView& node) { return with(node, kMax, node.input(0), 0); }},
      {"Round", direct(kRound)},
      {"Sigmoid", direct(kSigmoid)},
      {"Sign", direct(kSign)},
      {"Sin", direct(kSin)},
      {"Softplus", direct(kSoftplus)},
      {"Sqrt", direct(kSqrt)},
      {"Sub", direct(kSub)},
      {"Sum", variadic(kAdd)},
      {"Swish", in_float32(swish)},
      {"Tanh", direct(kTanh)},
      {"Where", direct(kSelect)},
      {"Xor", direct(kXor)},
  };
}

}  // namespace tilefuse::frontend
