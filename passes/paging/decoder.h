// What an exported decoder's inputs, sizes and stateful nodes are for.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/ops/views.h"
#include "passes/paging/paging.h"

namespace tilefuse::passes {

// The keys or the values that an attention reads. Both are [batch, heads, positions, width].
struct Cache {
  const ir::Value* past;     // An input of the model.
  ir::Value* added;          // Null if the cache is an encoder's, and so never grows.
  const ir::Value* present;  // The two together.
  // If the model hands back only the present's last positions, as for a window, the slice that cuts them out.
  const ir::Slice* trim = nullptr;

  const ir::Shape& shape() const { return added ? added->shape() : past->shape(); }
  // The most positions that `trim` leaves.
  int64_t kept() const;
};

struct CachedAttention {
  Cache keys;
  Cache values;

  bool reads_encoder() const { return keys.added == nullptr; }
};

// A convolution over its last inputs and the new ones, or a linear attention.
struct Recurrence {
  const ir::Value* past;
  const ir::Value* present;
  ir::Values operands;  // All that it reads but its past.
};

class Decoder {
 public:
  // The symbols that a step is described by: the positions that a sequence has, those that it gains, and
  // those of its encoder.
  enum Symbol { kPast, kAdded, kSource };
  // The encoder's length, wherever one step stands for all until a proof decides.
  static constexpr int64_t kUsualSource = 2;

  // Throws Unpageable unless the graph is a decoder whose attentions are fused.
  explicit Decoder(const ir::Graph& graph);

  const ir::Graph& graph() const { return graph_; }
  const std::vector<ir::Node*>& nodes() const { return nodes_; }
  const ir::Value* tokens() const { return tokens_; }
  const ir::Value* logits() const { return logits_; }
  // Whether it is an input that holds only ones, as long as nothing is padded.
  bool is_mask(const ir::Value* input) const { return input == mask_ || input == encoder_mask_; }
  bool has_encoder() const { return has_encoder_; }
  const std::unordered_map<const ir::Node*, CachedAttention>& attentions() const { return attentions_; }
  const std::unordered_map<const ir::Node*, Recurrence>& recurrences() const { return recurrences_; }
  bool is_stateful(const ir::Node* node) const {
    return attentions_.contains(node) || recurrences_.contains(node);
  }
  const std::string& name_of_input(const ir::Value* input) const;

  // Whether the value depends on no token, and so only on where in its sequence a step is.
  bool is_positional(const ir::Value* value) const { return !from_tokens_.contains(value); }
  // Whether it depends on the weights alone.
  bool is_fixed(const ir::Value* value) const { return !from_step_.contains(value); }

  // One of the model's symbols, in terms of those above.
  const ir::Size& meaning_of(int symbol) const { return meanings_[symbol].value(); }
  // The value of each symbol, when one sequence has `past` positions and gains `added`.
  std::vector<int64_t> symbols_for(int64_t past, int64_t added) const;

 private:
  ir::Value* input_named(std::string_view name) const;
  void find_attentions();
  void find_recurrences();
  void find_logits();
  void find_presents();
  void check_named_present(const ir::Value* past, const ir::Value* present) const;
  void note_inputs();
  void note_axes(const ir::Value* input, const ir::Shape& meanings);

  const ir::Graph& graph_;
  std::vector<ir::Node*> nodes_;
  const ir::Value* tokens_;
  const ir::Value* mask_;
  const ir::Value* encoder_mask_;
  const ir::Value* logits_ = nullptr;
  bool has_encoder_ = false;
  std::unordered_map<const ir::Node*, CachedAttention> attentions_;
  std::unordered_map<const ir::Node*, Recurrence> recurrences_;
  std::unordered_set<const ir::Value*> from_tokens_;
  std::unordered_set<const ir::Value*> from_step_;
  std::vector<std::optional<ir::Size>> meanings_;
};

}  // namespace tilefuse::passes
