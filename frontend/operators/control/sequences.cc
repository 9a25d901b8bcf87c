// The operators on sequences. What is known while importing is settled then, and the rest becomes a loop or
// arithmetic on the index of a packed sequence.
#include "frontend/operators/common/sequences.h"

#include <algorithm>
#include <ranges>

#include "frontend/onnx/tensor_proto.h"
#include "frontend/operators/common/loops.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/graph/folding.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;
using enum ir::Function;

Sequence sequence_input(NodeView& node, size_t position) {
  OnnxValue value = node.value(position);
  const auto* optional = std::get_if<Optional>(&value);
  const Sequence* sequence = optional && optional->holds_tensor ? nullptr : sequence_in(value);
  if (!sequence)
    fail(ErrorKind::kInvalidModel, "its input {} is {}, but must be a sequence", position, kind_of(value));
  return *sequence;
}

Value* position_input(NodeView& node, Value* position) {
  return node.reshape(require_integers(node, position, "position"), {});
}

// From 0 up to `last`, where a negative one counts from `length`.
Size resolved_position(NodeView& node, Value* position, const Size& length, const Size& last) {
  const Size given = node.size_in(position_input(node, position), "position");
  const Size resolved = given + is_less(given, 0) * length;
  constexpr std::string_view kOutside = "its position is outside the sequence";
  node.require_at_most(0, resolved, kOutside);
  node.require_at_most(resolved, last, kOutside);
  return resolved;
}

// The items in these ranges of (first, count), in that order. Packed ones stay where they are in the data.
Sequence rearranged(NodeView& node, const Sequence& sequence,
                    std::initializer_list<std::pair<Size, Size>> ranges) {
  const auto is_fixed = [](const auto& range) { return range.first.constant() && range.second.constant(); };
  if (const std::optional<ir::Values> items = items_of(sequence);
      items && std::ranges::all_of(ranges, is_fixed)) {
    Sequence result{sequence.element};
    for (const auto& [first, count] : ranges)
      std::copy_n(items->begin() + first.constant_term(), count.constant_term(),
                  std::back_inserter(result.parts));
    return result;
  }
  Packed packed = pack(node, sequence);
  ir::Values rows;
  for (const auto& [first, count] : ranges)
    rows.push_back(node.add(ir::Slice{0, first, count}, {packed.index}));
  packed.index = node.add(ir::Concat{0}, rows);
  return {sequence.element, {packed}};
}

Results construct(NodeView& node) {
  Sequence sequence{node.input(0)->element()};
  for (Value* item : node.inputs()) sequence = appended(node, std::move(sequence), item);
  return sequence;
}

Results insert(NodeView& node) {
  const Size length = length_of(sequence_input(node, 0));
  Sequence longer = appended(node, sequence_input(node, 0), node.input(1));
  Value* position = node.optional_input(2);
  const Size at = position ? resolved_position(node, position, length, length) : length;
  return at == length ? longer : rearranged(node, longer, {{0, at}, {length, 1}, {at, length - at}});
}

Results erase(NodeView& node) {
  const Sequence sequence = sequence_input(node, 0);
  const Size length = length_of(sequence);
  Value* position = node.optional_input(1);
  const Size at = resolved_position(node, position ? position : node.sizes({}, {-1}), length, length - 1);
  return rearranged(node, sequence, {{0, at}, {at + 1, length - at - 1}});
}

Results concatenate(NodeView& node) {
  const Sequence sequence = sequence_input(node, 0);
  const auto given_axis = node.attribute<int64_t>("axis");
  const bool stacks = node.flag("new_axis");
  const auto join = [&](NodeView& view, ir::Values whole, const ir::Values& items) {
    for (Value* item : items)
      whole.push_back(stacks ? unsqueeze(view, item, resolve_axis(given_axis, item->rank() + 1)) : item);
    return view.add(ir::Concat{resolve_axis(given_axis, whole.front()->rank())}, whole);
  };
  Value* first = item_at(node, sequence, node.sizes({}, {0}));
  if (const std::optional<ir::Values> items = items_of(sequence)) return join(node, {}, *items);
  const auto join_next = [&](Turn& turn) {
    Value* item =
        item_at(turn.node, std::get<Sequence>(turn.invariants[0]), with(turn.node, kAdd, turn.number, 1));
    return OnnxValues{turn.condition, join(turn.node, tensors_in(turn.carried), {item})};
  };
  return add_loop(node, {node.sizes({}, {length_of(sequence) - 1}),
                         truth(node),
                         {join(node, {}, {first})},
                         {sequence},
                         join_next});
}

// For each position below `count`, appends what `spell` makes of it to each of the sequences.
OnnxValues collect(
    NodeView& node, const Size& count, const OnnxValues& sequences, const OnnxValues& invariants,
    const std::function<ir::Values(NodeView&, Value* position, const OnnxValues& invariants)>& spell) {
  // Beyond this, a loop is quicker to compile.
  constexpr int64_t kMostUnrolled = 1024;
  const auto append = [&](NodeView& view, OnnxValues carried, Value* position, const OnnxValues& operands) {
    const ir::Values items = spell(view, position, operands);
    if (items.size() != carried.size())
      fail(ErrorKind::kInvalidModel, "its body has {} outputs, not {}", items.size(), carried.size());
    for (auto [sequence, item] : std::views::zip(carried, items))
      sequence = appended(view, std::get<Sequence>(std::move(sequence)), item);
    return carried;
  };
  if (count.constant() && count.constant() <= kMostUnrolled) {
    OnnxValues results = sequences;
    for (int64_t i = 0; i < count.constant_term(); ++i)
      results = append(node, std::move(results), node.sizes({}, {i}), invariants);
    return results;
  }
  return add_loop(node, {node.sizes({}, {count}), truth(node), sequences, invariants, [&](Turn& turn) {
                           OnnxValues outputs = append(turn.node, turn.carried, turn.number, turn.invariants);
                           outputs.emplace(outputs.begin(), turn.condition);
                           return outputs;
                         }});
}

Results split(NodeView& node) {
  Value* input = node.input(0);
  const int64_t axis = resolve_axis(node.integer("axis", 0), input->rank());
  const Size total = input->shape()[axis];
  Value* given = node.optional_input(1);
  // ONNX ignores keepdims beside a split, but ONNX Runtime does not for a scalar, and exports of unbind rely
  // on that.
  const bool drops_axis =
      !node.flag("keepdims", true) && (!given || (given->rank() == 0 && given->scalar() == 1));
  Value* lengths = given ? require_integers(node, given, "split") : node.sizes({}, {1});
  if (lengths->rank() > 1)
    fail(ErrorKind::kInvalidModel, "its split is {}, but must be a vector", lengths->type());

  Size count;
  Value* ends = nullptr;
  if (lengths->rank() == 0) {
    const Size each = node.size_in(lengths, "split");
    node.require_at_most(1, each, "its split must be positive");
    count = floor_div(total + each - 1, each);
  } else {
    count = lengths->shape().front();
    ends = spell(node, "CumSum", {lengths, node.sizes({}, {0})});
    node.require_equal(node.size_in(spell(node, "ReduceSum", {lengths}), "split"), total,
                       "the parts do not add up to the axis");
  }
  const auto cut = [&](NodeView& view, Value* position, const OnnxValues& operands) {
    const auto operand = [&](size_t i) { return std::get<Value*>(operands[i]); };
    const auto own = [&](size_t i) {
      return view.size_in(view.add(ir::Gather{0}, {operand(i), position}), "split");
    };
    Value* whole = operand(0);
    Size length = ends ? own(1) : view.size_in(operand(1), "split");
    const Size start = ends ? own(2) - length : view.size_in(position, "position") * length;
    if (!ends && length != 1) length = min(length, whole->shape()[axis] - start);
    Value* item = view.add(ir::Slice{axis, start, length}, {whole});
    ir::Shape shape = item->shape();
    if (drops_axis) shape.erase(shape.begin() + axis);
    return ir::Values{view.reshape(item, shape)};
  };
  return collect(node, count, {Sequence{input->element()}}, {input, lengths, ends}, cut);
}

Results map(NodeView& node) {
  const auto source = node.attribute<Subgraph>("body");
  const Size count = length_of(sequence_input(node, 0));
  OnnxValues operands;
  for (size_t i = 0; i < node.input_count(); ++i) {
    if (const Sequence* sequence = sequence_in(operands.emplace_back(node.value(i))))
      node.require_equal(length_of(*sequence), count, "its sequences differ in length");
  }
  operands.insert(operands.end(), source.captures.begin(), source.captures.end());
  OnnxValues results;
  for (const OnnxValueInfo& output : source.declared_outputs)
    results.emplace_back(Sequence{element_type_from_onnx(output.element_type)});

  const auto own = static_cast<ptrdiff_t>(node.input_count());
  return collect(
      node, count, results, operands, [&](NodeView& view, Value* position, const OnnxValues& values) {
        OnnxValues arguments(values.begin(), values.begin() + own);
        for (OnnxValue& argument : arguments) {
          if (const Sequence* sequence = sequence_in(argument)) argument = item_at(view, *sequence, position);
        }
        return as_tensors(view.inline_graph(source, arguments, {values.begin() + own, values.end()}),
                          "its body's output");
      });
}

}  // namespace

OperatorTable sequence_operators() {
  constexpr int64_t kFloat = 1;  // As ONNX numbers the types.
  return {
      {"ConcatFromSequence", concatenate},
      {"SequenceAt",
       [](NodeView& node) {
         return item_at(node, sequence_input(node, 0), position_input(node, node.input(1)));
       }},
      {"SequenceConstruct", construct},
      {"SequenceEmpty",
       [](NodeView& node) { return Sequence{element_type_from_onnx(node.integer("dtype", kFloat))}; }},
      {"SequenceErase", erase},
      {"SequenceInsert", insert},
      {"SequenceLength", [](NodeView& node) { return node.sizes({}, {length_of(sequence_input(node, 0))}); }},
      {"SequenceMap", map},
      {"SplitToSequence", split},
  };
}

}  // namespace tilefuse::frontend
