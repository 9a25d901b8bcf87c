// The quantized operators of ONNX Runtime, torch_npu and TensorRT.
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/collective.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

ElementType unsigned_codes(NodeView& node) {
  const int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8)
    fail(ErrorKind::kUnsupported, "bits is {}, but only 2, 4 and 8 are supported", bits);
  return bits == 2 ? kUint2 : bits == 4 ? kUint4 : kUint8;
}

Value* middle_code(NodeView& node, ElementType codes) {
  return node.constant(ir::Tensor::scalar(codes, ir::Scalar::integer(1 << (bits_of(codes) - 1))));
}

ir::Size bytes_for(const ir::Size& count, ElementType codes) { return ir::Type{codes, {count}}.bytes(); }

// ONNX Runtime takes these flattened, or with any shape that starts with the rows.
Value* as_matrix(NodeView& node, Value* value, std::string_view role, int64_t rows, const ir::Size& columns) {
  const std::string complaint =
      fmt::format("the {} is {}, but must be [{}, {}]", role, value->type(), rows, columns);
  node.require_equal(value->type().count(), rows * columns, complaint);
  if (value->rank() > 1 && value->shape()[0] != 1) node.require_equal(value->shape()[0], rows, complaint);
  return node.reshape(value, {rows, columns});
}

void require_groups_in_order(const Value* groups, int64_t depth, int64_t block_size) {
  const ir::Tensor* known = groups->constant();
  bool is_in_order = known && known->rank() == 1 && known->count() >= depth;
  for (int64_t k = 0; is_in_order && k < depth; ++k)
    is_in_order = known->get({k}).as_integer() == k / block_size;
  if (!is_in_order) fail(ErrorKind::kUnsupported, "a g_idx that reorders K is not supported");
}

Results matmul_n_bits(NodeView& node) {
  constexpr int64_t kInt8Level = 4;
  Value* x = node.input(0);
  require_type(x, "input", {kFloat32, kFloat16, kBfloat16});
  const int64_t depth = extent_attribute(node, "K");
  const int64_t columns = extent_attribute(node, "N");
  const int64_t block_size = extent_attribute(node, "block_size");
  const int64_t blocks = ceil_div(depth, block_size);
  const ElementType codes = unsigned_codes(node);
  if (ir::bytes_of(codes, block_size) * 8 != block_size * bits_of(codes)) {
    fail(ErrorKind::kUnsupported, "a block_size of {} does not fill whole bytes", block_size);
  }
  const int64_t accuracy = node.integer("accuracy_level", 0);
  if (accuracy < 0 || accuracy > kInt8Level)
    fail(ErrorKind::kInvalidModel, "there is no accuracy_level {}", accuracy);
  if (node.flag("weight_prepacked"))
    fail(ErrorKind::kUnsupported, "weights that are packed for CUDA are not supported");
  if (const Value* groups = node.optional_input(4)) require_groups_in_order(groups, depth, block_size);

  require_type(node.input(1), "weight", {kUint8});
  require_type(node.input(2), "scale", {kFloat32, kFloat16, kBfloat16});
  Value* bytes = as_matrix(node, node.input(1), "weight", columns, bytes_for(blocks * block_size, codes));
  ir::QuantizedTensor<Value*> parts{unpack(node, bytes, codes, depth),
                                    as_matrix(node, node.input(2), "scale", columns, blocks),
                                    middle_code(node, codes)};
  if (Value* given = node.optional_input(3); given && given->element() == kUint8) {
    parts.zero_point =
        unpack(node, as_matrix(node, given, "zero point", columns, bytes_for(blocks, codes)), codes, blocks);
  } else if (given) {
    require_type(given, "zero point", {kUint8, kFloat32, kFloat16, kBfloat16});
    parts.zero_point = as_matrix(node, given, "zero point", columns, blocks);
  }

  Value* weight = node.add(ir::Transpose{{1, 0}}, {dequantize(node, parts, {1, block_size}, x->element())});
  Value* y = multiply(node, x, weight, {.int8_activations = accuracy == kInt8Level});
  Value* bias = node.optional_input(5);
  if (bias) require_shape(node, bias, "bias", {columns});
  return bias ? node.apply(kAdd, {y, bias}) : y;
}

Results gather_block_quantized(NodeView& node) {
  ir::QuantizedTensor<Value*> parts{node.input(0), node.input(2), node.optional_input(3)};
  auto& [codes, scale, zero_point, unused] = parts;
  require_type(scale, "scale", {kFloat32, kFloat16, kBfloat16});
  if (zero_point) require_type(zero_point, "zero point", {codes->element()});
  const int64_t gather_axis = resolve_axis(node.integer("gather_axis", 0), codes->rank());
  const int64_t quantize_axis = resolve_axis(node.integer("quantize_axis", 1), codes->rank());
  if (bits_of(codes->element()) > 8 || codes->element() == kBool)
    fail(ErrorKind::kUnsupported, "its data is {}, not codes", codes->element());
  // Only FP8 and FP4 may share scales along the other axes, or take a whole axis as one block.
  const bool is_minifloat = is_float(codes->element());
  ir::Axes block(codes->rank(), is_minifloat ? kBroadcast : 1);
  block[quantize_axis] = node.integer("block_size", 128);
  if (block[quantize_axis] < (is_minifloat ? 0 : 1))
    fail(ErrorKind::kInvalidModel, "its block_size is {}", block[quantize_axis]);
  if (scale->rank() != codes->rank())
    fail(ErrorKind::kInvalidModel, "the scale is {}, but the data is {}", scale->type(), codes->type());

  const ElementType packed = unsigned_codes(node);
  if (is_integer(codes->element()) && codes->element() != kUint8 &&
      bits_of(packed) != bits_of(codes->element())) {
    fail(ErrorKind::kInvalidModel, "bits is {}, but its data is {}", bits_of(packed), codes->element());
  }
  if (codes->element() == kUint8) {
    codes = unpack(node, codes, packed, codes->shape().back() * (8 / bits_of(packed)));
    if (zero_point) {
      ir::Shape stored = scale->shape();
      stored.back() = bytes_for(stored.back(), packed);
      require_shape(node, zero_point, "zero point", stored);
    }
    zero_point =
        zero_point ? unpack(node, zero_point, packed, scale->shape().back()) : middle_code(node, packed);
  }
  return node.add(ir::Gather{gather_axis}, {dequantize(node, parts, block, scale->element()), node.input(1)});
}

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

OperatorImporter biased_gelu(ir::Function form) {
  return in_float32([form](NodeView& node) {
    Value* bias = node.optional_input(1);
    return node.apply(form, {bias ? node.apply(ir::Function::kAdd, {node.input(0), bias}) : node.input(0)});
  });
}

Results quick_gelu(NodeView& node) {
  using enum ir::Function;
  Value* x = node.input(0);
  return node.apply(kMul, {x, node.apply(kSigmoid, {with(node, kMul, x, node.real("alpha", 1.702F))})});
}

Results fused_matmul(NodeView& node) {
  if (node.flag("transBatchA") || node.flag("transBatchB"))
    fail(ErrorKind::kUnsupported, "a transposed batch is not supported");
  const auto operand = [&](size_t position, std::string_view transposed) {
    Value* x = node.input(position);
    return node.flag(transposed) && x->rank() >= 2 ? swap_axes(node, x, x->rank() - 2, x->rank() - 1) : x;
  };
  return with(node, ir::Function::kMul, multiply(node, operand(0, "transA"), operand(1, "transB")),
              node.real("alpha", 1));
}

}  // namespace

OperatorTable vendor_operators() {
  return {
      {"com.microsoft.AllReduce", sum_each_over_ranks},
      {"com.microsoft.BiasGelu", biased_gelu(ir::Function::kGelu)},
      {"com.microsoft.FastGelu", biased_gelu(ir::Function::kGeluTanh)},
      {"com.microsoft.FusedMatMul", fused_matmul},
      {"com.microsoft.GatherBlockQuantized", gather_block_quantized},
      {"com.microsoft.Gelu", biased_gelu(ir::Function::kGelu)},
      {"com.microsoft.MatMulNBits", matmul_n_bits},
      {"com.microsoft.QuickGelu", in_float32(quick_gelu)},
      {"npu.NPUWeightQuantBatchMatmulV2", npu_weight_quant_matmul},
      {"trt.TRT_MXFP8DequantizeLinear", trt_mxfp8_dequantize},
  };
}

}  // namespace tilefuse::frontend
