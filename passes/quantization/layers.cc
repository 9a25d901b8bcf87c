#include "passes/quantization/layers.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "passes/passes.h"
#include "passes/quantization/quantized_operand.h"
#include "passes/quantization/quantizer.h"
#include "support/error.h"
#include "support/node_patterns.h"
#include "support/text.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;

bool is_named(const Node& node, const std::string& pattern) {
  return std::ranges::any_of(node.origins.names(),
                             [&](const std::string& name) { return names(pattern, name); });
}

const Value* before_widening(const Value* value) {
  const std::optional<QuantizedOperand> cast = QuantizedOperand::of(value);
  return cast && cast->encoding.parameter_count() == 1 && cast->parts.scale->scalar() == 1 ? cast->parts.codes
                                                                                           : value;
}

// The constant that `value` is, or that it merely widens; otherwise null.
const ir::Tensor* float_weight(const Value* value) {
  const ir::Tensor* constant = before_widening(value)->constant();
  return constant && constant->count() > 0 && ir::is_float32_or_half(constant->type) ? constant : nullptr;
}

// The same as a list of one, or else the parts of a stack that is yet to be joined.
std::vector<ir::Tensor> float_parts(const Value* value) {
  if (const ir::Tensor* whole = float_weight(value)) return {*whole};
  value = before_widening(value);
  const auto* transpose = value->producer_as<ir::Transpose>();
  if (transpose && transpose->permutation[0] == 0) value = value->producer()->input(0);
  if (!value->producer() || !is_large_stack(*value->producer())) return {};
  std::vector<ir::Tensor> parts;
  for (const Value* part : value->producer()->inputs()) {
    const ir::Tensor& stored = *part->constant();
    parts.push_back(transpose ? ir::Tensor{stored.transposed(transpose->permutation), stored.owner} : stored);
  }
  return parts;
}

// Whether a gathered row is used as a vector of features. Factors, such as rotary positions' cosines, would
// pass their error on to every layer.
bool is_used_as_embedding(const Value& value, int reach) {
  if (value.is_graph_output()) return true;
  return reach > 0 && std::ranges::any_of(value.uses(), [&](const ir::Use& use) {
           const ir::Op& op = use.node->op();
           const auto* elementwise = op.as<ir::Elementwise>();
           if (op.as<ir::MatMul>() || op.as<ir::Normalize>() || op.as<ir::Reduce>() ||
               (elementwise && elementwise->function == ir::Function::kAdd))
             return true;
           const auto is_constant_or_it = [&](const Value* input) {
             return input == &value || input->constant();
           };
           const bool passes_on = op.traits().moves_elements ||
                                  (elementwise && std::ranges::all_of(use.node->inputs(), is_constant_or_it));
           return passes_on && is_used_as_embedding(*use.node->output(), reach - 1);
         });
}

// A table of few rows, as of positions or of token types, is small, and each row is read often.
bool is_large_table(const Node& gather) {
  constexpr int64_t kLeastRowsPerColumn = 3;
  constexpr int kReach = 6;
  const ir::Extents& shape = float_weight(gather.input(0))->shape;
  return shape[1] >= ir::kRotationBlock && shape[0] >= kLeastRowsPerColumn * shape[1] &&
         is_used_as_embedding(*gather.output(), kReach);
}

class LayerFinder {
 public:
  LayerFinder(ir::Graph& graph, Exclusions excluded) : graph_(graph) {
    for (Node* node : graph.sorted_nodes()) {
      const auto* gather = node->op().as<ir::Gather>();
      if (gather && gather->axis == 0 && node->input(0)->rank() == 2 && float_weight(node->input(0))) {
        if (!is_excluded(*node, excluded)) gathers_.push_back(node);
      } else if (const std::optional<size_t> side = side_of_weight(*node)) {
        is_excluded(*node, excluded) ? kept_.push_back(weight_of(*node, *side)) : add_reader(node, *side);
      }
    }
    for (Node* gather : gathers_) add_gather(gather);
  }

  void group_into(std::vector<Layer>& layers, int bits) && {
    std::map<std::pair<const Value*, int64_t>, size_t> by_input;
    for (Weight& weight : weights_) {
      if (bits_of(weight.stored.type) <= bits) continue;
      Layer layer = layer_of(std::move(weight));
      const size_t position =
          layer.input ? by_input.try_emplace({layer.input, layer.depth()}, layers.size()).first->second
                      : layers.size();
      position == layers.size() ? layers.push_back(std::move(layer))
                                : layers[position].weights.push_back(std::move(layer.weights.front()));
    }
  }

 private:
  static std::optional<size_t> side_of_weight(const Node& node) {
    if (!node.op().as<ir::MatMul>()) return std::nullopt;
    if (!float_parts(node.input(1)).empty()) return 1;
    if (node.op().as<ir::MatMul>()->indexed) return std::nullopt;
    if (float_weight(node.input(0)) && node.input(0)->rank() == 2) return 0;
    return std::nullopt;
  }

  static Weight weight_of(const Node& node, size_t side) {
    const std::vector<ir::Tensor> parts = float_parts(node.input(side));
    return {.stored = parts.front(), .is_transposed = side == 0, .further = {parts.begin() + 1, parts.end()}};
  }

  // The side of a product that a weight is on decides the axis of its blocks.
  void add_reader(Node* node, size_t side) {
    const auto [found, is_new] = positions_.try_emplace({node->input(side), side}, weights_.size());
    if (is_new) weights_.push_back(weight_of(*node, side));
    weights_[found->second].readers.push_back(node);
  }

  void add_gather(Node* gather) {
    const ir::Tensor& table = *float_weight(gather->input(0));
    const auto is_tied = [&](const Weight& weight) {
      return ir::are_same_matrix(table.transposed(ir::Axes{1, 0}), weight.values());
    };
    if (const auto tied = std::ranges::find_if(weights_, is_tied); tied != weights_.end()) {
      tied->readers.push_back(gather);
    } else if (is_large_table(*gather) && std::ranges::none_of(kept_, is_tied)) {
      weights_.push_back({table, true, {gather}});
    }
  }

  Layer layer_of(Weight weight) const {
    std::unordered_set<const Value*> inputs;
    bool can_change_basis = weight.stored.rank() == 2;
    for (const Node* reader : weight.readers) {
      const auto* matmul = reader->op().as<ir::MatMul>();
      if (!matmul) continue;
      inputs.insert(reader->input(0));
      can_change_basis &= !weight.is_transposed && !matmul->a.has_scale;
    }
    return {&graph_,
            can_change_basis && inputs.size() == 1 ? *inputs.begin() : nullptr,
            {std::move(weight)},
            can_change_basis};
  }

  ir::Graph& graph_;
  std::vector<Weight> weights_;
  std::map<std::pair<const Value*, size_t>, size_t> positions_;
  std::vector<Weight> kept_;  // Of excluded matmuls. A table that is tied to one shares its bytes.
  std::vector<Node*> gathers_;
};

}  // namespace

bool is_excluded(const Node& node, Exclusions excluded) {
  return std::ranges::any_of(excluded, [&](const std::string& pattern) { return is_named(node, pattern); });
}

void check_exclusions(std::span<ir::Graph* const> models, Exclusions excluded) {
  if (excluded.empty()) return;
  std::vector<Node*> nodes;
  for (ir::Graph* model : models) {
    for (ir::Graph* graph : graphs_in(*model))
      std::ranges::copy(graph->sorted_nodes(), std::back_inserter(nodes));
  }
  for (const std::string& pattern : excluded) {
    if (std::ranges::any_of(nodes, [&](const Node* node) { return is_named(*node, pattern); })) continue;
    ir::Origins matmuls;
    for (const Node* node : nodes) {
      if (node->op().as<ir::MatMul>()) matmuls.merge(node->origins);
    }
    fail(ErrorKind::kInvalidArgument, "no node matches the exclusion {}; the matmuls are {}", quote(pattern),
         quote_list(matmuls.names()));
  }
}

std::vector<ir::Graph*> graphs_in(ir::Graph& model) {
  std::vector<ir::Graph*> graphs{&model};
  for (size_t next = 0; next < graphs.size(); ++next) {
    for (Node* control : graphs[next]->controls()) {
      for (ir::Graph& body : control->bodies) graphs.push_back(&body);
    }
  }
  return graphs;
}

ir::Extents Weight::shape() const {
  ir::Extents whole = values().shape;
  for (const ir::Tensor& part : further) whole[0] += part.shape[0];
  return whole;
}

std::vector<ir::TensorView> Weight::matrices() const {
  std::vector<ir::TensorView> all = matrices_in(values());
  for (const ir::Tensor& part : further) std::ranges::copy(matrices_in(part), std::back_inserter(all));
  return all;
}

ir::Origins Weight::nodes() const {
  ir::Origins all;
  for (const Node* reader : readers) all.merge(reader->origins);
  return all;
}

int64_t Layer::depth() const {
  const ir::Extents shape = weights.front().values().shape;
  return shape[shape.size() - 2];
}

int64_t Layer::columns() const {
  int64_t count = 0;
  for (const Weight& weight : weights) count += weight.shape().product() / depth();
  return count;
}

std::vector<Layer> find_layers(ir::Graph& model, Exclusions excluded, int bits) {
  std::vector<Layer> layers;
  for (ir::Graph* graph : graphs_in(model)) LayerFinder(*graph, excluded).group_into(layers, bits);
  return layers;
}

}  // namespace tilefuse::passes
