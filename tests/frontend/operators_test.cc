// Symbolic sizes and older opsets, which ONNX's own tests (tests/command) do not reach.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Values = std::vector<double>;

Tensor counting(const Shape& shape) {
  Values values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  std::ranges::iota(values, 0);
  return tensor_of(shape, values);
}

// The positions that ONNX's Slice takes, by the steps of its specification.
Values sliced(int64_t length, int64_t start, int64_t end, int64_t step) {
  if (length == 0) return {};
  const auto from_end = [&](int64_t bound) { return bound < 0 ? bound + length : bound; };
  start = std::clamp<int64_t>(from_end(start), 0, step > 0 ? length : length - 1);
  end = step > 0 ? std::clamp<int64_t>(from_end(end), 0, length)
                 : std::clamp<int64_t>(from_end(end), -1, length - 1);
  Values positions;
  for (int64_t i = start; step > 0 ? i < end : i > end; i += step)
    positions.push_back(static_cast<double>(i));
  return positions;
}

TEST(Operators, SliceOfASymbolicAxis) {
  for (const int64_t step : {1, 2, -1, -3}) {
    for (const int64_t start : {0L, 2L, -1L, -4L, INT64_MAX, INT64_MIN}) {
      for (const int64_t end : {0L, 3L, -2L, int64_t{INT32_MAX}, INT64_MAX, INT64_MIN}) {
        Session session(Model(fmt::format("(float[n] x) => (y) <int64[1] s = {{{}}}, int64[1] e = {{{}}}, "
                                          "int64[1] a = {{0}}, int64[1] t = {{{}}}>"
                                          "{{ y = Slice(x, s, e, a, t) }}",
                                          start, end, step))
                            .compile());
        for (int64_t n = 0; n < 7; ++n) {
          ASSERT_EQ(values_of(session.run(Tensors{counting({n})})[0]), sliced(n, start, end, step))
              << fmt::format("{}[{}:{}:{}]", n, start, end, step);
        }
      }
    }
  }
}

TEST(Operators, SliceFromASymbolicBoundOfEitherSign) {
  Session session(Model(R"((float[n] x, float[m] z) => (y) <int64[1] three = {3}, int64[1] far = {99}> {
    m = Shape(z)  start = Sub(three, m)  y = Slice(x, start, far) })")
                      .compile());
  for (int64_t m = 0; m < 12; ++m)
    EXPECT_EQ(values_of(session.run(Tensors{counting({5}), counting({m})})[0]), sliced(5, 3 - m, 99, 1));
}

TEST(Operators, ArithmeticOnSizesFollowsOnnx) {
  const Model model(R"((float[n] x) => (y) <int64[1] three = {3}, int64[1] five = {5}> {
    n = Shape(x)  d = Sub(n, five)  q = Div(d, three)  r = Mod(d, three)  small = Less(n, three)  w = Where(small, q, n)
    same = Equal(n, five)  e = Cast<to = 7>(same)  y = Concat<axis = 0>(q, r, w, e) })");
  EXPECT_EQ(model.steps(), Strings{"Sizes"});
  for (int64_t n = 0; n < 10; ++n) {
    const std::array<int64_t, 4> expected{(n - 5) / 3, (n + 1) % 3, n < 3 ? (n - 5) / 3 : n, n == 5};
    EXPECT_EQ(values_of(model.run({counting({n})})[0]), Values(expected.begin(), expected.end()));
  }
}

TEST(Operators, ReshapeCopiesZerosAndInfersMinusOne) {
  const Model model("(float[a, b, 6] x) => (y) <int64[4] s = {0, 0, -1, 2}> { y = Reshape(x, s) }");
  EXPECT_EQ(model.compile().outputs()[0].shape[2].size, 3);
  EXPECT_EQ(model.run({counting({2, 0, 6})})[0].shape(), (Shape{2, 0, 3, 2}));
  const Model uneven("(float[n] x) => (y) <int64[2] s = {-1, 4}> { [fold] y = Reshape(x, s) }");
  EXPECT_EQ(uneven.run({counting({8})})[0].shape(), (Shape{2, 4}));
  EXPECT_TRUE(fails([&] { uneven.run({counting({9})}); }, ErrorKind::kInvalidArgument, {"'fold'", "9"}));
}

TEST(Operators, ReshapeRefusesASymbolicZeroThatWouldMeanCopy) {
  const Model model(
      R"((float[a, b] x) => (y) <int64[1] last = {-1}> { b = Shape<start = 1>(x)  s = Concat<axis = 0>(b, last)  [swap] y = Reshape(x, s) })");
  EXPECT_EQ(model.run({counting({3, 2})})[0].shape(), (Shape{2, 3}));
  EXPECT_TRUE(fails([&] { model.run({counting({3, 0})}); }, ErrorKind::kInvalidArgument, {"'swap'"}));
}

TEST(Operators, RangeSplitAndExpandOfSymbolicSizes) {
  const Model model(
      R"((float[n] x, float[m] z) => (steps, left, right, wide) <int64 zero = {0}, int64 two = {2}> {
    count = Size(x)  steps = Range(zero, count, two)  left, right = Split<num_outputs = 2>(x)  s = Shape(x)  wide = Expand(z, s) })",
      18);
  const Tensors y = model.run({counting({5}), tensor_of({1}, {7})});
  EXPECT_EQ(values_of(y[0]), (Values{0, 2, 4}));
  EXPECT_EQ(values_of(y[1]), (Values{0, 1, 2}));
  EXPECT_EQ(values_of(y[2]), (Values{3, 4}));
  EXPECT_EQ(values_of(y[3]), Values(5, 7));
  EXPECT_EQ(values_of(model.run({counting({3}), counting({3})})[3]), (Values{0, 1, 2}));
}

TEST(Operators, SoftmaxBeforeOpset13TakesAllTheTrailingAxes) {
  const Tensors in{tensor_of({1, 2, 2}, {0, 0, 0, 0})};
  EXPECT_EQ(values_of(Model("(float[1, 2, 2] x) => (y) { y = Softmax<axis = 1>(x) }", 11).run(in)[0]),
            Values(4, 0.25));
  EXPECT_EQ(values_of(Model("(float[1, 2, 2] x) => (y) { y = Softmax<axis = 1>(x) }", 13).run(in)[0]),
            Values(4, 0.5));
}

TEST(Operators, OldOpsetsTakeAttributesForInputs) {
  const Model model(R"((float[4] x) => (y) {
    a = Slice<starts = [1], ends = [9]>(x)  b = Unsqueeze<axes = [0]>(a)  c = Clip<max = 2.5>(b)  p, q = Split<axis = 1, split = [1, 2]>(c)
    s = ReduceSum<axes = [1]>(q)  y = Squeeze<axes = [0]>(s) })",
                    9);
  EXPECT_EQ(values_of(model.run({counting({4})})[0]), Values{4.5});
}

TEST(Operators, MatMulTakesVectorsOnEitherSide) {
  const Model model(
      "(float[2] v, float[3, 2, 2] m) => (a, b, c) { a = MatMul(v, v)  b = MatMul(v, m)  c = MatMul(m, v) }");
  const Tensors y = model.run({tensor_of({2}, {1, 10}), counting({3, 2, 2})});
  EXPECT_TRUE(is_close(y[0], tensor_of({}, {101}), 0));
  EXPECT_TRUE(is_close(y[1], tensor_of({3, 2}, {20, 31, 64, 75, 108, 119}), 0));
  EXPECT_TRUE(is_close(y[2], tensor_of({3, 2}, {10, 32, 54, 76, 98, 120}), 0));
}

TEST(Operators, IntegersWrapAndNeverPassThroughFloats) {
  const Model model(
      "(int64[1, 1] x, int8[1] b) => (y, z) <int64[1, 1] w = {9007199254740993}> { y = MatMul(x, w)  z = "
      "Add(b, b) }");
  const Tensors y = model.run({tensor_of({1, 1}, {-3}, kInt64), tensor_of({1}, {100}, kInt8)});
  EXPECT_EQ(y[0].elements<int64_t>()[0], -27021597764222979);
  EXPECT_EQ(y[1].elements<int8_t>()[0], -56);
}

TEST(Operators, HalfPrecisionRoundsOnlyTheResult) {
  const auto apply = [](const std::string& call, const Tensor& x) {
    const Model model("(float16[m, n] x) => (y) { y = " + call + " }");
    EXPECT_TRUE(model.agrees({x.cast(kFloat16)}, 1e-3)) << call;
    return values_of(model.run({x.cast(kFloat16)})[0])[0];
  };
  EXPECT_NEAR(apply("LogSoftmax(x)", tensor_of({1, 70000}, Values(70000, 0))), -std::log(70000), 0.005);
  EXPECT_NEAR(apply("Gemm<alpha = 1e5>(x, x)", tensor_of({1, 1}, {0.0625})), 390.625, 0.13);
  EXPECT_NEAR(apply("LeakyRelu<alpha = 1e-8>(x)", tensor_of({1, 1}, {-60000})), -6e-4, 3e-7);
  EXPECT_EQ(apply("HardSigmoid(x)", tensor_of({1, 1}, {-2.5})), 0);
  EXPECT_EQ(apply("Mean(x, x)", tensor_of({1, 1}, {60000})), 60000);
  EXPECT_EQ(apply("ReduceL2(x)", tensor_of({1, 2}, {3000, 4000})), 5000);
  const Model cast("(double[1] x) => (y) { y = Cast<to = 10>(x) }");
  EXPECT_EQ(values_of(cast.run({tensor_of({1}, {2049 + 1e-9}, kFloat64)})[0]), Values{2050});
}

TEST(Operators, SizesStayShortThroughManyLayers) {
  std::string shifts, trims;
  for (int i = 0; i < 40; ++i) {
    shifts += fmt::format(
        "a{0} = Slice(x{0}, zero, back)  b{0} = Concat<axis = 0>(first, a{0})  x{1} = Add(x{0}, b{0})\n", i,
        i + 1);
    trims += fmt::format("x{} = Slice(x{}, one, back)\n", i + 1, i);
  }
  const std::string head =
      "(float[n] x0) => (x40) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, float[1] first "
      "= {0}> {";
  EXPECT_EQ(values_of(Model(head + shifts + "}").run({tensor_of({3}, {1, 0, 0})})[0]), (Values{1, 40, 780}));
  EXPECT_EQ(values_of(Model(head + trims + "}").run({counting({82})})[0]), (Values{40, 41}));
}

TEST(Operators, SizesThatWouldWrapAreNeverSilentlyWrong) {
  const Model narrow(
      "(float[n] x) => (y) <int32 big = {2000000000}> { n = Size(x)  m = Cast<to = 6>(n)  [hash] p = Mul(m, "
      "big)  y = Div(p, big) }");
  EXPECT_EQ(values_of(narrow.run({counting({1})})[0]), Values{1});
  EXPECT_TRUE(fails([&] { narrow.run({counting({2})}); }, ErrorKind::kInvalidArgument, {"'hash'", "int32"}));
  const Model lower(
      "(float[2, 2] x) => (y) <int64 k = {9223372036854775807}> { y = Trilu<upper = 0>(x, k) }");
  EXPECT_EQ(values_of(lower.run({counting({2, 2})})[0]), (Values{0, 1, 2, 3}));
}

TEST(Operators, ASideInputMayNotWidenTheResult) {
  for (const std::string call : {"Gemm(x, x, w)", "LayerNormalization(x, w)", "PRelu(x, w)"}) {
    EXPECT_TRUE(fails([&] { Model("(float[1, 1] x, float[3, 1] w) => (y) { y = " + call + " }").compile(); },
                      ErrorKind::kInvalidModel, {"does not broadcast"}));
  }
}

TEST(Operators, BadIndicesAndDivisorsNameTheirNode) {
  const auto run = [](const std::string& op, double value) {
    Model("(int64[3] x, int64[1] i) => (y) { [culprit] y = " + op + "(x, i) }")
        .run({normal({3}, kInt64), tensor_of({1}, {value}, kInt64)});
  };
  for (const std::string op : {"Gather", "GatherElements", "GatherND"}) {
    EXPECT_TRUE(fails([&] { run(op, 3); }, ErrorKind::kInvalidArgument, {"'culprit'", "index 3"}));
    EXPECT_TRUE(fails([&] { run(op, -4); }, ErrorKind::kInvalidArgument, {"'culprit'", "index -4"}));
  }
  EXPECT_TRUE(fails([&] { run("Div", 0); }, ErrorKind::kInvalidArgument, {"'culprit'", "zero"}));
}

}  // namespace
}  // namespace tilefuse::test
