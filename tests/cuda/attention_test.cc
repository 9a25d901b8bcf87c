#include <cfloat>
#include <cmath>

#include "tests/cuda/gpu.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Attention = OnGpu;
using Large = OnGpu;

Model attention(ElementType type, const std::string& weights = "w = Identity(p)") {
  return Model(fmt::format(
      R"(({0}[b, h, m, d] q, {0}[b, g, n, d] k, {0}[b, g, n, e] v, {0}[b, 1, r, n] mask) => (y) <{1}, {2}> {{
      t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  u = Mul(s, scale)  masked = Add(u, mask)  p = Softmax(masked)  {3}  y = MatMul(w, v) }})",
      onnx_type(type), weight("scale", tensor_of({}, {0.125}, type)),
      weight("zero", tensor_of({}, {0}, type)), weights));
}

Tensors operands(ElementType type, const std::array<int64_t, 5>& sizes) {
  const auto [heads, queries, keys, depth, width] = sizes;
  return {normal({2, heads, queries, depth}, type), normal({2, 1, keys, depth}, type),
          normal({2, 1, keys, width}, type), normal({2, 1, queries, keys}, type)};
}

TEST_F(Attention, TakesAnySizes) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    const Model model = attention(type);
    ASSERT_EQ(model.steps(), Strings{"Attention"});
    for (const auto& sizes : {std::array<int64_t, 5>{1, 1, 1, 1, 1},
                              {1, 1, 300, 32, 32},
                              {2, 70, 67, 18, 7},
                              {1, 5, 40, 150, 200},
                              {1, 40, 9, 128, 100},
                              {1, 3, 0, 8, 8}})
      ASSERT_TRUE(agrees_on_gpu(model, operands(type, sizes), 2 * tolerance_for(type)))
          << name_of(type) << " " << sizes[2];
  }
}

TEST_F(Attention, MaskedRowsAreAsSoftmaxHasThem) {
  Tensors inputs = operands(kFloat32, {1, 5, 130, 8, 8});
  std::map<int64_t, double> mask{{3 * 130 + 7, NAN}, {4 * 130 + 99, INFINITY}};
  for (int64_t key = 0; key < 130; ++key)
    mask.insert({{key, -INFINITY}, {130 + key, -FLT_MAX}, {260 + key, key < 128 ? -INFINITY : 0}});
  inputs[3] = with(inputs[3], mask);
  EXPECT_TRUE(agrees_on_gpu(attention(kFloat32), inputs));
  EXPECT_TRUE(agrees_on_gpu(attention(kFloat32, "bad = IsNaN(p) w = Where(bad, zero, p)"), inputs));
}

TEST_F(Large, AttentionMatchesTheCpu) {
  const Model model = attention(kFloat32);
  for (const auto& sizes :
       {std::array<int64_t, 5>{12, 515, 515, 64, 64}, {8, 300, 700, 128, 128}, {4, 1, 5000, 64, 64}}) {
    const Tensors inputs = operands(kFloat32, sizes);
    ASSERT_TRUE(gives(model.compile(for_gpu()), inputs, model.run(inputs))) << sizes[1];
  }
}

TEST_F(Attention, AnEncoderStaysOnTheGpu) {
  for (const std::string name : {"bert.onnx", "bert_sdpa.onnx"}) {
    const Reference reference(exported(name));
    Tensors inputs;
    for (const TensorInfo& input : reference.inputs())
      inputs.push_back(integers({2, 9}, 0, input.name == "input_ids" ? 99 : 1));
    EXPECT_TRUE(gives(compile(exported(name), for_gpu()), inputs, reference.run(inputs))) << name;
  }
}

TEST_F(Attention, SinksCountInTheDenominator) {
  const Model model(
      R"((float[1, 3, m, 8] q, float[1, 3, 8, n] k, float[1, 3, n, 8] v, float[1, 3, 1, 1] sinks) => (y)
      <int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}> {
      s = MatMul(q, k)  leading = Shape<end = 3>(s)  shape = Concat<axis = 0>(leading, one)  column = Expand(sinks, shape)
      wider = Concat<axis = -1>(s, column)  all = Softmax(wider)  p = Slice(all, zero, last, last)  y = MatMul(p, v) })");
  ASSERT_TRUE(model.steps(true).back().contains("has_sinks"));
  // With one query, several blocks share the keys.
  for (const auto& [queries, keys] : {std::pair<int64_t, int64_t>{1, 300}, {20, 70}}) {
    for (const std::vector<double>& sinks : {std::vector<double>{5, -200, 200}, {3, NAN, -INFINITY}}) {
      EXPECT_TRUE(agrees_on_gpu(model, {normal({1, 3, queries, 8}), normal({1, 3, 8, keys}),
                                        normal({1, 3, keys, 8}), tensor_of({1, 3, 1, 1}, sinks)}))
          << keys << " " << sinks[1];
    }
  }
}

// The heads lie within the positions, as a projection leaves them.
Model unmasked_attention(ElementType type, int64_t heads, int64_t kv_heads, int64_t width) {
  return Model(fmt::format("({0}[b, m, {1}] q, {0}[b, n, {2}] k, {0}[b, n, {2}] v) => (y) {{ y = "
                           "Attention<q_num_heads = {3}, kv_num_heads = {4}>(q, k, v) }}",
                           onnx_type(type), heads * width, kv_heads * width, heads, kv_heads),
               23);
}

TEST_F(Attention, CudnnTakesHalvesWithoutAMask) {
  struct Case {
    ElementType type;
    int64_t batch;
    int64_t kv_heads;
    int64_t width;
    std::string kernel;
  };
  for (const auto& [type, batch, kv_heads, width, kernel] :
       {Case{kFloat16, 2, 4, 64, "cudnn_attention"}, Case{kBfloat16, 2, 2, 64, "cudnn_attention"},
        Case{kFloat16, 1, 2, 64, "cudnn_attention"}, Case{kFloat16, 2, 1, 64, "cudnn_attention"},
        Case{kFloat32, 1, 4, 64, "attention"}, Case{kFloat16, 1, 4, 12, "attention"}}) {
    const Trying trying("cudnn");
    const Tensors inputs{normal({batch, 9, 4 * width}, type), normal({batch, 21, kv_heads * width}, type),
                         normal({batch, 21, kv_heads * width}, type)};
    EXPECT_TRUE(agrees_on_gpu(unmasked_attention(type, 4, kv_heads, width), inputs, 2 * tolerance_for(type)))
        << name_of(type) << " " << kv_heads;
    EXPECT_EQ(trying.kernels(), Kernels{kernel}) << name_of(type) << " " << kv_heads;
  }
  const Trying trying("cudnn");
  EXPECT_TRUE(
      agrees_on_gpu(attention(kFloat16), operands(kFloat16, {2, 5, 9, 64, 64}), 2 * tolerance_for(kFloat16)));
  EXPECT_EQ(trying.kernels(), Kernels{"attention"});
}

}  // namespace
}  // namespace tilefuse::test
