// What a transformer looks up: BERT's embeddings, and T5's bias for relative positions.
#include <cmath>

#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

enum Input : size_t {
  kWordIds,
  kSegmentIds,
  kWords,
  kPositions,
  kSegments,
  kScale,
  kShift,
  kMask,
  kPositionIds
};

// Gives the values of the weight at a position.
using WeightSource = std::function<Value*(Input)>;

// The number of ones in each row of the mask, or zeros without one.
Value* unmasked_lengths(NodeView& node, const ir::Shape& tokens) {
  node.integer("mask_index_type", 0);  // It only tells shape inference whether this output is there.
  Value* mask = node.optional_input(kMask);
  if (!mask) return node.add(ir::Broadcast{{tokens[0]}}, {size_as(node, 0, kInt32)});
  require_shape(node, mask, "mask", tokens);
  Value* ones = node.cast(with(node, kEqual, mask, 1), kFloat32);
  return node.reshape(node.cast(node.add(ir::Reduce{ir::Reduction::kSum, {1}}, {ones}), kInt32), {tokens[0]});
}

// The normalized sum of the embeddings, each sequence's length, and the sum itself.
ir::Values embed(NodeView& node, const WeightSource& weight, Value* position_ids) {
  require_rank(node.input(kWordIds), "input_ids", 2);
  require_rank(node.input(kWords), "table of words", 2);
  const ir::Shape tokens = node.input(kWordIds)->shape();
  const ir::Size width = node.input(kWords)->shape()[1];
  const auto look_up = [&](Input table, std::string_view role, Value* ids) {
    require_rank(node.input(table), role, 2);
    require_shape(node, node.input(table), role, {node.input(table)->shape()[0], width});
    with_context(fmt::format("the indices into its {}", role),
                 [&] { node.require_broadcasts_to(ids, node.input(kWordIds)); });
    return node.add(ir::Gather{0}, {weight(table), ids});
  };
  Value* sum = look_up(kWords, "table of words", node.input(kWordIds));
  if (!position_ids) position_ids = positions(node, tokens[1]);
  sum = node.apply(kAdd, {sum, look_up(kPositions, "table of positions", position_ids)});
  if (node.optional_input(kSegmentIds) || node.optional_input(kSegments))
    sum = node.apply(kAdd, {sum, look_up(kSegments, "table of segments", node.input(kSegmentIds))});

  require_shape(node, node.input(kScale), "gamma", {width});
  require_shape(node, node.input(kShift), "beta", {width});
  Value* y = spell(node, "LayerNormalization", {sum, weight(kScale), weight(kShift)},
                   {{"epsilon", node.real("epsilon", 1e-12F)}});
  return {y, unmasked_lengths(node, tokens), sum};
}

Results embed_layer_normalization(NodeView& node) {
  return embed(node, [&](Input position) { return node.input(position); }, node.optional_input(kPositionIds));
}

// The scales of the five weights follow the mask, and their zero points follow those.
Results quantized_embed_layer_normalization(NodeView& node) {
  constexpr size_t kWeights = kMask - kWords;
  const auto values = [&](Input position) {
    const size_t scale = position + kWeights + 1;
    return dequantize_whole(node, {node.input(position), node.input(scale), node.input(scale + kWeights)});
  };
  return embed(node, values, nullptr);
}

// The first half of the buckets hold one distance each, and the rest grow geometrically up to `farthest`.
Value* bucket_of(NodeView& node, Value* distance, int64_t buckets, int64_t farthest) {
  const int64_t exact = buckets / 2;
  if (exact < 1 || farthest <= exact)
    fail(ErrorKind::kInvalidModel, "{} buckets cannot cover distances up to {}", buckets, farthest);
  const auto first = static_cast<double>(exact);
  const double per_logarithm =
      static_cast<double>(buckets - exact) / std::log(static_cast<double>(farthest) / first);
  // Powers of two lie exactly on the edges of buckets, and must not be rounded into the one below.
  constexpr double kNudge = 1e-9;
  Value* logarithm = node.apply(kLog, {with(node, kDiv, distance, first)});
  Value* far =
      node.apply(kFloor, {with(node, kAdd, with(node, kMul, logarithm, per_logarithm), first + kNudge)});
  return node.apply(kSelect, {with(node, kLess, distance, first), distance,
                              with(node, kMin, far, static_cast<double>(buckets - 1))});
}

Results relative_position_bias(NodeView& node) {
  Value* table = node.input(0);
  require_rank(table, "table", 2);
  const int64_t buckets = require_constant(table->shape()[0], "number of buckets");
  const ir::Size heads = table->shape()[1];
  const auto length = [&](size_t position, std::string_view role) {
    node.require_equal(node.input(position)->type().count(), 1,
                       fmt::format("its {} is not one number", role));
    return node.extents_in(node.reshape(node.input(position), {}), role).front();
  };
  const ir::Size queries = length(1, "query_length");
  const ir::Size keys = length(2, "key_length");
  const int64_t farthest = node.attribute<int64_t>("max_distance");

  // A bucket for each value of key - query, from -queries on.
  Value* offsets = node.cast(with_size(node, kSub, positions(node, queries + keys), queries), kFloat64);
  Value* bucket = nullptr;
  if (node.flag("is_bidirectional")) {
    const int64_t half = buckets / 2;
    Value* near = bucket_of(node, node.apply(kAbs, {offsets}), half, farthest);
    bucket = node.apply(kSelect, {with(node, kLessOrEqual, offsets, 0), near,
                                  with(node, kAdd, near, static_cast<double>(half))});
  } else {
    bucket = bucket_of(node, with(node, kMax, node.apply(kNeg, {offsets}), 0), buckets, farthest);
  }
  // The table is declared as [buckets, heads], but its elements are stored by head.
  Value* by_offset =
      node.add(ir::Gather{2}, {node.reshape(table, {1, heads, buckets}), node.cast(bucket, kInt64)});
  Value* index =
      node.apply(kSub, {with_size(node, kAdd, positions(node, keys), queries), positions(node, queries, 1)});
  return node.add(ir::Gather{2}, {by_offset, index});
}

}  // namespace

OperatorTable embedding_operators() {
  return {
      {"com.microsoft.EmbedLayerNormalization", embed_layer_normalization},
      {"com.microsoft.QEmbedLayerNormalization", quantized_embed_layer_normalization},
      {"com.microsoft.RelativePositionBias", relative_position_bias},
  };
}

}  // namespace tilefuse::frontend::microsoft
