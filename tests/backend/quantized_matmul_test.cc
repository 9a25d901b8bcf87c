#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "tests/quantized_products.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using QuantizedMatMul = OnEachInstructionSet;

Tensor multiply(const Tensor& a, const Tensor& b, ElementType type = kFloat32) {
  const int64_t rows = a.shape()[0], depth = a.shape()[1], columns = b.shape()[1];
  const Numbers x = values_of(a), w = values_of(b);
  Numbers y(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    for (int64_t k = 0; k < depth; ++k) y[i] += x[i / columns * depth + k] * w[k * columns + i % columns];
  }
  return tensor_of({rows, columns}, y, type);
}

Tensor filled(const Shape& shape, double value) {
  return tensor_of(shape, Numbers(shape[0] * shape[1], value));
}

Tensor first_rows(const Tensor& matrix, int64_t rows) {
  return Tensor::borrow(matrix.type(), {rows, matrix.shape()[1]}, matrix.bytes().data());
}

Tensor rounded_to_int8(const Tensor& a, int64_t block) {
  Tensor rounded = a.cast(kFloat32);
  const int64_t depth = a.shape()[1];
  for (int64_t row = 0; row < a.shape()[0]; ++row) {
    for (int64_t k = 0; k < depth; k += block) {
      const std::span values = rounded.elements<float>().subspan(row * depth + k, std::min(block, depth - k));
      const float largest = std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); }));
      for (float& value : values) value = std::nearbyint(value * (127 / largest)) * largest / 127;
    }
  }
  return rounded;
}

// Each code once at each place in a step of 8, and alone in its column.
Operand every_code(CodeType codes) {
  const int64_t columns = int64_t{8} * codes.count();
  const auto code_at = [&](int64_t i) {
    return i / columns == 8 + i % 8 ? static_cast<int>(i % columns / 8) : 0;
  };
  return {CodeMatrix(codes, {32, columns}, code_at), {32, 1}, filled({1, columns}, 0.5)};
}

TEST_P(QuantizedMatMul, EveryCodeOfEveryFormatAtOneRowAndAtMany) {
  for (const CodeType codes : all_code_types()) {
    Operand b = every_code(codes);
    for (const int turn : {0, 1, 2, 3}) {
      b.is_constant = turn % 2 == 0;
      const Product product({}, b);
      Compiled plan(product.model(), simd(), {.activations = turn >= 2 ? kInt8 : kFloat32});
      for (const int64_t rows : {1, 3, 40}) {
        const Tensor a = filled({rows, 32}, 127);  // Which int8 holds exactly.
        ASSERT_TRUE(is_close(plan.run(product.feed({a})), multiply(a, b.values()), 0))
            << name_of(codes.type) << ", turn " << turn;
      }
    }
  }
}

TEST_P(QuantizedMatMul, EveryCodeOfEveryFormatOnTheLeft) {
  for (const CodeType codes : all_code_types()) {
    Operand a = every_code(codes);
    a.is_transposed = true;
    a.is_constant = false;
    // Against integers, integers are multiplied as they are.
    for (const CodeType other : {CodeType{kInt8, 8}, CodeType{kUint4, 4}, CodeType{kFloat8E5m2, 8}}) {
      const Operand b{CodeMatrix(other, {32, 3}, [](int64_t i) { return 1 + static_cast<int>(i % 3); }),
                      {0, 0},
                      filled({1, 1}, 2)};
      const Product product(a, b);
      ASSERT_TRUE(is_close(Compiled(product.model(), simd()).run(product.feed()),
                           multiply(a.values(), b.values()), 0))
          << name_of(codes.type) << " by " << name_of(other.type);
    }
  }
}

TEST_P(QuantizedMatMul, EveryCodeOfAScale) {
  for (const ElementType type : {kFloat8E8m0, kFloat8E4m3fn}) {
    const CodeMatrix scale({type, 8}, {1, 256}, [](int64_t i) { return static_cast<int>(i); });
    const Operand b{CodeMatrix({kFloat4E2m1, 4}, {32, 256}, [](int64_t i) { return i / 256 == 5 ? 2 : 0; }),
                    {32, 1},
                    scale.tensor};
    Compiled plan(Product({}, b).model(), simd());
    for (const int64_t rows : {1, 40}) {
      const Numbers y = values_of(plan.run({filled({rows, 32}, 1)}));
      for (size_t i = 0; i < y.size(); ++i)
        ASSERT_PRED2(same_number, y[i], scale.values[i % 256]) << name_of(type) << " " << i;
    }
  }
}

TEST_P(QuantizedMatMul, ALargeScaleAndASmallOneDoNotOverflowOnTheWay) {
  const auto sixes = [](const Shape& shape, double scale) {
    return Operand{CodeMatrix({kFloat4E2m1, 4}, shape, [](int64_t) { return 7; }),
                   {0, 0},
                   filled({1, 1}, scale),
                   {},
                   false};
  };
  for (const double scale : {0x1p124, 0x1p-124}) {
    const Product product(sixes({2, 32}, scale), sixes({32, 3}, 1 / scale));
    EXPECT_TRUE(is_close(Compiled(product.model(), simd()).run(product.feed()), filled({2, 3}, 32 * 36), 0));
  }
}

TEST_P(QuantizedMatMul, AnyBlocksOfEitherOperandInAnyArrangement) {
  const std::vector<CodeType> types = all_code_types();
  const auto extent = [] { return std::array<int64_t, 8>{0, 1, 3, 8, 16, 24, 32, 128}[random_below(8)]; };
  const auto random_operand = [&](const Shape& shape) {
    Operand operand = Operand::random(types[random_below(static_cast<int>(types.size()))], shape,
                                      {extent(), extent()}, random_below(2) == 0, random_below(2) == 0);
    operand.is_constant = random_below(2) == 0;
    return operand;
  };
  for (int turn = 0; turn < 300; ++turn) {
    const int64_t rows = turn % 3 == 0 ? 1 + random_below(4) : 1 + random_below(30);
    const int64_t depth = turn % 2 == 0 ? 8 + 8 * random_below(36) : 1 + random_below(290),
                  columns = 1 + random_below(70);
    std::optional<Operand> a;
    if (turn % 5 < 3) a = random_operand({rows, depth});
    const Operand b = random_operand({depth, columns});
    const Tensor floats = normal({rows, depth});
    const Product product(a, b);
    Compiled plan(product.model(), simd(),
                  {.k_splits = 1 + turn % 7 / 5 * 2, .tile = {turn % 11, 0, turn % 13}});
    ASSERT_TRUE(is_close(plan.run(a ? product.feed() : product.feed({floats})),
                         multiply(a ? a->values() : floats, b.values())))
        << "turn " << turn;
  }
}

TEST_P(QuantizedMatMul, Int8ActivationsAreRoundedByRowAndBlock) {
  for (const CodeType codes : kIntegerProductTypes) {
    for (const auto& [block, rounding] :
         {std::pair<int64_t, int64_t>{32, 32}, {16, 16}, {24, 8}, {128, 32}, {0, 32}}) {
      const Operand b = Operand::random(codes, {203, 35}, {block, 1}, block != 32);
      Compiled plan(Product({}, b).model(), simd(), {.activations = kInt8});
      for (const int64_t rows : {1, 6, 27}) {
        const Tensor a = normal({rows, 203});
        ASSERT_TRUE(is_close(plan.run({a}), multiply(rounded_to_int8(a, rounding), b.values())))
            << name_of(codes.type) << ", block " << block;
      }
    }
  }
}

TEST_P(QuantizedMatMul, Int8ActivationsKeepTinyRowsAndSpoilOnlyThoseThatAreNotFinite) {
  const Operand b{CodeMatrix({kInt4, 4}, {64, 2}, [](int64_t i) { return static_cast<int>(i % 2); }),
                  {32, 1},
                  filled({2, 2}, 1)};
  const Tensor a = filled({5, 64}, 0);
  std::ranges::fill(a.elements<float>().subspan(64, 64), 127 * 0x1p-140F);
  a.elements<float>()[2 * 64 + 40] = INFINITY;
  a.elements<float>()[3 * 64 + 3] = NAN;
  a.elements<float>()[4 * 64 + 9] = 127 * 0x1p120F;
  const Tensor y = Compiled(Product({}, b).model(), simd(), {.activations = kInt8}).run({a});
  EXPECT_TRUE(
      is_close(y, tensor_of({5, 2}, {0, 0, 0, 127 * 0x1p-134, NAN, NAN, NAN, NAN, 0, 127 * 0x1p120}), 0));
}

TEST_P(QuantizedMatMul, BitsDependOnNeitherOtherRowsNorTilesNorThreadsNorPacking) {
  // Only in whole blocks does one row stream its scales.
  for (const int64_t depth : {1152, 1160}) {
    const Tensor a = normal({53, depth});
    for (const CodeType codes : all_code_types()) {
      for (const bool int8 : {false, true}) {
        if (int8 && codes.bits == 8 && is_float(codes.type)) continue;
        Operand b = Operand::random(codes, {depth, 37}, {32, 1}, codes.type == kUint4);
        if (codes.type == kFloat4E2m1) b.scale = b.scale.cast(kFloat8E8m0);
        const Model packed = Product({}, b).model();
        Compiled plan(packed, simd(), {.threads = 1, .activations = int8 ? kInt8 : kFloat32});
        const Tensor y = plan.run({a});
        for (const int64_t rows : {1, 2, 3, 4, 5, 13}) {
          ASSERT_EQ(bytes_of(plan.run({first_rows(a, rows)})), bytes_of(first_rows(y, rows)))
              << name_of(codes.type) << ", " << rows << " rows";
        }
        b.is_constant = false;
        const Product given({}, b);
        Compiled other(given.model(), simd(),
                       {.threads = 3, .tile = {7, 16, 200}, .activations = int8 ? kInt8 : kFloat32});
        ASSERT_EQ(bytes_of(other.run(given.feed({a}))), bytes_of(y)) << name_of(codes.type);
      }
    }
  }
}

TEST_P(QuantizedMatMul, Int32ProductsAreExactBeyondFloat32AndWrap) {
  const Model model(
      "(uint8[m, k] a, int8[k, 17] b, uint8 a_zero, int8 b_zero) => (y) { y = MatMulInteger(a, b, a_zero, "
      "b_zero) }");
  Compiled plan(model, simd(), {.k_splits = 2});
  for (const int64_t depth : {0, 1, 1001, 40001}) {
    const Tensor y = plan.run({filled({5, depth}, 255).cast(kUint8), filled({depth, 17}, -128).cast(kInt8),
                               tensor_of({}, {2}, kUint8), tensor_of({}, {127}, kInt8)});
    for (const int32_t sum : y.elements<int32_t>())
      ASSERT_EQ(sum, static_cast<int32_t>(depth * 253 * -255)) << depth;
  }
}

TEST_P(QuantizedMatMul, EachMatrixOfABatchFindsItsOwnScales) {
  const Model model(
      R"((int8[2, 1, m, 40] a, float[2, 1, am, 1] a_scale, int4[3, 40, 19] b, float[3, 5, 19] b_scale, float[n] side) => (y) {
      x = ai.tilefuse.Dequantize(a, a_scale)  w = ai.tilefuse.Dequantize<block = [8, 1]>(b, b_scale)
      p = MatMul(x, w)  y = Mul(p, side) })",
      21);
  Compiled plan(model, simd());
  for (const auto& [rows, scale_rows] : {std::pair<int64_t, int64_t>{1, 1}, {7, 1}, {7, 7}}) {
    const Tensors in{normal({2, 1, rows, 40}, kInt8, 30), normal({2, 1, scale_rows, 1}),
                     normal({3, 40, 19}, kInt4, 3), normal({3, 5, 19}), normal({19})};
    ASSERT_TRUE(is_close(plan.run(in), model.reference(in)[0])) << rows << " rows";
  }
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(QuantizedMatMul);

}  // namespace
}  // namespace tilefuse::test
