#include <fmt/format.h>

#include <cmath>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using MatMul = OnEachInstructionSet;

// leaky_relu(a · b + bias, 0.25), in double.
Tensor dense_layer(const Tensor& a, const Tensor& b, const Tensor& bias) {
  const int64_t rows = a.shape()[0], depth = a.shape()[1], columns = b.shape()[1];
  const std::vector<double> x = values_of(a), w = values_of(b), offsets = values_of(bias);
  std::vector<double> y(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    double sum = offsets[i % columns];
    for (int64_t k = 0; k < depth; ++k) sum += x[i / columns * depth + k] * w[k * columns + i % columns];
    y[i] = sum < 0 ? sum / 4 : sum;
  }
  return tensor_of({rows, columns}, y, a.type());
}

constexpr std::string_view kLayer = "{ p = MatMul(a, b)  q = Add(p, bias)  y = LeakyRelu<alpha = 0.25>(q) }";

std::string with_weights(const Tensor& b, const Tensor& bias) {
  return fmt::format("({}[m, {}] a) => (y) <{}, {}> {}", onnx_type(b.type()), b.shape()[0], weight("b", b),
                     weight("bias", bias), kLayer);
}

std::string with_inputs(ElementType type) {
  return fmt::format("({0}[m, k] a, {0}[k, n] b, {0}[n] bias) => (y) {1}", onnx_type(type), kLayer);
}

TEST_P(MatMul, EveryPartialTileOfRunTimeOperands) {
  for (const ElementType type : {kFloat32, kFloat16, kBfloat16}) {
    Compiled plan(Model(with_inputs(type)), simd());
    for (int64_t rows = 0; rows <= 13; ++rows) {
      for (int64_t columns = 0; columns <= 67; ++columns) {
        const int64_t depth = (rows + columns) % 19;
        const Tensors in{normal({rows, depth}, type), normal({depth, columns}, type),
                         normal({columns}, type)};
        ASSERT_TRUE(is_close(plan.run(in), dense_layer(in[0], in[1], in[2]), tolerance_for(type)))
            << "depth " << depth;
      }
    }
  }
}

TEST_P(MatMul, EveryPartialTileOfPackedWeights) {
  for (int64_t columns = 1; columns <= 67; ++columns) {
    const ElementType type = std::array{kFloat32, kFloat32, kFloat32, kFloat16, kBfloat16}[columns % 5];
    const Tensor b = normal({1 + columns % 11, columns}, type), bias = normal({columns}, type);
    Compiled plan(Model(with_weights(b, bias)), simd());
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 12, 13, 25, 50}) {
      const Tensor a = normal({rows, b.shape()[0]}, type);
      ASSERT_TRUE(is_close(plan.run({a}), dense_layer(a, b, bias), tolerance_for(type)));
    }
  }
}

TEST_P(MatMul, BitsDependOnNeitherTilesNorThreadsNorPackingNorOtherRows) {
  const Tensor a = normal({151, 533}), b = normal({533, 131}), bias = normal({131});
  const Model packed(with_weights(b, bias));
  const Tensor first = Compiled(packed, simd(), {.threads = 1}).run({a});
  ASSERT_TRUE(is_close(first, dense_layer(a, b, bias)));

  for (const Compiled::Options& options : {Compiled::Options{.threads = 2},
                                           {.threads = 7},
                                           {.tile = {48, 80, 24}},
                                           {.tile = {1, 1, 7}},
                                           {.tile = {999, 999, 999}}}) {
    EXPECT_TRUE(bytes_of(Compiled(packed, simd(), options).run({a})) == bytes_of(first));
    EXPECT_TRUE(bytes_of(Compiled(Model(with_inputs(kFloat32)), simd(), options).run({a, b, bias})) ==
                bytes_of(first));
  }
  Compiled plan(packed, simd());
  for (const int64_t rows : {1, 5, 64}) {
    EXPECT_TRUE(bytes_of(first).starts_with(
        bytes_of(plan.run({Tensor::borrow(kFloat32, {rows, 533}, a.bytes().data())}))));
  }
}

TEST_P(MatMul, SplitKIsRightAndRepeatable) {
  const Model model(with_inputs(kFloat32));
  for (const int64_t depth : {0, 2, 1031}) {
    const Tensors in{normal({37, depth}), normal({depth, 83}), normal({83})};
    const Tensor result = Compiled(model, simd(), {.threads = 1, .k_splits = 5}).run(in);
    EXPECT_TRUE(is_close(result, dense_layer(in[0], in[1], in[2])));
    EXPECT_TRUE(
        bytes_of(Compiled(model, simd(), {.threads = 3, .k_splits = 5, .tile = {8, 32, 50}}).run(in)) ==
        bytes_of(result));
  }
}

TEST_P(MatMul, HalfPrecisionSumsInFloat32) {
  // A float16 sum of ones would stop at 2048, and a bfloat16 one at 256.
  for (const ElementType type : {kFloat16, kBfloat16}) {
    const std::vector<double> ones(4096, 1);
    const Tensor y = Compiled(Model(with_inputs(type)), simd())
                         .run({tensor_of({1, 4096}, ones, type), tensor_of({4096, 1}, ones, type),
                               tensor_of({1}, {0}, type)});
    EXPECT_EQ(values_of(y), std::vector<double>{4096});
  }
}

TEST_P(MatMul, NanAndInfinityStayInTheirRows) {
  const Tensor b = tensor_of({2, 3}, {1, -1, 0, 1, 1, 1}), bias = tensor_of({3}, {0, 0, 0});
  const Tensor y =
      Compiled(Model(with_weights(b, bias)), simd()).run({tensor_of({3, 2}, {INFINITY, 1, 2, 3, NAN, 1})});
  EXPECT_TRUE(is_close(y, tensor_of({3, 3}, {INFINITY, -INFINITY, NAN, 5, 1, 3, NAN, NAN, NAN}), 0));
}

TEST_P(MatMul, ReadsTransposedOperandsInPlace) {
  for (const std::string order : {"0, 2, 1", "1, 0, 2", "2, 0, 1", "2, 1, 0"}) {
    const Model model(fmt::format(R"((float[n, n, n] a, float[n, n, n] b) => (y) {{
      at = Transpose<perm = [{0}]>(a)  bt = Transpose<perm = [{0}]>(b)  y = MatMul(at, bt) }})",
                                  order));
    EXPECT_EQ(model.steps(), Strings{"MatMul"});
    const Tensors in{normal({21, 21, 21}), normal({21, 21, 21})};
    EXPECT_TRUE(is_close(Compiled(model, simd()).run(in), model.reference(in)[0])) << order;
  }
}

TEST_P(MatMul, BroadcastsWhateverTurnsOutToBeOne) {
  const Model model(
      "(float[p, q, m, 7] a, float[r, 7, n] b, float[s, t, u] side) => (y) { x = MatMul(a, b)  y = Sub(x, "
      "side) }");
  ASSERT_EQ(model.steps(), Strings{"MatMul"});
  Compiled plan(model, simd());
  for (int ones = 0; ones < 256; ++ones) {
    const auto size = [&](int bit, int64_t full) { return ones >> bit & 1 ? 1 : full; };
    const Tensors in{normal({size(0, 2), size(1, 3), size(2, 5), 7}), normal({size(3, 3), 7, size(4, 18)}),
                     normal({size(5, 3), size(6, 5), size(7, 18)})};
    ASSERT_TRUE(is_close(plan.run(in), model.reference(in)[0])) << ones;
  }
}

TEST_P(MatMul, AddsSidesInTheEpiloguesOrderWhereverItDoesSo) {
  const std::string declared =
      "(float[m, k] a, float[k, n] b, float[n] u, float[m, n] v, float[m, 1] w) => (y)";
  for (const std::string epilogue :
       {"y = Add(v, p)", "q = Add(p, u)  y = Add(v, q)", "q = Add(p, u)  r = Add(q, v)  y = Add(r, u)",
        "q = Add(p, w)  y = Add(q, v)", "q = Add(p, u)  y = Mul(q, p)", "q = Add(p, v)  y = Add(q, q)",
        "q = Add(p, v)  r = Add(q, u)  y = Mul(r, v)", "q = Add(p, u)  y = Cast<to = 10>(q)"}) {
    const Model model(fmt::format("{} {{ p = MatMul(a, b)  {} }}", declared, epilogue));
    ASSERT_EQ(model.steps(), Strings{"MatMul"}) << epilogue;
    for (const int64_t depth : {0, 5, 700}) {
      const Tensors in{normal({31, depth}), normal({depth, 112}), normal({112}), normal({31, 112}),
                       normal({31, 1})};
      // The same operations, one step each, give the same bits.
      const Tensor product = Compiled(Model(declared + " { y = MatMul(a, b) }"), simd()).run(in);
      const Model rest(
          fmt::format("(float[m, n] p, float[n] u, float[m, n] v, float[m, 1] w) => (y) {{ {} }}", epilogue));
      EXPECT_TRUE(bytes_of(Compiled(model, simd()).run(in)) ==
                  bytes_of(rest.reference({product, in[2], in[3], in[4]})[0]))
          << epilogue << ", depth " << depth;
    }
  }
}

TEST_P(MatMul, PacksABatchOfWeights) {
  const Model model(fmt::format("(float[p, q, m, 9] a) => (y) <{}> {{ y = MatMul(a, b) }}",
                                weight("b", normal({3, 9, 20}))));
  for (const Shape& shape : {Shape{2, 3, 4, 9}, {2, 1, 1, 9}, {1, 3, 1, 9}}) {
    const Tensors in{normal(shape)};
    EXPECT_TRUE(is_close(Compiled(model, simd()).run(in), model.reference(in)[0]));
  }
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(MatMul);

}  // namespace
}  // namespace tilefuse::test
