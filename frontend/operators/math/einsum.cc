// Einsum, as one matrix product for each operand after the first.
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

  Operand result = operands.front();
  for (size_t next = 1; next < operands.size(); ++next) {
    Labels needed = output;
    for (const Operand& later : operands | std::views::drop(next + 1)) needed += later.labels;
    result = narrowed(node, result, needed + operands[next].labels);
    result = contract(node, result, narrowed(node, operands[next], needed + result.labels), needed);
  }
  return narrowed(node, result, output).transposed(node, output);
}

}  // namespace

OperatorTable einsum_operators() { return {{"Einsum", einsum}}; }

}  // namespace tilefuse::frontend
