// The paged model is the decoder for a batch of one, whose "sequence" is all the tokens of a step, from
// whatever sequences. That is right because only attention mixes tokens, and it now goes by each token's own
// table.
#include <ranges>

#include "ir/ops/attention.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/views.h"
#include "ir/paged_inputs.h"
#include "passes/paging/probe.h"
#include "passes/paging/token_mixing.h"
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

[[noreturn]] void refuse_length_in(const ir::Origins& origins) {
  refuse_paging("the length of the sequence is used for more than masks and positions, in {}",
                ir::describe(origins));
}

// The axis of a table that an op's indices count along.
std::optional<int64_t> indexed_axis(const ir::Op& op) {
  if (const auto* gather = op.as<ir::Gather>()) return gather->axis;
  if (const auto* gather = op.as<ir::GatherElements>()) return gather->axis;
  if (const auto* gather = op.as<ir::GatherNd>()) return gather->batch_axes;
  return op.as<ir::Lookup>() ? std::optional(1) : std::nullopt;
}

class Pager {
 public:
  Pager(const ir::Graph& model, std::optional<ElementType> cache_type)
      : decoder_(model), cache_type_(cache_type) {
    probes_.emplace_back(decoder_, 0, 3);
    probes_.emplace_back(decoder_, 5, 2);
  }

  ir::Graph run() && {
    find_needed_values();
    settle_context();
    add_inputs();
    for (const Node* node : decoder_.nodes()) {
      if (!is_needed(*node) || formulas_.contains(node->output())) continue;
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
      if (!needed_.insert(value).second || !decoder_.is_positional(value)) return;
      const std::optional<Formula> formula = probes_[0].formula_of(value);
      if (formula && formula == probes_[1].formula_of(value)) formulas_[value] = *formula;
    };
    need(decoder_.logits());
    for (const Node* node : std::views::reverse(decoder_.nodes())) {
      if (!is_needed(*node) || formulas_.contains(node->output())) continue;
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
      const std::optional<int64_t> axis = indexed_axis(node->op());
      if (!axis || !formulas_.contains(node->input(1))) continue;
      const ir::Size rows = inputs_of(*node)[0]->shape()[*axis];
      context_ =
          std::min(context_, rows.constant().value_or(kLongestContext) - formulas_[node->input(1)].offset);
    }
    // Far from the ends and from any round number.
    probes_.emplace_back(decoder_, context_ * 3 / 7, 2);
    probes_.emplace_back(decoder_, std::max<int64_t>(context_ - 1, 0), 1);
    for (Probe& probe : std::span(probes_).last(2)) {
      for (const auto& [value, formula] : formulas_) {
        if (probe.formula_of(value) != formula)
          refuse_paging("it treats position {} otherwise than the first few", probe.past());
      }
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

  Value* scalar(ElementType type, int64_t number) {
    return paged_.add_constant(ir::Tensor::scalar(type, ir::Scalar::integer(number)));
  }

  Value* cast(Value* value, ElementType type) {
    return value->element() == type ? value : paged_.add(ir::Elementwise{ir::Function::kCast, type}, {value});
  }

  // A size of the model, for a step of so many tokens, unless it depends on the past.
  std::optional<ir::Size> for_step(const ir::Size& size, const ir::Size& tokens) const {
    const Probe& first = probes_[0];
    const Probe& second = probes_[1];
    const int64_t slope = (first.evaluate(size) - second.evaluate(size)) / (first.added() - second.added());
    const int64_t base = first.evaluate(size) - slope * first.added();
    const auto fits = [&](const Probe& probe) {
      return probe.evaluate(size) == base + slope * probe.added();
    };
    return std::ranges::all_of(probes_, fits) ? std::optional(base + slope * tokens) : std::nullopt;
  }

  ir::Op for_step(const ir::Op& op, const ir::Size& tokens, const ir::Origins& origins = {}) const {
    const auto translate = [&](ir::Size& size) {
      const std::optional<ir::Size> own = for_step(size, tokens);
      if (!own) refuse_length_in(origins);
      size = *own;
    };
    ir::Attributes attributes = op.attributes();
    for (ir::Attribute& attribute : attributes) {
      if (auto* size = std::get_if<ir::Size>(&attribute.value)) translate(*size);
      if (auto* shape = std::get_if<ir::Shape>(&attribute.value)) std::ranges::for_each(*shape, translate);
    }
    return ir::make_op(op.name(), attributes);
  }

  // A step's tokens or positions, in the form of one of the model's values.
  Value* shaped_like(Value* vector, const Value* like) {
    return cast(paged_.add(for_step(ir::Reshape{like->shape()}, symbols_[kTokenCount]), {vector}),
                like->element());
  }

  Value* translated(const Value* value) {
    Value*& copy = copies_[value];
    if (copy) return copy;
    if (value->constant()) return copy = paged_.add_constant(*value->constant());
    if (value == decoder_.tokens()) return copy = shaped_like(input(kTokens), value);
    if (!formulas_.contains(value))
      refuse_paging("its input {} is read for more than attention and positions",
                    quote(decoder_.name_of_input(value)));
    Value* offset = scalar(ElementType::kInt64, formulas_[value].offset);
    return copy = shaped_like(paged_.add(ir::Elementwise{ir::Function::kAdd}, {input(kPositions), offset}),
                              value);
  }

  // The tail, all that follows the last attention, is computed only for the tokens whose logits are wanted.
  const ir::Size& tokens_of(bool is_tail) const { return symbols_[is_tail ? kLogitCount : kTokenCount]; }

  Value* operand(const Value* value, bool is_tail) {
    if (const auto found = formulas_.find(value);
        found != formulas_.end() && !found->second.follows_position) {
      return paged_.add(for_step(ir::Broadcast{value->shape()}, tokens_of(is_tail)),
                        {scalar(value->element(), found->second.offset)});
    }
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
    const ir::Op op = for_step(node.op(), tokens_of(is_tail), node.origins);
    if (sources.empty() && op != node.op()) refuse_length_in(node.origins);

    Values inputs;
    for (const Value* source : sources) inputs.push_back(operand(source, is_tail));
    const Node* copy = paged_.add_node(op, inputs, node.origins);
    if (mixes_tokens(*copy, tokens_of(is_tail)))
      refuse_paging("a step's tokens, which may be of different sequences, are mixed in {}",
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
  std::unordered_map<const Value*, Formula> formulas_;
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
