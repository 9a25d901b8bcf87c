#include <algorithm>

#include "ir/ops/elementwise.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Value;

bool keeps_type(const Value& value) { return value.type() == value.producer()->input(0)->type(); }
bool is_whole_number(const Value& value) { return is_integer(value.element()); }

// Whether a cast loses nothing, so that a second one may as well start from the original.
bool is_lossless_cast(const Value& value) {
  if (!value.producer_as<ir::Elementwise>()) return false;
  const ElementType from = value.producer()->input(0)->element();
  const ElementType to = value.element();
  return from == ElementType::kBool ||
         (is_float(from) && is_float(to) && bits_of(to) >= 32 && bits_of(from) < bits_of(to));
}

bool reads_only_broadcasts(const ir::Elementwise& /*op*/, const ir::Node& node) {
  const auto is_broadcast = [](const Value* input) { return input->producer_as<ir::Broadcast>() != nullptr; };
  return std::ranges::any_of(node.inputs(), is_broadcast) &&
         std::ranges::all_of(node.inputs(),
                             [&](const Value* input) { return is_broadcast(input) || input->scalar(); });
}

// Computes on the small tensors and broadcasts the result, which keeps a padding mask one row high.
Value* sink_broadcasts(Match& match) {
  const ir::Node& node = *match.root()->producer();
  ir::Values inputs = node.inputs();
  for (Value*& input : inputs) {
    if (input->producer_as<ir::Broadcast>()) input = input->producer()->input(0);
  }
  return match.add(ir::Broadcast{match.root()->shape()}, {match.add(node.op(), inputs)});
}

Value* merge_transposes(Match& match) {
  const Value* inner = match.root()->producer()->input(0);
  ir::Transpose both = *match.root()->producer_as<ir::Transpose>();
  for (int64_t& axis : both.permutation) axis = inner->producer_as<ir::Transpose>()->permutation[axis];
  return match.add(both, {inner->producer()->input(0)});
}

ir::Transpose of_matrices(size_t rank) {
  ir::Axes order = ir::all_axes(rank);
  std::swap(order[rank - 1], order[rank - 2]);
  return {order};
}

bool transposes_matrices(const ir::Transpose& op, const ir::Node& /*node*/) {
  return op.permutation.size() >= 2 && op.permutation == of_matrices(op.permutation.size()).permutation;
}

bool keeps_matrices(const ir::Reshape& op, const ir::Node& node) {
  const ir::Shape& from = node.input(0)->shape();
  return op.shape.size() >= 2 && from.size() >= 2 &&
         std::equal(from.end() - 2, from.end(), op.shape.end() - 2);
}

// Of reshape(transpose(reshape(x))), where only the batch is reshaped the second time.
Value* transpose_last(Match& match, Value* x) {
  ir::Shape shape = match.root()->shape();
  std::swap(shape.back(), shape[shape.size() - 2]);
  return match.add(of_matrices(shape.size()), {match.add(ir::Reshape{shape}, {x})});
}

bool merges_batch_axes(const ir::Reshape& op, const ir::Node& node) {
  return keeps_matrices(op, node) && op.shape.size() > 2 && op.shape.size() < node.input(0)->rank();
}

// The value that was folded, if elementwise ops lead from that to this one.
const Value* folded_source(const Value* value, int reach = 4) {
  const ir::Node* node = value->producer();
  if (const auto* reshape = value->producer_as<ir::Reshape>())
    return merges_batch_axes(*reshape, *node) ? node->input(0) : nullptr;
  if (reach == 0 || !value->producer_as<ir::Elementwise>() || !value->sole_consumer()) return nullptr;
  for (const Value* input : node->inputs()) {
    if (const Value* source = folded_source(input, reach - 1); source && source->producer_as<ir::MatMul>())
      return source;
  }
  return nullptr;
}

// Of reshape(f(x...)), where the reshape unfolds the batch again.
Value* unfold_operands(Match& match) {
  const ir::Node& node = *match.root()->producer()->input(0)->producer();
  const ir::Shape& whole = match.root()->shape();
  const Value* source = folded_source(node.output());
  if (!source || node.output()->rank() != 3 ||
      !std::equal(whole.begin(), whole.end() - 2, source->shape().begin(), source->shape().end() - 2))
    return match.decline("it was not folded from this batch");
  ir::Values inputs = node.inputs();
  for (Value*& input : inputs) {
    if (input->rank() < 3 || input->shape()[0] == 1) continue;
    if (input->shape()[0] != node.output()->shape()[0])
      return match.decline("an operand may or may not have a batch");
    ir::Shape shape = whole;
    std::ranges::copy(std::span(input->shape()).last(2), shape.end() - 2);
    input = match.add(ir::Reshape{shape}, {input});
  }
  return match.add(node.op(), inputs);
}

// Some models fold their heads into the batch around each product. That takes copies, and hides attention.
std::array<Rule, 3> unfolding_rules() {
  const Pattern a = any();
  const Pattern b = any();
  const auto folded = [](const Pattern& x) { return op<ir::Reshape>({x}, merges_batch_axes); };
  const Pattern folded_a = folded(a);
  const Pattern folded_b = folded(b);
  const Pattern turned = op<ir::Transpose>({folded_b}, transposes_matrices);
  const auto is_bare = [](const ir::MatMul& op, const ir::Node& node) {
    return op.epilogue.empty() && node.inputs().size() == 2;
  };
  const auto refolded = [](Match& m, const ir::Values& inputs) {
    return m.add(ir::Reshape{m.root()->shape()}, {m.add(m.root()->producer()->op(), inputs)});
  };
  const auto multiply = [=](Match& m) {
    const auto same_batch = [&](const Pattern& one, const Pattern& other) {
      const auto batch = [&](const Pattern& x) { return std::span(m[x]->shape()).first(m[x]->rank() - 2); };
      return std::ranges::equal(batch(one), batch(other));
    };
    if (!same_batch(a, b) || !same_batch(folded_a, folded_b)) return m.decline("its batches differ");
    return refolded(m, {m[a], m[turned] ? m.add(of_matrices(m[b]->rank()), {m[b]}) : m[b]});
  };
  return {{{op<ir::MatMul>({folded_a, one_of({turned, folded_b})}, is_bare), multiply},
           {op<ir::Softmax>({folded_a}), [=](Match& m) { return refolded(m, {m[a]}); }},
           {op<ir::Reshape>({op<ir::Elementwise>({})}, keeps_matrices), unfold_operands}}};
}

bool is_made_of_constants(const Value& value, int reach) {
  const ir::Node* node = value.producer();
  return value.constant() ||
         (reach > 0 && node && ir::fixed(value.shape()) && symbol_count(node->op().attributes()) == 0 &&
          (node->op().as<ir::Elementwise>() || node->op().as<ir::Iota>() || node->op().is_view()) &&
          std::ranges::all_of(node->inputs(),
                              [&](const Value* input) { return is_made_of_constants(*input, reach - 1); }));
}

// Such as the rotary angles of a long context.
bool is_table_too_large_to_fold(const Value& value) {
  constexpr int kReach = 6;
  return value.rank() == 2 && is_made_of_constants(value, kReach) &&
         value.type().bytes().constant_term() > kAlwaysFoldedBytes;
}

// Computes only the rows that are looked up.
Value* look_up_operands(Match& match) {
  const ir::Node& gather = *match.root()->producer();
  const ir::Node& table = *gather.input(0)->producer();
  ir::Values inputs = table.inputs();
  for (Value*& input : inputs) {
    if (input->rank() < 2) continue;
    input = input->shape()[0] == 1 ? match.add(ir::Reshape{{input->shape()[1]}}, {input})
                                   : match.add(gather.op(), {input, gather.input(1)});
  }
  return match.add(table.op(), inputs);
}

std::vector<Rule> rules() {
  const Pattern x = any();
  const auto to_x = [=](Match& m) { return m[x]; };
  const auto to_broadcast_x = [=](Match& m) {
    return m[x]->shape() == m.root()->shape() ? m[x] : m.add(ir::Broadcast{m.root()->shape()}, {m[x]});
  };
  const auto skip_inner = [=](Match& m) { return m.add(m.root()->producer()->op(), {m[x]}); };
  const auto square = [=](Match& m) { return m.apply(Function::kMul, {m[x], m[x]}); };
  const auto cube = [=](Match& m) { return m.apply(Function::kMul, {square(m), m[x]}); };
  const auto all_true = [](Match& m) {
    return m.add(ir::Broadcast{m.root()->shape()},
                 {m.constant(ir::Tensor::scalar(ElementType::kBool, ir::Scalar::integer(1)))});
  };

  const auto in_order = [](const ir::Transpose& op, const ir::Node&) {
    return std::ranges::is_sorted(op.permutation);
  };
  const auto whole_axis = [](const ir::Slice& op, const ir::Node& node) {
    return op.step == 1 && keeps_type(*node.output());
  };
  const auto one_part = [](const ir::Concat&, const ir::Node& node) { return node.inputs().size() == 1; };
  const auto unchanged = [](const auto&, const ir::Node& node) { return keeps_type(*node.output()); };
  const auto of_rows = [](const ir::Gather& op, const ir::Node&) { return op.axis == 0; };
  const auto is_row_maximum = [](const ir::Reduce& op, const ir::Node& node) {
    return op.reduction == ir::Reduction::kMax && op.axes == ir::Axes{std::ssize(node.output()->shape()) - 1};
  };
  const Pattern ones = one_of({exactly(1), op<ir::Broadcast>({exactly(1)})});
  const Pattern positions = one_of({op<ir::Iota>({}), op<ir::Reshape>({op<ir::Iota>({})})});

  return {
      {one_of({x * ones, x / ones, call(Function::kAnd, {x, ones})}), to_broadcast_x},
      // Not for floats, where -0 + 0 is +0.
      {one_of({x + such_that(exactly(0), is_whole_number), x - such_that(exactly(0), is_whole_number)}),
       to_broadcast_x},
      {select(one_of({exactly(0), op<ir::Broadcast>({exactly(0)})}), any(), x), to_broadcast_x},
      {call(Function::kPow, {x, exactly(1)}), to_x},
      {call(Function::kPow, {x, exactly(2)}), square},
      {call(Function::kPow, {x, exactly(3)}), cube},
      {exactly(0) <= positions, all_true},
      {op<ir::Elementwise>({x}, reads_only_broadcasts), sink_broadcasts},
      {op<ir::Softmax>({x - op<ir::Reduce>({x}, is_row_maximum)}), skip_inner},
      {op<ir::Gather>({such_that(op<ir::Elementwise>({}), is_table_too_large_to_fold)}, of_rows),
       look_up_operands},

      {cast(x), to_x},  // The driver declines unless the type is already right.
      {cast(such_that(cast(x), is_lossless_cast)), skip_inner},
      {op<ir::Reshape>({x}, unchanged), to_x},
      {op<ir::Reshape>({op<ir::Reshape>({x})}), skip_inner},
      {op<ir::Reshape>({op<ir::Transpose>({op<ir::Reshape>({x})}, transposes_matrices)}, keeps_matrices),
       [=](Match& m) { return transpose_last(m, m[x]); }},
      {op<ir::Broadcast>({x}, unchanged), to_x},
      {op<ir::Broadcast>({op<ir::Broadcast>({x})}), to_broadcast_x},
      {op<ir::Transpose>({x}, in_order), to_x},
      {op<ir::Transpose>({op<ir::Transpose>({x})}), merge_transposes},
      {op<ir::Slice>({x}, whole_axis), to_x},
      {op<ir::Concat>({x}, one_part), to_x},
  };
}

}  // namespace

bool simplify(PassContext& context) {
  std::vector<Rule> all = rules();
  std::ranges::move(unfolding_rules(), std::back_inserter(all));
  return apply_rules(context, all);
}

}  // namespace tilefuse::passes
