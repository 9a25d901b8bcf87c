// The square of 256 overflows float16, so a norm that is spelled in steps would divide by infinity. Such a
// norm has too many spellings to match. This pass instead finds each sum that may overflow, and computes it
// in float32, along with the steps that make its terms and those that use it.
#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/spatial.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Node;
using ir::Value;
using Nodes = std::unordered_set<const Node*>;

constexpr ElementType kWide = ElementType::kFloat32;

bool is_half(const Value* value) { return is_float(value->element()) && bits_of(value->element()) == 16; }

bool applies(const Node* node, Function function) {
  const auto* op = node ? node->op().as<ir::Elementwise>() : nullptr;
  return op && op->function == function;
}

bool share_an_origin(const Node& a, const Node& b) {
  const std::vector<std::string> names = a.origins.names();
  return std::ranges::find_first_of(names, b.origins.names()) != names.end();
}

// Whether a cast is the last step of an operator that was imported in float32. Any other rounding is one
// that the model asks for.
bool only_rounds_a_result(const Node& cast) {
  const Node* producer = cast.input(0)->producer();
  return cast.input(0)->element() == kWide && producer && share_an_origin(cast, *producer) &&
         std::ranges::none_of(cast.output()->uses(),
                              [&](const ir::Use& use) { return share_an_origin(cast, *use.node); });
}

// Whether the node may read and give float32 in place of half precision.
bool can_widen(const Node* node) {
  if (!node || !ir::is_float32_or_half(node->output()->element())) return false;
  if (applies(node, Function::kCast))
    return is_half(node->output()) ? only_rounds_a_result(*node) : is_half(node->input(0));
  const ir::Op& op = node->op();
  // A table of weights would double in size.
  if (op.traits().indexed_axis) return !node->input(0)->constant();
  return op.traits().moves_elements || op.as<ir::Pad>() || op.as<ir::Elementwise>() || op.as<ir::Reduce>() ||
         op.as<ir::CumulativeSum>() || op.as<ir::Pool>();
}

bool only_moves_elements(const Node* node) {
  if (!can_widen(node)) return false;
  const ir::OpTraits traits = node->op().traits();
  return traits.moves_elements || traits.indexed_axis || node->op().as<ir::Pad>() ||
         applies(node, Function::kCast);
}

const Value* source_of(const Value* value) {
  while (only_moves_elements(value->producer())) value = value->producer()->input(0);
  return value;
}

bool is_square(const Value* value) {
  const Node* node = source_of(value)->producer();
  return applies(node, Function::kMul) && node->input(0) == node->input(1);
}

bool is_product(const Node* node) {
  return applies(node, Function::kPow) || applies(node, Function::kExp) ||
         (applies(node, Function::kMul) && std::ranges::none_of(node->inputs(), &Value::constant));
}

bool is_mean(const Node* node) {
  if (!node) return false;
  const auto* reduce = node->op().as<ir::Reduce>();
  const auto* pool = node->op().as<ir::Pool>();
  return (reduce && reduce->reduction == ir::Reduction::kMean) || (pool && pool->is_mean());
}

bool is_sum(const Node* node) {
  if (!node) return false;
  const auto* reduce = node->op().as<ir::Reduce>();
  const auto* pool = node->op().as<ir::Pool>();
  return (reduce && reduce->reduction == ir::Reduction::kSum) ||
         (pool && pool->pooling == ir::Pooling::kSum) || node->op().as<ir::CumulativeSum>();
}

// A matmul or a convolution of squares, or of a tensor with itself.
bool weighs_squares(const Node* node) {
  if (!node->op().as<ir::MatMul>() && !node->op().as<ir::Conv>()) return false;
  const ir::Values& inputs = node->inputs();
  return inputs.size() == 2 && std::ranges::all_of(inputs, is_half) &&
         (std::ranges::any_of(inputs, is_square) || source_of(inputs[0]) == source_of(inputs[1]));
}

// The sums that may overflow, and all that follows from them. A mean is no larger than its terms, so it
// counts only if those hold a product.
Nodes sums_and_their_readers(std::span<Node* const> order) {
  Nodes found;
  Nodes hold_products;
  const auto reads = [](const Node* node, const Nodes& producers) {
    return std::ranges::any_of(node->inputs(),
                               [&](const Value* input) { return producers.contains(input->producer()); });
  };
  for (const Node* node : order) {
    if (weighs_squares(node)) found.insert(node);
    if (!can_widen(node)) continue;
    if (is_product(node) || reads(node, hold_products)) hold_products.insert(node);
    if (is_sum(node) || (is_mean(node) && hold_products.contains(node)) || reads(node, found))
      found.insert(node);
  }
  return found;
}

// Adds what those nodes read. It stops at a value that others read too, such as a residual stream, unless
// rounding that would do harm: a product may overflow, and the difference from a mean may cancel.
void add_terms(std::span<Node* const> order, Nodes& widened) {
  const auto is_fragile = [](const Value* value) {
    const Node* source = source_of(value)->producer();
    const auto is_average = [](const Value* input) { return is_mean(source_of(input)->producer()); };
    return can_widen(source) &&
           (is_product(source) || is_mean(source) || std::ranges::any_of(source->inputs(), is_average));
  };
  for (const Node* node : std::views::reverse(order)) {
    if (!widened.contains(node)) continue;
    for (const Value* input : node->inputs()) {
      if (can_widen(input->producer()) && (input->sole_consumer() || is_fragile(input)))
        widened.insert(input->producer());
    }
  }
}

}  // namespace

bool widen_statistics(ir::Graph& graph) {
  const std::vector<Node*> order = graph.sorted_nodes();
  Nodes widened = sums_and_their_readers(order);
  add_terms(order, widened);

  // Each half-precision result becomes a cast of a float32 one, which only the other nodes read.
  std::unordered_map<const Value*, Value*> unrounded;
  bool changed = false;
  for (const Node* node : order) {
    if (!widened.contains(node)) continue;
    if (applies(node, Function::kCast) && is_half(node->output())) {
      unrounded[node->output()] = node->input(0);
      continue;
    }
    if (std::ranges::none_of(node->inputs(), is_half)) continue;
    const auto cast = [&](Value* value, ElementType type) {
      return value->element() == type
                 ? value
                 : graph.add(ir::Elementwise{Function::kCast, type}, {value}, node->origins);
    };
    ir::Values inputs = node->inputs();
    for (Value*& input : inputs) {
      if (is_half(input)) input = unrounded.contains(input) ? unrounded.at(input) : cast(input, kWide);
    }
    Value* wide = graph.add(node->op(), inputs, node->origins);
    Value* rounded = cast(wide, node->output()->element());
    unrounded[rounded] = wide;
    graph.replace(node->output(), rounded);
    changed = true;
  }
  return changed;
}

}  // namespace tilefuse::passes
