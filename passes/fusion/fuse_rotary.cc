#include <array>

#include "ir/ops/indexing.h"
#include "ir/ops/rotary.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

// The first or the second half of x's last axis.
Pattern half(const Pattern& x, int64_t which) {
  return op<ir::Slice>({x}, [=](const ir::Slice& slice, const ir::Node& node) {
    const ir::Shape& whole = node.input(0)->shape();
    return slice.axis + 1 == std::ssize(whole) && slice.step == 1 && 2 * slice.count == whole.back() &&
           slice.start == which * slice.count;
  });
}

bool joins_two_halves(const ir::Concat& op, const ir::Node& node) {
  return node.inputs().size() == 2 && op.axis + 1 == std::ssize(node.output()->shape());
}

}  // namespace

bool fuse_rotary(PassContext& context) {
  const Pattern x = such_that(any(), [](const ir::Value& value) { return is_float(value.element()); });
  const Pattern cos = any();
  const Pattern sin = any();
  const Pattern partners =
      op<ir::Concat>({call(ir::Function::kNeg, {half(x, 1)}), half(x, 0)}, joins_two_halves);

  const auto rewrite = [=](Match& m) {
    for (const ir::Value* angles : {m[cos], m[sin]}) {
      if (angles->rank() == 0 || angles->shape().back() != m[x]->shape().back())
        return m.decline("it may not have an angle for each value of a head");
    }
    return m.add(ir::Rotary{}, {m[x], m[cos], m[sin]});
  };
  return apply_rules(context, std::array{Rule{x * cos + partners * sin, rewrite, "RoPE"}});
}

}  // namespace tilefuse::passes
