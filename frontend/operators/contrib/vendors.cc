// The operators of other vendors: torch_npu's, TensorRT's, and those of ONNX Runtime from microsoft/.
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/microsoft/operators.h"
#include "frontend/operators/registry.h"
#include "ir/ops/collective.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

// x · ((weight + offset) * scale) + bias, and that as int8 if there is a quant_scale.
Results npu_weight_quant_matmul(NodeView& node) {
  Value* x = node.input(0);
  Value* weight = node.input(1);
  require_type(x, "input", {kFloat16, kBfloat16, kFloat32});
  require_type(weight, "weight", {kInt8, kInt4, kFloat8E4m3fn, kFloat8E5m2, kFloat4E2m1});
  if (weight->rank() != 2) fail(ErrorKind::kInvalidModel, "its weight is {}, not a matrix", weight->type());
  require_type(node.input(2), "antiquant_scale", {kFloat16, kBfloat16, kFloat32, kFloat8E8m0});
  Value* offset = node.nonempty_input(3);
  if (offset) {
    require_type(offset, "antiquant_offset", {kFloat16, kBfloat16, kFloat32});
    require_shape(node, offset, "antiquant_offset", node.input(2)->shape());
  }
  const ir::QuantizedTensor<Value*> parts{weight, node.input(2),
                                          offset ? node.apply(kNeg, {offset}) : nullptr};
  const int64_t group = extent_attribute(node, "antiquant_group_size", ir::Encoding::kWhole);
  const ir::Axes block{group, group == ir::Encoding::kWhole ? kBroadcast : 1};
  Value* y = multiply(node, x, dequantize(node, parts, block, x->element()));

  const auto combine = [&](ir::Function function, size_t position, std::string_view role) {
    Value* other = node.nonempty_input(position);
    if (!other) return;
    require_type(other, role, {kFloat16, kBfloat16, kFloat32});
    with_context(fmt::format("its {}", role), [&] { node.require_broadcasts_to(other, y); });
    y = node.apply(function, {node.cast(y, kFloat32), node.cast(other, kFloat32)});
  };
  combine(kAdd, 6, "bias");
  // In CANN's numbering. The exporter writes 1 for any float, and 2 for int8.
  const int64_t implied = node.nonempty_input(4) ? 2 : 1;
  if (const int64_t dtype = node.integer("dtype", implied); dtype != implied && dtype != -1) {
    fail(ErrorKind::kUnsupported, "its dtype is {}, but its inputs imply {}", dtype, implied);
  }
  if (!node.nonempty_input(4)) {
    if (node.nonempty_input(5)) fail(ErrorKind::kInvalidModel, "it has a quant_offset, but no quant_scale");
    return node.cast(y, x->element());
  }
  combine(kMul, 4, "quant_scale");
  combine(kAdd, 5, "quant_offset");
  return round_to_codes(node, y, nullptr, kInt8);
}

Results trt_mxfp8_dequantize(NodeView& node) {
  require_type(node.input(0), "input", {kFloat8E4m3fn});
  require_type(node.input(1), "scale", {kUint8});
  ir::QuantizedTensor<Value*> parts{node.input(0), node.add(ir::Reinterpret{kFloat8E8m0}, {node.input(1)})};
  const ir::Axes block =
      align_to_axis(node, parts, node.integer("axis", -1), extent_attribute(node, "block_size", 32));
  const ElementType to = type_attribute(node, "output_dtype").value_or(kFloat32);
  if (!ir::is_float32_or_half(to)) fail(ErrorKind::kUnsupported, "it cannot give {}", to);
  return dequantize(node, parts, block, to);
}

Results sum_each_over_ranks(NodeView& node) {
  ir::Values sums = node.inputs();
  for (Value*& value : sums) value = node.add(ir::AllReduce{.sequence = node.next_collective()}, {value});
  return sums;
}

}  // namespace

OperatorTable vendor_operators() {
  OperatorTable all{
      {"com.microsoft.AllReduce", sum_each_over_ranks},
      {"npu.NPUWeightQuantBatchMatmulV2", npu_weight_quant_matmul},
      {"trt.TRT_MXFP8DequantizeLinear", trt_mxfp8_dequantize},
  };
  using namespace microsoft;
  for (const auto group :
       {block_weight_operators, embedding_operators, expert_operators, fused_operators,
        grouped_attention_operators, integer_product_operators, linear_recurrence_operators,
        multi_head_operators, norm_operators, qlinear_operators, rotary_operators}) {
    all.merge(group());
  }
  return all;
}

}  // namespace tilefuse::frontend
