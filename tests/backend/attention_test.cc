#include <fmt/format.h>

#include <cfloat>
#include <cmath>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Attention = OnEachInstructionSet;

std::string attention_graph(ElementType type, bool guards_nan) {
  return fmt::format(
      R"(({0}[h, m, d] q, {0}[h, n, d] k, {0}[h, n, w] v, {0}[rows, n] mask) => (y) <{1}, {2}> {{
    kt = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(q, kt)  scaled = Mul(s, scale)  masked = Add(scaled, mask)
    p = Softmax(masked)  bad = IsNaN(p)  guarded = Where(bad, zero, p)  y = MatMul({3}, v) }})",
      onnx_type(type), weight("scale", tensor_of({}, {0.25}, type)), weight("zero", tensor_of({}, {0}, type)),
      guards_nan ? "guarded" : "p");
}

// The same, with whole rows of scores in double. Only the masked score is rounded, as -FLT_MAX needs.
Tensor attend(const Tensors& in) {
  const int64_t heads = in[0].shape()[0], queries = in[0].shape()[1], depth = in[0].shape()[2];
  const int64_t keys = in[2].shape()[1], width = in[2].shape()[2];
  const std::vector<double> q = values_of(in[0]), k = values_of(in[1]), v = values_of(in[2]),
                            mask = values_of(in[3]);
  std::vector<double> y(heads * queries * width), scores(keys);
  for (int64_t row = 0; row < heads * queries; ++row) {
    const int64_t first_key = row / queries * keys;
    double largest = -INFINITY, total = 0;
    for (int64_t j = 0; j < keys; ++j) {
      double dot = 0;
      for (int64_t i = 0; i < depth; ++i) dot += q[row * depth + i] * k[(first_key + j) * depth + i];
      scores[j] = static_cast<float>(dot / 4 + mask[row % queries % in[3].shape()[0] * keys + j]);
      largest = std::max(largest, scores[j]);
    }
    for (double& score : scores) total += score = std::exp(score - largest);
    for (int64_t j = 0; j < keys; ++j) {
      for (int64_t i = 0; i < width; ++i)
        y[row * width + i] += scores[j] / total * v[(first_key + j) * width + i];
    }
  }
  return tensor_of({heads, queries, width}, y, in[0].type());
}

Tensors random_inputs(int64_t queries, int64_t keys, int64_t depth, int64_t width,
                      ElementType type = kFloat32) {
  return {normal({2, queries, depth}, type), normal({2, keys, depth}, type), normal({2, keys, width}, type),
          normal({queries, keys}, type)};
}

// One row of the mask for all queries: `floor` outside [begin, end), and zero inside.
Tensor window(int64_t keys, int64_t begin, int64_t end, double floor) {
  std::vector<double> mask(keys, floor);
  std::fill(mask.begin() + begin, mask.begin() + end, 0);
  return tensor_of({1, keys}, mask);
}

TEST_P(Attention, EveryPartialTile) {
  for (const ElementType type : {kFloat32, kFloat16, kBfloat16}) {
    const Model model(attention_graph(type, false));
    ASSERT_EQ(model.steps(), Strings{"Attention"});
    Compiled plan(model, simd());
    for (int64_t size = 0; size <= 35; ++size) {
      for (const Tensors& in : {random_inputs(size, 5, 8, 16, type), random_inputs(7, size, 16, 5, type),
                                random_inputs(3, 17, size, 35 - size, type)}) {
        ASSERT_TRUE(is_close(plan.run(in), attend(in), tolerance_for(type))) << size;
      }
    }
  }
}

TEST_P(Attention, CarriesSumsAcrossChunksOfKeys) {
  Compiled plan(Model(attention_graph(kFloat32, false)), simd());
  for (const int64_t keys : {255, 256, 257, 530}) {
    const Tensors in = random_inputs(53, keys, 12, 20);
    EXPECT_TRUE(is_close(plan.run(in), attend(in))) << keys;
  }
}

TEST_P(Attention, MaskedChunksCountForNothingAndMaskedRowsAreAsSoftmaxHasThem) {
  Compiled plan(Model(attention_graph(kFloat32, false)), simd());
  Tensors in = random_inputs(5, 600, 8, 8);
  for (const double floor : {-double{INFINITY}, -double{FLT_MAX}}) {
    // The last is all masked: NaN with infinity, and uniform with the lowest float.
    for (const auto& [begin, end] : {std::pair{0, 600}, {0, 3}, {0, 300}, {520, 600}, {0, 0}}) {
      in[3] = window(600, begin, end, floor);
      EXPECT_TRUE(is_close(plan.run(in), attend(in))) << floor << " outside " << begin << " to " << end;
    }
  }
}

TEST_P(Attention, NanInAQueryStaysInItsRowAndTheGuardZeroesIt) {
  const Tensors in = random_inputs(4, 300, 8, 3);
  in[0].elements<float>()[8] = NAN;
  in[3].elements<float>()[2 * 300 + 299] = INFINITY;
  std::ranges::fill(in[3].elements<float>().subspan(900), -INFINITY);
  const Tensor expected = attend(in);
  ASSERT_EQ(std::ranges::count_if(expected.elements<float>(), [](float x) { return std::isnan(x); }), 5 * 3);
  EXPECT_TRUE(is_close(Compiled(Model(attention_graph(kFloat32, false)), simd()).run(in), expected));

  std::ranges::replace_if(expected.elements<float>(), [](float x) { return std::isnan(x); }, 0);
  const Model guarded(attention_graph(kFloat32, true));
  ASSERT_EQ(guarded.steps(), Strings{"Attention"});
  EXPECT_TRUE(is_close(Compiled(guarded, simd()).run(in), expected));
}

TEST_P(Attention, BitsDependOnNeitherThreadsNorOtherQueries) {
  const Model model(attention_graph(kFloat32, false));
  Tensors in{normal({1, 130, 16}), normal({1, 300, 16}), normal({1, 300, 16}),
             window(300, 0, 280, -INFINITY)};
  const std::string all = bytes_of(Compiled(model, simd(), {.threads = 1}).run(in));
  EXPECT_TRUE(bytes_of(Compiled(model, simd(), {.threads = 5}).run(in)) == all);
  const Tensor queries = in[0];
  in[0] = Tensor::borrow(kFloat32, {1, 1, 16}, queries.bytes().data());
  EXPECT_TRUE(all.starts_with(bytes_of(Compiled(model, simd()).run(in))));
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(Attention);

}  // namespace
}  // namespace tilefuse::test
