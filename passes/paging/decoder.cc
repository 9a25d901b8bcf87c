#include "passes/paging/decoder.h"

#include <ranges>

#include "ir/decoder_ports.h"
#include "ir/ops/attention.h"
#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/linear_attention.h"
#include "ir/paged_inputs.h"
#include "passes/driver/pattern.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;

bool is_input(const Value& value) { return !value.producer() && !value.constant(); }
bool is_past(const Value& value) {
  return is_input(value) && value.rank() == 4 && ir::is_float32_or_half(value.element());
}
bool is_recurrent_state(const Value& value) {
  return is_input(value) && value.element() == ElementType::kFloat32;
}

bool is_widening_cast(const Value& value) {
  const auto* op = value.producer_as<ir::Elementwise>();
  return op && op->function == ir::Function::kCast && op->target == ElementType::kFloat32;
}

// What an output is cut from along the positions, and by which slice, if any.
std::pair<const Value*, const ir::Slice*> untrimmed(const Value* output) {
  const Value* source = is_widening_cast(*output) ? output->producer()->input(0) : output;
  const auto* slice = source->producer_as<ir::Slice>();
  if (slice && slice->axis == 2 && slice->step == 1) return {source->producer()->input(0), slice};
  return {source, nullptr};
}

bool reads_any(const Node& node, const std::unordered_set<const Value*>& values) {
  return std::ranges::any_of(node.inputs(), [&](const Value* input) { return values.contains(input); });
}

// A past, with any new positions after it, as attention reads it.
struct Present {
  Pattern past = such_that(any(), is_past);
  Pattern added = any();
  Pattern pattern = one_of({op<ir::Append>({past, added}),
                            op<ir::Concat>({past, added},
                                           [](const ir::Concat& op, const Node& node) {
                                             return op.axis == 2 && node.inputs().size() == 2;
                                           }),
                            past});

  Cache cache(const Captures& captures) const { return {captures[past], captures[added], captures[pattern]}; }
};

// With or without an axis for the query heads that share it.
Pattern by_head(const Pattern& x) {
  const auto adds_members = [](const ir::Reshape& op, const Node& node) {
    const ir::Shape& from = node.input(0)->shape();
    return from.size() == 4 && op.shape == ir::Shape{from[0], from[1], 1, from[2], from[3]};
  };
  return one_of({x, op<ir::Reshape>({x}, adds_members)});
}

// Of each channel on its own, over a past of just as many positions as its window needs.
std::optional<Recurrence> as_causal_convolution(const Node& node) {
  const auto* conv = node.op().as<ir::Conv>();
  const auto* concat = conv ? node.input(0)->producer_as<ir::Concat>() : nullptr;
  if (!concat || concat->axis != 2 || conv->window.size() != 1) return std::nullopt;
  const ir::Values& parts = node.input(0)->producer()->inputs();
  if (parts.size() != 2 || !is_recurrent_state(*parts[0])) return std::nullopt;
  const ir::Shape& x = parts[1]->shape();
  const int64_t history = conv->window[0] - 1;
  const bool is_causal = conv->strides[0] == 1 && conv->dilations[0] == 1 && conv->pads[0] == 0 &&
                         conv->lengths[0] == x[2] && parts[0]->shape()[2] == history;
  const bool is_plain = !conv->transposed && conv->prologue.empty() && conv->operand_count() == 2 &&
                        x[1] == conv->groups && node.output()->shape()[1] == conv->groups;
  if (!is_causal || !is_plain) return std::nullopt;
  for (const ir::Use& use : node.input(0)->uses()) {
    if (use.node->op() != ir::Slice{2, x[2], history}) continue;
    Recurrence recurrence{parts[0], use.node->output(), node.inputs()};
    recurrence.operands[0] = parts[1];
    return recurrence;
  }
  return std::nullopt;
}

std::optional<Recurrence> as_linear_attention(const Node& node) {
  if (!node.op().as<ir::LinearAttention>() || !is_recurrent_state(*node.input(0))) return std::nullopt;
  return Recurrence{node.input(0), node.outputs()[1], {node.inputs().begin() + 1, node.inputs().end()}};
}

}  // namespace

// A long sequence shows the number, and the prover then checks that the slice always keeps just that many.
int64_t Cache::kept() const {
  return trim->count.evaluate(std::vector<int64_t>(trim->count.symbol_count(), 1 << 20));
}

Decoder::Decoder(const ir::Graph& graph)
    : graph_(graph),
      nodes_(graph.sorted_nodes()),
      tokens_(input_named("input_ids")),
      mask_(input_named("attention_mask")),
      encoder_mask_(input_named(ir::paged::kEncoderMask)),
      meanings_(graph.signature().symbols.size()) {
  if (!tokens_) refuse_paging("it has no input named 'input_ids'");
  find_attentions();
  find_recurrences();
  if (attentions_.empty() && recurrences_.empty())
    refuse_paging("no attention was found in it; --explain may say why");
  find_logits();
  find_presents();
  note_inputs();

  from_step_.insert(graph.inputs().begin(), graph.inputs().end());
  for (const Node* node : nodes_) {
    if (reads_any(*node, from_tokens_)) from_tokens_.insert(node->outputs().begin(), node->outputs().end());
    if (reads_any(*node, from_step_) || symbol_count(node->op().attributes()) > 0)
      from_step_.insert(node->outputs().begin(), node->outputs().end());
  }
  for (std::optional<ir::Size>& meaning : meanings_) meaning = meaning.value_or(0);
}

void Decoder::note_inputs() {
  const ir::Size past = ir::Size::symbol(kPast, "past");
  const ir::Size added = ir::Size::symbol(kAdded, "new");
  ir::Size source = ir::Size::symbol(kSource, "source");
  std::unordered_set<const Value*> counts;
  const auto note_integers = [&](const Value* input, const ir::Shape& shape) {
    if (!input) return;
    if (is_float(input->element()) && !is_mask(input))
      refuse_paging("its input {} is no integer", quote(name_of_input(input)));
    note_axes(input, shape);
    counts.insert(input);
  };
  const auto note_state = [&](const Value* input, const ir::Shape& shape) {
    note_axes(input, shape);
    from_tokens_.insert(input);
  };
  from_tokens_.insert(tokens_);
  note_integers(tokens_, {1, added});
  note_integers(input_named("position_ids"), {1, added});
  note_integers(input_named("cache_position"), {added});

  int64_t most_kept = attentions_.empty() ? INT64_MAX : 0;
  for (const Node* node : nodes_) {
    if (const auto found = recurrences_.find(node); found != recurrences_.end()) {
      ir::Shape shape = found->second.past->shape();
      shape[0] = 1;
      if (!ir::fixed(shape)) refuse_paging("the state of {} has no fixed size", ir::describe(node->origins));
      note_state(found->second.past, shape);
    }
    const auto found = attentions_.find(node);
    if (found == attentions_.end()) continue;
    for (const Cache& cache : {found->second.keys, found->second.values}) {
      const ir::Shape& shape = cache.shape();
      if (!shape[1].constant() || !shape[3].constant())
        refuse_paging("the heads of {} have no fixed number or size", ir::describe(node->origins));
      if (!cache.added && shape[2].constant()) source = shape[2];
      note_state(cache.past, {1, shape[1],
                              !cache.added ? source
                              : cache.trim ? min(past, cache.kept())
                                           : past,
                              shape[3]});
      if (cache.added) most_kept = std::max(most_kept, cache.trim ? cache.kept() : INT64_MAX);
    }
  }
  note_integers(mask_, {1, (most_kept == INT64_MAX ? past : min(past, most_kept)) + added});
  if (has_encoder_) {
    note_integers(encoder_mask_, {1, source});
    if (const Value* hidden = input_named(ir::paged::kHiddenStates); hidden && hidden->rank() == 3)
      note_state(hidden, {1, source, hidden->shape()[2].constant().value_or(1)});
  }
  for (const Value* input : graph_.inputs()) {
    if (is_positional(input) && !counts.contains(input))
      refuse_paging(
          "its input {} is not 'input_ids', 'attention_mask', 'position_ids', an attention's past or a "
          "recurrent state of float32",
          quote(name_of_input(input)));
  }
}

// The pool keeps each key and value as attention first read it. A model that handed back anything else for
// its next step, other than the end of that, would go on differently.
void Decoder::find_presents() {
  std::unordered_multimap<const Value*, Cache*> presents;
  std::unordered_set<const Value*> from_pasts;
  for (auto& [keys, values] : std::views::values(attentions_)) {
    presents.insert({{keys.present, &keys}, {values.present, &values}});
    from_pasts.insert({keys.past, values.past});
  }
  for (const Node* node : nodes_) {
    if (!is_stateful(node) && reads_any(*node, from_pasts))
      from_pasts.insert(node->outputs().begin(), node->outputs().end());
  }
  for (const auto [port, output] : std::views::zip(graph_.signature().outputs, graph_.outputs())) {
    if (output->rank() != 4 || !from_pasts.contains(output)) continue;
    const auto [source, slice] = untrimmed(output);
    const auto [first, last] = presents.equal_range(source);
    if (first == last || first->second->trim)
      refuse_paging("its output {} is made from a cache, but is not the cache that attention reads",
                    quote(port.name));
    for (auto cache = first; cache != last; ++cache) cache->second->trim = slice;
  }
  for (const Cache* cache : std::views::values(presents)) {
    if (cache->added) check_named_present(cache->past, cache->present);
  }
  for (const Recurrence& recurrence : std::views::values(recurrences_))
    check_named_present(recurrence.past, recurrence.present);
}

void Decoder::check_named_present(const Value* past, const Value* present) const {
  const std::optional<size_t> named = ir::present_of({name_of_input(past)}, graph_.signature());
  if (!named || graph_.outputs()[*named] == present || untrimmed(graph_.outputs()[*named]).first == present)
    return;
  refuse_paging("its output {} is not what becomes of {}", quote(graph_.signature().outputs[*named].name),
                quote(name_of_input(past)));
}

Value* Decoder::input_named(std::string_view name) const {
  const std::vector<ir::Port>& ports = graph_.signature().inputs;
  const auto found = std::ranges::find(ports, name, &ir::Port::name);
  return found == ports.end() ? nullptr : graph_.inputs()[found - ports.begin()];
}

const std::string& Decoder::name_of_input(const Value* input) const {
  return graph_.signature().inputs[std::ranges::find(graph_.inputs(), input) - graph_.inputs().begin()].name;
}

void Decoder::find_attentions() {
  const Present k;
  const Present v;
  const auto keys_last = [](const ir::Transpose& op, const Node&) {
    return op.permutation == ir::Axes{0, 1, 3, 2};
  };
  const Pattern pattern =
      op<ir::Attention>({any(), by_head(op<ir::Transpose>({k.pattern}, keys_last)), by_head(v.pattern)});

  std::unordered_map<const Value*, const Value*> presents;  // By past. Layers may share one.
  for (const Node* node : nodes_) {
    if (!node->op().as<ir::Attention>()) continue;
    const Captures captures = Captures::match(pattern, node->output());
    const auto is_of_encoder = [&](const Present& part) {
      return name_of_input(captures[part.past]).contains(".encoder.");
    };
    const auto suits = [&](const Present& part) { return is_of_encoder(part) == !captures[part.added]; };
    if (!captures || !suits(k) || !suits(v) || is_of_encoder(k) != is_of_encoder(v)) {
      refuse_paging(
          "the keys and values of {} are not each a past input, [batch, heads, positions, width], followed "
          "by new ones",
          ir::describe(node->origins));
    }
    const CachedAttention& attention = attentions_[node] = {k.cache(captures), v.cache(captures)};
    for (const Cache& cache : {attention.keys, attention.values}) {
      if (presents.try_emplace(cache.past, cache.present).first->second != cache.present ||
          attention.keys.past == attention.values.past)
        refuse_paging("its input {} is read as two caches", quote(name_of_input(cache.past)));
    }
    has_encoder_ |= attention.reads_encoder();
  }
}

void Decoder::find_recurrences() {
  for (const Node* node : nodes_) {
    std::optional<Recurrence> found =
        as_causal_convolution(*node).or_else([&] { return as_linear_attention(*node); });
    if (!found) continue;
    if (!found->present->is_graph_output() || !found->present->uses().empty() ||
        found->past->uses().size() != 1)
      refuse_paging("its input {} is not just handed on from step to step by {}",
                    quote(name_of_input(found->past)), ir::describe(node->origins));
    recurrences_.emplace(node, std::move(*found));
  }
}

void Decoder::find_logits() {
  try {
    logits_ = graph_.outputs()[ir::logits_of(graph_.signature())];
  } catch (const Error& error) {
    throw Unpageable(error.what());
  }
}

void Decoder::note_axes(const Value* input, const ir::Shape& meanings) {
  const std::string name = quote(name_of_input(input));
  if (input->rank() != meanings.size())
    refuse_paging("its input {} is {}, but needs {} axes", name, input->type(), meanings.size());
  for (size_t axis = 0; axis < meanings.size(); ++axis) {
    const std::optional<int> symbol = input->shape()[axis].as_symbol();
    if (symbol && !meanings_[*symbol]) meanings_[*symbol] = meanings[axis];
    if ((symbol ? meanings_[*symbol] : input->shape()[axis]) == meanings[axis]) continue;
    refuse_paging("its input {} is {}, but must be able to be {}, for any number of past and new positions",
                  name, input->type(), ir::format_shape(meanings));
  }
}

std::vector<int64_t> Decoder::symbols_for(int64_t past, int64_t added) const {
  std::vector<int64_t> symbols;
  for (const std::optional<ir::Size>& meaning : meanings_)
    symbols.push_back(meaning->evaluate(std::array{past, added, kUsualSource}));
  return symbols;
}

}  // namespace tilefuse::passes
