#include <fmt/format.h>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

// The shapes of the weights of one rank's matmuls, as "KxN", with each collective after its matmul.
Strings products_of(const Plan& plan, int rank) {
  Strings texts;
  for (const StepReport& step : plan.report({}, rank).steps) {
    if (step.op.starts_with("MatMul") && step.inputs[1].place == OperandReport::Place::kWeight) {
      const std::vector<Axis>& shape = step.inputs[1].tensor.shape;
      texts.push_back(shape[0].formula + "x" + shape[1].formula);
    }
    if (step.is_collective) texts.emplace_back(step.op == "AllGather" ? "gather" : "sum");
  }
  return texts;
}

testing::AssertionResult agrees_sharded(const Model& model, int ranks, const Tensors& inputs) {
  const Tensor expected = model.reference(inputs)[0];
  for (const bool fuse : {true, false}) {
    const Plan plan = model.compile({.fuse = fuse, .tensor_parallel = ranks});
    testing::AssertionResult result = is_close(Session(plan).run(inputs)[0], expected);
    if (!result) return result << (fuse ? ", fused" : ", not fused");
  }
  return testing::AssertionSuccess();
}

std::string matrix(const std::string& name, int64_t rows, int64_t columns) {
  return weight(name, normal({rows, columns}, ElementType::kFloat32, 0.2));
}

TEST(Sharding, PairsTheMatmulsOfAChainAndGathersTheOddOne) {
  const Model model(
      fmt::format("(float[n, 8] x) => (y) <{}, {}, {}> {{ a = MatMul(x, w1)  b = Relu(a)  "
                  "c = MatMul(b, w2)  d = Relu(c)  y = MatMul(d, w3) }}",
                  matrix("w1", 8, 200), matrix("w2", 200, 24), matrix("w3", 24, 50)));
  const Plan plan = model.compile({.tensor_parallel = 3});
  // 200 is twelve panels and a half.
  EXPECT_EQ(products_of(plan, 0), (Strings{"8x80", "80x24", "sum", "24x17", "gather"}));
  EXPECT_EQ(products_of(plan, 2), (Strings{"8x56", "56x24", "sum", "24x16", "gather"}));
  EXPECT_TRUE(agrees_sharded(model, 3, {normal({5, 8})}));
}

TEST(Sharding, CutsKOnTheBlocksOfTheWeight) {
  const Model model(fmt::format("(float[n, 64] x) => (y) <{}, {}> {{ a = MatMul(x, w1)  y = MatMul(a, w2) }}",
                                matrix("w1", 64, 160), matrix("w2", 160, 8)));
  const auto sharded = [&](int64_t block, int ranks) {
    return model.compile({.quantize = {.format = "int4", .block_size = block}, .tensor_parallel = ranks});
  };
  EXPECT_EQ(products_of(sharded(32, 2), 0), (Strings{"64x96", "96x8", "sum"}));
  EXPECT_EQ(products_of(sharded(64, 2), 1), (Strings{"64x32", "32x8", "sum"}));
  EXPECT_EQ(products_of(sharded(64, 4), 1), (Strings{"64x40", "gather", "160x8"}));
}

// As torch.nn.MultiheadAttention is exported: Q, K and V are [3, 24] of one product's columns, the three
// heads share an axis with the batch, and so does the mask.
TEST(Sharding, FindsHeadsThatShareAnAxis) {
  const Model model(fmt::format(R"((float[s, b, 24] x, float[b, 3, s, s] mask) => (y) <{}, {}, {},
      int64[4] split = {{0, 0, 3, 24}}, int64[3] by_head = {{0, -1, 8}}, int64[3] joined = {{0, -1, 24}},
      int64[1] any = {{-1}}, int64 i0 = {{0}}, int64 i1 = {{1}}, int64 i2 = {{2}}> {{
    p = MatMul(x, w)  biased = Add(p, bias)  qkv = Reshape(biased, split)
    q0 = Gather<axis = 2>(qkv, i0)  q1 = Reshape(q0, by_head)  q = Transpose<perm = [1, 0, 2]>(q1)
    k0 = Gather<axis = 2>(qkv, i1)  k1 = Reshape(k0, by_head)  k = Transpose<perm = [1, 2, 0]>(k1)
    v0 = Gather<axis = 2>(qkv, i2)  v1 = Reshape(v0, by_head)  v = Transpose<perm = [1, 0, 2]>(v1)
    flat_mask = Flatten<axis = 2>(mask)  scores = MatMul(q, k)  shape = Shape(scores)  m = Reshape<allowzero = 1>(flat_mask, shape)
    masked = Add(scores, m)  weights = Softmax(masked)  heads = MatMul(weights, v)
    t = Transpose<perm = [1, 0, 2]>(heads)  r = Reshape(t, joined)  y = MatMul(r, out) }})",
                                matrix("w", 24, 72), weight("bias", normal({72})), matrix("out", 24, 24)));
  const Plan plan = model.compile({.model = {.dims = {{"s", 5}}}, .tensor_parallel = 2});
  EXPECT_EQ(products_of(plan, 0), (Strings{"24x48", "16x24", "sum"}));
  EXPECT_EQ(products_of(plan, 1), (Strings{"24x24", "8x24", "sum"}));
  EXPECT_TRUE(agrees_sharded(model, 2, {normal({5, 2, 24}), normal({2, 3, 5, 5})}));
  EXPECT_TRUE(agrees_sharded(model, 5, {normal({5, 2, 24}), normal({2, 3, 5, 5})}));
}

// Each half of K sums to 80,000, which float16 cannot hold.
TEST(Sharding, KeepsTheTermsOfAHalfPrecisionSumInFloat32) {
  constexpr ElementType kHalf = ElementType::kFloat16;
  const Model model(
      fmt::format("(float16[1, 1] x) => (y) <{}, {}> {{ a = MatMul(x, w1)  y = MatMul(a, w2) }}",
                  weight("w1", tensor_of({1, 2}, {400, 400}, kHalf)),
                  weight("w2", tensor_of({2, 1}, {200, -199}, kHalf))));
  for (const bool fuse : {true, false}) {
    const Plan plan = model.compile({.fuse = fuse, .tensor_parallel = 2});
    EXPECT_EQ(products_of(plan, 1), (Strings{"1x1", "1x1", "sum"}));
    EXPECT_EQ(values_of(Session(plan).run(Tensors{tensor_of({1, 1}, {1}, kHalf)})[0])[0], 400);
  }
}

}  // namespace
}  // namespace tilefuse::test
