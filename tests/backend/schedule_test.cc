#include <fmt/format.h>

#include <random>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

TEST(Schedule, AChainOfLayersTakesTwoSlots) {
  std::string nodes;
  for (int i = 0; i < 20; ++i) nodes += fmt::format("p{1} = MatMul(x{0}, w)  x{1} = Tanh(p{1})\n", i, i + 1);
  const Model model(fmt::format("(float[m, 32] x0) => (x20) <{}> {{ {} }}",
                                weight("w", normal({32, 32}, ElementType::kFloat32, 0.15)), nodes));
  const Plan plan = model.compile();
  EXPECT_EQ(plan.report().arena_bytes, std::nullopt);
  EXPECT_EQ(plan.report({{"m", 100}}).arena_bytes, 2 * 100 * 32 * 4);
  EXPECT_TRUE(model.agrees({normal({100, 32})}));
}

TEST(Schedule, AViewKeepsItsBufferAlive) {
  const Model model(R"((float[n, n] x) => (y) {
    a = Softmax(x)  kept = Transpose(a)  b = MatMul(a, x)  c = Softmax(b)  d = MatMul(x, c)  e = Softmax(d)  y = MatMul(kept, e) })");
  EXPECT_TRUE(model.agrees({normal({40, 40})}));
}

TEST(Schedule, AResidualIsNotOverwrittenWhileItIsRead) {
  const Model model(
      fmt::format("(float[m, 150] x) => (y) <{}> {{ a = Tanh(x)  p = MatMul(a, w)  b = Add(p, a)  q = "
                  "MatMul(b, w)  c = Add(q, b)  y = Softmax(c) }}",
                  weight("w", normal({150, 150}, ElementType::kFloat32, 0.05))));
  EXPECT_TRUE(model.agrees({normal({200, 150})}));
}

TEST(Schedule, EqualWeightsAreStoredOnceInEachLayoutThatIsRead) {
  const Tensor w = normal({64, 32});
  const Model model(
      fmt::format("(float[m, 64] x, float[m, 64] z, int64[m] i) => (y) <{}, {}> {{ a = MatMul(x, w)  b = "
                  "MatMul(z, twin)  c = Gather(w, i)  y = Sum(a, b, c) }}",
                  weight("w", w), weight("twin", w)));
  EXPECT_EQ(model.compile().report().weight_bytes, 2 * 64 * 32 * 4);
  EXPECT_TRUE(
      model.agrees({normal({2, 64}), normal({2, 64}), tensor_of({2}, {-64, 63}, ElementType::kInt64)}));
}

TEST(Schedule, AResultIsWrittenInTheOrderOfItsTranspose) {
  const Model model(R"((float[b, 3, n, 4] x, float[b, 3, 4, 4] w) => (y) <int64[3] flat = {0, 0, 12}> {
    p = MatMul(x, w)  t = Transpose<perm = [0, 2, 1, 3]>(p)  y = Reshape(t, flat) })");
  EXPECT_EQ(model.steps(), Strings{"MatMul"});
  EXPECT_EQ(model.compile().report({{"b", 2}, {"n", 5}}).arena_bytes, 0);
  EXPECT_TRUE(model.agrees({normal({2, 3, 5, 4}), normal({2, 3, 4, 4})}));
}

TEST(Schedule, OutputsThatNoStepComputesAreCopied) {
  const Model model(
      "(float[2] x, float[1] unread) => (y, x, w, y) <float[2] w = {10, 20}> { y = Add(x, w) }");
  const Tensors outputs = model.run({tensor_of({2}, {1, 2}), normal({1})});
  const std::vector<std::vector<double>> expected{{11, 22}, {1, 2}, {10, 20}, {11, 22}};
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_EQ(values_of(outputs[i]), expected[i]);
}

TEST(Schedule, ADeepNarrowProductSplitsKByItself) {
  const Model model("(float[m, 32768] a, float[32768, 2] b) => (y) { y = MatMul(a, b) }");
  EXPECT_TRUE(model.compile().report({{"m", 1}}).steps[0].tile.ends_with("K in 4"));
  EXPECT_TRUE(model.agrees({normal({3, 32768}), normal({32768, 2})}));
}

TEST(Schedule, RandomChainsOfViewsGiveWhatCopiesGive) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  const auto pick = [&](const Strings& options) { return options[random() % options.size()]; };
  for (int round = 0; round < 150; ++round) {
    std::string nodes = "v0 = Neg(x)\n";
    for (int i = 0; i < 4; ++i) {
      const std::string axis = pick({"first", "second", "third"});
      const std::string op = pick({"Transpose<perm = [1, 0, 2]>({0})", "Transpose<perm = [2, 0, 1]>({0})",
                                   "Slice({0}, second, far, {1})", "Slice({0}, last, before, {1}, back)",
                                   "Slice({0}, first, far, {1}, third)", "Reshape({0}, fold)",
                                   "Expand({0}, units)", "Tile({0}, twice)"});
      nodes += fmt::format("v{} = {}\n", i + 1, fmt::format(fmt::runtime(op), fmt::format("v{}", i), axis));
    }
    const Model model(fmt::format(
        R"((float[a, 17, c] x) => (y, v4) <int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] third = {{2}},
      int64[1] last = {{-1}}, int64[1] back = {{-1}}, int64[1] far = {{99}}, int64[1] before = {{-99}}, int64[3] fold = {{0, -1, 1}},
      int64[3] units = {{1, 1, 1}}, int64[3] twice = {{1, 2, 1}}> {{ {} y = Abs(v4) }})",
        nodes));
    const Tensors in{normal({18 + round % 3, 17, 19})};
    try {
      model.reference(in);
    } catch (const Error&) {
      continue;  // An axis was sliced away before a Reshape that divides by it.
    }
    ASSERT_TRUE(model.agrees(in, 0)) << nodes;
  }
}

}  // namespace
}  // namespace tilefuse::test
