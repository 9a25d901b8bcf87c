// The other tuned kernels, against each op's plain definition.
#include <fmt/format.h>

#include <cmath>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

class Kernels : public OnEachInstructionSet {
 protected:
  // For every width up to a few panels, and for some that span several tiles.
  static void expect_tuned_and_right(const std::string& graph, ElementType type,
                                     const std::function<Tensors(int64_t, int64_t)>& inputs) {
    const Model model(graph);
    for (const StepReport& step : model.compile().report().steps)
      ASSERT_TRUE(step.is_tuned) << step.op << " in " << graph;
    Compiled plan(model, simd());
    std::vector<std::pair<int64_t, int64_t>> sizes{{0, 5}, {300, 70}, {2, 9001}};
    for (int64_t columns = 1; columns <= 35; ++columns) sizes.emplace_back(1 + columns % 4, columns);
    for (const auto& [rows, columns] : sizes) {
      const Tensors in = inputs(rows, columns);
      ASSERT_TRUE(is_close(plan.run(in), model.reference(in)[0], tolerance_for(type))) << graph;
    }
  }

  static void expect_for_each_float_type(const std::string& body) {
    for (const ElementType type : {kFloat32, kFloat16, kBfloat16}) {
      const std::string graph =
          fmt::format("({0}[m, n] x, {0}[n] row, {0}[m, 1] column) => (y) {1}", onnx_type(type), body);
      expect_tuned_and_right(graph, type, [&](int64_t m, int64_t n) {
        return Tensors{normal({m, n}, type), normal({n}, type), normal({m, 1}, type)};
      });
    }
  }
};

TEST_P(Kernels, MapBroadcastsRowsAndColumns) {
  expect_for_each_float_type("{ a = Mul(x, row)  b = Tanh(a)  c = Sub(column, b)  y = Mul(c, b) }");
}

TEST_P(Kernels, MapSelectsAndUsesFunctionsWithNoVectorForm) {
  expect_for_each_float_type(
      "{ p = Less(x, row)  q = Greater(x, column)  r = Xor(p, q)  s = Not(r)  t = Or(s, p)  u = And(t, q)"
      "  a = Sin(x)  b = Softplus(x)  y = Where(u, a, b) }");
}

TEST_P(Kernels, MapReadsTransposesAndIntegersAndWritesBools) {
  expect_tuned_and_right(
      "(float[n, m] x, int64[n] k) => (y) { t = Transpose(x)  f = Cast<to = 1>(k)  y = Less(t, f) }", kBool,
      [](int64_t m, int64_t n) { return Tensors{normal({n, m}), normal({n}, kInt64, 2)}; });
}

TEST_P(Kernels, ALossyCastInAChainStillRounds) {
  const Model model("(float[n] x) => (y) { h = Cast<to = 10>(x)  f = Cast<to = 1>(h)  y = Sub(x, f) }");
  ASSERT_EQ(model.steps(), Strings{"Map"});
  EXPECT_TRUE(is_close(Compiled(model, simd()).run({tensor_of({3}, {2049, 2051, 1e5})}),
                       tensor_of({3}, {1, -1, -INFINITY}), 0));
}

TEST_P(Kernels, SoftmaxAlongEitherAxis) {
  expect_for_each_float_type("{ y = Softmax(x) }");
  expect_for_each_float_type("{ y = Softmax<axis = 0>(x) }");
}

TEST_P(Kernels, SoftmaxKeepsNanAndInfinity) {
  const Tensor x = tensor_of({4, 2}, {-INFINITY, 3e38, -INFINITY, -INFINITY, INFINITY, 0, 1, NAN});
  EXPECT_TRUE(is_close(Compiled(Model("(float[4, 2] x) => (y) { y = Softmax(x) }"), simd()).run({x}),
                       tensor_of({4, 2}, {0, 1, NAN, NAN, NAN, NAN, NAN, NAN}), 0));
}

TEST_P(Kernels, NormWithAnEpilogue) {
  expect_for_each_float_type("{ a = LayerNormalization<epsilon = 0.1>(x, row, row)  y = Add(a, column) }");
}

TEST_P(Kernels, ReduceAlongEitherAxis) {
  expect_for_each_float_type("{ y = ReduceMax<axes = [0]>(x) }");
  expect_for_each_float_type("{ y = ReduceMin<axes = [1], keepdims = 0>(x) }");
  expect_for_each_float_type("{ a = Abs(x)  y = ReduceMean<axes = [0]>(a) }");
  expect_for_each_float_type("{ y = ReduceL1<axes = [1]>(x) }");
}

TEST_P(Kernels, ALongReductionHasTheSameBitsOnAnyThreads) {
  for (const std::string node :
       {"ReduceSum(x)", "ReduceMax(x)", "ReduceMean<axes = [0]>(x)", "ReduceMin<axes = [0, 2]>(x)"}) {
    const Model model("(float[1100, 3, 37] x) => (y) { y = " + node + " }");
    const Tensors x{normal({1100, 3, 37})};
    const Tensor alone = Compiled(model, simd(), {.threads = 1}).run(x);
    EXPECT_TRUE(is_close(alone, model.reference(x)[0])) << node;
    EXPECT_EQ(bytes_of(Compiled(model, simd(), {.threads = 3}).run(x)), bytes_of(alone)) << node;
  }
}

TEST_P(Kernels, RunningSumsAndReductionsOfIntegers) {
  for (const ElementType type : {kFloat32, kInt32, kInt64}) {
    for (const std::string node :
         {"CumSum(x, zero)", "CumSum<exclusive = 1>(x, one)", "ReduceSum(x)", "ReduceMax<axes = [1]>(x)"}) {
      expect_tuned_and_right(
          fmt::format("({}[m, n] x) => (y) <int64 zero = {{0}}, int64 one = {{1}}> {{ y = {} }}",
                      onnx_type(type), node),
          type, [&](int64_t m, int64_t n) {
            return Tensors{normal({m, n}, kFloat32, 100).cast(kInt64).cast(type)};
          });
    }
  }
}

TEST_P(Kernels, QuantizingRoundsHalvesToEvenAndSaturates) {
  const Tensor x = tensor_of({9}, {-1e30, -66.5, -1.5, -0.5, 0.5, 2.5, 191.5, INFINITY, NAN});
  const Model model(
      "(float[n] x) => (y) <float one = {1}, int8 zero = {-63}> { y = QuantizeLinear(x, one, zero) }");
  EXPECT_EQ(values_of(Compiled(model, simd()).run({x})),
            (std::vector<double>{-128, -128, -65, -63, -63, -61, 127, 127, 0}));
}

TEST_P(Kernels, TheBestOfRowsWithTiesAndNan) {
  for (const int count : {1, 2, 40}) {
    for (const int largest : {0, 1}) {
      const Model model(
          fmt::format("(float[m, n] x) => (y, v) <int64[1] k = {{{}}}> {{ v, y = TopK<largest = {}>(x, k) }}",
                      count, largest));
      const Tensor x = normal({5, 700}, kFloat32, 9).cast(kInt32).cast(kFloat32);
      for (const int64_t i : {3, 699, 1400, 1401}) x.elements<float>()[i] = NAN;
      x.elements<float>()[2100] = -0.0F;
      EXPECT_EQ(values_of(Compiled(model, simd()).run({x})), values_of(model.reference({x})[0]));
    }
  }
}

TEST(OneHot, IsOneStepBesideTheCastOfItsIndices) {
  const Model model(
      "(int64[n] x) => (y) <int64 depth = {40}, float[2] values = {0.5, 2}> { y = OneHot(x, depth, values) "
      "}");
  const Strings steps = model.steps();
  EXPECT_EQ(steps.back(), "Map");
  EXPECT_TRUE(model.agrees({tensor_of({5}, {0, 39, -1, 40, 0x1p40 + 7}, kInt64)}, 0));
}

TEST(Boxes, OfClassesThatLieApartAreSuppressedAsByThePlainDefinition) {
  const Model model(
      "(float[1, n, 4] boxes, float[1, 1, n] scores, float iou) => (y) <int64 most = {5000}>"
      "{ y = NonMaxSuppression(boxes, scores, most, iou) }");
  const Tensor boxes = normal({1, 1500, 4}, kFloat32, 10);
  for (int64_t i = 0; float& corner : boxes.elements<float>())
    corner += static_cast<float>(i++ / 4 % 30 * 25);
  boxes.elements<float>()[41] = NAN;
  boxes.elements<float>()[83] = INFINITY;
  for (const double iou : {0.0, 0.3})
    EXPECT_TRUE(model.agrees({boxes, normal({1, 1, 1500}), tensor_of({}, {iou})}, 0));
}

TEST_P(Kernels, ConcatAndCopy) {
  expect_for_each_float_type("{ a = Concat<axis = 1>(column, x, column)  y = Transpose(a) }");
}

TEST_P(Kernels, GatherAlongEitherAxis) {
  for (const std::string operands : {"<axis = 1>(x, i)", "(t, i)"}) {
    expect_tuned_and_right(
        "(float[m, n] x, int32[2, 2] i) => (y) { t = Transpose(x)  y = Gather" + operands + " }", kFloat32,
        [](int64_t m, int64_t n) {
          return Tensors{normal({m, n}), tensor_of({2, 2}, {0, -1, std::floor(n / 2.0), -1.0 * n}, kInt32)};
        });
  }
}

TEST_P(Kernels, IntegersWrapInEachType) {
  for (const ElementType type : {kInt8, kUint8, kInt16, kUint16, kInt32, kUint32, kInt64}) {
    for (const std::string body :
         {"a = Mul(x, row)  b = Mul(a, a)  c = Mul(b, b)  d = Sub(c, column)  e = Neg(d)  y = Add(e, x)",
          "a = Abs(x)  b = Sign(row)  c = Min(a, column)  d = Max(c, b)  y = BitwiseXor(d, row)",
          "p = Less(x, row)  q = Equal(x, column)  r = Or(p, q)  f = Cast<to = 9>(x)  s = And(r, f)  y = "
          "Where(s, x, row)",
          "one = BitwiseAnd(row, row)  odd = BitwiseOr(one, first)  a = Div(x, odd)  b = Mod(x, odd)  y = "
          "Add(a, b)"}) {
      const std::string graph =
          fmt::format("({0}[m, n] x, {0}[n] row, {0}[m, 1] column) => (y) <{0} first = {{1}}> {{ {1} }}",
                      onnx_type(type), body);
      expect_tuned_and_right(graph, kInt64, [&](int64_t m, int64_t n) {
        const auto draw = [&](const Shape& shape) {
          return normal(shape, kFloat32, 300).cast(kInt64).cast(type);
        };
        return Tensors{draw({m, n}), draw({n}), draw({m, 1})};
      });
    }
  }
}

// Positions in an axis of this size, of which half count from the end.
Tensor positions_in(int64_t size, const Shape& shape, ElementType type) {
  const Tensor positions(kInt64, shape);
  for (int64_t next = 0; int64_t& position : positions.elements<int64_t>())
    position = (next += 7) % (2 * size) - size;
  return positions.cast(type);
}

TEST_P(Kernels, GathersAndScattersByElementAndBySlice) {
  for (const auto& [data, indices] :
       {std::pair{kFloat32, kInt64}, {kUint8, kInt32}, {kFloat16, kInt32}, {kInt64, kInt64}}) {
    const auto expect = [&](std::string_view shape, std::string_view body, const auto& shape_of_indices) {
      const std::string graph = fmt::format(
          "({}[m, n] x, {}[{}] i) => (y) <int64[1] nine = {{9}}, int64[1] last = {{-1}}, int64[1] before = "
          "{{-10}}, int64[1] first = {{0}}> {{ t = Transpose(x)  {} }}",
          onnx_type(data), onnx_type(indices), shape, body);
      expect_tuned_and_right(graph, kInt64, [&](int64_t m, int64_t n) {
        return Tensors{normal({m, n}, kFloat32, 50).cast(data),
                       positions_in(n, shape_of_indices(m), indices)};
      });
    };
    expect("m, 9", "y = GatherElements<axis = 1>(x, i)", [](int64_t m) { return Shape{m, 9}; });
    expect("3, m", "y = GatherElements<axis = 0>(t, i)", [](int64_t m) { return Shape{3, m}; });
    expect("2, 3, 1", "y = GatherND(t, i)", [](int64_t) { return Shape{2, 3, 1}; });
    expect("m, 5, 1", "y = GatherND<batch_dims = 1>(x, i)", [](int64_t m) { return Shape{m, 5, 1}; });
    // Some places get several updates, which differ.
    expect("9, 1",
           "j = Reshape(i, nine)  u = Gather(t, j)  v = Slice(u, last, before, first, last)  y = "
           "ScatterND(t, i, v)",
           [](int64_t) { return Shape{9, 1}; });
  }
}

TEST_P(Kernels, AClipAfterAProductStaysInRegisters) {
  expect_tuned_and_right(
      "(float[m, 3] x, float[3, n] w) => (y) <float low = {-0.5}, float high = {0.75}> {"
      "  p = MatMul(x, w)  r = LeakyRelu<alpha = 0.5>(p)  y = Clip(r, low, high) }",
      kFloat32, [](int64_t m, int64_t n) { return Tensors{normal({m, 3}), normal({3, n})}; });
}

TEST(Boxes, AreSuppressedAsByThePlainDefinition) {
  const Model model(
      "(float[2, n, 4] boxes, float[2, 3, n] scores, int64 most, float overlap, float least) => (y) {"
      "  y = NonMaxSuppression(boxes, scores, most, overlap, least) }");
  Session session(model.compile());
  for (const int64_t count : {0, 1, 63, 64, 65, 400}) {
    for (const double overlap : {0.0, 0.3, 1.0}) {
      // Scores in whole numbers have many ties.
      const Tensors inputs{normal({2, count, 4}),
                           normal({2, 3, count}, kFloat32, 3).cast(kInt32).cast(kFloat32),
                           tensor_of({}, {200}, kInt64), tensor_of({}, {overlap}), tensor_of({}, {-3})};
      EXPECT_TRUE(is_close(session.run(inputs)[0], model.reference(inputs)[0], 0)) << count << " boxes";
    }
  }
}

TEST_P(Kernels, RoiAlignWithChannelsFirstAndLast) {
  for (const std::string image : {"Identity(x)", "Transpose<perm = [0, 3, 1, 2]>(x)"}) {
    const Model model(
        "(float[2, ?, ?, ?] x, float[n, 4] boxes, int64[n] owners) => (y) { image = " + image +
        "  y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5>(image, boxes, owners) }");
    const Tensors inputs{normal({2, 7, 5, 19}), normal({40, 4}, kFloat32, 12), positions_in(2, {40}, kInt64)};
    ASSERT_TRUE(model.compile().report().steps.back().is_tuned);
    EXPECT_TRUE(
        is_close(Compiled(model, simd()).run(inputs), model.reference(inputs)[0], tolerance_for(kFloat32)));
  }
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(Kernels);

}  // namespace
}  // namespace tilefuse::test
