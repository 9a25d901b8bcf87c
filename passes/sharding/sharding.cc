#include "passes/sharding/sharding.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>
#include <unordered_set>

#include "ir/ops/attention.h"
#include "ir/ops/collective.h"
#include "ir/ops/indexing.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "support/error.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using Role = SplitNode::Role;
using Units = std::set<int64_t, std::greater<>>;

// Devices compute about this many columns at a time, so a rank gains nothing from fewer.
constexpr int64_t kPanel = 16;

bool is_weight(const Value* value) {
  return value->constant() || (value->producer_as<ir::Dequantize>() &&
                               std::ranges::all_of(value->producer()->inputs(), &Value::constant));
}

bool is_attention(const Node& node) {
  return node.op().as<ir::Attention>() || node.op().as<ir::PagedAttention>();
}
bool is_product(const Node& node) { return node.op().as<ir::MatMul>() || is_attention(node); }
bool is_projection(const Node& node) { return node.op().as<ir::MatMul>() && is_weight(node.input(1)); }

bool is_by_columns(const Node& product, const SplitNode& how) {
  return how.split.dimension.axis + 1 == product.output()->rank();
}

int64_t weight_bytes_of(const Node& node) {
  int64_t bytes = 0;
  for (const Value* input : node.inputs()) {
    if (input->constant()) bytes += input->type().bytes().constant_term();
    if (input->producer() && is_weight(input)) bytes += weight_bytes_of(*input->producer());
  }
  return bytes;
}

// What the readers of a value want of it: parts along one dimension, for the sake of one matmul.
struct Demand {
  const Node* root = nullptr;  // Null if it is needed whole.
  Dimension dimension;

  friend bool operator==(const Demand&, const Demand&) = default;
};

// Goes from the outputs up, and notes which values are needed only in parts.
class Demands {
 public:
  // How the node could meet the demand on it, if it need not be whole.
  std::optional<SplitNode> as_inner(const Node& node) const {
    const Demand demand = on(node);
    std::optional<Split> split = demand.root ? split_result(node, demand.dimension) : std::nullopt;
    if (!split) return std::nullopt;
    return SplitNode{Role::kInner, std::move(*split)};
  }

  Demand on(const Node& node) const {
    const bool can_be_parted = node.outputs().size() == 1 && !node.output()->is_graph_output();
    return can_be_parted ? demands_.at(node.output()) : Demand();
  }

  void pass_on(const Node& node, const std::optional<SplitNode>& how) {
    const Node* root = how && how->role == Role::kInner ? on(node).root : &node;
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      const bool is_linked = how && how->split.links[i];
      const Demand demand = is_linked ? Demand{root, how->split.links[i]->dimension} : Demand();
      Demand& known = demands_.try_emplace(node.input(i), demand).first->second;
      if (known != demand) known = {};
    }
  }

 private:
  std::unordered_map<const Value*, Demand> demands_;
};

class Sharder {
 public:
  Sharder(const ir::Graph& graph, int ranks) : order_(graph.sorted_nodes()), ranks_(ranks) {}

  Sharding run(ir::Remarks& remarks) && {
    assign_roles(choose_summed());
    for (const Node* node : order_) {
      const auto found = sharding_.nodes.find(node);
      if (found == sharding_.nodes.end()) {
        note_replica(*node);
        continue;
      }
      SplitNode& how = found->second;
      collect_units(*node, how.split);
      if (how.role != Role::kInner) how.parts = share_out(how.split, units_[node]);
      if (!is_product(*node)) continue;
      remarks.record(how.role == Role::kSummed   ? "split along K"
                     : is_by_columns(*node, how) ? "split by columns"
                                                 : "split by heads",
                     node->origins);
    }
    return std::move(sharding_);
  }

 private:
  bool is_enough(int64_t extent, int64_t unit) const { return ceil_div(extent, unit) >= ranks_; }
  bool is_enough(const Split& split) const { return is_enough(split.dimension.extent, split.unit); }

  std::optional<SplitNode> as_summed(const Node& node) const {
    if (!is_projection(node)) return std::nullopt;
    const ElementType type = node.op().as<ir::MatMul>()->product_type(node.input(0)->element());
    std::optional<Split> split = split_depth(node);
    if (!split || !is_enough(*split) || !ir::AllReduce::takes(type)) return std::nullopt;
    return SplitNode{Role::kSummed, std::move(*split)};
  }

  std::optional<SplitNode> as_gathered(const Node& node) const {
    if (!is_projection(node)) return std::nullopt;
    std::optional<Split> split = split_columns(node);
    if (!split || !split->links[1] || !is_enough(*split) || split->dimension.extent < ranks_ * kPanel)
      return std::nullopt;
    return SplitNode{Role::kGathered, std::move(*split)};
  }

  // First every projection asks for its input along K. Then, from the first on, one is summed if that would
  // split a product which is not summed itself. Otherwise an all-gather moves less.
  std::unordered_set<const Node*> choose_summed() const {
    Demands demands;
    std::unordered_map<const Node*, const Node*> root_of_product;
    std::unordered_set<const Node*> summed;
    for (const Node* node : std::views::reverse(order_)) {
      std::optional<SplitNode> how = demands.as_inner(*node);
      if (how && is_product(*node)) root_of_product[node] = demands.on(*node).root;
      if (!how || is_by_columns(*node, *how)) how = as_summed(*node).or_else([&] { return how; });
      demands.pass_on(*node, how);
    }
    for (const Node* node : order_) {
      if (root_of_product.contains(node) && !summed.contains(node)) summed.insert(root_of_product[node]);
    }
    return summed;
  }

  void assign_roles(const std::unordered_set<const Node*>& summed) {
    Demands demands;
    for (const Node* node : std::views::reverse(order_)) {
      const std::optional<SplitNode> how =
          summed.contains(node) ? as_summed(*node)
                                : demands.as_inner(*node).or_else([&] { return as_gathered(*node); });
      demands.pass_on(*node, how);
      if (how) sharding_.nodes.emplace(node, *how);
    }
  }

  // A part that is no multiple of one of these units makes some node before it compute more than it needs.
  void collect_units(const Node& node, const Split& split) {
    Units& units = units_[&node] = {split.unit};
    for (size_t i = 0; i < split.links.size(); ++i) {
      const auto source = sharding_.nodes.find(node.input(i)->producer());
      if (source == sharding_.nodes.end() || source->second.role != Role::kInner) continue;
      for (const int64_t unit : units_[source->first])
        units.insert(std::min(split.links[i]->unit_for(unit), split.dimension.extent));
    }
  }

  // Keeps to as many of the units as leave something for each rank: a group of heads that share their keys
  // if it can, or else a head. Whole panels come last, and only where they cost little balance.
  std::vector<Interval> share_out(const Split& split, const Units& wanted) const {
    const int64_t extent = split.dimension.extent;
    int64_t unit = split.unit;
    for (const int64_t next : wanted) {
      if (is_enough(extent, std::lcm(unit, next))) unit = std::lcm(unit, next);
    }
    if (is_enough(extent / 4, std::lcm(unit, kPanel))) unit = std::lcm(unit, kPanel);

    // A unit that is too large to keep is computed whole by all who have a part of it. So none gets two.
    int64_t groups = 1;
    for (const int64_t next : wanted) {
      if (extent % next == 0 && next % unit == 0 && !is_enough(extent, next) &&
          next / unit >= ceil_div(ranks_, extent / next))
        groups = extent / next;
    }
    const int64_t size = extent / groups;
    std::vector<Interval> parts;
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t members = ranks_ * (group + 1) / groups - ranks_ * group / groups;
      const auto cut = [&](int64_t member) {
        return group * size + std::min(ceil_div(ceil_div(size, unit) * member, members) * unit, size);
      };
      for (int64_t member = 0; member < members; ++member) parts.push_back({cut(member), cut(member + 1)});
    }
    return parts;
  }

  void note_replica(const Node& node) {
    const int64_t bytes = weight_bytes_of(node);
    const bool is_table =
        (node.op().as<ir::Gather>() || node.op().as<ir::Lookup>()) && is_weight(node.input(0));
    if (is_table)
      return sharding_.replicas.push_back(
          {node.origins, bytes, "a table is read only where it is looked up"});
    if (is_product(node)) sharding_.replicas.push_back({node.origins, bytes, why_whole(node)});
  }

  std::string why_whole(const Node& product) const {
    if (is_attention(product))
      return "the result is needed whole, or by no matmul with a block of K for each rank";
    if (!is_projection(product) && is_weight(product.input(0))) return "a weight on the left is not split";
    if (!is_projection(product)) return "the right operand is no weight, and the result is needed whole";
    const std::optional<Split> split = split_columns(product);
    if (split && !is_enough(*split) && split->unit > 1)
      return fmt::format("there are fewer blocks of {} columns than ranks", split->unit);
    return fmt::format("there are fewer than {} columns for each rank", kPanel);
  }

  std::vector<Node*> order_;
  int64_t ranks_;
  Sharding sharding_;
  std::unordered_map<const Node*, Units> units_;
};

}  // namespace

Sharding choose_sharding(const ir::Graph& graph, int ranks, ir::Remarks& remarks) {
  for (const Node* node : graph.sorted_nodes()) {
    if (!ir::is_collective(node->op())) continue;
    fail(ErrorKind::kInvalidArgument,
         "{} is an all-reduce, so the model is one rank's already, and cannot be made tensor-parallel",
         ir::describe(node->origins));
  }
  return Sharder(graph, ranks).run(remarks);
}

}  // namespace tilefuse::passes
