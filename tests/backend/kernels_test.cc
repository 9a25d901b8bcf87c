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

TILEFUSE_ON_EACH_INSTRUCTION_SET(Kernels);

}  // namespace
}  // namespace tilefuse::test
