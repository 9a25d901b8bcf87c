// Linear attention and the causal convolution before it, as variants of ONNX's own operators.
#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Size;
using ir::Value;
using enum ir::Function;

Results causal_conv(NodeView& node) {
  for (const char* name : {"dilation", "ndim"}) require_default(node, name, 1);
  for (const char* name : {"channels_last", "input_channel_offset", "input_channels", "state_length",
                           "state_update_capacity", "state_window"}) {
    require_default(node, name);
  }
  require_default(node, "state_channels_last", -1);
  return (*find_operator("CausalConvWithState"))(node);
}

// Repeats each head of [batch, tokens, heads * width], so that there are `count`.
Value* with_heads(NodeView& node, Value* x, const Size& width, int64_t count) {
  require_rank(x, "query or key", 3);
  const ir::Shape& shape = x->shape();
  const std::string complaint = fmt::format("{} does not hold a divisor of {} heads", x->type(), count);
  const Size heads = divided(node, shape[2], max(width, 1), complaint);
  const Size repeats = divided(node, count, max(heads, 1), complaint);
  x = node.add(ir::Broadcast{{repeats, 1}}, {node.reshape(x, {shape[0], shape[1], heads, 1, width})});
  return node.reshape(x, {shape[0], shape[1], count * width});
}

// Here several heads of values may share one of queries, and one of keys.
Results linear_attention(NodeView& node) {
  require_default(node, "state_window");
  const int64_t query_heads = extent_attribute(node, "q_num_heads");
  const int64_t value_heads = extent_attribute(node, "kv_num_heads");
  const int64_t heads = std::max(query_heads, value_heads);
  require_rank(node.input(0), "query", 3);
  const Size width =
      divided(node, node.input(0)->shape()[2], query_heads, "its heads do not divide its query");
  ir::Values inputs{with_heads(node, node.input(0), width, heads),
                    with_heads(node, node.input(1), width, value_heads)};
  while (inputs.size() < node.input_count()) inputs.push_back(node.optional_input(inputs.size()));
  const OnnxAttributes attributes{
      {"q_num_heads", heads},
      {"kv_num_heads", value_heads},
      {"chunk_size", node.integer("chunk_size", 0)},
      {"scale", node.real("scale", 0)},
      {"update_rule", node.optional_attribute<std::string>("update_rule").value_or("gated_delta")}};
  return spell_all(node, "LinearAttention", inputs, attributes, 2);
}

// The logarithm of the decay and the rate of the update, for the gated delta rule.
Results linear_attention_gate(NodeView& node) {
  const ElementType type = node.input(0)->element();
  node.widen_half_inputs();
  Value* steps = node.apply(kSoftplus, {plus_bias(node, node.input(0), node.input(1))});
  require_shape(node, node.input(2), "decay_scale", node.input(1)->shape());
  Value* rates = node.optional_input(3);
  if (rates) require_shape(node, rates, "update rate", steps->shape());
  return ir::Values{node.cast(node.apply(kMul, {steps, node.input(2)}), type),
                    rates ? node.cast(node.apply(kSigmoid, {rates}), type) : nullptr};
}

}  // namespace

OperatorTable linear_recurrence_operators() {
  return {
      {"com.microsoft.CausalConvWithState", causal_conv},
      {"com.microsoft.LinearAttention", linear_attention},
      {"com.microsoft.LinearAttentionGate", linear_attention_gate},
  };
}

}  // namespace tilefuse::frontend::microsoft
