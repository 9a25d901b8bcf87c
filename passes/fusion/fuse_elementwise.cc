// Each elementwise node swallows the nodes that feed only it, one at a time. Swallowing another
// elementwise node gives a Map; swallowing a matmul, a convolution, a norm or an all-reduce makes its
// epilogue longer.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_set>

#include "ir/ops/collective.h"
#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Program;
using ir::Register;
using ir::Value;
using ir::Values;

// A node, seen as a program that runs after an optional main computation.
struct Fusible {
  Values operands;                               // Of the main computation; none for an elementwise node.
  ElementType own_type = ElementType::kFloat32;  // Of its result.
  Values sides;
  Program program;
  std::function<ir::Op(Program)> with_program;

  bool reads_finished_tensor = false;  // If not, the program runs on the main computation's float sums.

  bool is_elementwise() const { return operands.empty(); }
  // An int32 result of narrower operands is a product of codes, which a program may cast to float.
  bool sums_in_lanes() const {
    return is_elementwise() || reads_finished_tensor || ir::is_float32_or_half(own_type) ||
           own_type != operands[0]->element();
  }
};

template <class T>
std::optional<Fusible> as_host(const Node& node) {
  const T* op = node.op().as<T>();
  if (!op) return std::nullopt;
  const auto first_side = node.inputs().begin() + op->operand_count();
  ElementType own_type = node.input(0)->element();
  if constexpr (std::is_same_v<T, ir::MatMul>) own_type = op->product_type(own_type);
  if constexpr (std::is_same_v<T, ir::Conv>) own_type = op->product_type(node.input(1)->element());
  return Fusible{{node.inputs().begin(), first_side},
                 own_type,
                 {first_side, node.inputs().end()},
                 op->epilogue,
                 [copy = *op](Program program) mutable {
                   copy.epilogue = std::move(program);
                   return ir::Op(copy);
                 },
                 std::is_same_v<T, ir::AllReduce>};
}

std::optional<Fusible> as_fusible(const Node* node) {
  if (!node) return std::nullopt;
  if (std::optional<Program> program = ir::program_of(node->op(), ir::types_of(node->inputs()))) {
    return Fusible{.sides = node->inputs(),
                   .program = std::move(*program),
                   .with_program = [](Program whole) { return ir::Map{std::move(whole)}; }};
  }
  for (const auto view :
       {as_host<ir::MatMul>, as_host<ir::Conv>, as_host<ir::Normalize>, as_host<ir::AllReduce>}) {
    if (std::optional<Fusible> host = view(*node)) return host;
  }
  return std::nullopt;
}

bool is_elementwise(const Node* node) {
  return node && (node->op().as<ir::Elementwise>() || node->op().as<ir::Map>());
}

// `producer`, and then `consumer` on its result `link`.
Fusible compose(const Fusible& producer, const Value* link, const Fusible& consumer) {
  // A constant of one element becomes a literal, unless the result owes its rank to it.
  size_t rank = 0;
  for (const Values* inputs : {&producer.operands, &producer.sides, &consumer.sides}) {
    for (const Value* input : *inputs) {
      if (input != link && !input->scalar()) rank = std::max(rank, input->rank());
    }
  }

  Fusible fused{
      .operands = producer.operands, .own_type = producer.own_type, .with_program = producer.with_program};
  const int first_side = producer.is_elementwise() ? 0 : 1;
  std::map<const Value*, Register> registers;
  const auto append_arguments = [&](std::vector<Register> arguments, const Values& inputs) {
    for (Value* input : inputs) {
      const auto [entry, is_new] = registers.try_emplace(input);
      if (is_new && input->scalar() && input->rank() <= rank) {
        entry->second = fused.program.literal(*input->scalar(), input->element());
      } else if (is_new) {
        entry->second =
            fused.program.input(first_side + static_cast<int>(fused.sides.size()), input->element());
        fused.sides.push_back(input);
      }
      arguments.push_back(entry->second);
    }
    return arguments;
  };

  std::vector<Register> own_result;
  if (!producer.is_elementwise()) own_result = {fused.program.input(0, producer.own_type)};
  const std::vector<Register> producer_arguments = append_arguments(own_result, producer.sides);
  registers[link] = fused.program.splice(producer.program, producer_arguments);
  const std::vector<Register> consumer_arguments = append_arguments({}, consumer.sides);
  fused.program.splice(consumer.program, consumer_arguments);
  return fused;
}

// Whether broadcasting is sure to repeat the elements. Where only a run can tell, fusing is still right.
bool is_repeated(const ir::Shape& part, const ir::Shape& whole) {
  for (size_t back = 1; back <= whole.size(); ++back) {
    if ((back > part.size() || part[part.size() - back] == 1) && whole[whole.size() - back] != 1) return true;
  }
  return false;
}

// Whether `host` is a collective, and any of `sides` depends on one that comes after it.
bool waits_for_later_collective(const Node& host, Values sides) {
  const std::optional<int64_t> own = ir::sequence_of(host.op());
  std::unordered_set<const Node*> seen;
  while (own && !sides.empty()) {
    const Node* node = sides.back()->producer();
    sides.pop_back();
    if (!node || !seen.insert(node).second) continue;
    // An earlier collective has only earlier ones behind it.
    const std::optional<int64_t> other = ir::sequence_of(node->op());
    if (other > own) return true;
    if (!other) sides.insert(sides.end(), node->inputs().begin(), node->inputs().end());
  }
  return false;
}

// What swallowing the producer of `link` would make of `consumer`, and what stands in the way.
struct Candidate {
  Fusible fused;
  std::string obstacle;
};

std::optional<Candidate> consider(const Value* link, Node* consumer) {
  const std::optional<Fusible> producer = as_fusible(link->producer());
  const std::optional<Fusible> reader = as_fusible(consumer);
  if (!producer || !reader) return std::nullopt;

  Candidate candidate{compose(*producer, link, *reader), needed_elsewhere(*link, std::array{consumer})};
  if (!candidate.obstacle.empty()) return candidate;
  const Program& program = candidate.fused.program;
  if (is_repeated(link->shape(), consumer->output()->shape())) {
    candidate.obstacle =
        fmt::format("broadcasting {} to {} would repeat its work", ir::format_shape(link->shape()),
                    ir::format_shape(consumer->output()->shape()));
  } else if (link->producer_as<ir::Conv>() && link->rank() != consumer->output()->rank()) {
    candidate.obstacle = "broadcasting would add axes to a convolution";
  } else if (waits_for_later_collective(*link->producer(), reader->sides)) {
    candidate.obstacle = "it needs a later collective, and their order is fixed";
  } else if (!program.fits_float_lanes() || !producer->sums_in_lanes()) {
    candidate.obstacle = "it computes in integers or float64";
  } else if (program.instructions().size() > Program::kMaxInstructions ||
             candidate.fused.sides.size() >= Program::kMaxInputs) {
    candidate.obstacle = "the fused program would be too long";
  }
  return candidate;
}

// Gives the node that replaces `consumer`, or null.
Node* swallow(ir::Graph& graph, Value* link, Node* consumer) {
  if (link->sole_consumer() != consumer) return nullptr;
  const std::optional<Candidate> candidate = consider(link, consumer);
  if (!candidate || !candidate->obstacle.empty()) return nullptr;

  const Fusible& fused = candidate->fused;
  Values inputs = fused.operands;
  inputs.insert(inputs.end(), fused.sides.begin(), fused.sides.end());
  ir::Origins origins = link->producer()->origins;
  origins.merge(consumer->origins);
  Value* result = graph.add(fused.with_program(fused.program), inputs, origins);
  // Broadcasting in another order can spell the same size another way.
  if (result->type() != consumer->output()->type()) {
    graph.erase_if_unused(result);
    return nullptr;
  }
  graph.replace(consumer->output(), result);
  return result->producer();
}

// Turns f(reshape(host)) into reshape(f(host)), so that the host can take f. Gives the new f, or null.
Node* hoist_above_reshape(ir::Graph& graph, const Value* link, const Node* consumer) {
  if (!link->producer_as<ir::Reshape>() || !link->sole_consumer() ||
      link->shape() != consumer->output()->shape())
    return nullptr;
  Value* inner = link->producer()->input(0);
  if (!inner->sole_consumer() || is_elementwise(inner->producer()) || !as_fusible(inner->producer()))
    return nullptr;

  const auto shape_for = [&](const Value* side) -> std::optional<ir::Shape> {
    const ir::Size count = side->type().count();
    if (side->shape() == link->shape()) return inner->shape();
    if (count == 1) return ir::Shape();
    const bool by_column =
        count == side->shape().back() && count == link->shape().back() && count == inner->shape().back();
    return by_column ? std::optional(ir::Shape{count}) : std::nullopt;
  };
  if (!std::ranges::all_of(consumer->inputs(),
                           [&](const Value* side) { return shape_for(side).has_value(); }))
    return nullptr;

  Values inputs = consumer->inputs();
  for (Value*& input : inputs) {
    const ir::Shape shape = shape_for(input).value_or(ir::Shape());
    if (input == link) {
      input = inner;
    } else if (input->shape() != shape) {
      input = graph.add(ir::Reshape{shape}, {input});
    }
  }
  Value* hoisted = graph.add(consumer->op(), inputs, consumer->origins);
  graph.replace(consumer->output(), graph.add(link->producer()->op(), {hoisted}, link->producer()->origins));
  return hoisted->producer();
}

// Elementwise producers go first: once a host has taken the node, it swallows no more.
Node* grow_once(ir::Graph& graph, Node* node) {
  for (const bool elementwise_turn : {true, false}) {
    for (Value* input : node->inputs()) {
      if (is_elementwise(input->producer()) != elementwise_turn) continue;
      if (Node* grown = swallow(graph, input, node)) return grown;
    }
  }
  for (const Value* input : node->inputs()) {
    if (Node* hoisted = hoist_above_reshape(graph, input, node)) return hoisted;
  }
  return nullptr;
}

bool grow(ir::Graph& graph, Node* node) {
  const Node* original = node;
  while (is_elementwise(node)) node = grow_once(graph, node);
  return original && original->is_erased();
}

void report(const ir::Graph& graph, ir::Remarks& remarks) {
  for (Node* node : graph.sorted_nodes()) {
    if (node->op().as<ir::Map>()) remarks.record("elementwise chain", node->origins);
    if (!is_elementwise(node)) {
      const std::optional<Fusible> host = as_fusible(node);
      if (host && !host->program.empty())
        remarks.record(fmt::format("{} epilogue", node->op().name()), node->origins);
      continue;
    }
    for (const Value* input : node->inputs()) {
      const std::optional<Candidate> candidate = consider(input, node);
      if (!candidate || candidate->obstacle.empty() || candidate->fused.is_elementwise()) continue;
      ir::Origins origins = input->producer()->origins;
      origins.merge(node->origins);
      remarks.record(fmt::format("{} epilogue", input->producer()->op().name()), origins,
                     candidate->obstacle);
    }
  }
}

}  // namespace

bool fuse_elementwise_ending_in(ir::Graph& graph, Value* value) { return grow(graph, value->producer()); }

bool fuse_elementwise(PassContext& context) {
  bool changed = false;
  // Last node first, so that a value with several readers finds them already joined into one.
  for (Node* node : std::views::reverse(context.worklist)) {
    if (!node->is_erased()) changed |= grow(context.graph, node);
  }
  if (!changed) report(context.graph, context.remarks);
  return changed;
}

}  // namespace tilefuse::passes
