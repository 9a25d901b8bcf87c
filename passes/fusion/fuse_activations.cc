#include <cmath>
#include <numbers>

#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {

bool fuse_activations(PassContext& context) {
  using ir::Function;
  using ir::Value;
  using std::numbers::pi;
  using std::numbers::sqrt2;

  const Pattern x = such_that(any(), [](const ir::Value& value) { return is_float(value.element()); });
  const auto becomes = [=](Function function) { return [=](Match& m) { return m.apply(function, {m[x]}); }; };
  const auto half_x_times = [=](const Pattern& gate) {
    return one_of({x * gate * 0.5, x * 0.5 * gate, x * (gate * 0.5)});
  };

  const Pattern gelu = half_x_times(erf(one_of({x / sqrt2, x * (1 / sqrt2)})) + 1);
  const Pattern cubic = x + one_of({x * x * x * 0.044715, x * 0.044715 * x * x});
  const Pattern gelu_tanh = half_x_times(tanh(cubic * std::sqrt(2 / pi)) + 1);

  const Pattern slope = any_scalar();
  // With any other slope the larger of the two is not the leaky one, or infinity turns into NaN.
  const Pattern gentle =
      such_that(slope, [](const ir::Value& value) { return value.scalar() > 0 && value.scalar() <= 1; });
  const Pattern leaky = one_of({select(exactly(0) <= x, x, x * slope), select(x < exactly(0), x * slope, x),
                                call(Function::kMax, {x, x * gentle})});

  // A division takes as long as all the rest of it.
  const Pattern six =
      such_that(exactly(6), [](const ir::Value& value) { return value.element() == ElementType::kFloat32; });
  const Pattern gate = call(Function::kMin, {call(Function::kMax, {x + exactly(3), exactly(0)}), exactly(6)});
  const auto hard_swish = [=](Match& m) {
    Value* sixth = m.constant(ir::Tensor::scalar(ElementType::kFloat32, ir::Scalar::real(1.0 / 6)));
    return m.apply(Function::kMul, {m.apply(Function::kMul, {m[gate], m[x]}), sixth});
  };

  const std::array<Rule, 5> rules{{
      {x * gate / six, hard_swish, "HardSwish"},
      {gelu, becomes(Function::kGelu), "GELU"},
      {gelu_tanh, becomes(Function::kGeluTanh), "GELU"},
      {x * sigmoid(x), becomes(Function::kSilu), "SiLU"},
      {leaky, [=](Match& m) { return m.apply(Function::kLeakyRelu, {m[x], m[slope]}); }, "LeakyRelu"},
  }};
  return apply_rules(context, rules);
}

}  // namespace tilefuse::passes
