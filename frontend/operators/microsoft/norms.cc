// Norms that are joined with the elementwise work around them.
#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/reductions.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ir::Function;

// `x` is in the node's own layout, and so is the result.
Value* normalize_groups(NodeView& node, Value* x, bool has_channels_last) {
  const int64_t activation = node.attribute<int64_t>("activation");
  if (activation != 0 && activation != 1)
    fail(ErrorKind::kInvalidModel, "its activation is {}, but must be 0 for none or 1 for SiLU", activation);
  Value* y =
      spell(node, "GroupNormalization",
            {has_channels_last ? channels_first(node, x) : x, node.input(1), node.input(2)},
            {{"num_groups", extent_attribute(node, "groups")}, {"epsilon", node.real("epsilon", 1e-5F)}});
  if (activation == 1) y = node.apply(kSilu, {y});
  return has_channels_last ? channels_last(node, y) : y;
}

// The scale and the shift may be in half precision when the input is not, and the other way round.
Results group_norm(NodeView& node) {
  const ElementType type = node.input(0)->element();
  node.widen_half_inputs();
  return node.cast(normalize_groups(node, node.input(0), node.flag("channels_last", true)), type);
}

Results skip_group_norm(NodeView& node) {
  require_default(node, "channels_last", 1);
  const ElementType type = node.input(0)->element();
  node.widen_half_inputs();
  Value* x = node.input(0);
  Value* skip = node.input(3);
  require_rank(x, "input", 4);
  if (skip->rank() == 2) skip = node.reshape(skip, {skip->shape()[0], 1, 1, skip->shape()[1]});
  with_context("its skip", [&] { node.require_broadcasts_to(skip, x); });
  Value* sum = plus_bias(node, node.apply(kAdd, {x, skip}), node.optional_input(4));
  return ir::Values{node.cast(normalize_groups(node, sum, true), type), node.cast(sum, type)};
}

// The last axis holds several heads, each as wide as the scale.
Results gated_rms_norm(NodeView& node) {
  Value* x = node.input(0);
  Value* scale = node.input(1);
  require_rank(scale, "scale", 1);
  require_shape(node, node.input(2), "gate", x->shape());
  const ir::Size& width = scale->shape()[0];
  ir::Shape heads = x->shape();
  ir::Size& count = heads[resolve_axis(-1, x->rank())];
  count = floor_div(count, max(width, 1));
  node.require_equal(x->shape().back(), count * width, "its input is no whole number of heads");
  heads.push_back(width);

  const auto activation = choice<ir::Function>(node, "activation", "silu",
                                               {{"sigmoid", kSigmoid}, {"silu", kSilu}, {"swish", kSilu}});
  Value* y = node.add(ir::Normalize{node.real("epsilon", 1e-5F), false}, {node.reshape(x, heads)});
  Value* gate = node.apply(activation, {node.reshape(node.input(2), heads)});
  return node.reshape(node.apply(kMul, {node.apply(kMul, {y, scale}), gate}), x->shape());
}

}  // namespace

OperatorTable norm_operators() {
  return {
      {"com.microsoft.GatedRMSNorm", in_float32(gated_rms_norm)},
      {"com.microsoft.GroupNorm", group_norm},
      {"com.microsoft.SkipGroupNorm", skip_group_norm},
  };
}

}  // namespace tilefuse::frontend::microsoft
