// What an exported decoder's inputs, sizes and attentions are for.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/graph/graph.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::passes {

template <class... Arguments>
[[noreturn]] void refuse_paging(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  fail(ErrorKind::kUnsupported, "its cache cannot be paged: {}",
       fmt::format(format, std::forward<Arguments>(arguments)...));
}

// The keys or the values that an attention reads. Both are [batch, heads, positions, width].
struct Cache {
  const ir::Value* past;  // An input of the model.
  ir::Value* added;
  const ir::Value* present;  // The two together.
  // If the model hands back only the present's last positions, as for a window, the slice that cuts them out.
  const ir::Slice* trim = nullptr;

  // The most positions that `trim` leaves.
  int64_t kept() const;
};

struct CachedAttention {
  Cache keys;
  Cache values;
};

class Decoder {
 public:
  // The symbols that a step is described by: the positions that a sequence has, and those that it gains.
  enum Symbol { kPast, kAdded };

  // Throws kUnsupported, with the reason, unless the graph is a decoder whose attentions are fused.
  explicit Decoder(const ir::Graph& graph);

  const ir::Graph& graph() const { return graph_; }
  const std::vector<ir::Node*>& nodes() const { return nodes_; }
  const ir::Value* tokens() const { return tokens_; }
  // Null if the model has none.
  const ir::Value* mask() const { return mask_; }
  const ir::Value* logits() const { return logits_; }
  const std::unordered_map<const ir::Node*, CachedAttention>& attentions() const { return attentions_; }
  const std::string& name_of_input(const ir::Value* input) const;

  // Whether the value depends on no token, and so only on where in its sequence a step is.
  bool is_positional(const ir::Value* value) const { return !from_tokens_.contains(value); }
  // Whether it depends on the weights alone.
  bool is_fixed(const ir::Value* value) const { return !from_step_.contains(value); }

  // One of the model's symbols, in terms of kPast and kAdded.
  const ir::Size& meaning_of(int symbol) const { return meanings_[symbol].value(); }
  // The value of each symbol, when one sequence has `past` positions and gains `added`.
  std::vector<int64_t> symbols_for(int64_t past, int64_t added) const;

 private:
  ir::Value* input_named(std::string_view name) const;
  void find_attentions();
  void find_logits();
  void find_presents();
  void note_axes(const ir::Value* input, const ir::Shape& meanings);

  const ir::Graph& graph_;
  std::vector<ir::Node*> nodes_;
  const ir::Value* tokens_;
  const ir::Value* mask_;
  const ir::Value* logits_ = nullptr;
  std::unordered_map<const ir::Node*, CachedAttention> attentions_;
  std::unordered_set<const ir::Value*> from_tokens_;
  std::unordered_set<const ir::Value*> from_step_;
  std::vector<std::optional<ir::Size>> meanings_;
};

}  // namespace tilefuse::passes
