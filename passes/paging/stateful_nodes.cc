#include "passes/paging/stateful_nodes.h"

#include <ranges>

#include "ir/ops/attention.h"
#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/recurrent_state.h"
#include "support/text.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using ir::Values;
using enum ir::paged::Index;
using Kind = StateInfo::Kind;

// From [1, heads..., tokens, width] to [1, tokens, heads..., width].
ir::Transpose tokens_first(size_t rank) {
  ir::Axes order = ir::all_axes(rank);
  std::rotate(order.begin() + 1, order.end() - 2, order.end() - 1);
  return {order};
}

ir::Shape without_batch(const ir::Shape& shape) { return {shape.begin() + 1, shape.end()}; }

ir::Shape with_batch(ir::Shape shape) {
  shape.insert(shape.begin(), 1);
  return shape;
}

}  // namespace

Values StatefulNodes::operands_of(const Node& node) const {
  if (const auto found = decoder_.recurrences().find(&node); found != decoder_.recurrences().end())
    return found->second.operands;
  const CachedAttention& attention = decoder_.attentions().at(&node);
  Values operands{node.input(0)};
  if (!attention.reads_encoder())
    operands.insert(operands.end(), {attention.keys.added, attention.values.added});
  if (node.op().as<ir::Attention>()->has_sinks) operands.push_back(node.inputs().back());
  return operands;
}

// Layers share their mask, so one proof serves them all.
const CausalScores& StatefulNodes::scores_of(const Node& attention) {
  const auto sides = [](const Node& node) {
    return node.op().as<ir::Attention>()->sides<Value*>(node.inputs());
  };
  for (const auto& [other, scores] : proved_) {
    if (other->op() == attention.op() && other->output()->shape() == attention.output()->shape() &&
        other->input(1)->shape() == attention.input(1)->shape() &&
        std::ranges::equal(sides(*other), sides(attention)))
      return scores;
  }
  const bool reads_encoder = decoder_.attentions().at(&attention).reads_encoder();
  return proved_
      .emplace_back(&attention, reads_encoder ? prove_unmasked(prover_, attention)
                                              : prove_causal(prover_, attention, paging_))
      .second;
}

// GroupQueryAttention is told where the new positions go, and how many there are in all.
void StatefulNodes::check_appended(const Cache& cache) {
  const Node& node = *cache.present->producer();
  const auto follows_past = [&](Step& step, const Affine& /*position*/) {
    return step.cells().equal(step.element(node.input(2), {0}).number(), step.past()) &&
           step.cells().equal(step.size(cache.present->shape()[2]), step.past() + step.added());
  };
  if (node.op().as<ir::Append>() && !prover_.always(follows_past))
    refuse_paging("{} cannot be proved to put new positions right after its past",
                  ir::describe(node.origins));
}

void StatefulNodes::check_trimmed(const Cache& cache) {
  const auto keeps_end = [&](Step& step, const Affine& /*position*/) {
    const Affine length = step.size(cache.present->shape()[2]);
    const Affine count = step.cells().at_most(length, cache.kept()) ? length : cache.kept();
    return step.cells().equal(step.size(cache.trim->count), count) &&
           step.cells().equal(step.size(cache.trim->start), length - count);
  };
  if (cache.trim && !prover_.always(keeps_end))
    refuse_paging("what it hands back of {} is not that cache's last positions",
                  quote(decoder_.name_of_input(cache.past)));
}

void StatefulNodes::add_pool(const Cache& cache, bool holds_keys, int64_t window) {
  if (pools_.contains(cache.past)) return;
  if (!cache.added && !paging_.is_cached_branch)
    refuse_paging("nothing computes its input {}; use decoder_model_merged.onnx",
                  quote(decoder_.name_of_input(cache.past)));
  if (cache.added) {
    check_trimmed(cache);
    check_appended(cache);
  }
  const bool is_half = cache.past->element() == ElementType::kFloat16;
  ElementType type = paging_.cache_type.value_or(is_half ? ElementType::kFloat16 : ElementType::kFloat32);
  // An encoder's keys and values are copied into their pools, which rounds nothing to int8.
  if (!cache.added && type == ElementType::kInt8) type = ElementType::kFloat16;
  ir::Shape shape{cache.shape()[1], paged_.symbol(ir::paged::kBlocks), paged_.symbol(ir::paged::kBlockSize),
                  ir::PagedAttention::stored_length(type, cache.shape()[3])};
  if (holds_keys) std::swap(shape[2], shape[3]);
  pools_[cache.past] = paged_.add_state({decoder_.name_of_input(cache.past),
                                         !cache.added ? Kind::kWrittenOnce
                                         : window > 0 ? Kind::kWindowed
                                                      : Kind::kPaged,
                                         window},
                                        {type, shape});
  if (window > 0) windowed_.insert(cache.past);
}

void StatefulNodes::add_slots(const Node& node, const Value* past) {
  ir::Type type = past->type();
  type.shape[0] = paged_.symbol(ir::paged::kStateSlots);
  if (node.op().as<ir::Conv>()) std::swap(type.shape[1], type.shape[2]);
  pools_[past] = paged_.add_state({decoder_.name_of_input(past), Kind::kRecurrent}, type);
}

void StatefulNodes::add_states(std::span<const Node* const> nodes) {
  // A pool keeps what the longest window among its readers needs.
  std::unordered_map<const Value*, int64_t> windows;
  std::unordered_map<const Value*, const Value*> partners;
  for (const Node* node : nodes) {
    const auto found = decoder_.attentions().find(node);
    if (found == decoder_.attentions().end()) continue;
    const auto& [keys, values] = found->second;
    if (partners.try_emplace(keys.past, values.past).first->second != values.past ||
        partners.try_emplace(values.past, nullptr).first->second ||
        (!windows.contains(keys.past) && windows.contains(values.past)))
      refuse_paging("{} shares only a part of its cache", ir::describe(node->origins));
    const int64_t own = scores_of(*node).window;
    int64_t& longest = windows.try_emplace(keys.past, own).first->second;
    windows[values.past] = longest = own == 0 || longest == 0 ? 0 : std::max(own, longest);
  }
  for (const Node* node : nodes) {
    if (const auto found = decoder_.attentions().find(node); found != decoder_.attentions().end()) {
      add_pool(found->second.keys, true, windows[found->second.keys.past]);
      add_pool(found->second.values, false, windows[found->second.values.past]);
    } else {
      add_slots(*node, decoder_.recurrences().at(node).past);
    }
  }

  const auto has = [&](Kind kind) { return std::ranges::contains(paged_.states(), kind, &StateInfo::kind); };
  if (!has(Kind::kPaged)) windowed_.clear();
  const std::pair<ir::paged::Index, bool> further[]{
      {kStateReads, has(Kind::kRecurrent)},      {kStateWrites, has(Kind::kRecurrent)},
      {kSourceLengths, has(Kind::kWrittenOnce)}, {kSourceTables, has(Kind::kWrittenOnce)},
      {kIsLong, prover_.restart_length() > 0},   {kWindowSlots, !windowed_.empty()},
      {kWindowTables, !windowed_.empty()}};
  for (const auto& [index, is_needed] : further) {
    if (is_needed) paged_.add_index(index);
  }
}

Value* StatefulNodes::add(const Node& node, const Values& operands, Value* rows) {
  if (node.op().as<ir::Attention>()) return add_attention(node, operands, rows);
  return node.op().as<ir::Conv>() ? add_convolution(node, operands, rows)
                                  : add_linear_attention(node, operands, rows);
}

Value* StatefulNodes::only(Value* rows, Value* value, int64_t axis) {
  return rows ? paged_.add(ir::Gather{axis}, {value, rows}) : value;
}

void StatefulNodes::require_row_of_tokens(const Node& node, const Value* value, size_t axis) {
  if (value->rank() < 3 || value->shape()[0] != 1 || value->shape()[axis] != paged_.tokens())
    refuse_paging("{} does not have one query, key and value for each token", ir::describe(node.origins));
}

Value* StatefulNodes::add_attention(const Node& node, const Values& operands, Value* rows) {
  const CachedAttention& caches = decoder_.attentions().at(&node);
  const auto& [keys, values] = caches;
  const ir::Size tokens = paged_.tokens();
  const ir::Size heads = keys.shape()[1];
  const ir::Shape queries = operands[0]->shape();
  const ir::Shape results = prover_.shape_for(node.output(), tokens);
  if (queries.size() < 4 ||
      !std::equal(queries.begin(), queries.end() - 1, results.begin(), results.end() - 1) ||
      values.shape()[1] != heads || (queries[1] != heads && heads != 1))
    refuse_paging("the queries of {} are not by head, as its keys are", ir::describe(node.origins));
  const ir::Size members = floor_div(ir::product(std::span(queries).subspan(1, queries.size() - 3)), heads);

  const auto by_token = [&](Value* value, ir::Shape shape) {
    Value* ordered = paged_.add(tokens_first(value->rank()), {value});
    require_row_of_tokens(node, ordered, 1);
    shape.insert(shape.begin(), {tokens, heads});
    shape.push_back(ordered->shape().back());
    return paged_.add(ir::Reshape{shape}, {ordered});
  };
  const auto nothing = [&](ElementType type, const ir::Shape& shape) {
    return paged_.add_constant(ir::Tensor::allocate(type, ir::fixed(shape).value()));
  };
  const auto stored = [&](const Cache& cache, size_t operand) {
    return cache.added ? by_token(operands[operand], {})
                       : nothing(cache.past->element(), {0, heads, cache.shape()[3]});
  };
  const bool is_cross = caches.reads_encoder();
  const bool is_windowed = windowed_.contains(keys.past);
  Values inputs{
      by_token(operands[0], {members}),
      stored(keys, 1),
      stored(values, 2),
      pools_[keys.past],
      pools_[values.past],
      is_cross ? nothing(ElementType::kInt64, {0}) : paged_.index(is_windowed ? kWindowSlots : kSlots),
      paged_.index(is_cross ? kSourceLengths : kLengths),
      paged_.index(kTableRows),
      paged_.index(is_cross      ? kSourceTables
                   : is_windowed ? kWindowTables
                                 : kTables)};

  const ir::Attention& plain = *node.op().as<ir::Attention>();
  const auto& [program, window, bias] = scores_of(node);
  if (bias)
    inputs.push_back(paged_.add(ir::Reshape{{heads, members, bias->table().shape[1]}},
                                {paged_.add_constant(bias->table())}));
  if (plain.has_sinks) {
    if (!ir::fixed(operands.back()->shape()))
      refuse_paging("the sinks of {} vary by token", ir::describe(node.origins));
    ir::Shape each_head = queries;
    std::fill(each_head.end() - 2, each_head.end(), 1);
    inputs.push_back(paged_.add(
        ir::Reshape{{heads, members}},
        {paged_.add(ir::Broadcast{each_head}, {paged_.cast(operands.back(), ElementType::kFloat32)})}));
  }
  const ir::PagedAttention op{program,          plain.query_scale * plain.key_scale,
                              window,           is_cross ? Prover::kLongest : prover_.context(),
                              bias.has_value(), bias && bias->is_by_distance(),
                              plain.has_sinks};
  Value* result = only(rows, paged_.add(op, inputs, node.origins));

  ir::Shape shape{1, result->shape().front()};
  shape.insert(shape.end(), queries.begin() + 1, queries.end() - 2);
  shape.push_back(result->shape().back());
  ir::Axes back = ir::all_axes(shape.size());
  std::rotate(back.begin() + 1, back.begin() + 2, back.end() - 1);
  return paged_.add(ir::Transpose{back}, {paged_.add(ir::Reshape{shape}, {result})});
}

Value* StatefulNodes::add_recurrence(const ir::Op& op, const Node& node, Values operands) {
  operands.insert(operands.begin(), pools_[decoder_.recurrences().at(&node).past]);
  operands.insert(operands.end(), {paged_.index(kStateReads), paged_.index(kStateWrites)});
  Value* result = paged_.add(op, operands, node.origins);
  return paged_.add(ir::Reshape{with_batch(result->shape())}, {result});
}

Value* StatefulNodes::add_convolution(const Node& node, const Values& operands, Value* rows) {
  const ir::Transpose swap{{0, 2, 1}};
  require_row_of_tokens(node, operands[0], 2);
  if (!std::ranges::all_of(node.inputs() | std::views::drop(1),
                           [&](const Value* input) { return decoder_.is_fixed(input); }))
    refuse_paging("the weights of {} vary from step to step", ir::describe(node.origins));
  Value* x = paged_.add(swap, {operands[0]});
  x = paged_.add(ir::Reshape{without_batch(x->shape())}, {x});
  Values sums = operands;
  sums.erase(sums.begin());
  sums[0] = paged_.add(swap, {only(rows, add_recurrence(ir::StatefulConv{}, node, {x, operands[1]}), 1)});
  const ir::Program& epilogue = node.op().as<ir::Conv>()->epilogue;
  return epilogue.empty() ? sums[0] : paged_.add(ir::Map{epilogue}, sums, node.origins);
}

Value* StatefulNodes::add_linear_attention(const Node& node, const Values& operands, Value* rows) {
  Values by_token;
  for (Value* operand : operands) {
    require_row_of_tokens(node, operand, 1);
    by_token.push_back(paged_.add(ir::Reshape{without_batch(operand->shape())}, {operand}));
  }
  return only(rows, add_recurrence(ir::StatefulLinearAttention{}, node, by_token), 1);
}

}  // namespace tilefuse::passes
