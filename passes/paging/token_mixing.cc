#include "passes/paging/token_mixing.h"

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "ir/ops/reductions.h"
#include "ir/ops/rotary.h"
#include "ir/ops/views.h"

namespace tilefuse::passes {
namespace {

// In row-major order, a value is [this many, tokens, the rest].
ir::Size outside_tokens(const ir::Shape& shape) {
  const auto tokens = std::ranges::find_if(shape, [](const ir::Size& size) { return !size.constant(); });
  return ir::product(std::span(shape.begin(), tokens));
}

bool has_tokens_where_result_does(const ir::Node& node) {
  return std::ranges::equal(node.input(0)->shape(), node.output()->shape(),
                            [](const ir::Size& a, const ir::Size& b) { return b.constant() || a == b; });
}

// Whether the op may move or combine values along the tokens, although it may keep their number.
bool works_along_tokens(const ir::Node& node) {
  const ir::Op& op = node.op();
  const ir::Shape& shape = node.input(0)->shape();
  const auto has_tokens = [&](int64_t axis) { return !shape[axis].constant(); };
  if (const auto* slice = op.as<ir::Slice>()) {
    return has_tokens(slice->axis) ? slice->step != 1 || slice->count != shape[slice->axis]
                                   : !slice->start.constant();
  }
  if (const auto* concat = op.as<ir::Concat>()) return !node.output()->shape()[concat->axis].constant();
  if (const auto* gather = op.as<ir::Gather>()) return has_tokens(gather->axis);
  // Along every other axis it goes by position, so the data must have the tokens where the indices do.
  if (const auto* gather = op.as<ir::GatherElements>())
    return has_tokens(gather->axis) ||
           (!has_tokens_where_result_does(node) && node.output()->shape()[gather->axis].constant());
  if (const auto* sum = op.as<ir::CumulativeSum>()) return has_tokens(sum->axis);
  if (const auto* reshape = op.as<ir::Reshape>())
    return outside_tokens(reshape->shape) != outside_tokens(shape);
  if (op.as<ir::Softmax>() || op.as<ir::Normalize>() || op.as<ir::Rotary>())
    return has_tokens(std::ssize(shape) - 1);
  // Of these, one that combined tokens would change their number.
  const bool is_harmless = op.is_view() || op.as<ir::Elementwise>() || op.as<ir::Map>() ||
                           op.as<ir::MatMul>() || op.as<ir::Reduce>() || op.as<ir::Dequantize>();
  return !is_harmless && !(ir::fixed(shape) && (op.as<ir::Lookup>() || op.as<ir::GatherNd>()));
}

}  // namespace

bool mixes_tokens(const ir::Node& node, const ir::Size& tokens) {
  const ir::Type& result = node.output()->type();
  const auto is_fixed = [](const ir::Value* input) { return ir::fixed(input->shape()).has_value(); };
  if (std::ranges::all_of(node.inputs(), is_fixed) && !node.op().as<ir::Broadcast>())
    return symbol_count(node.op().attributes()) > 0;
  if (ir::fixed(result.shape) && std::ranges::all_of(node.inputs(), is_fixed)) return false;
  const ir::Size share = floor_div(result.count(), tokens);
  return !share.constant() || share * tokens != result.count() || works_along_tokens(node);
}

}  // namespace tilefuse::passes
