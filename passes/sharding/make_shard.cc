// The parts that a rank needs are worked out from the collectives up, and then built from the inputs down.
// A part of a whole value is a slice, which folding turns into a smaller weight if it is a constant.
#include <map>
#include <ranges>
#include <utility>

#include "ir/ops/collective.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/views.h"
#include "passes/sharding/sharding.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using ir::Values;
using Role = SplitNode::Role;

class ShardBuilder {
 public:
  ShardBuilder(const ir::Graph& model, const Sharding& sharding, int rank)
      : model_(model), sharding_(sharding), rank_(rank) {}

  ir::Graph build() && {
    const ir::Signature& signature = model_.signature();
    shard_.signature().symbols = signature.symbols;
    shard_.signature().checks = signature.checks;
    for (const auto [port, input] : std::views::zip(signature.inputs, model_.inputs()))
      wholes_[input] = shard_.add_input(port.name, port.type);

    const std::vector<Node*> order = model_.sorted_nodes();
    for (const Node* node : std::views::reverse(order)) ask_for_parts(*node);
    for (const Node* node : order) add(*node);

    for (const auto [port, output] : std::views::zip(signature.outputs, model_.outputs()))
      shard_.add_output(port.name, whole(output));
    shard_.erase_dead_code();
    return std::move(shard_);
  }

 private:
  const SplitNode* split_of(const Node* node) const {
    const auto found = sharding_.nodes.find(node);
    return found == sharding_.nodes.end() ? nullptr : &found->second;
  }
  const SplitNode* inner_producer(const Value* value) const {
    const SplitNode* how = split_of(value->producer());
    return how && how->role == Role::kInner ? how : nullptr;
  }

  void ask_for_parts(const Node& node) {
    const SplitNode* how = split_of(&node);
    if (!how) return;
    if (how->role != Role::kInner) parts_[&node][how->parts[rank_]];
    for (const Interval part : std::views::keys(parts_[&node])) {
      for (const auto [input, link] : std::views::zip(node.inputs(), how->split.links)) {
        const SplitNode* source = inner_producer(input);
        if (source) parts_[input->producer()][source->split.widen(link->follow(part))];
      }
    }
  }

  Value* whole(const Value* value) {
    Value*& copy = wholes_[value];
    return copy ? copy : copy = shard_.add_constant(*value->constant());
  }

  Value* part_of(const Value* value, const Dimension& dimension, Interval part) {
    const SplitNode* source = inner_producer(value);
    const Interval held = source ? source->split.widen(part) : Interval{0, dimension.extent};
    Value* holder = source ? parts_.at(value->producer()).at(held) : whole(value);
    if (held == part) return holder;

    const auto axis = static_cast<int64_t>(dimension.axis);
    const int64_t start = part.begin - held.begin;
    if (dimension.outer == 1) return shard_.add(ir::Slice{axis, start, part.size()}, {holder});
    ir::Shape factored = dimension.narrowed(value->shape(), 1);
    factored.insert(factored.begin() + axis + 1, held.size());
    holder =
        shard_.add(ir::Slice{axis + 1, start, part.size()}, {shard_.add(ir::Reshape{factored}, {holder})});
    return shard_.add(ir::Reshape{dimension.narrowed(value->shape(), part.size())}, {holder});
  }

  Values inputs_for(const Node& node, const Split& split, Interval part) {
    Values inputs;
    for (const auto [input, link] : std::views::zip(node.inputs(), split.links))
      inputs.push_back(link ? part_of(input, link->dimension, link->follow(part)) : whole(input));
    return inputs;
  }

  void add(const Node& node) {
    const SplitNode* how = split_of(&node);
    if (!how) return add_whole(node);
    for (auto& [part, value] : parts_[&node]) {
      const Values inputs = inputs_for(node, how->split, part);
      const Dimension& dimension = how->split.dimension;
      value = how->role == Role::kSummed
                  ? add_summed(node, inputs)
                  : shard_.add(node.op().for_part(dimension.axis,
                                                  dimension.narrowed(node.output()->shape(), part.size())),
                               inputs, node.origins);
      if (how->role == Role::kGathered) value = add_gathered(node, *how, value);
      if (how->role != Role::kInner) wholes_[node.output()] = value;
    }
  }

  void add_whole(const Node& node) {
    Values inputs;
    for (const Value* input : node.inputs()) inputs.push_back(whole(input));
    const Node* copy = shard_.add_node(node.op(), inputs, node.origins);
    for (const auto [from, to] : std::views::zip(node.outputs(), copy->outputs())) wholes_[from] = to;
  }

  // Terms in half precision are kept in float32: each could overflow although their sum does not.
  Value* add_summed(const Node& node, const Values& inputs) {
    ir::MatMul term = *node.op().as<ir::MatMul>();
    const ElementType type = term.product_type(inputs[0]->element());
    const bool is_half = is_float(type) && type != ElementType::kFloat32;
    const ir::Program epilogue = std::exchange(
        term.epilogue, is_half ? ir::Program::of(ir::Function::kCast, std::array{type}, ElementType::kFloat32)
                               : ir::Program());

    const auto first_side = inputs.begin() + term.operand_count();
    Value* sum = shard_.add(term, {inputs.begin(), first_side}, node.origins);
    sum = shard_.add(ir::AllReduce{.sequence = ++collectives_}, {sum}, node.origins);
    if (is_half) sum = shard_.add(ir::Elementwise{ir::Function::kCast, type}, {sum}, node.origins);
    if (epilogue.empty()) return sum;
    Values arguments{sum};
    arguments.insert(arguments.end(), first_side, inputs.end());
    return shard_.add(ir::Map{epilogue}, arguments, node.origins);
  }

  Value* add_gathered(const Node& node, const SplitNode& how, Value* columns) {
    ir::AllGather gather{.rank = rank_, .sequence = ++collectives_};
    for (const Interval part : how.parts) gather.widths.push_back(part.size());
    return shard_.add(gather, {columns}, node.origins);
  }

  const ir::Graph& model_;
  const Sharding& sharding_;
  int rank_;
  ir::Graph shard_;
  std::unordered_map<const Value*, Value*> wholes_;
  std::unordered_map<const Node*, std::map<Interval, Value*>> parts_;
  int64_t collectives_ = 0;
};

}  // namespace

ir::Graph make_shard(const ir::Graph& graph, const Sharding& sharding, int rank) {
  return ShardBuilder(graph, sharding, rank).build();
}

}  // namespace tilefuse::passes
