// The paged model is the decoder for a batch of one, whose "sequence" is all the tokens of a step, from
// whatever sequences. That is right because only the stateful nodes mix tokens, and those now go by each
// token's own table or slot.
#include <ranges>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/random.h"
#include "passes/paging/stateful_nodes.h"
#include "passes/paging/token_mixing.h"
#include "support/text.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using ir::Values;
using enum ir::paged::Index;

class Pager {
 public:
  Pager(const ir::Graph& model, const Paging& paging, PagedGraph& paged)
      : decoder_(model), prover_(decoder_), paged_(paged), stateful_(decoder_, prover_, paging, paged) {}

  DecoderInfo run() && {
    find_needed_values();
    std::vector<const Node*> stateful;
    std::ranges::copy_if(decoder_.nodes(), std::back_inserter(stateful),
                         [&](const Node* node) { return decoder_.is_stateful(node) && is_needed(*node); });
    if (stateful.empty()) refuse_paging("its logits do not depend on its attentions");
    stateful_.add_states(stateful);
    for (const Node* node : decoder_.nodes()) {
      if (!is_needed(*node) || lines_.contains(node->output())) continue;
      reader_ = node;
      decoder_.is_stateful(node) ? add_stateful(*node, node == stateful.back()) : add_copy(*node);
    }

    Value* logits = operand(decoder_.logits(), /*is_tail=*/true);
    const ir::Shape& shape = logits->shape();
    if (shape[0] != 1 || shape[1] != paged_.wanted_logits() || !shape[2].constant() ||
        !is_float(logits->element()))
      refuse_paging("its logits are {}, not floats of [batch, tokens, vocabulary]",
                    decoder_.logits()->type());
    paged_.add_output("logits", paged_.add(ir::Reshape{{shape[1], shape[2]}},
                                           {paged_.cast(logits, ElementType::kFloat32)}));
    paged_.erase_dead_code();
    return {paged_.vocabulary(), prover_.context(), prover_.restart_length(), paged_.states()};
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
      std::ranges::for_each(inputs_of(*node), need);
    }
  }

  Values inputs_of(const Node& node) {
    if (decoder_.is_stateful(&node)) return stateful_.operands_of(node);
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

  // Others cut the rows of a step's positions out of a table. This gives the row of position 0.
  std::optional<int64_t> first_row_of_positions(const Node& node) {
    const auto* slice = node.op().as<ir::Slice>();
    if (!slice || slice->step != 1 || slice->start.constant() || !decoder_.is_fixed(node.input(0)))
      return std::nullopt;
    const int64_t first = slice->start.evaluate(decoder_.symbols_for(0, 1));
    const bool goes_by_position = prover_.always([&](Step& step, const Affine& /*position*/) {
      return step.cells().equal(step.size(slice->start), step.past() + first) &&
             step.cells().equal(step.size(slice->count), step.added());
    });
    return goes_by_position ? std::optional(first) : std::nullopt;
  }

  // For each of a step's tokens.
  Value* on_line(const Line& line) {
    const auto plus = [&](Value* sum, ir::paged::Index index, int64_t factor) {
      return paged_.add(ir::Elementwise{ir::Function::kAdd},
                        {paged_.add(ir::Elementwise{ir::Function::kMul},
                                    {paged_.index(index), paged_.integer(ir::Scalar::integer(factor))}),
                         sum});
    };
    Value* sum = plus(paged_.integer(line.offset), kPositions, line.slope);
    return line.jump == 0 ? sum : plus(sum, kIsLong, line.jump);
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

  // A number for each of a step's tokens, in the form of one of the model's values.
  Value* shaped_like(Value* vector, const Value* like) {
    const ir::Shape shape = prover_.shape_for(like, paged_.tokens());
    ir::Shape column = shape;
    std::ranges::replace_if(column, [](const ir::Size& size) { return size.constant().has_value(); }, 1);
    return paged_.add(ir::Broadcast{shape},
                      {paged_.cast(paged_.add(ir::Reshape{column}, {vector}), like->element())});
  }

  Value* translated(const Value* value) {
    Value*& copy = copies_[value];
    if (copy) return copy;
    if (value->constant()) return copy = paged_.add_constant(*value->constant());
    if (value == decoder_.tokens()) return copy = shaped_like(paged_.index(kTokens), value);
    if (!lines_.contains(value))
      refuse_paging("its input {} is read for more than attention and positions, by {}",
                    quote(decoder_.name_of_input(value)), ir::describe(reader_->origins));
    return copy = shaped_like(on_line(lines_[value]), value);
  }

  // The tail, all that follows the last stateful node, is computed only for the tokens whose logits are
  // wanted.
  ir::Size tokens_of(bool is_tail) { return is_tail ? paged_.wanted_logits() : paged_.tokens(); }

  Value* operand(const Value* value, bool is_tail) {
    if (const auto found = lines_.find(value); found != lines_.end() && found->second.slope == 0) {
      return paged_.add(ir::Broadcast{prover_.shape_for(value, tokens_of(is_tail))},
                        {paged_.add_constant(ir::Tensor::scalar(value->element(), found->second.offset))});
    }
    Value* copy = translated(value);
    if (!is_tail || tail_.contains(value) || ir::fixed(copy->shape())) return copy;
    const auto axis = std::ranges::find(copy->shape(), paged_.tokens());
    if (axis == copy->shape().end()) refuse_paging("{} has no axis of tokens", value->type());
    return paged_.add(ir::Gather{axis - copy->shape().begin()}, {copy, paged_.index(kLogitRows)});
  }

  void add_copy(const Node& node) {
    if (const std::optional<int64_t> first = first_row_of_positions(node)) {
      const ir::Gather gather{node.op().as<ir::Slice>()->axis};
      copies_[node.output()] = paged_.add(
          gather, {translated(node.input(0)), on_line({1, ir::Scalar::integer(*first)})}, node.origins);
      return;
    }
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

  void add_stateful(const Node& node, bool is_last) {
    Values operands;
    for (const Value* source : inputs_of(node)) operands.push_back(operand(source, /*is_tail=*/false));
    copies_[node.output()] = stateful_.add(node, operands, is_last ? paged_.index(kLogitRows) : nullptr);
    if (is_last) tail_.insert(node.output());
  }

  Decoder decoder_;
  Prover prover_;
  PagedGraph& paged_;
  StatefulNodes stateful_;
  std::unordered_set<const Value*> needed_;
  std::unordered_map<const Value*, Line> lines_;
  const Node* reader_ = nullptr;  // The node that is being copied, for messages.
  std::unordered_map<const Value*, Value*> copies_;
  std::unordered_set<const Value*> tail_;
};

}  // namespace

DecoderInfo page_cache(ir::Graph& decoder, const Paging& paging) {
  PagedGraph paged;
  DecoderInfo info = Pager(decoder, paging, paged).run();
  decoder = std::move(paged);
  return info;
}

}  // namespace tilefuse::passes
