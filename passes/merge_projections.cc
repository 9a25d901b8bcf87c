#include <algorithm>
#include <unordered_set>

#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "ir/ops/views.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Value;

constexpr std::string_view kFusion = "merged projections";

// (x · weight + bias) * scale, where all but x are constants, and the last two may be absent.
struct Projection {
  Value* weight;
  Value* bias = nullptr;
  Value* scale = nullptr;
  Value* result;
  ir::Origins origins;

  int64_t columns() const { return weight->constant()->shape.back(); }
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
  ir::merge_origins(projection.origins, next->origins);
  return other;
}

std::optional<Projection> as_projection(const ir::Use& use) {
  const ir::Node& node = *use.node;
  const auto* matmul = node.op().as<ir::MatMul>();
  if (!matmul || !matmul->epilogue.empty() || use.operand != 0 || !node.input(1)->constant() ||
      node.input(1)->rank() != 2 || !ir::is_float32_or_half(node.output()->element())) {
    return std::nullopt;
  }
  Projection projection{.weight = node.input(1), .result = node.output(), .origins = node.origins};
  projection.bias = extend(projection, Function::kAdd);
  projection.scale = extend(projection, Function::kMul);
  return projection;
}

// Why a slice of a merged product would serve this projection worse than a product of its own.
std::string obstacle(const Projection& projection) {
  if (projection.result->is_graph_output())
    return "it is an output of the model, and would have to be copied out";
  const ir::Node* next = projection.result->sole_consumer();
  if (next && next->op().as<ir::Elementwise>())
    return "it would lose its own epilogue, " + ir::describe(next->origins);
  return "";
}

// One part of every projection side by side. `neutral` stands in where a projection lacks that part.
Value* side_by_side(ir::Graph& graph, std::span<const Projection> projections, Value* Projection::* part,
                    const ir::Extents& leading_shape, double neutral) {
  ir::Extents shape = leading_shape;
  shape.push_back(0);
  for (const Projection& projection : projections) shape.back() += projection.columns();
  const ElementType type = projections.front().weight->element();
  const ir::Tensor joined = ir::Tensor::allocate(type, shape);
  const ir::Tensor filler = ir::Tensor::scalar(type, ir::Scalar::real(neutral));

  int64_t start = 0;
  for (const Projection& projection : projections) {
    std::array<ir::TensorView, 1> source{projection.*part ? *(projection.*part)->constant() : filler};
    if (leading_shape.empty()) ir::coalesce_axes(source, 0, 1);
    const ir::TensorView target = joined.narrowed(shape.size() - 1, start, projection.columns());
    ir::copy_elements(source[0].broadcast_to(target.shape), target);
    start += projection.columns();
  }
  return graph.add_constant(joined);
}

void merge(ir::Graph& graph, Value* x, std::span<const Projection> projections, const ir::Origins& origins) {
  const int64_t depth = projections.front().weight->constant()->shape[0];
  Value* merged = graph.add(ir::MatMul{},
                            {x, side_by_side(graph, projections, &Projection::weight, {depth}, 0)}, origins);
  const auto apply = [&](Function function, Value* Projection::* part, double neutral) {
    if (std::ranges::none_of(projections, part)) return;
    merged = graph.add(ir::Elementwise{function},
                       {merged, side_by_side(graph, projections, part, {}, neutral)}, origins);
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

bool merge_projections_of(ir::Graph& graph, Value* x, ir::Remarks& remarks) {
  std::vector<Projection> projections;
  for (const ir::Use& use : x->uses()) {
    std::optional<Projection> projection = as_projection(use);
    // Weights of different depths cannot both suit x, but only a run may show that.
    if (projection &&
        (projections.empty() || projection->weight->shape()[0] == projections[0].weight->shape()[0])) {
      projections.push_back(std::move(*projection));
    }
  }
  if (projections.size() < 2) return false;

  std::erase_if(projections, [&](const Projection& projection) {
    const std::string reason = obstacle(projection);
    if (!reason.empty()) remarks.record(kFusion, projection.origins, reason);
    return !reason.empty();
  });
  if (projections.size() < 2) return false;

  ir::Origins origins;
  for (const Projection& projection : projections) ir::merge_origins(origins, projection.origins);
  merge(graph, x, projections, origins);
  remarks.record(kFusion, origins);
  return true;
}

}  // namespace

bool merge_projections(ir::Graph& graph, ir::Remarks& remarks) {
  bool changed = false;
  std::unordered_set<const Value*> seen;
  for (const ir::Node* node : graph.sorted_nodes()) {
    if (!node->is_erased() && node->op().as<ir::MatMul>() && seen.insert(node->input(0)).second) {
      changed |= merge_projections_of(graph, node->input(0), remarks);
    }
  }
  return changed;
}

}  // namespace tilefuse::passes
