#include "passes/paging/decoder.h"

#include <ranges>

#include "ir/ops/attention.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "passes/driver/pattern.h"
#include "support/text.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;

bool is_past(const Value& value) {
  return !value.producer() && !value.constant() && value.rank() == 4 &&
         ir::is_float32_or_half(value.element());
}

bool is_widening_cast(const Value& value) {
  const auto* op = value.producer_as<ir::Elementwise>();
  return op && op->function == ir::Function::kCast && op->target == ElementType::kFloat32;
}

bool reads_any(const Node& node, const std::unordered_set<const Value*>& values) {
  return std::ranges::any_of(node.inputs(), [&](const Value* input) { return values.contains(input); });
}

// A past with new positions after it, as attention reads it.
struct Present {
  Pattern past = such_that(any(), is_past);
  Pattern added = any();
  Pattern pattern = one_of({op<ir::Append>({past, added}),
                            op<ir::Concat>({past, added}, [](const ir::Concat& op, const Node& node) {
                              return op.axis == 2 && node.inputs().size() == 2;
                            })});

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
      meanings_(graph.signature().symbols.size()) {
  if (!tokens_) refuse_paging("it has no input named 'input_ids'");
  find_attentions();
  find_logits();
  find_presents();

  const ir::Size past = ir::Size::symbol(kPast, "past");
  const ir::Size added = ir::Size::symbol(kAdded, "new");
  const auto note_integers = [&](const Value* input, const ir::Size& length) {
    if (!input) return;
    if (is_float(input->element()) && input != mask_)
      refuse_paging("its input {} is no integer", quote(name_of_input(input)));
    note_axes(input, {1, length});
  };
  const Value* positions = input_named("position_ids");
  note_integers(tokens_, added);
  note_integers(positions, added);
  int64_t most_kept = 0;

  from_tokens_.insert(tokens_);
  for (const Node* node : nodes_) {
    if (const auto found = attentions_.find(node); found != attentions_.end()) {
      for (const Cache& cache : {found->second.keys, found->second.values}) {
        const ir::Shape& shape = cache.added->shape();
        if (!shape[1].constant() || !shape[3].constant())
          refuse_paging("the heads of {} have no fixed number or size", ir::describe(node->origins));
        const ir::Size held = cache.trim ? min(past, cache.kept()) : past;
        note_axes(cache.past, {1, shape[1], held, shape[3]});
        most_kept = std::max(most_kept, cache.trim ? cache.kept() : INT64_MAX);
        from_tokens_.insert(cache.past);
      }
    }
  }
  note_integers(mask_, (most_kept == INT64_MAX ? past : min(past, most_kept)) + added);
  for (const Value* input : graph.inputs()) {
    if (is_positional(input) && input != mask_ && input != positions) {
      refuse_paging(
          "its input {} is not 'input_ids', 'attention_mask', 'position_ids' or an attention's past",
          quote(name_of_input(input)));
    }
  }
  from_step_.insert(graph.inputs().begin(), graph.inputs().end());
  for (const Node* node : nodes_) {
    if (reads_any(*node, from_tokens_)) from_tokens_.insert(node->outputs().begin(), node->outputs().end());
    if (reads_any(*node, from_step_) || symbol_count(node->op().attributes()) > 0)
      from_step_.insert(node->outputs().begin(), node->outputs().end());
  }
  for (std::optional<ir::Size>& meaning : meanings_) meaning = meaning.value_or(0);
}

// The pool keeps each key and value as attention first read it. A model that handed back anything else for
// its next step, other than the end of that, would go on differently.
void Decoder::find_presents() {
  std::unordered_map<const Value*, Cache*> presents;
  std::unordered_set<const Value*> from_pasts;
  for (auto& [keys, values] : std::views::values(attentions_)) {
    presents.insert({{keys.present, &keys}, {values.present, &values}});
    from_pasts.insert({keys.past, values.past});
  }
  for (const Node* node : nodes_) {
    if (!attentions_.contains(node) && reads_any(*node, from_pasts))
      from_pasts.insert(node->outputs().begin(), node->outputs().end());
  }
  for (const auto [port, output] : std::views::zip(graph_.signature().outputs, graph_.outputs())) {
    if (output->rank() != 4 || !from_pasts.contains(output)) continue;
    const Value* source = is_widening_cast(*output) ? output->producer()->input(0) : output;
    const auto* slice = source->producer_as<ir::Slice>();
    const bool is_trimmed = slice && slice->axis == 2 && slice->step == 1;
    const auto cache = presents.find(is_trimmed ? source->producer()->input(0) : source);
    if (cache == presents.end() || cache->second->trim)
      refuse_paging("its output {} is made from a cache, but is not the cache that attention reads",
                    quote(port.name));
    if (is_trimmed) cache->second->trim = slice;
  }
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

  std::unordered_set<const Value*> pasts;
  for (const Node* node : nodes_) {
    if (!node->op().as<ir::Attention>()) continue;
    const Captures captures = Captures::match(pattern, node->output());
    if (!captures) {
      refuse_paging(
          "the keys and values of {} are not each a past input, [batch, heads, positions, width], followed "
          "by new ones",
          ir::describe(node->origins));
    }
    for (const Value* past : {captures[k.past], captures[v.past]}) {
      if (!pasts.insert(past).second)
        refuse_paging("its input {} is read as two caches", quote(name_of_input(past)));
    }
    attentions_[node] = {k.cache(captures), v.cache(captures)};
  }
  if (attentions_.empty()) refuse_paging("no attention was found in it; --explain may say why");
}

void Decoder::find_logits() {
  std::vector<std::string> candidates;
  for (size_t i = 0; i < graph_.outputs().size(); ++i) {
    if (graph_.outputs()[i]->rank() != 3) continue;
    logits_ = graph_.outputs()[i];
    candidates.push_back(graph_.signature().outputs[i].name);
    if (candidates.back() == "logits") return;
  }
  if (candidates.size() != 1)
    refuse_paging("it needs one output of three axes, or one named 'logits', but has {}",
                  quote_list(candidates));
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
    symbols.push_back(meaning->evaluate(std::array{past, added}));
  return symbols;
}

}  // namespace tilefuse::passes
