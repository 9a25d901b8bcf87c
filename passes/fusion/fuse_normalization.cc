#include "ir/ops/reductions.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

Pattern mean(const Pattern& x) {
  return op<ir::Reduce>(
      {x}, [](const ir::Reduce& op, const ir::Node&) { return op.reduction == ir::Reduction::kMean; });
}

bool reduces_last_axis(const ir::Value* mean) {
  return mean->producer_as<ir::Reduce>()->axes == ir::Axes{std::ssize(mean->shape()) - 1};
}

// The scale and the bias that follow are left to fuse_elementwise.
Rule normalization(bool centered) {
  const Pattern x = such_that(any(), [](const ir::Value& value) { return is_float(value.element()); });
  const Pattern epsilon = any_scalar();
  const Pattern centre = mean(x);
  const Pattern deviation = centered ? x - centre : x;
  const Pattern variance = mean(deviation * deviation);
  const Pattern root = sqrt(variance + epsilon);

  const auto rewrite = [=](Match& m) {
    if (!reduces_last_axis(m[variance]) || (centered && !reduces_last_axis(m[centre]))) {
      return m.decline("its means are not over just the last axis");
    }
    return m.add(ir::Normalize{*m[epsilon]->scalar(), centered}, {m[x]});
  };
  return {one_of({deviation / root, deviation * (exactly(1) / root)}), rewrite,
          centered ? "LayerNorm" : "RMSNorm"};
}

}  // namespace

bool fuse_normalization(PassContext& context) {
  // LayerNorm first, since it ends in an RMSNorm.
  return apply_rules(context, std::array{normalization(true), normalization(false)});
}

}  // namespace tilefuse::passes
