#include "passes/quantization/quantize_weights.h"

#include <algorithm>
#include <map>

#include "ir/ops/indexing.h"
#include "passes/quantization/quantized_operand.h"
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

bool is_excluded(const Node& node, const Precision& precision) {
  return std::ranges::any_of(precision.excluded,
                             [&](const std::string& pattern) { return is_named(node, pattern); });
}

void set_activations(ir::Graph& graph, const Node& node, bool int8) {
  MatMulNode matmul = MatMulNode::of(node);
  matmul.op.int8_activations = int8;
  graph.replace(node.output(), matmul.add_to(graph, node.origins));
}

// The constant that `value` is, or that it merely widens; otherwise null.
const Value* float_weight(const Value* value) {
  const std::optional<QuantizedOperand> cast = QuantizedOperand::of(value);
  if (cast && cast->encoding.parameter_count() == 1 && cast->parts.scale->scalar() == 1)
    value = cast->parts.codes;
  return value->constant() && ir::is_float32_or_half(value->element()) ? value : nullptr;
}

ir::TensorView transposed(const ir::TensorView& matrix) { return matrix.transposed(ir::Axes{1, 0}); }

class WeightQuantizer {
 public:
  WeightQuantizer(ir::Graph& graph, const Precision& precision) : graph_(graph), precision_(precision) {}

  void run() {
    std::vector<Operand> operands;
    for (Node* node : graph_.sorted_nodes()) {
      if (is_excluded(*node, precision_)) continue;
      if (const std::optional<Operand> operand = weight_of(*node)) {
        if (readers_[*operand].empty()) operands.push_back(*operand);
        readers_[*operand].push_back(node);
      }
      const auto* gather = node->op().as<ir::Gather>();
      if (gather && gather->axis == 0 && node->input(0)->rank() == 2) lookups_.push_back(node);
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      const std::optional<QuantizedLayer> layer = replace(operands[i]);
      if (layer && precision_.on_layer)
        precision_.on_layer(*layer, static_cast<double>(i + 1) / static_cast<double>(operands.size()));
    }
  }

 private:
  // A value, and the side of a product that it is on, which decides the axis of its blocks.
  using Operand = std::pair<const Value*, size_t>;
  static constexpr size_t kLeft = 0;
  static constexpr size_t kRight = 1;

  static std::optional<Operand> weight_of(const Node& node) {
    if (!node.op().as<ir::MatMul>()) return std::nullopt;
    for (const size_t side : {kRight, kLeft}) {
      const Value* weight = float_weight(node.input(side));
      if (!weight || weight->constant()->count() == 0) continue;
      if (side == kRight || weight->rank() == 2) return Operand{node.input(side), side};
    }
    return std::nullopt;
  }

  std::optional<QuantizedLayer> replace(const Operand& operand) {
    const auto [value, side] = operand;
    const std::vector<Node*>& readers = readers_[operand];
    const ir::Tensor stored = *float_weight(value)->constant();
    const ir::TensorView exact = side == kRight ? ir::TensorView(stored) : transposed(stored);
    QuantizedLayer layer{.shape = stored.shape, .bytes_before = ir::byte_count(stored.type, stored.shape)};
    for (const Node* reader : readers) layer.nodes.merge(reader->origins);

    std::vector<Node*> tied = lookups_;
    std::erase_if(tied, [&](const Node* lookup) {
      const Value* table = float_weight(lookup->input(0));
      return !table || lookup->output()->element() != value->element() ||
             !ir::are_same_matrix(transposed(*table->constant()), exact);
    });
    const auto rounds = [](const Node* node) { return node->op().as<ir::MatMul>()->int8_activations; };
    const bool may_rotate = side == kRight && tied.empty() && std::ranges::all_of(readers, rounds);
    const std::optional<Treatment> treatment =
        precision_.recipe({layer.nodes, stored.type, stored.shape, may_rotate});
    if (!treatment) return std::nullopt;
    const bool rotates = may_rotate && treatment->rotates;
    QuantizedWeight quantized =
        with_context(ir::describe(layer.nodes), [&] { return quantize(exact, treatment->format, rotates); });
    quantized.encoding.decoded = value->element();
    layer.relative_error = quantized.relative_error;

    ir::Values inputs;
    for (const ir::Tensor& part : quantized.encoding.inputs(quantized.parts)) {
      inputs.push_back(graph_.add_constant(part));
      layer.bytes_after += ir::byte_count(part.type, part.shape);
    }
    const QuantizedOperand weight{quantized.encoding,
                                  quantized.encoding.parts<Value*>(inputs[0], std::span(inputs).subspan(1))};
    for (Node* reader : readers) {
      if (rotates) {
        fuse_rotated(*reader, weight);
      } else {
        feed(reader, side, side == kRight ? weight : weight.transposed(graph_));
      }
    }
    for (Node* lookup : tied) {
      feed(lookup, 0, weight.transposed(graph_));
      layer.nodes.merge(lookup->origins);
    }
    return layer;
  }

  // A rotated weight means nothing without its matmul, so it is never a value of its own.
  void fuse_rotated(const Node& reader, const QuantizedOperand& weight) {
    MatMulNode matmul = MatMulNode::of(reader);
    matmul.b = weight;
    matmul.op.rotated = true;
    graph_.replace(reader.output(), matmul.add_to(graph_, reader.origins));
  }

  void feed(Node* reader, size_t position, const QuantizedOperand& operand) {
    Value* old = reader->input(position);
    graph_.set_input(reader, position, operand.dequantize(graph_, reader->origins));
    graph_.erase_if_unused(old);
  }

  ir::Graph& graph_;
  const Precision& precision_;
  std::map<Operand, std::vector<Node*>> readers_;
  std::vector<Node*> lookups_;
};

}  // namespace

Recipe uniform_recipe(const WeightFormat& format) {
  // Against weights of fewer bits, the activations' rounding is too small an error for a rotation to matter.
  const bool rotates =
      format.codes == ElementType::kInt8 && format.block_size % ir::MatMul::kIntegerStep == 0;
  return [=](const Weight& weight) -> std::optional<Treatment> {
    if (bits_of(weight.type) <= bits_of(format.codes)) return std::nullopt;
    return Treatment{format, rotates && weight.may_rotate};
  };
}

void check_exclusions(const ir::Graph& graph, const Precision& precision) {
  std::vector<Node*> nodes = graph.sorted_nodes();
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const ir::Graph& body : nodes[i]->bodies)
      std::ranges::copy(body.sorted_nodes(), std::back_inserter(nodes));
  }
  for (const std::string& pattern : precision.excluded) {
    if (std::ranges::any_of(nodes, [&](const Node* node) { return is_named(*node, pattern); })) continue;
    ir::Origins matmuls;
    for (const Node* node : nodes) {
      if (node->op().as<ir::MatMul>()) matmuls.merge(node->origins);
    }
    fail(ErrorKind::kInvalidArgument, "no node matches the exclusion {}; the matmuls are {}", quote(pattern),
         quote_list(matmuls.names()));
  }
}

void quantize_weights(ir::Graph& graph, const Precision& precision) {
  if (precision.recipe) WeightQuantizer(graph, precision).run();
}

void choose_activations(ir::Graph& graph, const Precision& precision) {
  if (!precision.int8_activations) return;
  for (const Node* node : graph.sorted_nodes()) {
    if (node->op().as<ir::MatMul>() && !is_excluded(*node, precision))
      set_activations(graph, *node, *precision.int8_activations);
  }
}

void settle_activations(ir::Graph& graph, ir::Remarks& remarks) {
  constexpr std::string_view kFusion = "int8 activations";
  for (const Node* node : graph.sorted_nodes()) {
    const auto* op = node->op().as<ir::MatMul>();
    if (!op || !op->int8_activations) continue;
    const ir::Types types = ir::types_of(node->inputs());
    if (op->rounding_block(types) > 0 || op->is_integer_product(types)) {
      remarks.record(kFusion, node->origins);
      continue;
    }
    if (op->a.has_scale && !op->b.has_scale) {
      remarks.record(kFusion, node->origins, "its quantized operand is on the left");
    } else if (op->b.has_scale || node->input(1)->constant()) {
      remarks.record(kFusion, node->origins,
                     ir::has_integer_products(types[1].element)
                         ? "its blocks along K are no multiple of 8, or its zero points are not codes"
                         : fmt::format("its weight is {}, not integers or FP4", types[1].element));
    }
    set_activations(graph, *node, false);
  }
}

}  // namespace tilefuse::passes
