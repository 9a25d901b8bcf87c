// Products, convolutions and elementwise operators that ONNX Runtime's optimizers have joined.
#include <algorithm>
#include <functional>
#include <map>

#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ir::Function;

OperatorImporter biased_gelu(ir::Function form) {
  return in_float32([form](NodeView& node) {
    Value* bias = node.optional_input(1);
    return node.apply(form, {bias ? node.apply(kAdd, {node.input(0), bias}) : node.input(0)});
  });
}

Results quick_gelu(NodeView& node) {
  Value* x = node.input(0);
  return node.apply(kMul, {x, node.apply(kSigmoid, {with(node, kMul, x, node.real("alpha", 1.702F))})});
}

Results bias_add(NodeView& node) {
  require_shape(node, node.input(2), "skip", node.input(0)->shape());
  return node.apply(kAdd, {plus_bias(node, node.input(0), node.input(1)), node.input(2)});
}

Results bias_split_gelu(NodeView& node) {
  Value* x = plus_bias(node, node.input(0), node.input(1));
  const ir::Size half = floor_div(x->shape().back(), 2);
  node.require_equal(x->shape().back(), 2 * half, "its input has no two halves");
  return node.apply(kMul,
                    {columns_of(node, x, 0, half), node.apply(kGelu, {columns_of(node, x, half, half)})});
}

Results gated_add(NodeView& node) {
  Value* x = node.input(0);
  ir::Shape rows = x->shape();
  rows[resolve_axis(-1, x->rank())] = 1;
  require_shape(node, node.input(1), "gated input", x->shape());
  require_shape(node, node.input(2), "gate", rows);
  return node.apply(kAdd, {x, node.apply(kMul, {node.input(1), node.input(2)})});
}

// Gives a parameter of an activation by its name, or nothing for the default. They are asked for in order.
using ParameterSource = std::function<std::optional<float>(const std::string& name)>;

// Applies the operator that the attribute `activation` names.
Value* activate(NodeView& node, Value* x, const ParameterSource& parameter) {
  static const std::map<std::string, std::vector<std::string>> parameter_names{
      {"Clip", {"min", "max"}},
      {"Elu", {"alpha"}},
      {"HardSigmoid", {"alpha", "beta"}},
      {"HardSwish", {}},
      {"Identity", {}},
      {"LeakyRelu", {"alpha"}},
      {"Relu", {}},
      {"Selu", {"alpha", "gamma"}},
      {"Sigmoid", {}},
      {"Softplus", {}},
      {"Softsign", {}},
      {"Tanh", {}},
      {"ThresholdedRelu", {"alpha"}}};
  const std::string type = node.optional_attribute<std::string>("activation").value_or("Identity");
  const auto names = parameter_names.find(type);
  if (names == parameter_names.end())
    fail(ErrorKind::kUnsupported, "the activation {} is not supported", quote(type));
  OnnxAttributes attributes;
  for (const std::string& name : names->second) {
    if (const std::optional<float> value = parameter(name)) attributes[name] = *value;
  }
  constexpr int64_t kOpset = 10;  // The last in which the bounds of Clip are attributes.
  NodeView activation = node.delegate(kOpset, {x}, std::move(attributes), 1);
  return import_as(type, activation);
}

Results fused_conv(NodeView& node) {
  Value* y = import_as("Conv", node);
  if (Value* residual = node.optional_input(3)) {
    require_shape(node, residual, "residual", y->shape());
    y = node.apply(kAdd, {y, residual});
  }
  const auto parameters =
      node.optional_attribute<std::vector<float>>("activation_params").value_or(std::vector<float>());
  size_t wanted = 0;
  y = activate(node, y, [&](const std::string& /*name*/) {
    return ++wanted <= parameters.size() ? std::optional(parameters[wanted - 1]) : std::nullopt;
  });
  if (wanted != parameters.size())
    fail(ErrorKind::kInvalidModel, "it has {} activation_params, not {}", parameters.size(), wanted);
  return y;
}

Results nhwc_conv(NodeView& node) {
  const ir::Values inputs{channels_first(node, node.input(0)), channels_first(node, node.input(1)),
                          node.optional_input(2)};
  return channels_last(node, spell(node, "Conv", inputs, window_attributes(node)));
}

Results nhwc_max_pool(NodeView& node) {
  return channels_last(
      node, spell(node, "MaxPool", {channels_first(node, node.input(0))}, window_attributes(node)));
}

Results fused_gemm(NodeView& node) {
  return activate(node, import_as("Gemm", node), [&](const std::string& name) {
    return node.optional_attribute<float>("activation_" + name);
  });
}

Results fused_matmul(NodeView& node) {
  const auto operand = [&](size_t position, char letter) {
    Value* x = node.input(position);
    // The rows' axis is then stored first, before those of the batch.
    if (node.flag(fmt::format("transBatch{}", letter))) {
      if (x->rank() < 3) fail(ErrorKind::kInvalidModel, "{} has no batch to transpose", x->type());
      ir::Axes order = ir::all_axes(x->rank());
      std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
      x = node.add(ir::Transpose{order}, {x});
    }
    const bool is_transposed = node.flag(fmt::format("trans{}", letter)) && x->rank() >= 2;
    return is_transposed ? swap_axes(node, x, x->rank() - 2, x->rank() - 1) : x;
  };
  return with(node, kMul, multiply(node, operand(0, 'A'), operand(1, 'B')), node.real("alpha", 1));
}

Results gemm_fast_gelu(NodeView& node) {
  Value* product = multiply(node, node.input(0), node.input(1));
  return node.apply(kGeluTanh, {plus_bias(node, product, node.optional_input(2))});
}

}  // namespace

OperatorTable fused_operators() {
  return {
      {"com.microsoft.BiasAdd", bias_add},
      {"com.microsoft.BiasGelu", biased_gelu(kGelu)},
      {"com.microsoft.BiasSplitGelu", in_float32(bias_split_gelu)},
      {"com.microsoft.FastGelu", biased_gelu(kGeluTanh)},
      {"com.microsoft.FusedConv", fused_conv},
      {"com.microsoft.FusedGemm", fused_gemm},
      {"com.microsoft.FusedMatMul", fused_matmul},
      {"com.microsoft.GatedAdd", gated_add},
      {"com.microsoft.Gelu", biased_gelu(kGelu)},
      {"com.microsoft.GemmFastGelu", gemm_fast_gelu},
      {"com.microsoft.NhwcConv", nhwc_conv},
      {"com.microsoft.NhwcMaxPool", nhwc_max_pool},
      {"com.microsoft.QuickGelu", in_float32(quick_gelu)},
      {"com.microsoft.TransposeMatMul", fused_matmul},
  };
}

}  // namespace tilefuse::frontend::microsoft
