// For each fusion: that it fires, that its near misses do not and say why, and that the answer holds.
#include <fmt/format.h>

#include <cmath>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

// p = x · w, square so that mistaking rows for columns passes every shape check; then `rest`.
std::string after_matmul(const std::string& rest, const std::string& weights = "",
                         const std::string& outputs = "y") {
  return fmt::format(
      "(float[24, 24] x) => ({}) <float zero = {{0}}, float half = {{0.5}}, float one = {{1}}, {}{}{}> {{ "
      "[mm] p = MatMul(x, w)  {} }}",
      outputs, weight("w", normal({24, 24})), weights.empty() ? "" : ", ", weights, rest);
}

void expect_epilogue(const std::string& graph, const std::string& epilogue) {
  const Model model(graph, 20);
  EXPECT_EQ(model.steps(/*with_attributes=*/true), Strings{"MatMul epilogue=" + epilogue});
  EXPECT_TRUE(model.agrees({normal({24, 24})}));
}

TEST(Epilogue, LeakyReluInEverySpelling) {
  for (const std::string spelling :
       {"y = LeakyRelu<alpha = 0.5>(p)", "y = PRelu(p, half)", "s = Mul(half, p)  y = Max(s, p)",
        "c = GreaterOrEqual(p, zero)  s = Mul(p, half)  y = Where(c, p, s)",
        "c = Less(p, zero)  s = Mul(p, half)  y = Where(c, s, p)"}) {
    expect_epilogue(after_matmul(spelling), "leaky_relu($0, 0.5)");
  }
  expect_epilogue(after_matmul("s = Mul(p, three)  y = Max(s, p)", "float three = {3}"),
                  "max(mul($0, 3), $0)");
}

TEST(Epilogue, GeluAndSiluInEverySpelling) {
  const std::string constants =
      "float root = {1.4142135}, float k = {0.044715}, float c = {0.7978846}, float three = {3}";
  const std::string gate = "a = Div(p, root)  e = Erf(a)  g = Add(one, e)  ";
  for (const std::string& spelling :
       Strings{"y = Gelu(p)", gate + "m = Mul(p, g)  y = Mul(m, half)",
               gate + "m = Mul(half, p)  y = Mul(g, m)", gate + "m = Mul(half, g)  y = Mul(p, m)"}) {
    expect_epilogue(after_matmul(spelling, constants), "gelu($0)");
  }
  expect_epilogue(after_matmul("a = Pow(p, three)  b = Mul(a, k)  s = Add(p, b)  u = Mul(s, c)  t = Tanh(u)  "
                               "g = Add(t, one)  m = Mul(p, half)  y = Mul(m, g)",
                               constants),
                  "gelu_tanh($0)");
  expect_epilogue(after_matmul("s = Sigmoid(p)  y = Mul(s, p)"), "silu($0)");
}

TEST(Epilogue, AnotherConstantIsNotGelu) {
  expect_epilogue(
      after_matmul("a = Div(p, root)  e = Erf(a)  g = Add(e, one)  m = Mul(p, g)  y = Mul(m, half)",
                   "float root = {1.414}"),
      "mul(mul($0, add(erf(div($0, 1.414)), 1)), 0.5)");
}

TEST(Epilogue, KeepsTheOrderOfOperands) {
  expect_epilogue(after_matmul("a = Sub(b, p)  m = Abs(a)  n = Add(m, one)  d = Div(half, n)  y = Sub(d, x)",
                               weight("b", normal({24}))),
                  "sub(div(0.5, add(abs(sub($1, $0)), 1)), $2)");
}

TEST(Epilogue, TakesABiasOfAnyShapeThatAddsNoElements) {
  for (const Shape& shape : {Shape{24}, {1, 24}, {24, 1}, {24, 24}, {1, 1, 1, 24}, {1, 1, 1}}) {
    expect_epilogue(after_matmul("y = Add(p, b)", weight("b", normal(shape))), "add($0, $1)");
  }
  const Model wider(after_matmul("y = Add(p, b)", weight("b", normal({3, 1, 24}))));
  EXPECT_EQ(wider.steps(), (Strings{"MatMul", "Elementwise"}));
  EXPECT_TRUE(wider.obstacles("MatMul epilogue").contains("[24, 24] to [3, 24, 24]"));
  EXPECT_TRUE(wider.agrees({normal({24, 24})}));
}

TEST(Epilogue, TakesGemmsFactorsAndACast) {
  const Model model(
      "(float[35, 19] a, float[27, 35] b, float[19, 1] c) => (y) { p = Gemm<alpha = -0.5, beta = 2.0, transA "
      "= 1, transB = 1>(a, b, c)  y = Cast<to = 10>(p) }");
  EXPECT_EQ(model.steps(), (Strings{"Elementwise", "MatMul"}));
  EXPECT_TRUE(model.agrees({normal({35, 19}), normal({27, 35}), normal({19, 1})}, 1e-3));
}

TEST(Epilogue, ReachesThroughAReshape) {
  const std::string shapes = "int64[3] by_rows = {4, 6, 24}, int64[3] by_columns = {24, 4, 6}, ";
  expect_epilogue(
      after_matmul("r = Reshape(p, by_rows)  a = Add(r, b)  y = Tanh(a)", shapes + weight("b", normal({24}))),
      "tanh(add($0, $1))");
  const Model split(
      after_matmul("r = Reshape(p, by_columns)  y = Add(r, b)", shapes + weight("b", normal({6}))));
  EXPECT_EQ(split.steps(), (Strings{"MatMul", "Elementwise"}));
  EXPECT_TRUE(split.agrees({normal({24, 24})}));
}

TEST(Epilogue, LeavesAProductThatIsNeededToo) {
  const Model output(after_matmul("y = Relu(p)", "", "y, p"));
  EXPECT_TRUE(output.obstacles("MatMul epilogue").contains("'mm' is an output"));
  EXPECT_TRUE(output.agrees({normal({24, 24})}));
  const Model shared(after_matmul("y = Relu(p)  [other] z = MatMul(p, w)", "", "y, z"));
  EXPECT_TRUE(shared.obstacles("MatMul epilogue").contains("also read by node 'other'"));
  EXPECT_TRUE(shared.agrees({normal({24, 24})}));
}

TEST(Epilogue, LeavesWhatFloatLanesCannotHold) {
  const Model model("(double[4, 4] x) => (y) { p = MatMul(x, x)  y = Exp(p) }");
  EXPECT_TRUE(model.obstacles("MatMul epilogue").contains("float64"));
  EXPECT_TRUE(model.agrees({normal({4, 4}, ElementType::kFloat64)}, 1e-14));
  const Model tiny("(double[1] x) => (y) { b = Cast<to = 9>(x)  y = Not(b) }");
  EXPECT_EQ(values_of(tiny.run({tensor_of({1}, {1e-300}, ElementType::kFloat64)})[0]),
            std::vector<double>{0});
}

TEST(Chains, ALongOneIsCutIntoSeveralPrograms) {
  std::string nodes;
  for (int i = 0; i < 100; ++i) nodes += fmt::format("v{} = Add(v{}, x)\n", i + 1, i);
  const Model model("(float[n] v0, float[n] x) => (v100) {" + nodes + "}");
  EXPECT_EQ(model.steps(), (Strings{"Map", "Map"}));
  EXPECT_TRUE(model.agrees({normal({33}), normal({33})}));
}

std::string layer_norm(int axis, const std::string& outputs = "y") {
  return fmt::format(R"((float[n, 24] x) => ({1}) <float two = {{2}}, float eps = {{0.01}}, {2}, {3}> {{
    [centre] m = ReduceMean<axes = [{0}]>(x)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean<axes = [{0}]>(s)  e = Add(eps, v)
    r = Sqrt(e)  n = Div(d, r)  g = Mul(n, scale)  y = Add(g, bias) }})",
                     axis, outputs, weight("scale", normal({24})), weight("bias", normal({24})));
}

TEST(Norms, LayerNormIsOneStep) {
  const Model model(layer_norm(-1));
  EXPECT_EQ(model.steps(true), Strings{"Normalize epsilon=0.01, centered=1, epilogue=add(mul($0, $1), $2)"});
  EXPECT_TRUE(model.agrees({normal({24, 24})}));
}

TEST(Norms, RmsNormIsOneStep) {
  const Model model(R"((float[n, 9] x) => (y) <float eps = {0.5}> {
    s = Mul(x, x)  v = ReduceMean<axes = [1]>(s)  e = Add(v, eps)  r = Sqrt(e)  i = Reciprocal(r)  y = Mul(i, x) })");
  EXPECT_EQ(model.steps(true), Strings{"Normalize epsilon=0.5, centered=0, epilogue=$0"});
  EXPECT_TRUE(model.agrees({normal({4, 9})}));
}

TEST(Norms, NearMissesSayWhy) {
  const Model columns(layer_norm(0));
  EXPECT_TRUE(columns.obstacles("LayerNorm").contains("last axis"));
  EXPECT_TRUE(columns.agrees({normal({24, 24})}));
  const Model shared(layer_norm(-1, "y, m"));
  EXPECT_TRUE(shared.obstacles("LayerNorm").contains("'centre' is an output"));
  EXPECT_TRUE(shared.agrees({normal({24, 24})}));
}

// `scores` makes s from q and k; `weights` makes p from s.
std::string attention(const std::string& scores, const std::string& weights = "[softmax] p = Softmax(s)",
                      const std::string& outputs = "y") {
  return fmt::format(
      R"((float[2, n, n] q, float[2, n, n] k, float[2, n, n] v, float[r, c] mask, bool[n] keep) => ({})
    <float half = {{0.5}}, float four = {{4}}, float lowest = {{-1e30}}> {{ {}  {}  y = MatMul(p, v) }})",
      outputs, scores, weights);
}

Tensors attention_inputs(int64_t mask_rows = 18, int64_t mask_columns = 18) {
  return {normal({2, 18, 18}), normal({2, 18, 18}), normal({2, 18, 18}), normal({mask_rows, mask_columns}),
          normal({18}, ElementType::kInt32, 3).cast(ElementType::kBool)};
}

TEST(AttentionFusion, TakesAnyScaleAndMask) {
  for (const auto& [scores, attributes] : std::vector<std::pair<std::string, std::string>>{
           {"s = MatMul(q, k)", "scores=$0, query_scale=1, key_scale=1"},
           {"a = MatMul(q, k)  s = Mul(half, a)", "scores=$0, query_scale=0.5, key_scale=1"},
           {"a = MatMul(q, k)  b = Div(a, four)  s = Add(b, mask)",
            "scores=add($0, $1), query_scale=0.25, key_scale=1"},
           {"a = Mul(q, half)  b = Div(k, four)  c = MatMul(a, b)  d = Add(mask, c)  s = Add(d, mask)",
            "scores=add(add($1, $0), $1), query_scale=0.5, key_scale=0.25"},
           {"a = MatMul(q, k)  b = Add(a, mask)  s = Mul(b, half)",
            "scores=mul(add($0, $1), 0.5), query_scale=1, key_scale=1"},
           {"a = MatMul(q, k)  b = Mul(a, half)  s = Sub(b, a)",
            "scores=sub(mul($0, 0.5), $0), query_scale=1, key_scale=1"},
           {"a = MatMul(q, k)  s = Where(keep, a, lowest)",
            "scores=select($1, $0, -1e+30), query_scale=1, key_scale=1"}}) {
    const Model model(attention(scores));
    EXPECT_EQ(model.steps(true), Strings{"Attention " + attributes + ", nan_is_zero=0"});
    for (const auto& [rows, columns] : {std::pair{18, 18}, {1, 18}, {18, 1}})
      EXPECT_TRUE(model.agrees(attention_inputs(rows, columns))) << scores;
  }
}

TEST(AttentionFusion, NearMissesSayWhy) {
  const Model exposed(attention("s = MatMul(q, k)", "[softmax] p = Softmax(s)", "y, p"));
  EXPECT_TRUE(exposed.obstacles("attention").contains("'softmax' is an output"));
  EXPECT_TRUE(exposed.agrees(attention_inputs()));
  const Model shared(attention("a = MatMul(q, k)  s = Add(a, mask)", "p = Softmax(s)", "y, a"));
  EXPECT_TRUE(shared.obstacles("attention").contains("only it needs"));
  EXPECT_TRUE(shared.agrees(attention_inputs()));
  const Model sideways(attention("s = MatMul(q, k)", "p = Softmax<axis = 1>(s)"));
  EXPECT_TRUE(sideways.obstacles("attention").contains("last axis"));
  EXPECT_TRUE(sideways.agrees(attention_inputs()));
}

std::string projections(const std::string& rest) {
  return fmt::format(R"((float[n, 8] x) => (y) <float half = {{0.5}}, {}, {}, {}, {}, {}> {{
    a = MatMul(x, wq)  b = Add(a, bq)  q = Mul(b, half)  k = MatMul(x, wk)  c = MatMul(x, wv)  v = Add(bv, c)  {} }})",
                     weight("wq", normal({8, 5})), weight("wk", normal({8, 20})),
                     weight("wv", normal({8, 5})), weight("bq", normal({5})), weight("bv", normal({1, 5})),
                     rest);
}

TEST(Projections, MergeEvenWhereBiasesAndScalesDiffer) {
  const Model model(projections("y = Concat<axis = 1>(v, k, q)"));
  EXPECT_EQ(model.steps(true), (Strings{"MatMul epilogue=mul(add($0, $1), $2)", "Concat axis=1"}));
  EXPECT_TRUE(model.agrees({normal({5, 8})}));
}

TEST(Projections, OneWithAnActivationKeepsIt) {
  const Model model(projections("[gate] g = Tanh(k)  y = Concat<axis = 1>(v, g, q)"));
  EXPECT_EQ(model.steps(), (Strings{"MatMul", "MatMul", "Concat"}));
  EXPECT_TRUE(model.obstacles("merged projections").contains("'gate'"));
  EXPECT_TRUE(model.agrees({normal({5, 8})}));
}

TEST(Fusion, TheExampleLayerIsSevenStepsAndAMask) {
  Strings ops;
  for (const StepReport& step : compile(TILEFUSE_SOURCE_DIR "/models/encoder_layer.onnxtxt").report().steps)
    ops.push_back(step.op);
  EXPECT_EQ(ops,
            (Strings{"MatMul", "Map", "Attention", "MatMul", "Normalize", "MatMul", "MatMul", "Normalize"}));
}

}  // namespace
}  // namespace tilefuse::test
