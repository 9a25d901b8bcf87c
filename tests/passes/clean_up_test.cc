#include <cmath>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

Strings unfused_steps(const Model& model) { return model.steps(/*with_attributes=*/true, {.fuse = false}); }

TEST(CleanUp, WhatDoesNothingGoes) {
  const Model model(R"((float16[a, b] x) => (y) <float one = {1}, int64[1] flat = {-1}> {
    wide = Cast<to = 1>(x)  same = Mul(wide, one)  back = Cast<to = 10>(same)  t = Transpose(back)  u = Transpose(t)
    s = Shape(u)  row = Reshape(u, flat)  again = Reshape(row, s)  e = Expand(again, s)  c = Concat<axis = 0>(e)  y = Neg(c) })");
  EXPECT_EQ(unfused_steps(model), Strings{"Elementwise function=neg"});
  EXPECT_TRUE(model.agrees({normal({3, 5}, ElementType::kFloat16)}, 0));
}

TEST(CleanUp, WhatOnlyLooksIdleStays) {
  const Model model(R"((float[n] x) => (raised, inverse, rounded) <float[1, 1] one = {1}, float zero = {0}> {
    raised = Mul(x, one)  plus = Add(x, zero)  inverse = Reciprocal(plus)  whole = Cast<to = 6>(x)  rounded = Cast<to = 1>(whole) })");
  const Tensors y = model.run({tensor_of({2}, {-0.0, 2.5})});
  EXPECT_EQ(y[0].shape(), (Shape{1, 2}));
  EXPECT_EQ(values_of(y[1])[0], INFINITY);
  EXPECT_EQ(values_of(y[2])[1], 2);
}

TEST(CleanUp, CommonNodesMergeAndKeepBothNames) {
  const Model model(
      R"((float[n] x) => (y) <float two = {2}, float deux = {2}> { [p] a = Mul(x, two)  [q] b = Mul(x, deux)  y = Add(a, b) })");
  const PlanReport report = model.compile({.fuse = false}).report();
  ASSERT_EQ(report.steps.size(), 2);
  EXPECT_EQ(report.steps[0].nodes, (Strings{"p", "q"}));
}

TEST(CleanUp, NodesThatDifferInTheLastBitDoNotMerge) {
  const Model model(R"((float[2] x) => (a, b) <float[2] s = {1, 1}> {
    a = LayerNormalization<epsilon = 1.0>(x, s)  b = LayerNormalization<epsilon = 1.0000001>(x, s) })");
  EXPECT_EQ(model.steps(), (Strings{"Normalize", "Normalize"}));
}

TEST(CleanUp, WorkOnWeightsIsDoneOnce) {
  const Model model("(float[m, 40] x) => (y) <" + weight("w", normal({50, 40})) +
                    "> { t = Transpose(w)  a = Abs(t)  y = MatMul(x, a) }");
  EXPECT_EQ(unfused_steps(model), Strings{"MatMul epilogue=$0"});
  EXPECT_TRUE(model.agrees({normal({3, 40})}));
}

TEST(CleanUp, ALargeConstantIsNotMadeOutOfLittle) {
  const Model model(
      "(float[1] x) => (y) <int64[2] s = {9000, 9000}> { z = ConstantOfShape(s)  e = Exp(z)  y = Add(e, x) "
      "}");
  EXPECT_LT(model.compile().report().weight_bytes, 100);
}

TEST(CleanUp, AFoldedNodeStillChecksItsSizes) {
  const Model model("(float[m] a, float[n] b) => (y) { [sum] c = Add(a, b)  y = Shape(c) }");
  EXPECT_EQ(model.steps(), Strings{"Sizes"});
  EXPECT_EQ(values_of(model.run({normal({1}), normal({0})})[0]), std::vector<double>{0});
  EXPECT_TRUE(fails([&] { model.run({normal({2}), normal({3})}); }, ErrorKind::kInvalidArgument,
                    {"'sum'", "2 against 3"}));
}

TEST(CleanUp, AnExportersPaddingMaskStaysOneRowHigh) {
  const PlanReport report = compile(TILEFUSE_SOURCE_DIR "/tests/command/exports/bert.onnx")
                                .report({{"batch_size", 1}, {"sequence_length", 128}});
  const auto attention = std::ranges::find(report.steps, "Attention", &StepReport::op);
  ASSERT_NE(attention, report.steps.end());
  EXPECT_EQ(report.steps[attention->inputs.back().producer.value()].output_bytes, 128 * 4);
}

}  // namespace
}  // namespace tilefuse::test
