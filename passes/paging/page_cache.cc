// The paged model is the decoder for a batch of one, whose "sequence" is all the tokens of a step, from
// whatever sequences. That is right because only attention mixes tokens, and it now goes by each token's own
// table.
#include <ranges>

#include "ir/ops/attention.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "ir/paged_inputs.h"
#include "passes/paging/probe.h"
#include "passes/passes.h"
#include "support/text.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using ir::Values;
using namespace ir::paged;  // NOLINT(google-build-using-namespace)

// A mask is probed at the end of the longest sequence, so a model that has no limit is given this one.
constexpr int64_t kLongestContext = 1 << 17;

ir::Op substituted(const ir::Op& op, std::span<const ir::Size> symbols) {
  ir::Attributes attributes = op.attributes();
  for (ir::Attribute& attribute : attributes) {
    if (auto* size = std::get_if<ir::Size>(&attribute.value)) *size = ir::substitute(*size, symbols);
    if (auto* shape = std::get_if<ir::Shape>(&attribute.value)) {
      for (ir::Size& size : *shape) size = ir::substitute(size, symbols);
    }
  }
  return ir::make_op(op.name(), attributes);
}

// Whether each token has a share of the result that no other token touches.
bool keeps_tokens_apart(const Node& node, const ir::Size& tokens) {
  const ir::Shape& shape = node.output()->shape();
  if (std::ranges::all_of(node.inputs(),
                          [](const Value* input) { return ir::fixed(input->shape()).has_value(); }))
    return ir::fixed(shape) || node.op().as<ir::Broadcast>();
  if (const auto* sum = node.op().as<ir::CumulativeSum>(); sum && !shape[sum->axis].constant()) return false;
  if (const auto* slice = node.op().as<ir::Slice>(); slice && !slice->count.constant())
    return slice->step == 1 && slice->start == 0 && slice->count == node.input(0)->shape()[slice->axis];
  if ((node.op().as<ir::Softmax>() || node.op().as<ir::Normalize>()) && !shape.back().constant())
    return false;
  const ir::Size share = floor_div(ir::product(shape), tokens);
  return share.constant() && share * tokens == ir::product(shape);
}

class Pager {
 public:
  Pager(const ir::Graph& model, std::optional<ElementType> cache_type)
      : decoder_(model), cache_type_(cache_type) {
    probes_.emplace_back(decoder_, 0, 3);
    probes_.emplace_back(decoder_, 3, 2);
  }

  ir::Graph run() && {
    find_needed_values();
    settle_context();
    add_inputs();
    for (const Node* node : decoder_.nodes()) {
      if (!is_needed(*node) || offsets_.contains(node->output())) continue;
      decoder_.attentions().contains(node) ? add_attention(*node) : add_copy(*node);
    }

    Value* logits = operand(decoder_.logits(), /*is_tail=*/true);
    const ir::Shape& shape = logits->shape();
    if (shape[0] != 1 || shape[1] != symbols_[kLogitCount] || !shape[2].constant() ||
        !is_float(logits->element()))
      refuse_paging("its logits are {}, not floats of [batch, tokens, vocabulary]",
                    decoder_.logits()->type());
    logits = paged_.add(ir::Reshape{{shape[1], shape[2]}}, {cast(logits, ElementType::kFloat32)});
    paged_.add_output("logits", logits);
    paged_.erase_dead_code();
    return std::move(paged_);
  }

 private:
  bool is_needed(const Node& node) const {
    return std::ranges::any_of(node.outputs(), [&](const Value* output) { return needed_.contains(output); });
  }

  // From the logits up, as far as the positions, and past the masks and the pasts.
  void find_needed_values() {
    const auto need = [&](const Value* value) {
      if (!needed_.insert(value).second || value->constant() || !is_integer(value->element()) ||
          !decoder_.is_positional(value))
        return;
      const std::optional<int64_t> offset = probes_[0].position_offset(value);
      if (offset && offset == probes_[1].position_offset(value)) offsets_[value] = *offset;
    };
    need(decoder_.logits());
    for (const Node* node : std::views::reverse(decoder_.nodes())) {
      if (!is_needed(*node) || offsets_.contains(node->output())) continue;
      if (decoder_.attentions().contains(node) && !last_attention_) last_attention_ = node;
      std::ranges::for_each(inputs_of(*node), need);
    }
  }

  Values inputs_of(const Node& node) const {
    if (const auto found = decoder_.attentions().find(&node); found != decoder_.attentions().end())
      return {node.input(0), found->second.keys.added, found->second.values.added};
    Values inputs = node.inputs();
    // Older exports cut a table of angles to the sequence's length before they look positions up in it.
    const auto* slice = node.op().as<ir::Gather>() ? inputs[0]->producer_as<ir::Slice>() : nullptr;
    if (slice && slice->axis == node.op().as<ir::Gather>()->axis && slice->start == 0 && slice->step == 1 &&
        !slice->count.constant() && inputs[0]->producer()->input(0)->constant())
      inputs[0] = inputs[0]->producer()->input(0);
    return inputs;
  }

  // It ends with the shortest table that positions are looked up in.
  void settle_context() {
    context_ = Probe::longest_accepted(decoder_, kLongestContext);
    for (const Node* node : decoder_.nodes()) {
      const auto* gather = node->op().as<ir::Gather>();
      if ((!gather && !node->op().as<ir::Lookup>()) || !offsets_.contains(node->input(1))) continue;
      const ir::Size rows = inputs_of(*node)[0]->shape()[gather ? gather->axis : 1];
      context_ = std::min(context_, rows.constant().value_or(kLongestContext) - offsets_[node->input(1)]);
    }
    Probe& at_end = probes_.emplace_back(decoder_, std::max<int64_t>(context_ - 1, 0), 1);
    for (const auto& [value, offset] : offsets_) {
      if (at_end.position_offset(value) != offset)
        refuse_paging("its positions stop counting before {}", context_);
    }
  }

  void add_inputs() {
    for (const std::string_view name : kSymbolNames)
      symbols_.push_back(paged_.signature().add_symbol(std::string(name)));
    for (size_t input = 0; input < kFirstPool; ++input) {
      const ir::Shape shape = input == kTables
                                  ? ir::Shape{symbols_[kSequences], symbols_[kTableWidth]}
                                  : ir::Shape{symbols_[input == kLogitRows ? kLogitCount : kTokenCount]};
      paged_.add_input(std::string(kInputNames[input]), {ElementType::kInt64, shape});
    }
  }

  Value* input(Input which) const { return paged_.inputs()[which]; }

  Value* cast(Value* value, ElementType type) {
    return value->element() == type ? value : paged_.add(ir::Elementwise{ir::Function::kCast, type}, {value});
  }

  // A step's tokens or positions, in the form of one of the model's values.
  Value* shaped_like(Value* vector, const Value* like) {
    const ir::Op reshape =
        substituted(ir::Reshape{like->shape()}, decoder_.symbols_for(0, symbols_[kTokenCount]));
    return cast(paged_.add(reshape, {vector}), like->element());
  }

  Value* translated(const Value* value) {
    Value*& copy = copies_[value];
    if (copy) return copy;
    if (value->constant()) return copy = paged_.add_constant(*value->constant());
    if (value == decoder_.tokens()) return copy = shaped_like(input(kTokens), value);
    if (!offsets_.contains(value))
      refuse_paging("its input {} is read for more than attention and positions",
                    quote(decoder_.name_of_input(value)));
    Value* offset =
        paged_.add_constant(ir::Tensor::scalar(ElementType::kInt64, ir::Scalar::integer(offsets_[value])));
    return copy = shaped_like(paged_.add(ir::Elementwise{ir::Function::kAdd}, {input(kPositions), offset}),
                              value);
  }

  // The tail, all that follows the last attention, is computed only for the tokens whose logits are wanted.
  Value* operand(const Value* value, bool is_tail) {
    Value* copy = translated(value);
    if (!is_tail || tail_.contains(value) || ir::fixed(copy->shape())) return copy;
    const auto axis = std::ranges::find(copy->shape(), symbols_[kTokenCount]);
    if (axis == copy->shape().end()) refuse_paging("{} has no axis of tokens", value->type());
    return paged_.add(ir::Gather{axis - copy->shape().begin()}, {copy, input(kLogitRows)});
  }

  void add_copy(const Node& node) {
    const Values sources = inputs_of(node);
    const bool is_tail =
        std::ranges::any_of(sources, [&](const Value* source) { return tail_.contains(source); });
    const ir::Size& tokens = symbols_[is_tail ? kLogitCount : kTokenCount];
    const ir::Op op = substituted(node.op(), decoder_.symbols_for(0, tokens));
    if (op != substituted(node.op(), decoder_.symbols_for(kLongestContext, tokens)) ||
        (sources.empty() && op != node.op()))
      refuse_paging("{} depends on the length of the sequence, but gives no position",
                    ir::describe(node.origins));

    Values inputs;
    for (const Value* source : sources) inputs.push_back(operand(source, is_tail));
    const Node* copy = paged_.add_node(op, inputs, node.origins);
    if (!keeps_tokens_apart(*copy, tokens))
      refuse_paging("{} mixes the tokens of a step, which may be of different sequences",
                    ir::describe(node.origins));
    for (const auto [from, to] : std::views::zip(node.outputs(), copy->outputs())) copies_[from] = to;
    if (is_tail) tail_.insert(node.outputs().begin(), node.outputs().end());
  }

  // Layers share their mask, which takes a while to probe.
  const CausalScores& scores_of(const Node& attention) {
    const Values sides(attention.inputs().begin() + ir::Attention::kOperands, attention.inputs().end());
    for (const auto& [other, scores] : recognised_) {
      if (other->op() == attention.op() &&
          std::ranges::equal(other->inputs() | std::views::drop(ir::Attention::kOperands), sides))
        return scores;
    }
    return recognised_.emplace_back(&attention, recognise_mask(decoder_, attention, probes_)).second;
  }

  Value* add_pool(const Cache& cache, bool holds_keys) {
    const ir::Shape& added = cache.added->shape();
    ir::Shape shape{added[1], symbols_[kBlocks], symbols_[kBlockSize], added[3]};
    if (holds_keys) std::swap(shape[2], shape[3]);
    const bool is_half = cache.past->element() == ElementType::kFloat16;
    return paged_.add_input(
        decoder_.name_of_input(cache.past),
        {cache_type_.value_or(is_half ? ElementType::kFloat16 : ElementType::kFloat32), shape});
  }

  // From [1, heads..., tokens, width] to [tokens, heads..., width].
  static ir::Transpose tokens_first(size_t rank) {
    ir::Axes order = ir::all_axes(rank);
    std::rotate(order.begin() + 1, order.end() - 2, order.end() - 1);
    return {order};
  }

  void add_attention(const Node& node) {
    const auto& [keys, values] = decoder_.attentions().at(&node);
    const ir::Size& tokens = symbols_[kTokenCount];
    const ir::Size heads = keys.added->shape()[1];
    const ir::Shape& queries = node.input(0)->shape();
    const ir::Size query_heads =
        ir::product(std::span(queries).subspan(1, std::max<size_t>(queries.size(), 3) - 3));
    if (queries.size() != node.output()->rank() || !query_heads.constant() ||
        (queries[1] != heads && heads != 1))
      refuse_paging("the queries of {} are not by head, as its keys are", ir::describe(node.origins));

    const auto by_token = [&](const Value* value, ir::Shape shape) {
      shape.insert(shape.begin(), {tokens, heads});
      shape.push_back(value->shape().back());
      return paged_.add(ir::Reshape{shape}, {paged_.add(tokens_first(value->rank()), {translated(value)})});
    };
    const ir::Attention& plain = *node.op().as<ir::Attention>();
    const CausalScores& scores = scores_of(node);
    Value* result = paged_.add(
        ir::PagedAttention{scores.program, plain.query_scale * plain.key_scale, scores.window, context_},
        {by_token(node.input(0), {floor_div(query_heads, heads)}), by_token(keys.added, {}),
         by_token(values.added, {}), add_pool(keys, true), add_pool(values, false), input(kSlots),
         input(kLengths), input(kTableRows), input(kTables)},
        node.origins);
    if (&node == last_attention_) {
      result = paged_.add(ir::Gather{0}, {result, input(kLogitRows)});
      tail_.insert(node.output());
    }

    ir::Shape shape{1, result->shape().front()};
    shape.insert(shape.end(), queries.begin() + 1, queries.end() - 2);
    shape.push_back(result->shape().back());
    ir::Axes back = ir::all_axes(shape.size());
    std::rotate(back.begin() + 1, back.begin() + 2, back.end() - 1);
    copies_[node.output()] = paged_.add(ir::Transpose{back}, {paged_.add(ir::Reshape{shape}, {result})});
  }

  Decoder decoder_;
  std::optional<ElementType> cache_type_;
  std::vector<Probe> probes_;  // The last is at the end of the context.
  std::unordered_set<const Value*> needed_;
  std::unordered_map<const Value*, int64_t> offsets_;  // Of the values that are positions.
  const Node* last_attention_ = nullptr;
  int64_t context_ = 0;
  std::vector<std::pair<const Node*, CausalScores>> recognised_;

  ir::Graph paged_;
  std::vector<ir::Size> symbols_;
  std::unordered_map<const Value*, Value*> copies_;
  std::unordered_set<const Value*> tail_;
};

}  // namespace

ir::Graph page_cache(const ir::Graph& decoder, std::optional<ElementType> cache_type) {
  return Pager(decoder, cache_type).run();
}

}  // namespace tilefuse::passes
