#include <algorithm>
#include <unordered_set>

#include "ir/ops/collective.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/views.h"
#include "passes/passes.h"
#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Value;

constexpr std::string_view kFusion = "merged projections";

// (x · weight + bias) * scale, where all but x are constants, and the last two may be absent.
struct Projection {
  MatMulNode matmul;
  Value* bias = nullptr;
  Value* scale = nullptr;
  Value* result;
  ir::Origins origins;

  int64_t columns() const { return matmul.b.parts.codes->constant()->shape.back(); }
};

// If all that happens to the projection is `function` with one constant for each column, takes that in.
Value* extend(Projection& projection, Function function) {
  const ir::Node* next = projection.result->sole_consumer();
  const auto* elementwise = next ? next->op().as<ir::Elementwise>() : nullptr;
  if (!elementwise || elementwise->function != function ||
      next->output()->type() != projection.result->type()) {
    return nullptr;
  }
  Value* other = next->input(next->input(0) == projection.result ? 1 : 0);
  if (!other->constant() || (other->rank() > 0 && other->constant()->count() != other->shape().back()))
    return nullptr;
  projection.result = next->output();
  projection.origins.merge(next->origins);
  return other;
}

// Whether the weight is a constant matrix whose columns have nothing in common but a zero point.
bool has_own_columns(const QuantizedOperand& weight) {
  const ir::Encoding& encoding = weight.encoding;
  return weight.parts.codes->rank() == 2 &&
         std::ranges::all_of(encoding.inputs(weight.parts), &Value::constant) &&
         (!encoding.has_scale || (encoding.block.back() == 1 && !encoding.has_outer_scale));
}

std::optional<Projection> as_projection(const ir::Use& use) {
  const ir::Node& node = *use.node;
  const auto* op = node.op().as<ir::MatMul>();
  if (!op || !op->epilogue.empty() || use.operand != 0 || !ir::is_float32_or_half(node.output()->element()))
    return std::nullopt;
  Projection projection{.matmul = MatMulNode::of(node), .result = node.output(), .origins = node.origins};
  if (!has_own_columns(projection.matmul.b)) return std::nullopt;
  projection.bias = extend(projection, Function::kAdd);
  projection.scale = extend(projection, Function::kMul);
  return projection;
}

// Whether two products differ only in their columns. Weights of different depths cannot both suit x, but
// only a run may show that.
bool are_alike(const MatMulNode& first, const MatMulNode& second) {
  const auto can_be_joined = [](const Value* one, const Value* other) {
    return one == other || (one->rank() == 2 && other->rank() == 2 && one->element() == other->element() &&
                            one->shape()[0] == other->shape()[0]);
  };
  const ir::Encoding& encoding = first.b.encoding;
  return first.a == second.a && first.op.int8_activations == second.op.int8_activations &&
         first.op.bfloat16_activations == second.op.bfloat16_activations &&
         first.op.rotated == second.op.rotated && encoding == second.b.encoding &&
         std::ranges::equal(encoding.inputs(first.b.parts), encoding.inputs(second.b.parts), can_be_joined);
}

// Whether a chain of elementwise ops leads from here to the rows of a matmul that can take it as its
// prologue.
bool leads_to_prologue(const Value* value) {
  const ir::Node* next = value->sole_consumer();
  while (next && next->op().as<ir::Elementwise>()) next = (value = next->output())->sole_consumer();
  const auto* matmul = next ? next->op().as<ir::MatMul>() : nullptr;
  return matmul && next->input(0) == value && matmul->suits_prologue(ir::types_of(next->inputs()));
}

// Why a slice of a merged product would serve this projection worse than a product of its own.
std::string obstacle(const Projection& projection, bool takes_gates) {
  if (projection.result->is_graph_output())
    return "it is an output of the model, and would have to be copied out";
  const ir::Node* next = projection.result->sole_consumer();
  if (next && next->op().as<ir::Elementwise>() && !(takes_gates && leads_to_prologue(projection.result)))
    return "it would lose its own epilogue, " + ir::describe(next->origins);
  if (next && next->op().as<ir::AllReduce>())
    return "it would lose its all-reduce, " + ir::describe(next->origins);
  return "";
}

// Tensors side by side along their last axis.
Value* join(ir::Graph& graph, std::span<const ir::TensorView> parts) {
  ir::Extents shape = parts.front().shape;
  shape.back() = 0;
  for (const ir::TensorView& part : parts) shape.back() += part.shape.back();
  const ir::Tensor joined = ir::Tensor::allocate(parts.front().type, shape);
  ir::Concat{std::ssize(shape) - 1}.evaluate({parts, std::array<ir::TensorView, 1>{joined}});
  return graph.add_constant(joined);
}

QuantizedOperand join_weights(ir::Graph& graph, std::span<const Projection> projections) {
  QuantizedOperand joined = projections.front().matmul.b;
  using Operand = ir::QuantizedTensor<Value*>;
  for (Value* Operand::* part : {&Operand::codes, &Operand::scale, &Operand::zero_point}) {
    if (!(joined.parts.*part) || (joined.parts.*part)->rank() == 0) continue;
    std::vector<ir::TensorView> tensors;
    for (const Projection& projection : projections)
      tensors.push_back(*(projection.matmul.b.parts.*part)->constant());
    joined.parts.*part = join(graph, tensors);
  }
  return joined;
}

// Every projection's bias or scale. `neutral` stands in where a projection has none.
Value* join_vectors(ir::Graph& graph, std::span<const Projection> projections, Value* Projection::* part,
                    double neutral) {
  const ir::Tensor filler =
      ir::Tensor::scalar(projections.front().result->element(), ir::Scalar::real(neutral));
  std::vector<ir::TensorView> vectors;
  for (const Projection& projection : projections) {
    std::array<ir::TensorView, 1> source{projection.*part ? *(projection.*part)->constant() : filler};
    ir::coalesce_axes(source, 0, 1);
    vectors.push_back(source[0].broadcast_to({projection.columns()}));
  }
  return join(graph, vectors);
}

void merge(ir::Graph& graph, std::span<const Projection> projections, const ir::Origins& origins) {
  MatMulNode matmul = projections.front().matmul;
  matmul.b = join_weights(graph, projections);
  Value* merged = matmul.add_to(graph, origins);
  const auto apply = [&](Function function, Value* Projection::* part, double neutral) {
    if (std::ranges::none_of(projections, part)) return;
    merged = graph.add(ir::Elementwise{function}, {merged, join_vectors(graph, projections, part, neutral)},
                       origins);
  };
  apply(Function::kAdd, &Projection::bias, -0.0);  // Adding +0 would change -0.
  apply(Function::kMul, &Projection::scale, 1);

  int64_t start = 0;
  for (const Projection& projection : projections) {
    const int64_t columns = projection.columns();
    graph.replace(projection.result,
                  graph.add(ir::Slice{std::ssize(merged->shape()) - 1, start, columns}, {merged}));
    start += columns;
  }
}

bool merge_projections_of(ir::Graph& graph, Value* x, bool takes_gates, ir::Remarks& remarks) {
  std::vector<Projection> projections;
  for (const ir::Use& use : x->uses()) {
    std::optional<Projection> projection = as_projection(use);
    if (projection && (projections.empty() || are_alike(projection->matmul, projections[0].matmul))) {
      projections.push_back(std::move(*projection));
    }
  }
  if (projections.size() < 2) return false;

  std::erase_if(projections, [&](const Projection& projection) {
    const std::string reason = obstacle(projection, takes_gates);
    if (!reason.empty()) remarks.record(kFusion, projection.origins, reason);
    return !reason.empty();
  });
  if (projections.size() < 2) return false;

  ir::Origins origins;
  for (const Projection& projection : projections) origins.merge(projection.origins);
  merge(graph, projections, origins);
  remarks.record(kFusion, origins);
  return true;
}

bool merge_all(PassContext& context, bool takes_gates) {
  bool changed = false;
  std::unordered_set<const Value*> seen;
  for (const ir::Node* node : context.worklist) {
    if (!node->is_erased() && node->op().as<ir::MatMul>() && seen.insert(node->input(0)).second) {
      changed |= merge_projections_of(context.graph, node->input(0), takes_gates, context.remarks);
    }
  }
  return changed;
}

}  // namespace

bool merge_projections(PassContext& context) { return merge_all(context, /*takes_gates=*/false); }

bool merge_projections_and_gates(PassContext& context) { return merge_all(context, /*takes_gates=*/true); }

}  // namespace tilefuse::passes
