#include "frontend/operators/microsoft/operators.h"

#include <algorithm>

#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

template <class T>
void take_attributes(NodeView& node, std::initializer_list<const char*> names, OnnxAttributes& taken) {
  for (const char* name : names) {
    if (std::optional<T> value = node.optional_attribute<T>(name)) taken[name] = std::move(*value);
  }
}

ir::Axes image_axes(const Value* image) {
  if (image->rank() < 3) fail(ErrorKind::kInvalidModel, "it needs at least 3 axes, not {}", image->type());
  return ir::all_axes(image->rank());
}

// A scale or a zero point as a scalar, unless it is null.
Value* one_number(NodeView& node, Value* parameter, std::string_view role, ElementType type) {
  if (!parameter) return nullptr;
  require_type(parameter, role, {type});
  node.require_equal(parameter->type().count(), 1, fmt::format("its {} is not one number", role));
  return node.reshape(parameter, {});
}

}  // namespace

Value* import_as(std::string_view type, NodeView& node) {
  return (*find_operator(type))(node).tensors().front();
}

OnnxAttributes window_attributes(NodeView& node) {
  OnnxAttributes taken;
  take_attributes<std::string>(node, {"auto_pad"}, taken);
  take_attributes<int64_t>(node, {"ceil_mode", "count_include_pad", "group"}, taken);
  take_attributes<ir::Axes>(node, {"dilations", "kernel_shape", "pads", "strides"}, taken);
  return taken;
}

void require_default(NodeView& node, std::string_view name, int64_t usual) {
  if (const int64_t value = node.integer(name, usual); value != usual)
    fail(ErrorKind::kUnsupported, "its attribute {} is {}, but only {} is supported", quote(name), value,
         usual);
}

std::optional<float> attention_scale(NodeView& node) {
  const float scale = node.real("scale", 0);
  return scale == 0 ? std::nullopt : std::optional(scale);
}

Value* channels_first(NodeView& node, Value* x) {
  ir::Axes order = image_axes(x);
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return node.add(ir::Transpose{order}, {x});
}

Value* channels_last(NodeView& node, Value* x) {
  ir::Axes order = image_axes(x);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return node.add(ir::Transpose{order}, {x});
}

Value* plus_bias(NodeView& node, Value* x, Value* bias) {
  if (!bias) return x;
  require_shape(node, bias, "bias", {x->shape()[resolve_axis(-1, x->rank())]});
  return node.apply(kAdd, {x, bias});
}

Value* columns_of(NodeView& node, Value* x, const ir::Size& first, const ir::Size& count, int64_t step) {
  return node.add(ir::Slice{resolve_axis(-1, x->rank()), first, count, step}, {x});
}

ElementType unsigned_codes(int64_t bits) {
  if (bits != 2 && bits != 4 && bits != 8)
    fail(ErrorKind::kUnsupported, "its codes have {} bits, but only 2, 4 and 8 are supported", bits);
  return bits == 2 ? kUint2 : bits == 4 ? kUint4 : kUint8;
}

Value* middle_code(NodeView& node, ElementType codes) {
  return node.constant(ir::Tensor::scalar(codes, ir::Scalar::integer(1 << (bits_of(codes) - 1))));
}

ir::MatMul product_at_accuracy_level(NodeView& node) {
  constexpr int64_t kInt8Level = 4;
  const int64_t level = node.integer("accuracy_level", 0);
  if (level < 0 || level > kInt8Level) fail(ErrorKind::kInvalidModel, "there is no accuracy_level {}", level);
  return {.int8_activations = level == kInt8Level};
}

Value* dequantize_whole(NodeView& node, const ir::QuantizedTensor<Value*>& parts) {
  require_type(parts.codes, "operand", {kInt8, kUint8});
  return dequantize(node,
                    {parts.codes, one_number(node, parts.scale, "scale", kFloat32),
                     one_number(node, parts.zero_point, "zero point", parts.codes->element())},
                    ir::Axes(parts.codes->rank(), kBroadcast), kFloat32);
}

Value* quantize_whole(NodeView& node, Value* x, Value* scale, Value* zero_point, ElementType fallback) {
  if (zero_point) require_type(zero_point, "result", {kInt8, kUint8});
  const ElementType codes = zero_point ? zero_point->element() : fallback;
  Value* quotient = node.apply(kDiv, {x, one_number(node, scale, "result's scale", kFloat32)});
  return round_to_codes(node, quotient, one_number(node, zero_point, "result's zero point", codes), codes);
}

// In the order that a dynamic quantizer writes, so that the matmul takes the scales.
Value* multiply_quantized(NodeView& node, const ir::QuantizedTensor<Value*>& a,
                          const ir::QuantizedTensor<Value*>& b) {
  for (const Value* scale : {a.scale, b.scale}) require_floats(scale, "scales");
  Value* sums =
      node.cast(spell(node, "MatMulInteger", {a.codes, b.codes, a.zero_point, b.zero_point}), kFloat32);
  Value* factor = with_context("its scales", [&] {
    Value* both = node.apply(kMul, {node.cast(a.scale, kFloat32), node.cast(b.scale, kFloat32)});
    node.require_broadcasts_to(both, sums);
    return both;
  });
  return node.cast(node.apply(kMul, {sums, factor}), a.scale->element());
}

}  // namespace tilefuse::frontend::microsoft
