// What the attention operators share. Tensors "by head" are [batch, heads, positions, width].
#pragma once

#include "frontend/node_view.h"

namespace tilefuse::frontend {

// Throws unless `value` has this many axes.
void require_rank(const ir::Value* value, std::string_view role, size_t rank);

// Convert between [batch, positions, heads * width] and the layout by head.
ir::Value* split_heads(NodeView& node, ir::Value* x, const ir::Size& heads);
ir::Value* join_heads(NodeView& node, ir::Value* x);
// An input that is by head already, or has the number of heads that the attribute gives.
ir::Value* by_head(NodeView& node, ir::Value* x, std::string_view heads_attribute, int64_t heads);
// Undoes by_head.
ir::Value* shaped_like(NodeView& node, ir::Value* by_head, const ir::Value* input);

// The cosines and sines for each position, as [batch, positions, pairs].
struct Angles {
  ir::Value* cos;
  ir::Value* sin;

  // From tables that have a row for each position.
  Angles at(NodeView& node, ir::Value* positions) const;
};

// Applies a rotary embedding to the first pairs of each head. A pair is two neighbours if `is_interleaved`,
// and otherwise one value from each half of the rotated part.
ir::Value* rotate(NodeView& node, ir::Value* x, const Angles& angles, bool is_interleaved);
// The same, where the angles must be for exactly `width` values of a head. A width of 0 is the whole head.
ir::Value* rotate_first(NodeView& node, ir::Value* x, const Angles& angles, int64_t width,
                        bool is_interleaved);

// The positions first[b] + i of `count` rows, as int64[batch, count].
ir::Value* positions_from(NodeView& node, ir::Value* first, const ir::Size& count);
// Whether each of `keys` positions is at most last[batch, query], as [batch, 1, queries, keys].
ir::Value* is_up_to(NodeView& node, const ir::Size& keys, ir::Value* last);
// What to add to scores: 0 where `is_seen`, and else -infinity.
ir::Value* as_bias(NodeView& node, ir::Value* is_seen, const ir::Value* like);

struct AttentionOptions {
  std::optional<float> scale;  // By default, one over the root of the width.
  float softcap = 0;           // If positive, a score becomes softcap * tanh(score / softcap).
  ir::Value* bias = nullptr;   // Broadcasts to [batch, heads, queries, keys].
  ir::Values addends;          // More of the same. They are added in turn, so their sum is never stored.
  std::optional<ElementType> softmax_type;
  bool may_hide_all = false;  // If so, a query from which the bias hides every key gives zeros, not NaN.
  ir::Value* sinks =
      nullptr;  // A score that counts only in softmax's denominator. It broadcasts to [heads, 1, 1].
};

// All but the last are by head.
struct AttentionStages {
  ir::Value* product;
  ir::Value* capped;
  ir::Value* biased;
  ir::Value* weights;
  ir::Value* result;
  ir::Value* joined;  // The result again, with its heads joined.
};

// Consecutive heads of q share one of k and v, which is broadcast over them and never repeated.
AttentionStages attend(NodeView& node, ir::Value* q, ir::Value* k, ir::Value* v,
                       const AttentionOptions& options);

}  // namespace tilefuse::frontend
