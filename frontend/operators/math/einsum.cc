// Einsum, as matrix products of two operands at a time.
#include <algorithm>
#include <cctype>
#include <ranges>

#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Value;

// One for each axis. The axes of an ellipsis are numbered from its last, which is 1, so none is a letter.
using Labels = std::string;

bool is_letter(char label) { return std::isalpha(static_cast<unsigned char>(label)) != 0; }

Labels those_in(Labels labels, const Labels& others) {
  std::erase_if(labels, [&](char label) { return !others.contains(label); });
  return labels;
}

Labels those_not_in(Labels labels, const Labels& others) {
  std::erase_if(labels, [&](char label) { return others.contains(label); });
  return labels;
}

// An ellipsis in the term stands for `unnamed` axes.
Labels parse_term(std::string term, int64_t unnamed) {
  const size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  if (!std::ranges::all_of(term, is_letter))
    fail(ErrorKind::kInvalidModel, "{} are not all letters", quote(term));
  for (char label = 1; dots != std::string::npos && label <= unnamed; ++label) term.insert(dots, 1, label);
  return term;
}

struct Operand {
  Value* value;
  Labels labels;

  Shape sizes(const Labels& wanted) const {
    Shape shape;
    for (const char label : wanted) shape.push_back(value->shape()[labels.find(label)]);
    return shape;
  }

  // Symbols usually stand for a batch or a sequence. A label that it lacks has size 0.
  double likely_size(char label) const {
    constexpr int64_t kLikelySymbol = 256;
    if (!labels.contains(label)) return 0;
    return static_cast<double>(value->shape()[labels.find(label)].constant().value_or(kLikelySymbol));
  }
  double likely_count() const {
    double count = 1;
    for (const char label : labels) count *= likely_size(label);
    return count;
  }

  Value* transposed(NodeView& node, const Labels& order) const {
    ir::Axes axes;
    for (const char label : order) axes.push_back(static_cast<int64_t>(labels.find(label)));
    return node.add(ir::Transpose{axes}, {value});
  }
};

// Two axes with one label become one, which is every (n + 1)th element of their n * n.
Operand take_diagonals(NodeView& node, Operand x) {
  for (const char label : Labels(x.labels)) {
    while (x.labels.find(label) != x.labels.rfind(label)) {
      const size_t last = x.labels.size() - 1;
      for (const size_t end : {last, last - 1}) {
        const size_t twin = x.labels.rfind(label, end);
        std::swap(x.labels[twin], x.labels[end]);
        x.value = swap_axes(node, x.value, twin, end);
      }
      Shape shape = x.value->shape();
      const ir::Size side = shape[last];
      node.require_equal(shape[last - 1], side, "two axes with one label differ in size");
      shape.pop_back();
      shape.back() = shape.back() * side;
      Value* steps = with_size(node, ir::Function::kMul, positions(node, side), side + 1);
      x.value = node.add(ir::Gather{std::ssize(shape) - 1}, {node.reshape(x.value, shape), steps});
      x.labels.pop_back();
    }
  }
  return x;
}

// Sums along each axis whose label is not needed.
Operand narrowed(NodeView& node, const Operand& x, const Labels& needed) {
  const Labels kept = those_in(x.labels, needed);
  const Labels summed = those_not_in(x.labels, needed);
  if (summed.empty()) return x;
  Value* rows =
      node.reshape(x.transposed(node, kept + summed), joined(x.sizes(kept), {ir::product(x.sizes(summed))}));
  return {node.reshape(node.add(ir::Reduce{ir::Reduction::kSum, {std::ssize(kept)}}, {rows}), x.sizes(kept)),
          kept};
}

// Each of their labels is either needed or shared.
Operand contract(NodeView& node, const Operand& a, const Operand& b, const Labels& needed) {
  const Labels shared = those_in(a.labels, b.labels);
  const Labels batch = those_in(shared, needed);
  const Labels summed = those_not_in(shared, needed);
  const Labels rows = those_not_in(a.labels, shared);
  const Labels columns = those_not_in(b.labels, shared);
  // As [batch..., own, summed].
  const auto matrices = [&](const Operand& x, const Labels& own, const Operand& other) {
    Operand ordered{x.transposed(node, batch + own + summed), batch + own + summed};
    if (x.sizes(summed) != other.sizes(summed))
      ordered.value = node.add(ir::Broadcast{other.sizes(summed)}, {ordered.value});
    return node.reshape(ordered.value, joined(x.sizes(batch), {ir::product(x.sizes(own)),
                                                               ir::product(ordered.sizes(summed))}));
  };
  Value* left = matrices(a, rows, b);
  Value* right = swap_axes(node, matrices(b, columns, a), batch.size(), batch.size() + 1);
  Value* product =
      summed.empty() ? node.apply(ir::Function::kMul, {left, right}) : node.add(ir::MatMul{}, {left, right});
  const Shape batch_sizes(product->shape().begin(), product->shape().end() - 2);
  return {node.reshape(product, joined(joined(batch_sizes, a.sizes(rows)), b.sizes(columns))),
          batch + rows + columns};
}

// The operands that remain to be contracted.
class Network {
 public:
  Network(NodeView& node, std::vector<Operand> operands, const Labels& output)
      : node_(node), operands_(std::move(operands)) {
    count_uses(output, 1);
    for (const Operand& x : operands_) count_uses(x.labels, 1);
    for (Operand& x : operands_) x = narrowed(node, x, needed_elsewhere(x.labels));
  }

  Operand contract_all() {
    while (operands_.size() > 1) {
      const auto [first, second] = next_pair();
      const Labels both = operands_[first].labels + operands_[second].labels;
      operands_[first] = contract(node_, operands_[first], operands_[second], needed_elsewhere(both));
      operands_.erase(operands_.begin() + static_cast<ptrdiff_t>(second));
      count_uses(both, -1);
      count_uses(operands_[first].labels, 1);
    }
    return operands_.front();
  }

 private:
  using Pair = std::pair<size_t, size_t>;

  void count_uses(const Labels& labels, int64_t change) {
    for (const char label : labels) uses_[label] += change;
  }

  // From the labels of some operands, those that the output or another operand has too, once each.
  Labels needed_elsewhere(const Labels& labels) const {
    Labels needed;
    for (const char label : labels) {
      if (uses_.at(label) > std::ranges::count(labels, label) && !needed.contains(label)) needed += label;
    }
    return needed;
  }

  // How many more elements there are after the pair is contracted.
  double growth(const Pair& pair) const {
    const Operand& a = operands_[pair.first];
    const Operand& b = operands_[pair.second];
    double result = 1;
    for (const char label : needed_elsewhere(a.labels + b.labels))
      result *= std::max(a.likely_size(label), b.likely_size(label));
    return result - a.likely_count() - b.likely_count();
  }

  // Each label offers its two smallest operands, and the pair that grows least is taken. Operands that share
  // no label are left to the end.
  Pair next_pair() const {
    std::vector<std::pair<double, size_t>> by_size;
    for (const Operand& x : operands_) by_size.emplace_back(x.likely_count(), by_size.size());
    std::ranges::sort(by_size);
    std::map<char, std::vector<size_t>> owners;
    for (const size_t position : std::views::values(by_size)) {
      for (const char label : operands_[position].labels) owners[label].push_back(position);
    }
    std::vector<Pair> offers;
    for (const std::vector<size_t>& positions : std::views::values(owners)) {
      if (positions.size() > 1) offers.emplace_back(std::minmax(positions[0], positions[1]));
    }
    if (offers.empty()) return std::minmax(by_size[0].second, by_size[1].second);
    return std::ranges::min(offers, {}, std::bind_front(&Network::growth, this));
  }

  NodeView& node_;
  std::vector<Operand> operands_;
  std::map<char, int64_t> uses_;  // By the operands and the output.
};

// Without an arrow, the output is the ellipsis and then the letters that occur once, in ASCII's order.
Labels output_labels(const std::optional<std::string>& term, const Labels& all) {
  Labels once = all;
  std::erase_if(once, [&](char label) { return !is_letter(label) || std::ranges::count(all, label) > 1; });
  std::ranges::sort(once);
  char unnamed = 0;
  while (all.contains(static_cast<char>(unnamed + 1))) ++unnamed;
  Labels output = parse_term(term.value_or("..." + once), unnamed);
  if (std::ranges::any_of(
          output, [&](char label) { return !all.contains(label) || std::ranges::count(output, label) > 1; }))
    fail(ErrorKind::kInvalidModel, "its output has a label twice, or one that no input has");
  return output;
}

Results einsum(NodeView& node) {
  auto equation = node.attribute<std::string>("equation");
  std::erase(equation, ' ');
  std::optional<std::string> output_term;
  if (const size_t arrow = equation.find("->"); arrow != std::string::npos) {
    output_term = equation.substr(arrow + 2);
    equation.resize(arrow);
  }
  const ir::Values inputs = node.inputs();
  if (std::ranges::count(equation, ',') + 1 != std::ssize(inputs))
    fail(ErrorKind::kInvalidModel, "{} is not a term for each of its {} inputs", quote(equation),
         inputs.size());

  std::vector<Operand> operands;
  Labels all;
  for (size_t start = 0; Value* input : inputs) {
    const std::string term = equation.substr(start, equation.find(',', start) - start);
    start += term.size() + 1;
    const Labels labels =
        parse_term(term, std::ssize(input->shape()) - std::ranges::count_if(term, is_letter));
    if (labels.size() != input->rank())
      fail(ErrorKind::kInvalidModel, "{} does not suit {}", quote(term), input->type());
    operands.push_back(take_diagonals(node, {input, labels}));
    all += labels;
  }
  const Labels output = output_labels(output_term, all);
  return Network(node, std::move(operands), output).contract_all().transposed(node, output);
}

}  // namespace

OperatorTable einsum_operators() { return {{"Einsum", einsum}}; }

}  // namespace tilefuse::frontend
