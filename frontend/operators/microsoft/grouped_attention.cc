// GroupQueryAttention, which has a decoder's rotation, cache and causal mask in one operator.
#include <array>

#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/reductions.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Size;
using ir::Value;
using enum ElementType;
using enum ir::Function;

enum Input : size_t {
  // clang-format off
  kQuery, kKey, kValue, kPastKey, kPastValue, kLastPositions, kTotalLength, kCosines, kSines, kPositionIds,
  kBias, kSinks, kKeyScale, kValueScale, kQueryNorm, kKeyNorm, kQueryLengths,
  // clang-format on
};

// Q, K and V by head, from three inputs or from one that holds them in that order.
std::array<Value*, 3> grouped_inputs(NodeView& node) {
  const int64_t heads = extent_attribute(node, "num_heads");
  const int64_t kv_heads = extent_attribute(node, "kv_num_heads");
  const std::array counts{heads, kv_heads, kv_heads};
  const bool is_packed = !node.optional_input(kKey) && !node.optional_input(kValue);
  std::array<Value*, 3> parts{};
  int64_t earlier = 0;
  for (size_t i = 0; i < parts.size(); earlier += counts[i++]) {
    Value* x = node.input(is_packed ? kQuery : i);
    require_floats(x, "queries, keys and values");
    require_rank(x, "query, key or value", 3);
    if (is_packed) {
      const Size width = floor_div(x->shape()[2], heads + 2 * kv_heads);
      node.require_equal(x->shape()[2], width * (heads + 2 * kv_heads),
                         "its packed input is no whole number of heads");
      x = columns_of(node, x, width * earlier, width * counts[i]);
    }
    parts[i] = split_heads(node, x, counts[i]);
  }
  return parts;
}

// An RMS norm of each head, if the node has a weight for one.
Value* normalize_heads(NodeView& node, Value* x, Input position, float epsilon) {
  Value* weight = node.optional_input(position);
  if (!weight) return x;
  require_shape(node, weight, "weight of a norm", {x->shape()[3]});
  return node.apply(kMul, {node.add(ir::Normalize{epsilon, false}, {x}), weight});
}

// Where a run's tokens lie in their sequences, as int64[batch].
struct Progress {
  Value* before;  // The number of earlier tokens.
  Value* last;    // The position of the last token.
};

// seqlens_k, not the cache's shape, says how long each sequence is. A prompt may have padding after it, whose
// rows then give nothing of use.
Progress read_progress(NodeView& node, const Size& batch, const Size& added) {
  const auto by_sequence = [&](Input position, std::string_view role) {
    Value* given = require_integers(node, node.input(position), role);
    node.require_equal(given->type().count(), batch,
                       fmt::format("its {} are not one for each sequence", role));
    return node.reshape(given, {batch});
  };
  Value* last = by_sequence(kLastPositions, "seqlens_k");
  if (!node.optional_input(kQueryLengths))
    return {with(node, kMax, with_size(node, kSub, last, added - 1), 0), last};
  Value* tokens = checked_lengths(node, by_sequence(kQueryLengths, "query_seqlens"), added);
  return {node.apply(kSub, {with(node, kAdd, last, 1), tokens}), last};
}

// The positions that choose the angles. Of its position_ids, a first prompt uses only the very first.
Value* rotary_positions(NodeView& node, Value* usual) {
  Value* given = node.optional_input(kPositionIds);
  if (!given) return usual;
  require_shape(node, given, "position_ids", usual->shape());
  given = require_integers(node, given, "position_ids");
  if (node.optional_input(kQueryLengths)) return given;
  const Size& added = usual->shape()[1];
  Value* total = node.reshape(require_integers(node, node.input(kTotalLength), "total_sequence_length"), {});
  Value* first = node.add(ir::Slice{0, 0, 1}, {columns_of(node, given, 0, 1)});
  return node.apply(kSelect,
                    {with_size(node, kEqual, total, added), positions_from(node, first, added), given});
}

// How a cache stores keys or values: as they are, as int8, or as nibbles with 8 for zero.
class CacheFormat {
 public:
  CacheFormat(NodeView& node, const Value* x, std::string_view attribute, size_t scale, int64_t bits)
      : node_(node), values_(x->element()) {
    enum class Scales { kNone, kOne, kByChannel };
    const auto scales = choice<Scales>(
        node, attribute, "NONE",
        {{"NONE", Scales::kNone}, {"PER_TENSOR", Scales::kOne}, {"PER_CHANNEL", Scales::kByChannel}});
    if (scales == Scales::kNone ? bits != 0 : bits != 4 && bits != 8)
      fail(ErrorKind::kInvalidModel, "its {} does not go with a kv_cache_bit_width of {}", attribute, bits);
    if (scales == Scales::kNone) return;
    has_nibbles_ = bits == 4;
    const ir::Shape shape = scales == Scales::kOne ? ir::Shape{} : ir::Shape{x->shape()[1], 1, x->shape()[3]};
    require_type(node.input(scale), "cache's scale", {kFloat32});
    node.require_equal(node.input(scale)->type().count(), ir::product(shape),
                       fmt::format("its cache's scale does not suit its {}", attribute));
    scale_ = node.reshape(node.input(scale), shape);
  }

  Value* encode(Value* x) const {
    if (!scale_) return x;
    x = node_.apply(kDiv, {node_.cast(x, kFloat32), scale_});
    if (!has_nibbles_) return round_to_codes(node_, x, nullptr, kInt8);
    const Size bytes = floor_div(x->shape()[3], 2);
    node_.require_equal(x->shape()[3], 2 * bytes, "a head does not fill whole bytes of its cache");
    x = saturate(node_, with(node_, kAdd, node_.apply(kRound, {x}), 8), kUint4);
    Value* high = with(node_, kMul, columns_of(node_, x, 1, bytes, 2), 16);
    return node_.cast(node_.apply(kAdd, {columns_of(node_, x, 0, bytes, 2), high}), kUint8);
  }

  Value* decode(Value* stored) const {
    if (!scale_) return stored;
    ir::QuantizedTensor<Value*> parts{stored, scale_};
    if (has_nibbles_)
      parts = {node_.add(ir::Reinterpret{kUint4}, {stored}), scale_, middle_code(node_, kUint4)};
    return dequantize(node_, parts, ir::Axes(stored->rank(), kBroadcast), values_);
  }

 private:
  NodeView& node_;
  ElementType values_;
  Value* scale_ = nullptr;  // Null if the cache is not quantized.
  bool has_nibbles_ = false;
};

// A cache of `capacity` rows that keeps at least the last `window` positions. Whenever it is full, it drops
// as many as it may.
struct SlidingCache {
  Size capacity;
  int64_t window;

  // The position in its first row, when its sequence has `length` tokens.
  Value* oldest(NodeView& node, Value* length) const {
    const Size stride = capacity - window + 1;
    Value* excess = with(node, kMax, with_size(node, kSub, length, capacity), 0);
    return with_size(node, kMul, with_size(node, kDiv, with_size(node, kAdd, excess, stride - 1), stride),
                     stride);
  }

  // What is left of `rows` once each sequence has dropped its first few. The last row fills the rest.
  Value* drop(NodeView& node, Value* rows, Value* dropped) const {
    const ir::Shape& shape = rows->shape();
    Value* kept = with_size(node, kMin, positions_from(node, dropped, capacity), shape[2] - 1);
    Value* heads = node.reshape(positions(node, shape[0] * shape[1]), {shape[0], shape[1], 1});
    Value* index = node.apply(kAdd, {with_size(node, kMul, heads, shape[2]), unsqueeze(node, kept, 1)});
    return node.add(ir::Gather{0}, {node.reshape(rows, {shape[0] * shape[1] * shape[2], shape[3]}), index});
  }
};

std::optional<SlidingCache> sliding_cache(NodeView& node, int64_t window) {
  if (!node.flag("sliding_window_cache")) return std::nullopt;
  if (window < 1) fail(ErrorKind::kInvalidModel, "its cache slides, but it has no local window");
  if (node.optional_input(kBias) || node.flag("qk_output"))
    fail(ErrorKind::kUnsupported, "a sliding cache is not supported with an attention_bias or a qk_output");
  require_rank(node.input(kPastKey), "cache", 4);
  const Size& capacity = node.input(kPastKey)->shape()[2];
  node.require_at_most(window, capacity, "its cache is smaller than its local window");
  return SlidingCache{capacity, window};
}

// Whether each query sees each of `keys` rows, as [batch, 1, queries or 1, keys].
Value* visible_keys(NodeView& node, const Size& keys, const Progress& rows, const Size& queries,
                    int64_t window) {
  if (!node.flag("causal", true)) {
    if (window >= 0) fail(ErrorKind::kInvalidModel, "it has a local window, but is not causal");
    return is_up_to(node, keys, unsqueeze(node, rows.last, 1));
  }
  Value* own = positions_from(node, rows.before, queries);
  Value* is_seen = is_up_to(node, keys, own);
  if (window < 0) return is_seen;
  Value* is_too_old = is_up_to(node, keys, with_size(node, kSub, own, window));
  return node.apply(kAnd, {is_seen, node.apply(kNot, {is_too_old})});
}

// With zeros after its end along `axis`, up to this size.
Value* extended(NodeView& node, Value* x, size_t axis, const Size& size) {
  if (x->shape()[axis] == size) return x;
  ir::Pad pad{ir::Padding::kConstant, ir::Shape(x->rank()), ir::Shape(x->rank())};
  pad.after[axis] = size - x->shape()[axis];
  return node.add(pad, {x, node.scalar(0, x)});
}

// The keys and values of all positions so far, by head.
struct History {
  std::array<Value*, 2> parts{};
  std::array<Value*, 2> present{};  // As the next run takes them.
  Progress rows;                    // Counted from their first row.
  Size total;                       // How many rows may be in use.
};

History append_to_cache(NodeView& node, const std::array<Value*, 2>& fresh, const Progress& progress,
                        const std::optional<SlidingCache>& sliding) {
  const Size& added = fresh[0]->shape()[2];
  Value* length = with(node, kAdd, progress.last, 1);
  Value* held = added == 0 ? length : progress.before;
  Value* total_length = node.input(kTotalLength);
  History history{
      .rows = progress,
      .total = sliding ? sliding->capacity + added : node.size_in(total_length, "total_sequence_length")};
  Value* dropped = nullptr;
  if (sliding) {
    Value* oldest = sliding->oldest(node, held);
    dropped = node.apply(kSub, {sliding->oldest(node, length), oldest});
    for (Value** position : {&held, &history.rows.before, &history.rows.last})
      *position = node.apply(kSub, {*position, oldest});
  }

  const int64_t bits = node.integer("kv_cache_bit_width", 0);
  Size capacity = history.total;
  for (size_t i = 0; i < fresh.size(); ++i) {
    const CacheFormat format(node, fresh[i], i == 0 ? "k_quant_type" : "v_quant_type", kKeyScale + i, bits);
    Value* encoded = format.encode(fresh[i]);
    Value* past = node.optional_input(kPastKey + i);
    if (!past) past = node.add(ir::Slice{2, 0, 0}, {encoded});
    require_rank(past, "cache", 4);
    if (i == 0) capacity = max(capacity, past->shape()[2]);
    Value* cache = node.add(ir::Append{capacity}, {past, encoded, held});
    history.parts[i] = format.decode(cache);
    history.present[i] = sliding ? sliding->drop(node, cache, dropped) : cache;
  }
  return history;
}

// A smooth softmax has sinks of 0.
Value* sinks_of(NodeView& node, const Value* q) {
  const bool is_smooth = node.integer("smooth_softmax", 0) == 1;
  Value* sinks = node.optional_input(kSinks);
  if (!sinks) return is_smooth ? node.scalar(0, q) : nullptr;
  require_shape(node, sinks, "head_sink", {q->shape()[1]});
  return node.reshape(sinks, {q->shape()[1], 1, 1});
}

// The result, and the scores if `qk_output` asks for them: 1 before the softmax, and 2 after it.
std::pair<Value*, Value*> attend_to(NodeView& node, Value* q, const History& history, int64_t window) {
  const Size keys = history.parts[0]->shape()[2];
  Value* is_seen = visible_keys(node, keys, history.rows, q->shape()[2], window);
  AttentionOptions options{attention_scale(node), node.real("softcap", 0), as_bias(node, is_seen, q)};
  if (Value* bias = node.optional_input(kBias)) {
    require_rank(bias, "attention_bias", 4);
    node.require_at_most(history.total, bias->shape()[3], "its attention_bias is shorter than its sequences");
    options.addends.push_back(extended(node, bias, 3, keys));
  }
  options.sinks = sinks_of(node, q);
  const AttentionStages stages = attend(node, q, history.parts[0], history.parts[1], options);

  const int64_t shown = node.integer("qk_output", 0);
  if (shown < 0 || shown > 2) fail(ErrorKind::kInvalidModel, "there is no qk_output {}", shown);
  if (shown == 0) return {stages.joined, nullptr};
  Value* scores = columns_of(node, shown == 1 ? stages.biased : stages.weights, 0, history.total);
  return {stages.joined,
          node.apply(kSelect, {columns_of(node, is_seen, 0, history.total), scores, node.scalar(0, scores)})};
}

Results group_query_attention(NodeView& node) {
  auto [q, k, v] = grouped_inputs(node);
  const Size added = q->shape()[2];
  // A layer that shares another's cache has no keys of its own.
  const bool has_keys = k->shape()[2] != 0;
  for (const Value* part : {k, v})
    node.require_equal(part->shape()[2], has_keys ? added : 0, "it needs a new key and value for each query");
  const Progress progress = read_progress(node, q->shape()[0], added);

  const float epsilon = node.real("qk_norm_epsilon", 1e-6F);
  q = normalize_heads(node, q, kQueryNorm, node.real("q_norm_epsilon", epsilon));
  k = normalize_heads(node, k, kKeyNorm, node.real("k_norm_epsilon", epsilon));
  const bool is_interleaved = node.flag("rotary_interleaved");
  const Angles tables{node.optional_input(kCosines), node.optional_input(kSines)};
  Value* turns = rotary_positions(node, positions_from(node, progress.before, added));
  if (node.flag("do_rotary")) {
    if (!tables.cos || !tables.sin)
      fail(ErrorKind::kInvalidModel, "it rotates, but lacks its cosines or sines");
    const Angles angles = tables.at(node, turns);
    q = rotate(node, q, angles, is_interleaved);
    if (has_keys) k = rotate(node, k, angles, is_interleaved);
  }

  const int64_t window = node.integer("local_window_size", -1);
  if (window == 0) fail(ErrorKind::kInvalidModel, "its local window is empty");
  const std::optional<SlidingCache> sliding = sliding_cache(node, window);
  const History history = append_to_cache(node, {k, v}, progress, sliding);
  const auto [result, scores] = attend_to(node, q, history, window);
  return ir::Values{result, history.present[0], history.present[1], scores};
}

}  // namespace

OperatorTable grouped_attention_operators() {
  return {
      {"com.microsoft.GroupQueryAttention", group_query_attention},
  };
}

}  // namespace tilefuse::frontend::microsoft
