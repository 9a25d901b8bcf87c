// A matmul or a convolution takes the codes of a dequantized operand, and a gather from a dequantized table
// becomes a Lookup. The Dequantize may have other readers: decoding twice costs less than storing the values.
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "ir/ops/views.h"
#include "passes/passes.h"
#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;

// Whether a constant has `value` throughout.
bool is_uniformly(const ir::Tensor& tensor, double value) {
  bool is_uniform = true;
  ir::for_each_index(tensor.shape,
                     [&](const ir::Extents& index) { is_uniform &= tensor.get(index).as_real() == value; });
  return is_uniform;
}

// Files spell out zero points that are all alike, or all 0. The kernels are faster without.
void shrink_zero_point(ir::Graph& graph, QuantizedOperand& operand) {
  const ir::Tensor* zero_point = operand.parts.zero_point ? operand.parts.zero_point->constant() : nullptr;
  if (!zero_point || zero_point->count() == 0) return;
  const ir::Scalar first = zero_point->get({});
  if (!is_uniformly(*zero_point, first.as_real())) return;
  operand.encoding.has_zero_point = first.as_real() != 0;
  // A whole number that a spelled-out dequantization subtracted as a float is a code again.
  const ElementType codes = operand.parts.codes->element();
  const bool is_code = is_integer(codes) && first.cast(codes).as_real() == first.as_real();
  const ir::Tensor scalar = ir::Tensor::scalar(is_code ? codes : zero_point->type, first);
  operand.parts.zero_point = operand.encoding.has_zero_point ? graph.add_constant(scalar) : nullptr;
}

// NVFP4's scales are themselves codes, under one scale for the whole tensor.
void absorb_scale(ir::Graph& graph, QuantizedOperand& operand, ir::Origins& origins) {
  const std::optional<QuantizedOperand> scale = QuantizedOperand::of(operand.parts.scale);
  if (!scale || operand.encoding.has_outer_scale) return;
  const ir::Encoding& encoding = scale->encoding;
  const bool is_plain_product = encoding.decoded == ElementType::kFloat32 &&
                                encoding.rounded == ElementType::kFloat32 && !encoding.has_outer_scale;
  const Value* zero_point = scale->parts.zero_point;
  if (!is_plain_product || scale->parts.scale->type().count() != 1 ||
      (zero_point && zero_point->scalar() != 0))
    return;
  origins.merge(operand.parts.scale->producer()->origins);
  operand.parts.scale = scale->parts.codes;
  if (scale->parts.scale->scalar() == 1) return;
  operand.encoding.has_outer_scale = true;
  operand.parts.outer_scale = graph.add(ir::Reshape{}, {scale->parts.scale});
}

// The operand that stands for `value`, if that is dequantized. Adds to `origins` what it takes over.
std::optional<QuantizedOperand> absorb(ir::Graph& graph, const Value* value, ir::Origins& origins) {
  std::optional<QuantizedOperand> operand = QuantizedOperand::of(value);
  if (!operand) return std::nullopt;
  origins.merge(value->producer()->origins);
  absorb_scale(graph, *operand, origins);
  shrink_zero_point(graph, *operand);
  return operand;
}

// Each matrix of a batch must find its scales by its own index.
std::string_view obstacle(const ir::MatMul& op, size_t operand, const ir::Encoding& encoding) {
  if (op.indexed && operand == 0) return "its rows are regrouped by expert";
  const bool spans_batch = std::any_of(encoding.block.begin(), encoding.block.end() - 2,
                                       [](int64_t extent) { return extent > 1; });
  return spans_batch ? "its blocks span several matrices of the batch" : "";
}

std::string_view obstacle(const ir::Conv& /*op*/, size_t operand, const ir::Encoding& encoding) {
  if (operand == 0)
    return ir::Conv::takes_input_in(encoding) ? "" : "its scales vary along another axis than the channels";
  return bits_of(encoding.decoded) < 32 ? "the kernel would not round its weight to half precision" : "";
}

template <class Op>
bool fuse_into_product(PassContext& context, const Node& node, std::string_view fusion) {
  ProductNode<Op> product = ProductNode<Op>::of(node);
  ir::Origins origins;
  bool changed = false;
  for (const size_t position : {0, 1}) {
    QuantizedOperand& operand = position == 0 ? product.a : product.b;
    const Value* value = operand.parts.codes;
    const auto* dequantize = value->producer_as<ir::Dequantize>();
    if (!dequantize || operand.encoding.has_scale) continue;
    if (const std::string_view why = obstacle(product.op, position, dequantize->encoding); !why.empty()) {
      context.remarks.record(fusion, value->producer()->origins, std::string(why));
      continue;
    }
    operand = absorb(context.graph, value, origins).value();
    changed = true;
  }
  if (!changed) return false;
  origins.merge(node.origins);
  context.remarks.record(fusion, origins);
  context.graph.replace(node.output(), product.add_to(context.graph, origins));
  return true;
}

bool fuse_into_gather(ir::Graph& graph, const Node& node, ir::Remarks& remarks) {
  const Value* data = node.input(0);
  ir::Origins origins;
  std::optional<QuantizedOperand> table = data->rank() == 2 ? absorb(graph, data, origins) : std::nullopt;
  if (!table) return false;
  origins.merge(node.origins);
  remarks.record("dequantize + gather", origins);

  const bool gathers_rows = node.op().as<ir::Gather>()->axis == 0;
  if (gathers_rows) table = table->transposed(graph);
  ir::Values inputs = table->encoding.inputs(table->parts);
  inputs.insert(inputs.begin() + 1, node.input(1));
  Value* result = graph.add(ir::Lookup{table->encoding}, inputs, origins);
  if (!gathers_rows) {
    ir::Axes order = ir::all_axes(result->rank());
    std::ranges::rotate(order, order.end() - 1);
    result = graph.add(ir::Transpose{order}, {result}, node.origins);
  }
  graph.replace(node.output(), result);
  return true;
}

// Whether a node's Dequantize operands all come from its own ONNX node, as MatMulNBits' does.
bool owns_its_operands(const Node& node) {
  return std::ranges::all_of(node.inputs(), [&](const Value* input) {
    return !input->producer_as<ir::Dequantize>() ||
           input->producer()->origins.names() == node.origins.names();
  });
}

bool fuse(PassContext& context, bool only_within_operators) {
  auto& [graph, remarks, worklist] = context;
  bool changed = false;
  for (const Node* node : worklist) {
    if (node->is_erased() || (only_within_operators && !owns_its_operands(*node))) continue;
    if (node->op().as<ir::MatMul>())
      changed |= fuse_into_product<ir::MatMul>(context, *node, "dequantize + matmul");
    if (node->op().as<ir::Conv>())
      changed |= fuse_into_product<ir::Conv>(context, *node, "dequantize + conv");
    if (node->op().as<ir::Gather>()) changed |= fuse_into_gather(graph, *node, remarks);
  }
  return changed;
}

}  // namespace

bool fuse_dequantize(PassContext& context) { return fuse(context, false); }
bool rejoin_quantized_operators(PassContext& context) { return fuse(context, true); }

}  // namespace tilefuse::passes
