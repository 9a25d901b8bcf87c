// The kernels for images, on each instruction set, against each op's plain definition.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

class Convolution : public OnEachInstructionSet {
 protected:
  static void expect_right(const Model& model, Compiled& plan, const Tensors& inputs,
                           double tolerance = 1e-5) {
    const Tensor result = plan.run(inputs);
    ASSERT_TRUE(is_close(result, model.reference(inputs)[0], tolerance))
        << fmt::format("{}", fmt::join(inputs[0].shape(), "x"));
  }
};
TILEFUSE_ON_EACH_INSTRUCTION_SET(Convolution);

// x is an image of any size. It and y have their channels last, as they have between two layers.
Model layers(int64_t channels, const Strings& weights, const std::string& nodes,
             const std::string& type = "float") {
  return Model(
      fmt::format("({}[n, h, w, {}] last) => (result) <{}> {{ x = Transpose<perm = [0, 3, 1, 2]>(last) {} "
                  "result = Transpose<perm = [0, 2, 3, 1]>(y) }}",
                  type, channels, fmt::join(weights, ", "), nodes));
}

std::string tile_of(const Model& model, const CompileOptions& options = {}) {
  return model.compile(options).report({{"n", 1}, {"h", 12}, {"w", 12}}).steps.front().tile;
}

Tensor codes(const Shape& shape, ElementType type) {
  return normal(shape, kFloat32, 300).cast(kInt64).cast(type);
}

TEST_P(Convolution, WinogradOnPartialCellsAndPanels) {
  for (const auto& [channels, columns, pads] :
       {std::tuple{16, 8, "1, 1, 1, 1"}, {19, 33, "2, 0, 0, 3"}, {70, 50, "1, 1, 1, 1"}}) {
    const Model model =
        layers(channels, {weight("k", normal({columns, channels, 3, 3})), weight("b", normal({columns}))},
               fmt::format("c = Conv<pads = [{}]>(x, k, b)  y = Tanh(c)", pads));
    ASSERT_TRUE(tile_of(model).contains("Winograd"));
    ASSERT_FALSE(tile_of(model, {.winograd = false}).contains("Winograd"));
    Compiled plan(model, simd());
    for (const Shape& pixels :
         {Shape{1, 1, 1}, {1, 4, 7}, {1, 9, 4}, {1, 7, 7}, {3, 5, 6}, {1, 13, 18}, {1, 3, 301}})
      expect_right(model, plan, {normal({pixels[0], pixels[1], pixels[2], channels}, kFloat32, 0.03)}, 2e-5);
  }
}

TEST_P(Convolution, WinogradGivesAnImageTheSameBitsInAnyBatchAndOnAnyThreads) {
  const Model model =
      layers(40, {weight("k", normal({70, 40, 3, 3}))}, "y = Conv<pads = [1, 1, 1, 1]>(x, k)");
  const Tensor batch = normal({23, 7, 7, 40});
  const std::vector<double> all = values_of(batch);
  const Tensor first = tensor_of({1, 7, 7, 40}, {all.begin(), all.begin() + 7L * 7 * 40});
  const std::string together = bytes_of(Compiled(model, simd(), {.threads = 1}).run({batch}));
  EXPECT_TRUE(together.starts_with(bytes_of(Compiled(model, simd()).run({first}))));
  EXPECT_EQ(together, bytes_of(Compiled(model, simd(), {.threads = 5}).run({batch})));
}

TEST_P(Convolution, WinogradKeepsNanAndInfinityToTheWindowsThatReadThem) {
  const Model model =
      layers(16, {weight("k", normal({20, 16, 3, 3}))}, "y = Conv<pads = [1, 1, 1, 1]>(x, k)");
  Compiled plan(model, simd());
  for (const float odd : {NAN, INFINITY, -INFINITY}) {
    for (const int64_t pixel : {0, 14, 37, 98}) {
      const Tensor x = normal({1, 9, 11, 16});
      x.elements<float>()[pixel * 16 + 5] = odd;
      expect_right(model, plan, {x}, 2e-5);
    }
  }
}

TEST_P(Convolution, DepthwiseAndNarrowGroups) {
  for (const auto& [group, side, stride, dilation] : {std::tuple{1, 3, 1, 1},
                                                      {1, 3, 2, 1},
                                                      {1, 5, 1, 1},
                                                      {1, 5, 2, 1},
                                                      {1, 7, 1, 1},
                                                      {1, 4, 3, 2},
                                                      {1, 3, 1, 2},
                                                      {1, 5, 1, 3},
                                                      {2, 3, 1, 1},
                                                      {4, 3, 2, 1},
                                                      {8, 3, 1, 2},
                                                      {8, 2, 1, 1}}) {
    for (const auto& [channels, last] :
         {std::pair{group == 1 ? 3 : 2 * group, "Relu"}, {64 + (group == 1 ? 21 : 3 * group), "Erf"}}) {
      const Model model = layers(channels,
                                 {weight("k", normal({channels, group, side, side}, kFloat32, 0.2)),
                                  weight("b", normal({channels}))},
                                 fmt::format("c = Conv<group = {0}, strides = [{1}, {1}], dilations = [{2}, "
                                             "{2}], pads = [{3}, {4}, {4}, {3}]>(x, k, b)"
                                             "  y = {5}(c)",
                                             channels / group, stride, dilation, side / 2 * dilation,
                                             side / 2 * dilation + 1, last));
      ASSERT_TRUE(tile_of(model).contains("depthwise"));
      Compiled plan(model, simd());
      for (const Shape& pixels : {Shape{2, 1, 1}, {1, 3, 8}, {1, 4, 19}, {1, 1, 130}})
        expect_right(model, plan, {normal({pixels[0], pixels[1], pixels[2], channels})});
    }
  }
}

// The last line of an odd height is missing from one of the two residues, and here it is a tile of its own.
TEST_P(Convolution, TransposedDepthwiseWithTilesOfOneLine) {
  const Model model = layers(64, {weight("k", normal({64, 1, 3, 3}))},
                             "y = ConvTranspose<group = 64, strides = [2, 2], pads = [1, 1, 1, 1]>(x, k)");
  Compiled plan(model, simd(), {.threads = 4});
  expect_right(model, plan, {normal({1, 3, 600, 64})});
}

TEST_P(Convolution, TapsInThePaddingAreSkipped) {
  for (const std::string before : {"Identity(x)", "Relu(x)"}) {
    const Model model =
        layers(5, {weight("k", normal({19, 5, 3, 3}))},
               "a = " + before + " y = Conv<dilations = [12, 9], pads = [12, 9, 12, 9]>(a, k)");
    Compiled plan(model, simd());
    for (const Shape& pixels : {Shape{2, 1, 1}, {1, 10, 8}, {1, 20, 30}, {2, 33, 17}})
      expect_right(model, plan, {normal({pixels[0], pixels[1], pixels[2], 5})});
  }
}

TEST_P(Convolution, IntegersAreExactForEveryKindOfCodeAndZeroPoint) {
  int turn = 0;
  for (const auto& [channels, columns, groups, side, stride] : {std::tuple{3, 17, 1, 3, 2},
                                                                {64, 40, 1, 3, 1},
                                                                {24, 100, 1, 1, 1},
                                                                {68, 16, 1, 1, 2},
                                                                {26, 10, 2, 2, 1},
                                                                {32, 64, 2, 3, 1}}) {
    for (const ElementType input : {kInt8, kUint8}) {
      const ElementType kind = ++turn % 4 < 2 ? kInt8 : kUint8;
      const Model model = layers(
          channels,
          {weight("k", codes({columns, channels / groups, side, side}, kind)), weight("zx", codes({}, input)),
           weight("zk", codes(turn % 3 == 0 ? Shape{} : Shape{columns}, kind))},
          fmt::format(
              "y = ConvInteger<group = {0}, strides = [{1}, {1}], pads = [{2}, {2}, {2}, {2}]>(x, k, zx{3})",
              groups, stride, side / 2, turn % 3 == 1 ? "" : ", zk"),
          onnx_type(input));
      ASSERT_TRUE(tile_of(model).contains("int8"));
      Compiled plan(model, simd());
      for (const Shape& pixels : {Shape{5, 1, 1}, {1, 7, 7}, {2, 3, 14}, {1, 2, 131}}) {
        const Tensors x{codes({pixels[0], pixels[1], pixels[2], channels}, input)};
        ASSERT_EQ(values_of(plan.run(x)), values_of(model.reference(x)[0])) << turn;
      }
    }
  }
}

TEST_P(Convolution, TheLargestCodesDoNotSaturate) {
  const Model model = layers(128, {weight("k", tensor_of({16, 128, 1, 1}, std::vector(2048, -128.0), kInt8))},
                             "y = ConvInteger(x, k)", "uint8");
  const Tensor x = tensor_of({1, 5, 7, 128}, std::vector(35UL * 128, 255.0), kUint8);
  EXPECT_EQ(values_of(Compiled(model, simd()).run({x})), std::vector(35UL * 16, -128.0 * 255 * 128));
}

// An output is never inlined, and the tensors between are large enough for that to be chosen.
TEST_P(Convolution, InliningChangesNoBit) {
  const Strings weights{weight("up", normal({88, 12, 1, 1})),   weight("each", normal({88, 1, 3, 3})),
                        weight("down", normal({20, 88, 1, 1})), weight("full", normal({9, 24, 3, 3})),
                        weight("scale", normal({24, 1, 1})),    weight("stem", normal({88, 12, 2, 2}))};
  for (const std::string nodes :
       {"a = Conv(x, up)  b = Conv<group = 88, pads = [1, 1, 1, 1]>(a, each)  y = Conv(b, down)",
        "c = Conv(x, up)  a = Sigmoid(c)  b = Conv<group = 88, strides = [2, 1], dilations = [1, 2]>(a, "
        "each)  y = Conv(b, down)",
        "a = Concat<axis = 1>(x, x)  b = Mul(a, scale)  y = Conv<pads = [1, 1, 1, 1]>(b, full)",
        "a = Concat<axis = 1>(x, x)  b = Mul(a, scale)  y = Conv<strides = [2, 2], pads = [5, 1, 1, 4]>(b, "
        "full)",
        "a = Conv(x, stem)  b = MaxPool<kernel_shape = [3, 1], strides = [2, 1], pads = [1, 0, 1, 0]>(a)"
        "  y = AveragePool<kernel_shape = [1, 3], strides = [1, 2], pads = [0, 1, 0, 1]>(b)"}) {
    const auto model = [&](std::string_view outputs) {
      return Model(fmt::format(
          "(float[2, 101, 93, 12] last) => ({}) <{}> {{ x = Transpose<perm = [0, 3, 1, 2]>(last) {} "
          "result = Transpose<perm = [0, 2, 3, 1]>(y) }}",
          outputs, fmt::join(weights, ", "), nodes));
    };
    const Model fused = model("result");
    EXPECT_EQ(std::ranges::count(fused.compile().report().steps, true, &StepReport::is_inlinable), 2)
        << nodes;
    const Tensors x{normal({2, 101, 93, 12})};
    const Tensor apart = Compiled(model("result, a, b"), simd()).run(x);
    for (const int threads : {1, 3})
      ASSERT_TRUE(bytes_of(Compiled(fused, simd(), {.threads = threads}).run(x)) == bytes_of(apart)) << nodes;
  }
}

TEST_P(Convolution, PoolsResizesAndNormsOfDenseChannels) {
  for (const int64_t channels : {8, 83, 300}) {
    for (const std::string nodes :
         {"p = MaxPool<kernel_shape = [3, 2], strides = [2, 1], dilations = [1, 2], pads = [1, 1, 1, 1]>(c)",
          "p = AveragePool<kernel_shape=[2, 3], strides=[1, 2], pads=[1, 2, 1, 1], count_include_pad=1>(c)",
          "p = Resize<mode = \"linear\">(c, , scales)", "p = GlobalAveragePool(c)",
          "p = InstanceNormalization(c, b, b)"}) {
      const Model model =
          layers(2,
                 {weight("k", normal({channels, 2, 1, 1})), weight("b", normal({channels})),
                  weight("v", normal({3, channels, 1, 1})), "float[4] scales = {1, 1, 2.5, 0.75}"},
                 "c = Conv(x, k, b) " + nodes + " y = Conv(p, v)");
      Compiled plan(model, simd());
      for (const Shape& pixels : {Shape{2, 2, 3}, {1, 9, 17}})
        expect_right(model, plan, {normal({pixels[0], pixels[1], pixels[2], 2})}, 1e-4);
    }
  }
}

TEST_P(Convolution, FewChannelsAreInterleaved) {
  for (const int64_t groups : {2, 3, 4, 5}) {
    const Model model(fmt::format(
        "(float[1, {0}, 3, w] x) => (y) <{1}, {2}, {3}, int64[5] split = {{1, {0}, 21, 3, -1}}, int64[4] "
        "whole = {{1, {4}, 3, -1}}>"
        "{{ c = Conv<pads = [1, 1, 1, 1]>(x, k)  s = Reshape(c, split)  t = Transpose<perm = [0, 2, 1, 3, "
        "4]>(s)  u = Reshape(t, whole)"
        "   d = Conv(u, v)  y = ConvTranspose<strides = [2, 3]>(d, up) }}",
        groups, weight("k", normal({21 * groups, groups, 3, 3})), weight("v", normal({6, 21 * groups, 1, 1})),
        weight("up", normal({6, groups, 2, 3})), 21 * groups));
    Compiled plan(model, simd());
    for (const int64_t width : {1, 7, 16, 37}) expect_right(model, plan, {normal({1, groups, 3, width})});
  }
}

TEST(TinyWeights, StillPassOnAnInfinity) {
  const Model model("(float[1, 2, 2] x) => (y) <" + weight("k", tensor_of({2, 2, 1}, {1, 2, -1e-37, 0})) +
                    "> { y = Conv(x, k) }");
  const std::vector<double> y = values_of(model.run({tensor_of({1, 2, 2}, {INFINITY, 3, 1, 1})})[0]);
  EXPECT_EQ(y, (std::vector<double>{INFINITY, 5, -INFINITY, -3 * 0x1p-90}));
}

}  // namespace
}  // namespace tilefuse::test
