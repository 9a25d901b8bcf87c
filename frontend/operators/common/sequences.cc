#include "frontend/operators/common/sequences.h"

#include <algorithm>
#include <ranges>

#include "frontend/operators/common/subgraphs.h"
#include "ir/graph/folding.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;

enum Column : size_t { kStart, kRank, kFirstSize };

bool is_item(const Sequence::Part& part) { return std::holds_alternative<Value*>(part); }

Value* index_row(NodeView& node, ir::Shape entries) {
  entries.resize(kSequenceIndexWidth);
  return node.sizes({1, kSequenceIndexWidth}, std::move(entries));
}

Value* empty(NodeView& node, ElementType element, const ir::Extents& shape) {
  return node.constant(ir::Tensor::allocate(element, shape));
}

// The part as it is when its elements lie from `start` on.
Packed placed(NodeView& node, const Sequence::Part& part, const Size& start) {
  if (const auto* packed = std::get_if<Packed>(&part)) {
    if (start == 0) return *packed;
    return {packed->data, node.apply(ir::Function::kAdd, {packed->index, index_row(node, {start})}),
            packed->items};
  }
  Value* item = std::get<Value*>(part);
  ir::Shape row{start, static_cast<int64_t>(item->rank())};
  row.insert(row.end(), item->shape().begin(), item->shape().end());
  return {node.reshape(item, {item->type().count()}), index_row(node, row), CommonShape::of(item->shape())};
}

// The item, if the parts from one end up to it are items too.
Value* known_item(const Sequence& sequence, int64_t position) {
  const std::span parts(sequence.parts);
  const int64_t count = std::ssize(parts);
  if (position < -count || position >= count) {
    if (!std::ranges::all_of(parts, is_item)) return nullptr;
    fail(ErrorKind::kInvalidModel, "a sequence of {} items has none at position {}", count, position);
  }
  const auto passed = position < 0 ? parts.last(-position) : parts.first(position + 1);
  if (!std::ranges::all_of(passed, is_item)) return nullptr;
  return std::get<Value*>(position < 0 ? passed.front() : passed.back());
}

// From the first part or from the others, whichever has it. Packing them together would copy the first, which
// in a loop that appends is all the items so far.
Value* item_of_either(NodeView& node, const Sequence& sequence, Value* position) {
  using enum ir::Function;
  const Sequence head{sequence.element, {sequence.parts.front()}};
  const Sequence tail{sequence.element, {sequence.parts.begin() + 1, sequence.parts.end()}};
  const auto read = [&](const Sequence& part, Value* at) {
    return Subgraph{
        {part, at}, [&](ir::Graph& graph, const OnnxValues& /*inputs*/, const OnnxValues& captures) {
          NodeView inner = node.within(graph);
          return OnnxValues{item_at(inner, std::get<Sequence>(captures[0]), std::get<Value*>(captures[1]))};
        }};
  };
  // The head counts from its end and the tail from its start, so a position outside the whole is outside
  // either.
  Value* from_start = node.apply(kSelect, {with(node, kLess, position, 0),
                                           with_size(node, kAdd, position, length_of(sequence)), position});
  Value* past_head = with_size(node, kSub, from_start, length_of(head));
  return spell(node, "If", {with(node, kLess, past_head, 0)},
               {{"then_branch", read(head, past_head)}, {"else_branch", read(tail, past_head)}});
}

}  // namespace

Packed pack(NodeView& node, const Sequence& sequence) {
  if (sequence.parts.empty())
    return {
        empty(node, sequence.element, {0}), empty(node, ElementType::kInt64, {0, kSequenceIndexWidth}), {}};
  ir::Values data;
  ir::Values index;
  CommonShape items;
  Size start = 0;
  for (const Sequence::Part& part : sequence.parts) {
    const Packed next = placed(node, part, start);
    data.push_back(next.data);
    index.push_back(next.index);
    items = items.joined(next.items);
    start = start + next.data->shape().front();
  }
  if (data.size() == 1) return {data.front(), index.front(), items};
  return {node.add(ir::Concat{0}, data), node.add(ir::Concat{0}, index), items};
}

std::optional<ir::Values> items_of(const Sequence& sequence) {
  return std::ranges::all_of(sequence.parts, is_item) ? std::optional(tensors_in({sequence})) : std::nullopt;
}

Size length_of(const Sequence& sequence) {
  Size length = 0;
  for (const Sequence::Part& part : sequence.parts)
    length = length + (is_item(part) ? 1 : std::get<Packed>(part).index->shape().front());
  return length;
}

Value* item_at(NodeView& node, const Sequence& sequence, Value* position) {
  if (const std::optional<ir::Shape> known = ir::known_sizes(*position); known && known->front().constant()) {
    if (Value* item = known_item(sequence, known->front().constant_term())) return item;
  }
  const auto* head = sequence.parts.size() > 1 ? std::get_if<Packed>(&sequence.parts.front()) : nullptr;
  const auto has_rank = [](const Sequence::Part& part) {
    return is_item(part) || std::get<Packed>(part).items.sizes;
  };
  if (head && std::ranges::all_of(sequence.parts, has_rank)) return item_of_either(node, sequence, position);
  const auto [data, index, items] = pack(node, sequence);
  if (items.is_of_nothing) fail(ErrorKind::kInvalidModel, "it reads from a sequence that is empty");
  if (!items.sizes) fail(ErrorKind::kUnsupported, "it reads from a sequence whose items may differ in rank");

  const int64_t rank = std::ssize(*items.sizes);
  Value* row = node.add(ir::Gather{0}, {index, position});
  const ir::Shape entries =
      node.extents_in(node.add(ir::Slice{0, 0, static_cast<int64_t>(kFirstSize) + rank}, {row}), "index");
  constexpr std::string_view kMisfit = "an item of the sequence does not have the declared shape";
  node.require_equal(entries[kRank], rank, kMisfit);
  ir::Shape shape;
  for (const auto [size, known] : std::views::zip(entries | std::views::drop(kFirstSize), *items.sizes)) {
    if (known) node.require_equal(size, *known, kMisfit);
    shape.push_back(known ? *known : size);
  }
  return node.reshape(node.add(ir::Slice{0, entries[kStart], ir::product(shape)}, {data}), shape);
}

Sequence appended(NodeView& node, Sequence sequence, Value* item) {
  // Each name keeps a list of its own, so a long chain of insertions would take quadratic memory.
  constexpr size_t kMostParts = 1024;
  if (item->element() != sequence.element)
    fail(ErrorKind::kInvalidModel, "a sequence of {} cannot take {}", sequence.element, item->type());
  if (sequence.parts.size() >= kMostParts) sequence.parts = {pack(node, sequence)};
  sequence.parts.emplace_back(item);
  return sequence;
}

Value* truth(NodeView& node, bool value) {
  return node.constant(ir::Tensor::scalar(ElementType::kBool, ir::Scalar::integer(value ? 1 : 0)));
}

Optional as_optional(NodeView& node, const OnnxValue& value) {
  if (const auto* optional = std::get_if<Optional>(&value)) return *optional;
  if (const auto* sequence = std::get_if<Sequence>(&value)) return {truth(node), *sequence, false};
  Value* tensor = as_tensor(value, "an optional's content");
  return {truth(node), {tensor->element(), {tensor}}, true};
}

OnnxValue content_of(NodeView& node, const Optional& optional) {
  node.require_equal(node.size_in(optional.is_present, "optional"), 1, "the optional is empty");
  if (optional.holds_tensor) return item_at(node, optional.content, node.sizes({}, {0}));
  return optional.content;
}

}  // namespace tilefuse::frontend
