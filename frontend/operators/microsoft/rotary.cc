// Rotary embeddings, with one position for each token or with three.
#include <algorithm>
#include <ranges>

#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ir::Function;

// ONNX Runtime lets a packed batch be longer than the tables, as any may be here.
Value* rotate_input(NodeView& node, Value* x, const Angles& angles, int64_t width) {
  node.flag("is_packed_batching");
  x = rotate_first(node, x, angles, width, node.flag("interleaved"));
  return shaped_like(node, x, node.input(0));
}

Results rotary_embedding(NodeView& node) {
  if (node.real("scale", 1) != 1) fail(ErrorKind::kUnsupported, "a scale is not supported");
  Value* input = node.input(0);
  const Angles tables{node.input(2), node.input(3)};
  require_rank(tables.cos, "table of cosines", 2);
  const int64_t width = node.integer("rotary_embedding_dim", 0);
  const int64_t heads = node.integer("num_heads", 0);
  // If whole heads are turned, the tables can say how wide one is.
  Value* x = width == 0 && heads == 0 && input->rank() == 3
                 ? split_heads(node, input, floor_div(input->shape()[2], 2 * tables.cos->shape()[1]))
                 : by_head(node, input, "num_heads", heads);
  Value* positions = node.input(1);
  if (positions->rank() < 2) positions = positions_from(node, node.reshape(positions, {}), x->shape()[2]);
  return rotate_input(node, x, tables.at(node, positions), width);
}

// Each pair of a head turns by the token's position in time, in height or in width.
Results multimodal_rotary_embedding(NodeView& node) {
  constexpr int64_t kStreams = 3;
  Value* x = by_head(node, node.input(0), "num_heads", node.integer("num_heads", 0));
  require_shape(node, node.input(1), "position_ids", {kStreams, x->shape()[0], x->shape()[2]});
  const Angles tables{node.input(2), node.input(3)};
  require_rank(tables.cos, "table of cosines", 2);
  require_shape(node, tables.sin, "table of sines", tables.cos->shape());
  const auto sections = node.attribute<ir::Axes>("mrope_section");
  if (sections.size() != kStreams || std::ranges::min(sections) < 0)
    fail(ErrorKind::kInvalidModel, "its mrope_section is {}", format_list(sections));
  const ir::Size pairs = tables.cos->shape()[1];
  node.require_equal(ir::sum(std::ranges::to<ir::Shape>(sections)), pairs,
                     "its sections do not cover its tables");
  const int64_t layout = node.integer("mrope_layout", 0);
  if (layout != 0 && layout != 1) fail(ErrorKind::kInvalidModel, "there is no mrope_layout {}", layout);

  // The sections follow one another, or take turns until the later two are used up.
  Value* pair = positions(node, pairs);
  const auto takes = [&](int64_t stream) {
    if (layout == 0) {
      const int64_t first = stream == 1 ? sections[0] : sections[0] + sections[1];
      return node.apply(kNot, {with_size(node, kLess, pair, first)});
    }
    Value* is_turn = with_size(node, kEqual, with_size(node, kMod, pair, kStreams), stream);
    return node.apply(kAnd, {is_turn, with_size(node, kLess, pair, ir::Size(sections[stream]) * kStreams)});
  };
  const float scale = node.real("scale", 1);
  const auto mixed = [&](Value* all) {
    const ir::Shape shape(all->shape().begin() + 1, all->shape().end());
    const auto of = [&](int64_t stream) {
      return node.reshape(node.add(ir::Slice{0, stream, 1}, {all}), shape);
    };
    return with(node, kMul,
                node.apply(kSelect, {takes(2), of(2), node.apply(kSelect, {takes(1), of(1), of(0)})}), scale);
  };
  const Angles all = tables.at(node, node.input(1));
  return rotate_input(node, x, {mixed(all.cos), mixed(all.sin)}, node.integer("rotary_embedding_dim", 0));
}

}  // namespace

OperatorTable rotary_operators() {
  return {
      {"com.microsoft.MRotaryEmbedding", multimodal_rotary_embedding},
      {"com.microsoft.RotaryEmbedding", rotary_embedding},
  };
}

}  // namespace tilefuse::frontend::microsoft
