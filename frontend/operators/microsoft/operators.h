// The operators of com.microsoft, ONNX Runtime's own domain, and what their importers share.
#pragma once

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"

namespace tilefuse::frontend::microsoft {

// One for each file here.
OperatorTable block_weight_operators();
OperatorTable embedding_operators();
OperatorTable expert_operators();
OperatorTable fused_operators();
OperatorTable grouped_attention_operators();
OperatorTable integer_product_operators();
OperatorTable linear_recurrence_operators();
OperatorTable multi_head_operators();
OperatorTable norm_operators();
OperatorTable qlinear_operators();
OperatorTable rotary_operators();

// Imports `node` as an operator of ONNX's that has the same attributes and the same first inputs.
ir::Value* import_as(std::string_view type, NodeView& node);
// Takes the attributes of a convolution or a pool from `node`, for the operator that it is spelled through.
OnnxAttributes window_attributes(NodeView& node);
// ONNX Runtime saves every attribute that has a default, so one that is not supported is refused by its
// value.
void require_default(NodeView& node, std::string_view name, int64_t usual = 0);
// The attribute `scale` of an attention operator, in which 0 stands for the default.
std::optional<float> attention_scale(NodeView& node);

// Convert between [batch, spatial axes..., channels] and ONNX's order.
ir::Value* channels_first(NodeView& node, ir::Value* x);
ir::Value* channels_last(NodeView& node, ir::Value* x);

// Adds a vector along the last axis, unless it is null.
ir::Value* plus_bias(NodeView& node, ir::Value* x, ir::Value* bias);
// Part of the last axis.
ir::Value* columns_of(NodeView& node, ir::Value* x, const ir::Size& first, const ir::Size& count,
                      int64_t step = 1);

// The type of the codes that are packed into bytes with this many bits each.
ElementType unsigned_codes(int64_t bits);
// Their zero point, where the model gives none.
ir::Value* middle_code(NodeView& node, ElementType codes);
inline ir::Size bytes_for(const ir::Size& count, ElementType codes) {
  return ir::Type{codes, {count}}.bytes();
}
// The product that the attribute `accuracy_level` allows.
ir::MatMul product_at_accuracy_level(NodeView& node);

// The values of 8-bit codes that have one scale, and one zero point or none.
ir::Value* dequantize_whole(NodeView& node, const ir::QuantizedTensor<ir::Value*>& parts);
// The reverse. The codes have the zero point's type, or `fallback` if that is null.
ir::Value* quantize_whole(NodeView& node, ir::Value* x, ir::Value* scale, ir::Value* zero_point,
                          ElementType fallback);
// a · b in the type of their scales, summed as integers. The zero points may be null.
ir::Value* multiply_quantized(NodeView& node, const ir::QuantizedTensor<ir::Value*>& a,
                              const ir::QuantizedTensor<ir::Value*>& b);

}  // namespace tilefuse::frontend::microsoft
