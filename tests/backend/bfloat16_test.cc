#include <fmt/format.h>

#include <cmath>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Bfloat16Activations = OnEachInstructionSet;

// Fewer would be widened on import, like any small constant.
constexpr int64_t kLeastWeights = 2049;
constexpr std::string_view kWidened = "Cast<to = 1>(stored)";
constexpr std::string_view kAsItIs = "rows = Identity(x)";
constexpr std::string_view kRounded = "narrow = Cast<to = 16>(x)  rows = Cast<to = 1>(narrow)";

// y = relu(rows · w + bias), where some nodes make the rows from x.
class Layer {
 public:
  Layer(int64_t depth, int64_t columns, std::string_view decoding = kWidened, ElementType stored = kBfloat16)
      : start_(fmt::format("(float[n, {}] x) => (y) <{}, {}, {}, float[1, 1] three = {{3}}> {{ w = {}", depth,
                           weight("stored", normal({depth, columns}, stored)),
                           weight("bias", normal({columns})), weight("gain", normal({depth})), decoding)) {}

  Model with(std::string_view nodes) const {
    return Model(fmt::format("{}  {}  p = MatMul(rows, w)  q = Add(p, bias)  y = Relu(q) }}", start_, nodes),
                 25);
  }

 private:
  std::string start_;
};

CompileOptions rounding() { return {.quantize = {.activations = Activations::kBfloat16}}; }

TEST_P(Bfloat16Activations, AreWhatACastGivesInEveryPartialTile) {
  for (int64_t depth = 1; depth <= 36; ++depth) {
    const Layer layer(depth, kLeastWeights / depth + 1);
    Compiled plan(layer.with(kAsItIs), simd(), {.activations = kBfloat16});
    const Model spelled = layer.with(kRounded);
    for (const int64_t rows : {int64_t{0}, 1 + depth % 7, depth + 7}) {
      const Tensor x = normal({rows, depth});
      ASSERT_TRUE(is_close(plan.run({x}), spelled.reference({x})[0])) << rows << "x" << depth;
    }
  }
}

// The cast's own step leaves float32, so there the dot product takes no part.
TEST_P(Bfloat16Activations, GiveTheBitsOfFloat32HoweverTheWorkIsCut) {
  const Layer layer(1400, 70);
  const Tensor x = normal({29, 1400});
  for (const int64_t splits : {1, 3}) {
    const std::string expected =
        bytes_of(Compiled(layer.with(kRounded), simd(), {.k_splits = splits}).run({x}));
    for (const std::array<int64_t, 3> tile : {std::array<int64_t, 3>{}, {5, 16, 128}}) {
      Compiled plan(layer.with(kAsItIs), simd(),
                    {.threads = 3, .k_splits = splits, .tile = tile, .activations = kBfloat16});
      for (const int64_t rows : {1, 4, 5, 29}) {
        const Tensor first = Tensor::borrow(kFloat32, {rows, 1400}, x.bytes().data());
        EXPECT_TRUE(expected.starts_with(bytes_of(plan.run({first})))) << splits << ", " << rows;
      }
    }
  }
}

TEST_P(Bfloat16Activations, StayAsTheyAreAgainstAWeightWithAScale) {
  const Layer layer(32, 20, "ai.tilefuse.Dequantize<block = [0, 0]>(stored, three)");
  const Tensor x = normal({9, 32});
  EXPECT_TRUE(is_close(Compiled(layer.with(kAsItIs), simd(), {.activations = kBfloat16}).run({x}),
                       layer.with(kAsItIs).reference({x})[0]));
}

TEST_P(Bfloat16Activations, RoundTiesToEvenAndKeepWhatIsNotFinite) {
  Tensor ones(kFloat32, {2, kLeastWeights});
  std::ranges::fill(ones.elements<float>(), 1);
  const Model model(
      fmt::format("(float[n, 2] x) => (y) <{}> {{ w = {}  p = MatMul(x, w)  y = ReduceMax<axes = [1]>(p) }}",
                  weight("stored", ones.cast(kBfloat16)), kWidened),
      17);
  const Tensor x = tensor_of({5, 2}, {257, 0, 0, 259, 1, NAN, -INFINITY, 1, 3.4e38, 0});
  EXPECT_TRUE(is_close(Compiled(model, simd(), {.activations = kBfloat16}).run({x}),
                       tensor_of({5, 1}, {256, 260, NAN, -INFINITY, INFINITY}), 0));
}

TEST_P(Bfloat16Activations, AreRoundedAfterAPrologue) {
  const Layer layer(64, 40);
  const Model model = layer.with("rows = Mul(x, gain)");
  EXPECT_EQ(model.steps(false, rounding()), Strings{"MatMul"});
  const Tensor x = normal({7, 64});
  const Model spelled =
      layer.with("z = Mul(x, gain)  narrow = Cast<to = 16>(z)  rows = Cast<to = 1>(narrow)");
  EXPECT_TRUE(
      is_close(Compiled(model, simd(), {.activations = kBfloat16}).run({x}), spelled.reference({x})[0]));
}

TEST_P(Bfloat16Activations, LeaveAModelInBfloat16ItsBits) {
  const Model model(fmt::format("(bfloat16[n, 200] x) => (y) <{}> {{ y = MatMul(x, w) }}",
                                weight("w", normal({200, 70}, kBfloat16))));
  const Tensor x = normal({11, 200}, kBfloat16);
  EXPECT_TRUE(bytes_of(Compiled(model, simd(), {.activations = kBfloat16}).run({x})) ==
              bytes_of(Compiled(model, simd(), {}).run({x})));
}

TEST_P(Bfloat16Activations, StayAsTheyAreAgainstOtherWeights) {
  const Model model = Layer(32, 70, kWidened, kFloat16).with(kAsItIs);
  const Tensor x = normal({9, 32});
  EXPECT_TRUE(
      is_close(Compiled(model, simd(), {.activations = kBfloat16}).run({x}), model.reference({x})[0]));
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(Bfloat16Activations);

}  // namespace
}  // namespace tilefuse::test
