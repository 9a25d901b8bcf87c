// Attention whose scores and probabilities pass through graphs of the model's.
#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/reductions.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;

// What the graph in an attribute makes of x, or x itself if there is none.
Value* modified(NodeView& node, std::string_view attribute, Value* x) {
  const std::optional<Subgraph> modifier = node.optional_attribute<Subgraph>(attribute);
  if (!modifier) return x;
  const ir::Values results =
      as_tensors(node.inline_graph(*modifier, {x}, modifier->captures), "its graph's output");
  if (results.size() != 1 || results[0]->element() != x->element())
    fail(ErrorKind::kInvalidModel, "its {} must give one tensor of {}", attribute, x->element());
  require_shape(node, results[0], fmt::format("result of {}", attribute), x->shape());
  return node.reshape(results[0], x->shape());
}

Results flex_attention(NodeView& node) {
  Value* q = node.input(0);
  Value* k = node.input(1);
  Value* v = node.input(2);
  for (const Value* input : {q, k, v}) require_rank(input, "query, key or value", 4);
  require_floats(q, "queries");
  AttentionOptions options{.scale = node.optional_attribute<float>("scale"),
                           .softmax_type = type_attribute(node, "softmax_precision")};
  if (!options.scale && !q->shape()[3].constant()) {
    q = node.apply(ir::Function::kMul, {q, inverse_root(node, q->shape()[3], q->element())});
    options.scale = 1;
  }
  const AttentionStages plain = attend(node, q, k, v, options);
  if (!node.has_attribute("score_mod") && !node.has_attribute("prob_mod")) return plain.result;

  const ElementType precision = options.softmax_type.value_or(
      q->element() == ElementType::kFloat64 ? q->element() : ElementType::kFloat32);
  Value* scores = modified(node, "score_mod", node.cast(plain.product, precision));
  Value* weights = modified(node, "prob_mod", node.add(ir::Softmax{}, {scores}));
  // The heads that share their values are more rows of one product.
  const ir::Shape& shape = weights->shape();
  const ir::Size groups = v->shape()[1];
  weights =
      node.reshape(weights, {shape[0], groups, floor_div(shape[1], max(groups, 1)) * shape[2], shape[3]});
  Value* result = node.add(ir::MatMul{}, {weights, node.cast(v, precision)});
  return node.cast(node.reshape(result, plain.result->shape()), q->element());
}

}  // namespace

OperatorTable flex_attention_operators() { return {{"ai.onnx.preview.FlexAttention", flex_attention}}; }

}  // namespace tilefuse::frontend
