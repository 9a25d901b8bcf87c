// The paged model is the decoder for a batch of one, whose "sequence" is all the tokens of a step, from
// whatever sequences. That is right because only attention mixes tokens, and it now goes by each token's own
// table.
#include <ranges>

#include "ir/ops/attention.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/random.h"
#include "ir/ops/views.h"
#include "ir/paged_inputs.h"
#include "passes/paging/mask.h"
#include "passes/paging/token_mixing.h"
#include "passes/passes.h"
#include "support/text.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using ir::Values;
using namespace ir::paged;  // NOLINT(google-build-using-namespace)

class Pager {
 public:
  Pager(const ir::Graph& model, std::optional<ElementType> cache_type)
      : decoder_(model), prover_(decoder_), cache_type_(cache_type) {}

  ir::Graph run() && {
    find_needed_values();
    add_inputs();
    for (const Node* node : decoder_.nodes()) {
      if (!is_needed(*node) || lines_.contains(node->output())) continue;
      reader_ = node;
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
      if (!needed_.insert(value).second || !decoder_.is_positional(value) || decoder_.is_fixed(value)) return;
      if (const std::optional<Line> line = prover_.line_of(value)) lines_[value] = *line;
    };
    need(decoder_.logits());
    for (const Node* node : std::views::reverse(decoder_.nodes())) {
      if (!is_needed(*node) || lines_.contains(node->output())) continue;
      if (decoder_.attentions().contains(node) && !last_attention_) last_attention_ = node;
      std::ranges::for_each(inputs_of(*node), need);
    }
  }

  Values inputs_of(const Node& node) {
    if (const auto found = decoder_.attentions().find(&node); found != decoder_.attentions().end())
      return {node.input(0), found->second.keys.added, found->second.values.added};
    Values inputs = node.inputs();
    if (reads_start_of_table(node)) inputs[0] = inputs[0]->producer()->input(0);
    return inputs;
  }

  // Older exports cut a table of angles to the sequence's length before they look positions up in it. The
  // whole table gives the same, as long as no index counts from its end.
  bool reads_start_of_table(const Node& node) {
    const auto* gather = node.op().as<ir::Gather>();
    const auto* slice = gather ? node.input(0)->producer_as<ir::Slice>() : nullptr;
    if (!slice || slice->axis != gather->axis || slice->start != 0 || slice->step != 1 ||
        slice->count.constant() || !decoder_.is_fixed(node.input(0)->producer()->input(0)))
      return false;
    return prover_.always([&](Step& step, const Affine& /*position*/) {
      bool counts_from_start = true;
      step.for_each_index(step.shape(node.input(1)), [&](const Index& index) {
        counts_from_start &= step.cells().at_most(0, step.element(node.input(1), index).number());
      });
      return counts_from_start;
    });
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

  Value* scalar(ElementType type, ir::Scalar number) {
    return paged_.add_constant(ir::Tensor::scalar(type, number));
  }

  Value* cast(Value* value, ElementType type) {
    return value->element() == type ? value : paged_.add(ir::Elementwise{ir::Function::kCast, type}, {value});
  }

  // The op for a step of so many tokens, unless one of its sizes depends on more than their number.
  std::optional<ir::Op> for_step(const ir::Op& op, const ir::Size& tokens) {
    bool is_proved = true;
    const auto translate = [&](ir::Size& size) {
      const std::optional<ir::Size> own = prover_.size_for(size, tokens);
      is_proved &= own.has_value();
      size = own.value_or(0);
    };
    ir::Attributes attributes = op.attributes();
    for (ir::Attribute& attribute : attributes) {
      if (auto* size = std::get_if<ir::Size>(&attribute.value)) translate(*size);
      if (auto* shape = std::get_if<ir::Shape>(&attribute.value)) std::ranges::for_each(*shape, translate);
    }
    return is_proved ? std::optional(ir::make_op(op.name(), attributes)) : std::nullopt;
  }

  ir::Shape shape_for_step(const Value* value, const ir::Size& tokens) {
    ir::Shape shape;
    for (const ir::Size& axis : value->shape()) {
      const std::optional<ir::Size> size = prover_.size_for(axis, tokens);
      if (!size) refuse_paging("the size {} depends on more than the number of new tokens", axis);
      shape.push_back(*size);
    }
    return shape;
  }

  // A number for each of a step's tokens, in the form of one of the model's values.
  Value* shaped_like(Value* vector, const Value* like) {
    const ir::Shape shape = shape_for_step(like, symbols_[kTokenCount]);
    ir::Shape column = shape;
    std::ranges::replace_if(column, [](const ir::Size& size) { return size.constant().has_value(); }, 1);
    return paged_.add(ir::Broadcast{shape},
                      {cast(paged_.add(ir::Reshape{column}, {vector}), like->element())});
  }

  Value* translated(const Value* value) {
    Value*& copy = copies_[value];
    if (copy) return copy;
    if (value->constant()) return copy = paged_.add_constant(*value->constant());
    if (value == decoder_.tokens()) return copy = shaped_like(input(kTokens), value);
    if (!lines_.contains(value))
      refuse_paging("its input {} is read for more than attention and positions, by {}",
                    quote(decoder_.name_of_input(value)), ir::describe(reader_->origins));
    const auto& [slope, offset] = lines_[value];
    Value* steps = paged_.add(ir::Elementwise{ir::Function::kMul},
                              {input(kPositions), scalar(ElementType::kInt64, ir::Scalar::integer(slope))});
    return copy = shaped_like(
               paged_.add(ir::Elementwise{ir::Function::kAdd}, {steps, scalar(ElementType::kInt64, offset)}),
               value);
  }

  // The tail, all that follows the last attention, is computed only for the tokens whose logits are wanted.
  const ir::Size& tokens_of(bool is_tail) const { return symbols_[is_tail ? kLogitCount : kTokenCount]; }

  Value* operand(const Value* value, bool is_tail) {
    if (const auto found = lines_.find(value); found != lines_.end() && found->second.slope == 0) {
      return paged_.add(ir::Broadcast{shape_for_step(value, tokens_of(is_tail))},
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
    const std::optional<ir::Op> op = for_step(node.op(), tokens_of(is_tail));
    if (node.op().as<ir::Random>()) refuse_paging("{} draws random numbers", ir::describe(node.origins));
    if (!op || (sources.empty() && op != node.op())) {
      refuse_paging(
          "{} depends on the sequence's length, or on how it is cut into steps, and not only on each token's "
          "position",
          ir::describe(node.origins));
    }

    Values inputs;
    for (const Value* source : sources) inputs.push_back(operand(source, is_tail));
    const Node* copy = paged_.add_node(*op, inputs, node.origins);
    if (mixes_tokens(*copy, tokens_of(is_tail)))
      refuse_paging("a step's {}, which may be of different sequences, are mixed in {}",
                    decoder_.is_positional(node.output()) ? "positions" : "tokens",
                    ir::describe(node.origins));
    for (const auto [from, to] : std::views::zip(node.outputs(), copy->outputs())) copies_[from] = to;
    if (is_tail) tail_.insert(node.outputs().begin(), node.outputs().end());
  }

  // Layers share their mask, so one proof serves them all.
  const CausalScores& scores_of(const Node& attention) {
    const Values sides(attention.inputs().begin() + ir::Attention::kOperands, attention.inputs().end());
    for (const auto& [other, scores] : proved_) {
      if (other->op() == attention.op() && other->output()->shape() == attention.output()->shape() &&
          other->input(1)->shape() == attention.input(1)->shape() &&
          std::ranges::equal(other->inputs() | std::views::drop(ir::Attention::kOperands), sides))
        return scores;
    }
    return proved_.emplace_back(&attention, prove_causal(prover_, attention)).second;
  }

  // GroupQueryAttention is told where the new positions go, and how many there are in all.
  void check_appended(const Cache& cache) {
    const Node& node = *cache.present->producer();
    const auto follows_past = [&](Step& step, const Affine& /*position*/) {
      return step.cells().equal(step.element(node.input(2), {0}).number(), step.past()) &&
             step.cells().equal(step.size(cache.present->shape()[2]), step.past() + step.added());
    };
    if (node.op().as<ir::Append>() && !prover_.always(follows_past))
      refuse_paging("{} cannot be proved to put new positions right after its past",
                    ir::describe(node.origins));
  }

  void check_trimmed(const Cache& cache) {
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

  Value* add_pool(const Cache& cache, bool holds_keys) {
    check_trimmed(cache);
    check_appended(cache);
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
    const ir::Shape queries = shape_for_step(node.input(0), tokens);
    const ir::Size query_heads =
        ir::product(std::span(queries).subspan(1, std::max<size_t>(queries.size(), 3) - 3));
    const ir::Shape results = shape_for_step(node.output(), tokens);
    if (!std::equal(queries.begin(), queries.end() - 1, results.begin(), results.end() - 1) ||
        values.added->shape()[1] != heads || (queries[1] != heads && heads != 1))
      refuse_paging("the queries of {} are not by head, as its keys are", ir::describe(node.origins));

    const auto by_token = [&](const Value* value, ir::Shape shape) {
      Value* rows = paged_.add(tokens_first(value->rank()), {operand(value, /*is_tail=*/false)});
      if (value->rank() < 4 || rows->shape()[0] != 1 || rows->shape()[1] != tokens)
        refuse_paging("{} does not have one query, key and value for each token", ir::describe(node.origins));
      shape.insert(shape.begin(), {tokens, heads});
      shape.push_back(rows->shape().back());
      return paged_.add(ir::Reshape{shape}, {rows});
    };
    const ir::Attention& plain = *node.op().as<ir::Attention>();
    const CausalScores& scores = scores_of(node);
    Value* result =
        paged_.add(ir::PagedAttention{scores.program, plain.query_scale * plain.key_scale, scores.window,
                                      prover_.context()},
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
  Prover prover_;
  std::optional<ElementType> cache_type_;
  std::unordered_set<const Value*> needed_;
  std::unordered_map<const Value*, Line> lines_;
  const Node* last_attention_ = nullptr;
  std::vector<std::pair<const Node*, CausalScores>> proved_;

  ir::Graph paged_;
  const Node* reader_ = nullptr;  // The node that is being copied, for messages.
  std::vector<ir::Size> symbols_;
  std::unordered_map<const Value*, Value*> copies_;
  std::unordered_set<const Value*> tail_;
};

}  // namespace

ir::Graph page_cache(const ir::Graph& decoder, std::optional<ElementType> cache_type) {
  return Pager(decoder, cache_type).run();
}

}  // namespace tilefuse::passes
